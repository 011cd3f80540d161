// The gradients of a product's input and of its weight.
#pragma once

#include "cpu/decoding/matrix_product.h"
#include "cpu/decoding/product.h"
#include "cpu/long_sums.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// The rows of a slab, and the columns of `left` that are copied at once. Their stride is a
// constant, so that a tile's rows need no registers for their addresses.
constexpr int64_t kSlabRows = 16, kFactors = 256, kFactorStride = kFactors + kRowPadding;

// Some rows of `right` as floats, and where their elements lie in the matrix itself.
struct Slab {
  Rows floats;
  int64_t rows, columns;
  Matrix source;
};

// to (kRows, kVectors vectors) += left @ right. Meanwhile it fetches those rows from `ahead` on.
template <int kRows, int kVectors>
ATTNFAST_INLINE void add_slab_tile(Rows to, const float* left, Rows right, int64_t inner,
                                   const char* ahead, int64_t ahead_stride) {
  Vec sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) {
    sums[at / kVectors][at % kVectors] = load(to[at / kVectors] + at % kVectors * kLanes);
  }
  int64_t at = 0;
  do {
    for (int line = 0; line < kVectors * kLanes; line += 16) __builtin_prefetch(ahead + 4 * line);
    Vec row[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      Vec one = load(right[at] + v * kLanes);
      keep_in_register(one);
      row[v] = one;
    }
#pragma GCC unroll 16
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(left[r * kFactorStride + at]);
      for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(factor, row[v], sums[r][v]);
    }
    ahead += ahead_stride;
  } while (++at < inner);
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) {
    store(to[at / kVectors] + at % kVectors * kLanes, sums[at / kVectors][at % kVectors]);
  }
}

// to (kRows, the slab's columns) += left @ slab
template <int kRows>
__attribute__((noinline)) void add_slab(Rows to, const float* left, const Slab slab) {
  constexpr int kVectors = kRows <= kFloatRows ? kSummedVectors : 2;
  constexpr int64_t kColumnsAhead = 192;
  const int64_t element = size_of(slab.source.dtype), stride = slab.source.stride * element;
  const bool in_place = slab.source.data == reinterpret_cast<char*>(slab.floats.data);
  const auto add = [&](int64_t at, auto vectors) __attribute__((always_inline)) {
    // Beyond a row's end comes that row of the next slab. Of a copy, nothing else is left to fetch.
    const int64_t soon = at + (in_place ? kColumnsAhead : slab.columns);
    const int64_t wrap = soon >= slab.columns ? slab.rows * stride - slab.columns * element : 0;
    add_slab_tile<kRows, vectors>(to.from(0, at), left, slab.floats.from(0, at), slab.rows,
                                  slab.source.data + soon * element + wrap, stride);
  };
  int64_t at = 0;
  for (; at + kVectors * kLanes <= slab.columns; at += kVectors * kLanes) {
    add(at, std::integral_constant<int, kVectors>{});
  }
  for (; at < slab.columns; at += kLanes) add(at, std::integral_constant<int, 1>{});
}

// For few rows, which do not repay a copy of `right`. It streams past in the order of memory, a
// slab of its rows at a time, and each thread has its own rows of it.
inline void multiply_in_slabs(const MatrixProduct& p) {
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
    const Rows factors{scratch.take<float>(p.rows * kFactorStride), kFactorStride};
    const Rows copy = take_rows(kSlabRows, width - direct, scratch);
    const LongSums long_sums(sums.data, p.rows * sums.stride, own.size(), scratch);
    long_sums.start();
    for (int64_t at = 0; at < own.size(); at += kSlabRows) {
      const int64_t first = own.begin + at, count = lesser(kSlabRows, own.size() - at);
      const auto add = [&](Rows floats, Range columns) {
        Slab slab{floats, count, columns.size(), p.right};
        slab.source.data = (p.right[first] + columns.begin).data;
        for_each_row_tile<2 * kFloatRows>(p.rows, [&](int64_t r, auto size) {
          add_slab<size>(sums.from(r, columns.begin), factors[r] + at % kFactors, slab);
        });
      };
      for (int64_t r = 0; at % kFactors == 0 && r < p.rows; ++r) {
        load_row(p.left[r] + first, lesser(kFactors, own.size() - at), factors[r]);
      }
      long_sums.before_term(at);
      if (direct) add({reinterpret_cast<float*>(p.right[first].data), p.right.stride}, {0, direct});
      if (direct == width) continue;
      for (int64_t n = 0; n < count; ++n) {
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
  const int64_t most_streamed = multiplies_pairs(p, features) ? 6 : 32;
  p.rows <= most_streamed ? multiply_in_slabs(p) : multiply_in_blocks(p, features);
}

inline void linear_backward(const Call& c) {
  const Matrix gradient(c.grad_output, c.dtype), weight(c.weight, c.dtype);
  input_gradient({c.rows, c.outputs, c.inputs, gradient, weight, {c.grad_input, c.dtype}},
                 c.features);
}

// grad_output.T @ input
inline void weight_gradient(const Call& c) {
  const Matrix gradient(c.grad_output, c.dtype), input(c.input, c.dtype);
  const Matrix result(c.grad_weight, c.dtype);
  multiply_in_blocks({c.outputs, c.rows, c.inputs, gradient, input, result, {}, true}, c.features);
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
