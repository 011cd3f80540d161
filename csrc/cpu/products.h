// Weighted sums of rows, and dot products with them. Unlike BLAS they skip keys, so padding costs
// nothing and its NaNs stay out, and they read any dtype in place.
#pragma once

#include "cpu/long_sums.h"
#include "cpu/pairs.h"
#include "cpu/panels.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// The tile as padded floats: itself if it is that already, else a copy in `spare`.
ATTNFAST_INLINE Tile as_floats(const Tile& tile, int64_t count, float* spare) {
  Tile floats{{}, DType::kFloat32};
  for (int c = 0; c < kTile; ++c) {
    floats.rows[c] = view_row(tile[c], count, spare + c * row_stride(count));
  }
  return floats;
}

template <int kQueries, DType kType = DType::kFloat32, typename Next>
ATTNFAST_INLINE void add_weighted(const float* weights, int64_t weights_stride, const Tile values,
                                  int64_t width, float* sums, int64_t sums_stride,
                                  const Next next) {
  Vec w[kQueries][kTile];
  for (int r = 0; r < kQueries; ++r) {
    for (int c = 0; c < kTile; ++c) w[r][c] = splat(weights[r * weights_stride + c]);
  }
  for (int64_t line = 0; line < width; line += kRowPadding) {
    next.fetch(line);
    for (int64_t lane = 0; lane < kRowPadding; lane += kLanes) {
      const int64_t d = line + lane;
      Vec sum[kQueries];
      for (int r = 0; r < kQueries; ++r) sum[r] = load(sums + r * sums_stride + d);
      for (int c = 0; c < kTile; ++c) {
        Vec v = values.read<kType>(c, d);
        keep_in_register(v);
        for (int r = 0; r < kQueries; ++r) sum[r] = fma(w[r][c], v, sum[r]);
      }
      for (int r = 0; r < kQueries; ++r) store(sums + r * sums_stride + d, sum[r]);
    }
  }
}

// The sums of up to kVectors vectors of columns, in registers. Only the last may be a part of one.
template <DType kType, int kVectors>
ATTNFAST_INLINE void sum_columns(const char* values, int64_t spacing, const KeyList& keys,
                                 const float* weights, int64_t width, float* to) {
  if constexpr (kVectors > 1) {
    if (width <= (kVectors - 1) * kLanes) {
      return sum_columns<kType, kVectors - 1>(values, spacing, keys, weights, width, to);
    }
  }
  const int64_t size = kLanes * size_of(kType), rest = width - (kVectors - 1) * kLanes;
  Vec sums[kVectors] = {};
  for (int64_t s = 0; s < keys.count; ++s) {
    const char* row = values + keys.index[s] * spacing;
    const Vec w = splat(weights[s]);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors - 1; ++v) sums[v] = fma(w, read<kType>(row + v * size), sums[v]);
    const char* last = row + (kVectors - 1) * size;
    const Vec x = rest == kLanes ? read<kType>(last) : read_part<kType>(last, rest);
    sums[kVectors - 1] = fma(w, x, sums[kVectors - 1]);
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, sums[v]);
}

// Wider rows take several passes, and hardware reads ahead in only so many rows at once.
constexpr int64_t kSummedInRegisters = 8 * kLanes, kFewKeys = 16;

// For few or short rows, where moving the sums through memory would take longer than adding to
// them.
template <DType kType>
inline void sum_in_registers(const Problem& p, Block block, const KeyList& keys,
                             const float* weights, int64_t stride, Range columns) {
  const int64_t spacing = p.value.stride[1] * size_of(kType);
  for (int64_t first = columns.begin; first < columns.end; first += kSummedInRegisters) {
    const char* values = (row_of(p.value, kType, block.b) + first).data;
    const int64_t width = lesser(kSummedInRegisters, columns.end - first);
    for (int64_t r = 0; r < block.queries.size(); ++r) {
      float sums[kSummedInRegisters];
      sum_columns<kType, 8>(values, spacing, keys, weights + r * stride, width, sums);
      store_row(sums, width, row_of(p.context, kType, block.b, block.queries.begin + r) + first);
    }
  }
}

// For a few queries: the values stream past, in the order of memory.
inline void sum_by_tiles(const Problem& p, Block block, const KeyList& keys, const float* weights,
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
  const LongSums long_sums(sums, queries * sums_stride, keys.count, scratch);
  for (int64_t first = columns.begin; first < columns.end; first += chunk) {
    const Range part{first, lesser(first + chunk, columns.end)};
    const int64_t width = padded(part.size());
    long_sums.start();
    for (int64_t s = 0; s < keys.count; s += kTile) {
      long_sums.before_term(s);
      Tile values = tile_of(p.value, p.dtype, block.b, keys.index + s, first);
      const Tile next = tile_of(p.value, p.dtype, block.b, keys.index + s + kTile, first);
      // A single step reads each value once, so a converted copy would not pay.
      if (queries > 1 || width != part.size()) values = as_floats(values, part.size(), spare);
      for (int64_t c = keys.count - s; c < kTile; ++c) values.rows[c] = zeros;  // 0 * inf is NaN
      int64_t r = 2 - queries % 2;
      if (r == 2) {
        add_weighted<2>(weights + s, stride, values, width, sums, sums_stride, next);
      } else if (values.dtype == DType::kFloat32) {
        add_weighted<1>(weights + s, stride, values, width, sums, sums_stride, next);
      } else if (values.dtype == DType::kFloat16) {
        add_weighted<1, DType::kFloat16>(weights + s, stride, values, width, sums, 0, next);
      } else {
        add_weighted<1, DType::kBFloat16>(weights + s, stride, values, width, sums, 0, next);
      }
      for (; r < queries; r += 2) {
        add_weighted<2>(weights + r * stride + s, stride, values, width, sums + r * sums_stride,
                        sums_stride, NothingAhead{});
      }
    }
    long_sums.finish();
    for (int64_t r = 0; r < queries; ++r) {
      store_row(sums + r * sums_stride, part.size(),
                row_of(p.context, p.dtype, block.b, block.queries.begin + r) + first);
    }
  }
}

// context[block, columns] = weights @ value. weights[r * stride + s] belongs to the key
// keys.index[s], and is 0 in the rest of the last tile.
inline void weighted_sum(const Problem& p, Block block, const KeyList& keys, const float* weights,
                         int64_t stride, Range columns) {
  const int64_t queries = block.queries.size();
  auto run = queries < 3 * kPanelQueries ? sum_by_tiles : sum_by_panels;
  // All three add the keys in their order, so they give the same bits.
  const bool is_short = columns.size() <= kSummedInRegisters && keys.count <= kLongestRun;
  if (keys.count <= kTile || (queries <= 2 && (is_short || keys.count <= kFewKeys))) {
    run = p.dtype == DType::kFloat32   ? sum_in_registers<DType::kFloat32>
          : p.dtype == DType::kFloat16 ? sum_in_registers<DType::kFloat16>
                                       : sum_in_registers<DType::kBFloat16>;
  }
  // A single query reads whole vectors in place, so the last few columns go on their own.
  const int64_t end = columns.end - columns.size() % kRowPadding;
  if (run == sum_by_tiles && queries == 1 && keys.count <= kLongestRun && end < columns.end) {
    run(p, block, keys, weights, stride, {columns.begin, end});
    return weighted_sum(p, block, keys, weights, stride, {end, columns.end});
  }
  run(p, block, keys, weights, stride, columns);
}

template <int kQueries, typename Next, typename Use>
ATTNFAST_INLINE void dot_tile(const float* rows, int64_t stride, int64_t first, const Tile values,
                              int64_t width, const Next next, const Use& use) {
  Vec sums[kQueries][kTile] = {};
  for (int64_t d = 0; d < width; d += kLanes) {
    if (d % kRowPadding == 0) next.fetch(d);
    Vec g[kQueries];
    for (int r = 0; r < kQueries; ++r) g[r] = load(rows + (first + r) * stride + d);
    for (int c = 0; c < kTile; ++c) {
      Vec v = values.read<DType::kFloat32>(c, d);
      keep_in_register(v);
      for (int r = 0; r < kQueries; ++r) sums[r][c] = fma(g[r], v, sums[r][c]);
    }
  }
  for (int r = 0; r < kQueries; ++r) use(first + r, sum_each(sums[r]));
}

// Calls use(r, the dot products of row r with the tile's four rows), for r below count.
template <typename Next, typename Use>
ATTNFAST_INLINE void dot_rows_with_tile(const float* rows, int64_t stride, int64_t count,
                                        const Tile tile, int64_t width, const Next next,
                                        const Use& use) {
  int64_t r = (count - 1) % 3 + 1;
  if (r == 1) dot_tile<1>(rows, stride, 0, tile, width, next, use);
  if (r == 2) dot_tile<2>(rows, stride, 0, tile, width, next, use);
  if (r == 3) dot_tile<3>(rows, stride, 0, tile, width, next, use);
  for (; r < count; r += 3) dot_tile<3>(rows, stride, r, tile, width, NothingAhead{}, use);
}

// A single row's dot products with the tile's four, which are read in place. They have any length.
template <DType kType>
ATTNFAST_INLINE Four dot_row_with_tile(const float* row, const Tile tile, int64_t width,
                                       const Tile next) {
  Vec sums[kTile] = {};
  int64_t d = 0;
  for (; d + kLanes <= width; d += kLanes) {
    if (d % kRowPadding == 0) next.fetch(d);
    const Vec x = load(row + d);
    for (int c = 0; c < kTile; ++c) sums[c] = fma(x, tile.read<kType>(c, d), sums[c]);
  }
  for (int c = 0; d < width && c < kTile; ++c) {
    sums[c] = fma(load(row + d), tile.read_part<kType>(c, d, width - d), sums[c]);
  }
  return sum_each(sums);
}

// Calls use(r, s, four dot products): of the block's row r of `left`, with the rows index[s] to
// index[s + 3] of `right`. s runs through `range`.
template <typename Use>
ATTNFAST_INLINE void dot_products(const Operand& left, const Operand& right, DType dtype,
                                  int64_t width, Block block, const int64_t* index, Range range,
                                  const Use& use) {
  const int64_t queries = block.queries.size(), stride = row_stride(width);
  Scratch scratch;
  float* rows = scratch.take<float>(queries * stride);
  float* spare = scratch.take<float>(kTile * stride);
  for (int64_t r = 0; r < queries; ++r) {
    load_row(row_of(left, dtype, block.b, block.queries.begin + r), width, rows + r * stride);
  }
  for (int64_t s = range.begin; s < range.end; s += kTile) {
    const Tile tile = tile_of(right, dtype, block.b, index + s, 0);
    const Tile next = tile_of(right, dtype, block.b, index + s + kTile, 0);
    if (queries > 1) {
      dot_rows_with_tile(rows, stride, queries, as_floats(tile, width, spare), padded(width), next,
                         [&](int64_t r, Four dots) { use(r, s, dots); });
    } else if (dtype == DType::kFloat32) {
      use(0, s, dot_row_with_tile<DType::kFloat32>(rows, tile, width, next));
    } else if (dtype == DType::kFloat16) {
      use(0, s, dot_row_with_tile<DType::kFloat16>(rows, tile, width, next));
    } else {
      use(0, s, dot_row_with_tile<DType::kBFloat16>(rows, tile, width, next));
    }
  }
}

// grad_scores[block, j] = grad_context[block] . value[j], for the keys j = index[s], s in `range`.
inline void dot_with_values(const Problem& p, Block block, const int64_t* index, Range range) {
  dot_products(p.grad_context, p.value, p.dtype, p.value_width, block, index, range,
               [&](int64_t r, int64_t s, Four dots) {
                 float* to = p.grad_scores.at<float>(block.b, block.queries.begin + r);
                 for (int c = 0; c < kTile; ++c) to[index[s + c]] = dots[c];
               });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
