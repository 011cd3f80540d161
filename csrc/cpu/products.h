// The two matrix products with the values. Unlike BLAS they skip keys, so padding costs nothing
// and its NaNs stay out, and they read any dtype in place.
#pragma once

#include "cpu/key_tile.h"
#include "cpu/partition.h"

namespace attnfast::cpu::ATTNFAST_ISA {

ATTNFAST_INLINE void view_values(const Problem& p, int64_t b, const int64_t* keys, Range columns,
                                 float* spare, TileRows& rows) {
  for (int c = 0; c < kTile; ++c) {
    rows[c] = view_row(row_of(p.value, p.dtype, b, keys[c]) + columns.begin, columns.size(),
                       spare + c * row_stride(columns.size()));
  }
}

template <int kQueries>
ATTNFAST_INLINE void add_weighted(const float* weights, int64_t weights_stride,
                                  const TileRows& values, int64_t width, float* sums,
                                  int64_t sums_stride) {
  Vec w[kQueries][kTile];
  for (int r = 0; r < kQueries; ++r) {
    for (int c = 0; c < kTile; ++c) w[r][c] = splat(weights[r * weights_stride + c]);
  }
#pragma GCC unroll 2
  for (int64_t d = 0; d < width; d += kLanes) {
    Vec sum[kQueries];
    for (int r = 0; r < kQueries; ++r) sum[r] = load(sums + r * sums_stride + d);
    for (int c = 0; c < kTile; ++c) {
      Vec v = load(values[c] + d);
      keep_in_register(v);
      for (int r = 0; r < kQueries; ++r) sum[r] = fma(w[r][c], v, sum[r]);
    }
    for (int r = 0; r < kQueries; ++r) store(sums + r * sums_stride + d, sum[r]);
  }
}

// context[block, columns] = weights @ value. weights[r * stride + s] belongs to the key
// keys.index[s], and is 0 in the rest of the last tile.
inline void weighted_sum(const Problem& p, Block block, const KeyList& keys, const float* weights,
                         int64_t stride, Range columns) {
  const int64_t queries = block.queries.size();
  // The sums stay in L1. A single step thus reads whole rows, in the order of memory.
  const int64_t chunk = lesser(padded(columns.size()), greater(128, padded(4096 / queries)));
  const int64_t sums_stride = row_stride(chunk);
  Scratch scratch;
  float* sums = scratch.take<float>(queries * sums_stride);
  float* spare = scratch.take<float>(kTile * sums_stride);
  float* zeros = scratch.take<float>(chunk);
  clear(zeros, chunk);
  for (int64_t first = columns.begin; first < columns.end; first += chunk) {
    const Range part{first, lesser(first + chunk, columns.end)};
    const int64_t width = padded(part.size());
    clear(sums, queries * sums_stride);
    for (int64_t s = 0; s < keys.count; s += kTile) {
      TileRows values;
      view_values(p, block.b, keys.index + s, part, spare, values);
      for (int64_t c = keys.count - s; c < kTile; ++c) values[c] = zeros;  // 0 * inf is not 0
      for (int c = 0; queries > 4 && c < kTile; ++c) {
        prefetch(row_of(p.value, p.dtype, block.b, keys.index[s + kTile + c]) + first, part.size());
      }
      int64_t r = 0;
      for (; r + 2 <= queries; r += 2) {
        add_weighted<2>(weights + r * stride + s, stride, values, width, sums + r * sums_stride,
                        sums_stride);
      }
      if (r < queries) {
        add_weighted<1>(weights + r * stride + s, stride, values, width, sums + r * sums_stride,
                        sums_stride);
      }
    }
    for (int64_t r = 0; r < queries; ++r) {
      store_row(sums + r * sums_stride, part.size(),
                row_of(p.context, p.dtype, block.b, block.queries.begin + r) + first);
    }
  }
}

template <int kQueries, typename Use>
ATTNFAST_INLINE void dot_tile(const float* rows, int64_t stride, int64_t first,
                              const TileRows& values, int64_t width, const Use& use) {
  Vec sums[kQueries][kTile] = {};
  for (int64_t d = 0; d < width; d += kLanes) {
    Vec g[kQueries];
    for (int r = 0; r < kQueries; ++r) g[r] = load(rows + (first + r) * stride + d);
    for (int c = 0; c < kTile; ++c) {
      Vec v = load(values[c] + d);
      keep_in_register(v);
      for (int r = 0; r < kQueries; ++r) sums[r][c] = fma(g[r], v, sums[r][c]);
    }
  }
  for (int r = 0; r < kQueries; ++r) use(first + r, sum_each(sums[r]));
}

// grad_scores[block, j] = grad_context[block] . value[j], for the keys j = index[s], s in `range`.
inline void dot_with_values(const Problem& p, Block block, const int64_t* index, Range range) {
  const int64_t queries = block.queries.size(), stride = row_stride(p.value_width);
  const int64_t width = padded(p.value_width);
  Scratch scratch;
  float* rows = scratch.take<float>(queries * stride);
  float* spare = scratch.take<float>(kTile * stride);
  for (int64_t r = 0; r < queries; ++r) {
    load_row(row_of(p.grad_context, p.dtype, block.b, block.queries.begin + r), p.value_width,
             rows + r * stride);
  }
  for (int64_t s = range.begin; s < range.end; s += kTile) {
    TileRows values;
    view_values(p, block.b, index + s, {0, p.value_width}, spare, values);
    const auto write = [&](int64_t r, Four dots) {
      float* to = p.grad_scores.at<float>(block.b, block.queries.begin + r);
      for (int c = 0; c < kTile; ++c) to[index[s + c]] = dots[c];
    };
    int64_t r = 0;
    for (; r + 3 <= queries; r += 3) dot_tile<3>(rows, stride, r, values, width, write);
    if (queries - r == 2) dot_tile<2>(rows, stride, r, values, width, write);
    if (queries - r == 1) dot_tile<1>(rows, stride, r, values, width, write);
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
