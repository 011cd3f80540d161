// A product of small float matrices that are in cache already.
#pragma once

#include "cpu/rows.h"
#include "cpu/runtime.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// Rows of whole vectors.
struct Rows {
  float* data;
  int64_t stride;

  ATTNFAST_INLINE float* operator[](int64_t row) const { return data + row * stride; }
  ATTNFAST_INLINE Rows from(int64_t row, int64_t column = 0) const {
    return {(*this)[row] + column, stride};
  }
};

inline Rows take_rows(int64_t rows, int64_t columns, Scratch& scratch) {
  return {scratch.take<float>(rows * row_stride(columns)), row_stride(columns)};
}

inline Rows take_zeros(int64_t rows, int64_t columns, Scratch& scratch) {
  const Rows taken = take_rows(rows, columns, scratch);
  clear(taken.data, rows * taken.stride);
  return taken;
}

// Read one number at a time, so it may be transposed, or have rows that overlap.
struct Numbers {
  const float* data;
  int64_t row_stride, column_stride;

  ATTNFAST_INLINE Numbers from(int64_t row) const {
    return {data + row * row_stride, row_stride, column_stride};
  }
  ATTNFAST_INLINE Numbers transposed() const { return {data, column_stride, row_stride}; }
};

ATTNFAST_INLINE Numbers numbers_of(Rows rows) { return {rows.data, rows.stride, 1}; }

template <int kRows, int kVectors>
ATTNFAST_INLINE void add_block(Rows to, Numbers left, Rows right, int64_t inner, ReadAhead& ahead) {
  Vec sums[kRows][kVectors];
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) sums[r][v] = load(to[r] + v * kLanes);
  }
  for (int64_t at = 0; at < inner; ++at) {
    ahead.fetch_line();
    Vec row[kVectors];
    for (int v = 0; v < kVectors; ++v) row[v] = load(right[at] + v * kLanes);
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(left.data[r * left.row_stride + at * left.column_stride]);
      for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(factor, row[v], sums[r][v]);
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) store(to[r] + v * kLanes, sums[r][v]);
  }
}

// to (rows, columns) += left (rows, inner) @ right (inner, columns), where columns is padded.
// The sums of a block fill half the registers: AVX-512 has 32, and the other x86 sets have 16.
template <int kVectors = (kLanes == 16 ? 4 : 2)>
inline ReadAhead add_product(Rows to, Numbers left, Rows right, int64_t rows, int64_t inner,
                             int64_t columns, ReadAhead ahead = {}) {
  constexpr int kRows = kLanes == 16 && kVectors < 4 ? 2 * kTile : kTile;
  int64_t column = 0;
  for (; column + kVectors * kLanes <= columns; column += kVectors * kLanes) {
    const Rows part = right.from(0, column);
    int64_t r = 0;
    for (; r + kRows <= rows; r += kRows) {
      add_block<kRows, kVectors>(to.from(r, column), left.from(r), part, inner, ahead);
    }
    for (; kRows > kTile && r + kTile <= rows; r += kTile) {
      add_block<kTile, kVectors>(to.from(r, column), left.from(r), part, inner, ahead);
    }
    for (; r < rows; ++r)
      add_block<1, kVectors>(to.from(r, column), left.from(r), part, inner, ahead);
  }
  if constexpr (kVectors * kLanes > kRowPadding) {
    if (column < columns) {
      return add_product<kVectors / 2>(to.from(0, column), left, right.from(0, column), rows, inner,
                                       columns - column, ahead);
    }
  }
  return ahead;
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
