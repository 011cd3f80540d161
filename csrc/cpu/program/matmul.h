// A batch of products (n, k) @ (k, d), such as weighted sums. The right side is read where it lies.
#pragma once

#include "cpu/decoding/product.h"
#include "cpu/program/runs.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// to (rows, columns) += left @ right, where each row of `right` is dense. Rows are taken a few at a
// time, so that they are read from start to end, as hardware prefetches them.
inline void add_by_rows(Rows to, Rows left, int64_t rows, Rows right, int64_t inner,
                        int64_t columns) {
  constexpr int64_t kFew = 8;
  const int64_t whole = columns / kRowPadding * kRowPadding;
  float tails[kFew * kRowPadding];
  for (int64_t first = 0; first < inner; first += kFew) {
    const int64_t count = lesser(kFew, inner - first);
    const Numbers factors = numbers_of(left.from(0, first));
    add_product<(kLanes == 16 ? 4 : 2)>(to, factors, right.from(first), rows, count, whole);
    if (whole == columns) continue;
    for (int64_t k = 0; k < count; ++k) {
      const Row tail{reinterpret_cast<char*>(right[first + k] + whole), DType::kFloat32};
      load_row(tail, columns - whole, tails + k * kRowPadding);
    }
    add_product(to.from(0, whole), factors, {tails, kRowPadding}, rows, count, kRowPadding);
  }
}

inline void multiply_part(const program::Call& c, int64_t b, Range rows, Range columns) {
  const Strided &left = c.first, &right = c.second;
  const int64_t inner = left.columns(), first_row = b * left.sizes[2] + rows.begin;
  float* const matrix = reinterpret_cast<float*>(right.at(b * inner));
  Scratch scratch;
  const Rows inputs = take_zeros(rows.size(), inner, scratch);
  const Rows results = take_zeros(rows.size(), columns.size(), scratch);
  for (int64_t r = 0; r < rows.size(); ++r) read_run(left, first_row + r, {0, inner}, inputs[r]);
  if (right.strides[3] == 1 && (right.columns() > 1 || right.strides[2] != 1)) {
    add_by_rows(results, inputs, rows.size(), {matrix + columns.begin, right.strides[2]}, inner,
                columns.size());
  } else {
    for (int64_t r = 0; r < rows.size(); ++r) move_tail(inputs[r], inner);
    const FloatWeight weight{reinterpret_cast<char*>(matrix), 4 * right.strides[3], inner};
    add_float_product<Floats<DType::kFloat32>>(results, inputs, rows.size(), weight, columns);
  }
  for (int64_t r = 0; r < rows.size(); ++r) write_run(results[r], c.output, first_row + r, columns);
}

inline void matmul(const program::Call& c) {
  constexpr int64_t kBand = 32;
  const int64_t batch = c.output.sizes[1], rows = c.output.sizes[2], columns = c.output.columns();
  const int64_t bands = ceil_div(rows, kBand);
  const int64_t threads = threads_for(batch * (rows + 4) * c.first.columns() * columns / 8);
  const int64_t parts =
      lesser(parts_to_balance(batch * bands, threads), ceil_div(columns, kRowPadding));
  for_each_task(batch * bands * parts, threads, [&](int64_t task) {
    multiply_part(c, task / parts / bands, piece(rows, 1, task / parts % bands, bands),
                  piece(columns, kRowPadding, task % parts, parts));
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
