// Scores for a step or a few beams, where reading the keys is the cost.
//
// Lanes run along H. A warp loads a slab of four keys straight into registers, and all queries
// pass by it. When keys are few, warps share out the slabs as well, and then the queries.
#pragma once

#include "cuda/chunk.cuh"

namespace attnfast::cuda {

constexpr int kStepSlab = kLanes * kPack;
constexpr int kFewestQueries = 4;  // that repay a warp for loading the keys again

template <typename Form>
ATTNFAST_DEVICE Four add_each(Form form, float start, const Pack& query, const Pack (&keys)[kGroup],
                              const Pack& vector) {
  Four sums;
#pragma unroll
  for (int c = 0; c < kGroup; ++c) sums[c] = form.add(start, query, keys[c], vector);
  return sums;
}

// One warp's work on one slab of one group of keys.
struct StepSlab {
  const Problem& p;
  const Block& block;
  const Chunk& chunk;
  int key;       // the group's first, in the chunk
  int column;    // where its sums go
  bool adds;     // to an earlier slab's sums
  int64_t unit;  // this lane's first
  int units;     // this lane's count
  int first_query, end_query;

  ATTNFAST_DEVICE void run(bool factored) const {
    const unsigned all = (1u << end_query) - (1u << first_query);
    score_directly(factored ? score_factored() : all);
  }

  ATTNFAST_DEVICE PackBits fetch_query(int r) const {
    return fetch(address_of(p.query, p.dtype, block.b, block.first_query + r, unit), p.dtype,
                 r < end_query ? units : 0);
  }

  ATTNFAST_DEVICE void load(Pack (&keys)[kGroup], Pack& vector) const {
    PackBits bits[kGroup];
    const Address first = address_of(p.key, p.dtype, block.b, chunk.first_key + key, unit);
    fetch_group(chunk, key, first, p.key.stride[1], p.dtype, units, bits);
    const Address vector_start = address_of(p.score_vector, DType::kFloat32, block.b, 0, unit);
    vector =
        widen(fetch(vector_start, DType::kFloat32, p.score_vector ? units : 0), DType::kFloat32);
#pragma unroll
    for (int c = 0; c < kGroup; ++c) keys[c] = widen(bits[c], p.dtype);
  }

  // The same lane adds to a score at every slab, so this needs no barrier.
  ATTNFAST_DEVICE void emit(int r, const Four& sums, float scale) const {
    const float sum = warp_sum_each(sums) * scale;
    if (lane_index() >= kGroup) return;
    float& score = chunk.scores(r)[column + lane_index()];
    score = adds ? score + sum : sum;
  }

  // Returns a bit for each query that the range guard turned away.
  ATTNFAST_DEVICE unsigned score_factored() const {
    Pack keys[kGroup], vector;
    PackBits next = fetch_query(first_query);
    load(keys, vector);
    Magnitude of_keys = range_check_of_vector(vector);
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      of_keys = largest_of(keys[c], of_keys);
      keys[c] = exp_of_twice(keys[c]);
    }
    const float start = centre(vector);
    unsigned refused = 0;
#pragma unroll 1
    for (int r = first_query; r < end_query; ++r) {
      Pack query = widen(next, p.dtype);
      next = fetch_query(r + 1);
      const Magnitude largest = warp_max(largest_of(query, of_keys));
      if (!can_factor(largest)) {
        refused |= 1u << r;
        continue;
      }
      query = exp_of_twice(query);
      const Four sums = can_share_division(largest)
                            ? add_each(PairedTanh{}, start, query, keys, vector)
                            : add_each(UnpairedTanh{}, start, query, keys, vector);
      emit(r, sums, -2.0f);
    }
    return refused;
  }

  ATTNFAST_DEVICE void score_directly(unsigned wanted) const {
    int r = first_query;
#pragma unroll 1
    while (wanted >> r != 0) {
      // Registers cannot hold the keys both with and without a bias, so then the cache does.
      const int end = p.key_bias ? r + 1 : end_query;
      Pack keys[kGroup], vector;
      load(keys, vector);
      if (p.key_bias) add_bias(r, keys);
#pragma unroll 1
      for (; r < end; ++r) {
        if ((wanted >> r & 1) == 0) continue;
        const Pack query = widen(fetch_query(r), p.dtype);
        Four sums;
        with_plain_form(p, [&](auto form) { sums = add_each(form, 0.0f, query, keys, vector); });
        emit(r, sums, 1.0f);
      }
    }
  }

  ATTNFAST_DEVICE void add_bias(int r, Pack (&keys)[kGroup]) const {
    PackBits bits[kGroup];
    const Address first = address_of(p.key_bias, p.dtype, block.b, block.first_query + r,
                                     chunk.first_key + key, unit);
    fetch_group(chunk, key, first, p.key_bias.stride[2], p.dtype, units, bits);
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      const Pack bias = widen(bits[c], p.dtype);
#pragma unroll
      for (int u = 0; u < kPack; ++u) keys[c][u] += bias[u];
    }
  }
};

struct StepScorer {
  static constexpr bool kFactors = true;

  static ATTNFAST_DEVICE int score(const Problem& p, const Block& block, const Chunk& chunk,
                                   bool factored) {
    const int groups = chunk.padded_keys() / kGroup;
    const int pieces = count_before(ceil_div(p.width, kStepSlab), 0, max(1, kWarps / groups));
    const int tasks = groups * pieces;
    const int shares = max(1, min(kWarps / tasks, block.queries / kFewestQueries));
    for (int at = warp_index(); at < tasks * shares; at += kWarps) {
      const int task = at % tasks, share = at / tasks;
      const int key = task % groups * kGroup, piece = task / groups;
      const int begin = block.queries * share / shares, end = block.queries * (share + 1) / shares;
      if (!__any_sync(kAllLanes, chunk.live(key + lane_index() % kGroup))) continue;
      const int first = piece * kStepSlab;
      for (int64_t slab = first; slab < p.width; slab += pieces * kStepSlab) {
        const int64_t unit = slab + lane_index() * kPack;
        const int units = count_before(p.width, unit, kPack);
        StepSlab{p, block, chunk, key, task * kGroup, slab != first, unit, units, begin, end}.run(
            factored);
      }
    }
    return pieces;
  }
};

}  // namespace attnfast::cuda
