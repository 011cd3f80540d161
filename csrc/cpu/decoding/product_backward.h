// The gradients of a product's input and of its weight.
#pragma once

#include "cpu/decoding/matrix_product.h"
#include "cpu/decoding/product.h"
#include "cpu/long_sums.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// For few rows, which do not repay a copy of `right`. It streams past in the order of memory, a
// slab of its rows at a time, and each thread has its own rows of it.
inline void multiply_in_slabs(const MatrixProduct& p) {
  constexpr int64_t kSlab = 32;
  const int64_t parts = lesser(threads_for_product(p), ceil_div(p.inner, kOutputUnit));
  const int64_t width = padded(p.columns);
  const bool in_place = p.right.dtype == DType::kFloat32;
  // In place, only whole vectors can be read.
  const int64_t direct = in_place ? p.columns / kRowPadding * kRowPadding : 0;
  Scratch shared;
  const Rows all_sums = take_rows(parts * p.rows, width, shared);
  for_each_task(parts, parts, [&](int64_t part) {
    Scratch scratch;
    const Range own = piece(p.inner, kOutputUnit, part, parts);
    const Rows sums = all_sums.from(part * p.rows);
    const Rows factors = take_rows(p.rows, own.size(), scratch);
    for (int64_t r = 0; r < p.rows; ++r) load_row(p.left[r] + own.begin, own.size(), factors[r]);
    const Rows copy = take_rows(kSlab, width - direct, scratch);
    const LongSums long_sums(sums.data, p.rows * sums.stride, own.size(), scratch);
    long_sums.start();
    for (int64_t at = 0; at < own.size(); at += kSlab) {
      const int64_t first = own.begin + at, count = lesser(kSlab, own.size() - at);
      const char* ahead = p.right[first + kSlab].data;
      const auto add = [&](Rows slab, Range columns) {
        for (int64_t column = columns.begin; column < columns.end; column += kTileColumns) {
          const SumTile tile{sums.from(0, column), numbers_of(factors.from(0, at)),
                             slab.from(0, column - columns.begin), count, true};
          sum_tiles<Floats<DType::kFloat32>, 1>(tile, p.rows,
                                                lesser(kTileColumns, columns.end - column),
                                                ahead + column * kSlab * size_of(p.right.dtype));
        }
      };
      long_sums.before_term(at);
      add({reinterpret_cast<float*>(p.right[first].data), p.right.stride}, {0, direct});
      for (int64_t n = 0; direct < width && n < count; ++n) {
        load_row(p.right[first + n] + direct, p.columns - direct, copy[n]);
      }
      add(copy, {direct, width});
    }
    long_sums.finish();
  });
  for (int64_t r = 0; r < p.rows; ++r) {
    for (int64_t part = 1; part < parts; ++part) {
      add_row(all_sums[part * p.rows + r], width, all_sums[r]);
    }
    p.finish(r, {0, p.columns}, all_sums[r]);
  }
}

// gradient (rows, outputs) @ weight (outputs, inputs)
inline void input_gradient(const MatrixProduct& p, Features features) {
  constexpr int64_t kMostStreamedRows = 8;
  p.rows <= kMostStreamedRows ? multiply_in_slabs(p) : multiply_in_blocks(p, features);
}

inline void linear_backward(const Call& c) {
  const Matrix gradient(c.grad_output, c.dtype), weight(c.weight, c.dtype);
  input_gradient({c.rows, c.outputs, c.inputs, gradient, weight, {c.grad_input, c.dtype}},
                 c.features);
}

// grad_output.T @ input, as `grad_weight` or added to `weight_sums`.
inline void weight_gradient(const Call& c) {
  const Matrix gradient(c.grad_output, c.dtype), input(c.input, c.dtype);
  const Matrix sums(c.weight_sums, DType::kFloat32);
  const Matrix result = c.grad_weight ? Matrix(c.grad_weight, c.dtype) : sums;
  multiply_in_blocks({c.outputs, c.rows, c.inputs, gradient, input, result, sums, true},
                     c.features);
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
