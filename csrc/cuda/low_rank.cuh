// The key term features @ projection^T. A lane has one unit of its warp's 8 keys, in registers.
#pragma once

#include "cuda/chunk.cuh"

namespace attnfast::cuda {

constexpr int kWarpKeys = kPack;

// One unit of 8 keys in a row, plus their term for query i. A key whose bit in `wanted` is clear is
// not read, and gives 0.
ATTNFAST_DEVICE Pack keys_with_term(const Problem& p, int64_t b, int64_t i, int64_t first_key,
                                    int64_t unit, unsigned wanted) {
  const int64_t size = size_of(p.dtype);
  if (unit >= p.width) wanted = 0;
  const auto element = [&](Address first, int64_t stride, int c) {
    return widen(wanted >> c & 1 ? fetch_one(first + c * stride * size, p.dtype) : 0, p.dtype);
  };
  Pack sums;
  const Address key = address_of(p.key, p.dtype, b, first_key, unit);
#pragma unroll
  for (int c = 0; c < kWarpKeys; ++c) sums[c] = element(key, p.key.stride[1], c);
  if (wanted == 0) return sums;

  // All lanes read the same features, which costs one transaction.
  Address features = address_of(p.key_features, p.dtype, b, i, first_key, 0);
  Address projection = address_of(p.key_projection, p.dtype, unit, 0, 0);
  const int64_t stride = p.key_features.stride[2];
#pragma unroll 1
  for (int64_t pack = 0; pack < p.features / kPack; ++pack) {
    const Pack factors = widen(fetch(projection, p.dtype, kPack), p.dtype);
#pragma unroll
    for (int c = 0; c < kWarpKeys; ++c) {
      const int count = wanted >> c & 1 ? kPack : 0;
      const Pack x = widen(fetch(features + c * stride * size, p.dtype, count), p.dtype);
#pragma unroll
      for (int f = 0; f < kPack; ++f) sums[c] = fmaf(x[f], factors[f], sums[c]);
    }
    features += kPack * size, projection += kPack * size;
  }
#pragma unroll 1
  for (int f = 0; f < p.features % kPack; ++f) {
    const float factor = widen(fetch_one(projection + f * size, p.dtype), p.dtype);
#pragma unroll
    for (int c = 0; c < kWarpKeys; ++c) {
      sums[c] = fmaf(element(features + f * size, stride, c), factor, sums[c]);
    }
  }
  return sums;
}

// One unit of a query and of the score vector, or zeros past the width.
struct Unit {
  float query, vector;
};

ATTNFAST_DEVICE Unit load_unit(const Problem& p, int64_t b, int64_t i, int64_t unit) {
  if (unit >= p.width) return {};
  return {widen(fetch_one(address_of(p.query, p.dtype, b, i, unit), p.dtype), p.dtype),
          p.score_vector.at<float>(b)[unit]};
}

// A warp takes one query and 8 keys through all the units.
struct LowRankScorer {
  static constexpr bool kFactors = false;

  static ATTNFAST_DEVICE int score(const Problem& p, const Block& block, const Chunk& chunk, bool) {
    const int groups = (chunk.keys + kWarpKeys - 1) / kWarpKeys;
#pragma unroll 1
    for (int task = warp_index(); task < groups * block.queries; task += kWarps) {
      const int key = task % groups * kWarpKeys, r = task / groups;
      unsigned wanted = 0;
#pragma unroll
      for (int c = 0; c < kWarpKeys; ++c) wanted |= unsigned{chunk.live(key + c)} << c;
      if (wanted == 0) continue;
      Four sums[2] = {};
#pragma unroll 1
      for (int64_t unit = lane_index(); unit < p.width; unit += kLanes) {
        const int64_t i = block.first_query + r;
        const Unit own = load_unit(p, block.b, i, unit);
        const Pack keys = keys_with_term(p, block.b, i, chunk.first_key + key, unit, wanted);
        with_direct_form(p, [&](auto form) {
#pragma unroll
          for (int c = 0; c < kWarpKeys; ++c) {
            float& sum = sums[c / kGroup][c % kGroup];
            sum = form.add_term(sum, own.query, keys[c], own.vector);
          }
        });
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = warp_sum_each(sums[half]);
        if (lane_index() < kGroup) chunk.scores(r)[key + half * kGroup + lane_index()] = sum;
      }
    }
    return 1;
  }
};

}  // namespace attnfast::cuda
