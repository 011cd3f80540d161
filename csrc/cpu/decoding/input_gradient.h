// The gradient of a product's input: gradient (rows, outputs) @ weight (outputs, inputs).
#pragma once

#include "cpu/decoding/product.h"
#include "cpu/long_sums.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// Fills the rows of `to`, padded. The weight streams past in place, a slab of its rows at a time.
inline void input_gradient(const Operand& gradient, DType gradient_dtype, const Operand& weight,
                           const Call& c, int64_t inputs, Rows to) {
  constexpr int64_t kSlab = 16;
  const Tasks tasks(c, c.rows, inputs, c.outputs);
  Scratch shared;
  const Rows other_parts = take_rows((tasks.parts - 1) * c.rows, inputs, shared);
  const bool in_place = c.dtype == DType::kFloat32 && inputs == padded(inputs);
  tasks.run([&](Range rows, Range outputs, int64_t part, Scratch& scratch) {
    const Rows sums =
        part ? other_parts.from((part - 1) * c.rows + rows.begin) : to.from(rows.begin);
    const Rows factors = take_rows(rows.size(), outputs.size(), scratch);
    for (int64_t r = 0; r < rows.size(); ++r) {
      const Row row = row_of(gradient, gradient_dtype, rows.begin + r) + outputs.begin;
      load_row(row, outputs.size(), factors[r]);
    }
    const Rows copy = take_rows(in_place ? 0 : kSlab, inputs, scratch);
    const LongSums long_sums(sums.data, rows.size() * sums.stride, outputs.size(), scratch);
    long_sums.start();
    for (int64_t at = 0; at < outputs.size(); at += kSlab) {
      const int64_t first = outputs.begin + at, count = lesser(kSlab, outputs.size() - at);
      for (int64_t n = 0; !in_place && n < count; ++n) {
        load_row(row_of(weight, c.dtype, first + n), inputs, copy[n]);
      }
      const Rows slab = in_place ? Rows{weight.at<float>(first), weight.stride[0]} : copy;
      const ReadAhead next{row_of(weight, c.dtype, first + count).data,
                           row_of(weight, c.dtype, lesser(first + 2 * kSlab, outputs.end)).data};
      long_sums.before_term(at);
      add_product(sums, numbers_of(factors.from(0, at)), slab, rows.size(), count, padded(inputs),
                  next);
    }
    long_sums.finish();
  });
  for (int64_t part = 1; part < tasks.parts; ++part) {
    add_row(other_parts[(part - 1) * c.rows], c.rows * to.stride, to.data);
  }
}

inline void store_rows(Rows from, const Call& c, int64_t count, const Operand& to) {
  for (int64_t r = 0; r < c.rows; ++r) store_row(from[r], count, row_of(to, c.dtype, r));
}

inline void linear_backward(const Call& c) {
  Scratch scratch;
  const Rows sums = take_rows(c.rows, c.inputs, scratch);
  input_gradient(c.grad_output, c.dtype, c.weight, c, c.inputs, sums);
  store_rows(sums, c, c.inputs, c.grad_input);
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
