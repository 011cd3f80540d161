// The weighted sum for many queries, which repay a packed copy of the values.
#pragma once

#include "cpu/long_sums.h"
#include "cpu/pairs.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// A panel of values stays in L1, and its sums for kPanelQueries queries fill twelve registers.
constexpr int64_t kPanelWidth = 2 * kLanes, kPanelKeys = 4096 / kPanelWidth;
constexpr int kPanelQueries = 6;

template <int kQueries = kPanelQueries>
ATTNFAST_INLINE void add_panel(const float* weights, int64_t stride, int64_t queries,
                               const float* panel, int64_t keys, float* sums, int64_t sums_stride) {
  if constexpr (kQueries > 1) {
    if (queries < kQueries) {
      return add_panel<kQueries - 1>(weights, stride, queries, panel, keys, sums, sums_stride);
    }
  }
  Vec low[kQueries], high[kQueries];
  for (int r = 0; r < kQueries; ++r) {
    low[r] = load(sums + r * sums_stride);
    high[r] = load(sums + r * sums_stride + kLanes);
  }
  for (int64_t s = 0; s < keys; ++s, panel += kPanelWidth) {
    const Vec v0 = load(panel), v1 = load(panel + kLanes);
    for (int r = 0; r < kQueries; ++r) {
      const Vec w = splat(weights[r * stride + s]);
      low[r] = fma(w, v0, low[r]);
      high[r] = fma(w, v1, high[r]);
    }
  }
  for (int r = 0; r < kQueries; ++r) {
    store(sums + r * sums_stride, low[r]);
    store(sums + r * sums_stride + kLanes, high[r]);
  }
}

// As `weighted_sum`.
inline void sum_by_panels(const Problem& p, Block block, const KeyList& keys, const float* weights,
                          int64_t stride, Range columns) {
  constexpr int64_t kChunk = 128, kPanelSize = kPanelKeys * kPanelWidth + kRowPadding;
  const int64_t queries = block.queries.size(), sums_stride = row_stride(kChunk);
  Scratch scratch;
  float* sums = scratch.take<float>(queries * sums_stride);
  float* panels = scratch.take<float>(kChunk / kPanelWidth * kPanelSize);
  const LongSums long_sums(sums, queries * sums_stride, keys.count, scratch);
  static_assert(kLongestRun % kPanelKeys == 0);
  for (int64_t first = columns.begin; first < columns.end; first += kChunk) {
    const int64_t width = lesser(kChunk, columns.end - first);
    long_sums.start();
    for (int64_t start = 0; start < keys.count; start += kPanelKeys) {
      const int64_t count = lesser(kPanelKeys, keys.count - start);
      long_sums.before_term(start);
      for (int64_t s = 0; s < count; ++s) {
        const int64_t* key = keys.index + start + s;
        prefetch(row_of(p.value, p.dtype, block.b, key[kTile]) + first, width);
        const auto pack = [=](uint64_t d, Vec v) {
          store(panels + d / kPanelWidth * kPanelSize + s * kPanelWidth + d % kPanelWidth, v);
        };
        read_row(row_of(p.value, p.dtype, block.b, *key) + first, width, pack);
        if (padded(width) % kPanelWidth != 0) pack(padded(width), Vec{});
      }
      for (int64_t d = 0; d < width; d += kPanelWidth) {
        for (int64_t r = 0; r < queries; r += kPanelQueries) {
          add_panel(weights + r * stride + start, stride, queries - r,
                    panels + d / kPanelWidth * kPanelSize, count, sums + r * sums_stride + d,
                    sums_stride);
        }
      }
    }
    long_sums.finish();
    for (int64_t r = 0; r < queries; ++r) {
      store_row(sums + r * sums_stride, width,
                row_of(p.context, p.dtype, block.b, block.queries.begin + r) + first);
    }
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
