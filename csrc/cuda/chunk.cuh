// What a forward block works on: up to 16 queries, and one chunk of keys at a time, whose scores
// stay in shared memory.
#pragma once

#include "cuda/forms.cuh"

namespace attnfast::cuda {

constexpr int kBlockQueries = 16;
constexpr int kGroup = 4;  // a thread takes this many queries, or keys, at once
constexpr int kChunkScores = 4096, kLongestChunk = kChunkScores / kGroup;
constexpr int kTileKeys = 64;  // divides every chunk
constexpr float kMasked = -__builtin_huge_valf();

struct ForwardPlan {
  int64_t query_blocks;  // in one batch row
  // The blocks that share some queries, and the keys (scoring) or value columns (summing) of each.
  int64_t parts, part_size;
  int query_groups;  // 1, 2 or 4
  int chunk_keys;
};

struct Block {
  int64_t b, first_query;
  int part, queries;
};

ATTNFAST_DEVICE Block locate(const Problem& p, const ForwardPlan& plan, int64_t index) {
  const int64_t row = index / plan.parts;
  const int64_t first_query = row % plan.query_blocks * kBlockQueries;
  return {row / plan.query_blocks, first_query, static_cast<int>(index % plan.parts),
          count_before(p.queries, first_query, kBlockQueries)};
}

struct alignas(16) ChunkScores {
  float at[kChunkScores];
};

struct LiveKeys {
  bool at[kLongestChunk];
};

struct Chunk {
  int64_t first_key;
  int keys, stride;

  // Rounded up to whole groups.
  ATTNFAST_DEVICE int padded_keys() const { return (keys + kGroup - 1) / kGroup * kGroup; }
  ATTNFAST_DEVICE float* scores(int query) const {
    return shared<ChunkScores>().at + query * stride;
  }
  // Keys that are not live, and their values, are never read.
  ATTNFAST_DEVICE bool& live(int key) const { return shared<LiveKeys>().at[key]; }
};

// A pack from each row of the group that starts at `key`, or zeros where that key is not live.
ATTNFAST_DEVICE void fetch_group(const Chunk& chunk, int key, Address first, int64_t stride,
                                 DType dtype, int count, PackBits (&bits)[kGroup]) {
  const Address step = stride * size_of(dtype);
  if (count == 0 || is_whole_and_aligned(first | step, count)) {
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      bits[c] = fetch_wide(first + c * step, dtype, chunk.live(key + c) && count != 0);
    }
  } else {
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      bits[c] = fetch_each(first + c * step, dtype, chunk.live(key + c) ? count : 0);
    }
  }
}

// The sum of x[lane % 4] over each four lanes, in 3 shuffles where four sums would take 8.
ATTNFAST_DEVICE float sum_each(const Four& x) {
  const auto keep = [](int bit, float if_clear, float if_set) {
    const bool set = lane_index() & bit;
    return (set ? if_set : if_clear) + __shfl_xor_sync(kAllLanes, set ? if_clear : if_set, bit);
  };
  const float even = keep(2, x[0], x[2]), odd = keep(2, x[1], x[3]);
  return keep(1, even, odd);
}

// The sum of x[lane % 4] over the warp.
ATTNFAST_DEVICE float warp_sum_each(const Four& x) {
  float sum = sum_each(x);
#pragma unroll
  for (int step = kGroup; step < kLanes; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  return sum;
}

// Whether some query of the block attends to the key.
ATTNFAST_DEVICE bool is_live(const Problem& p, const Block& block, int64_t key) {
  if (p.live && p.live.at<uint8_t>(block.b)[key] == 0) return false;
  if (!p.mask && !is_dot_product(p)) return true;
  bool wanted = false;
  for (int r = 0; r < block.queries; ++r) {
    const int64_t i = block.first_query + r;
    // The backward has no masks, but the weights tell.
    wanted |= p.mask ? *p.mask.at<uint8_t>(block.b, i, key) != 0
                     : p.weights.at<float>(block.b, i)[key] != 0.0f;
  }
  return wanted;
}

ATTNFAST_DEVICE float joined_score(const Chunk& chunk, int pieces, int query, int key) {
  const float* piece = chunk.scores(query) + key;
  float score = piece[0];
#pragma unroll 1
  for (int at = 1; at < pieces; ++at) score += piece[at * chunk.padded_keys()];
  return score;
}

struct ScoreSizes {
  float squares[kWarps], count[kWarps], vector_squares[kWarps];
};

// Whether the chunk's scores are too small to bear the error of the factored forms.
ATTNFAST_DEVICE bool scores_are_too_small(const Problem& p, const Block& block, const Chunk& chunk,
                                          int pieces) {
  float squares = 0.0f, count = 0.0f, vector_squares = 0.0f;
#pragma unroll 1
  for (int at = thread_index(); at < block.queries * chunk.keys; at += kThreads) {
    const int key = at % chunk.keys;
    if (!chunk.live(key)) continue;
    const float score = joined_score(chunk, pieces, at / chunk.keys, key);
    if (score == score) squares = fmaf(score, score, squares), count += 1.0f;
  }
#pragma unroll 1
  for (int64_t unit = thread_index(); unit < p.width; unit += kThreads) {
    const float w = p.score_vector.at<float>(block.b)[unit];
    vector_squares = fmaf(w, w, vector_squares);
  }
  ScoreSizes& sizes = shared<ScoreSizes>();
  const auto share = [](float (&by_warp)[kWarps], float own) {
    own = warp_sum(own);
    if (lane_index() == 0) by_warp[warp_index()] = own;
  };
  share(sizes.squares, squares), share(sizes.count, count),
      share(sizes.vector_squares, vector_squares);
  __syncthreads();
  return sum_of(sizes.squares) <
         sum_of(sizes.count) * sum_of(sizes.vector_squares) * (kSmallestScore * kSmallestScore);
}

// Scores a chunk with the whole block. A Scorer leaves each live key's score as the sum of some
// pieces, `padded_keys` apart, and returns how many.
template <typename Scorer>
ATTNFAST_DEVICE int score_chunk(const Problem& p, const Block& block, const Chunk& chunk) {
  const int whole_tiles = (chunk.keys + kTileKeys - 1) / kTileKeys * kTileKeys;
  for (int j = thread_index(); j < whole_tiles; j += kThreads) {
    chunk.live(j) = j < chunk.keys && is_live(p, block, chunk.first_key + j);
  }
  __syncthreads();
#pragma unroll 1
  for (bool factored = Scorer::kFactors && may_factor(p);; factored = false) {
    const int pieces = Scorer::score(p, block, chunk, factored);
    __syncthreads();
    if (!factored || !scores_are_too_small(p, block, chunk, pieces)) return pieces;
  }
}

ATTNFAST_DEVICE float masked_score(const Problem& p, const Block& block, const Chunk& chunk,
                                   int pieces, int query, int key) {
  if (!chunk.live(key)) return kMasked;
  if (p.mask && !*p.mask.at<uint8_t>(block.b, block.first_query + query, chunk.first_key + key)) {
    return kMasked;
  }
  return joined_score(chunk, pieces, query, key);
}

// Takes the scores that an earlier launch left in p.scores.
struct StoredScorer {
  static constexpr bool kFactors = false;

  static ATTNFAST_DEVICE int score(const Problem& p, const Block& block, const Chunk& chunk, bool) {
    // All the rows at once, so that their loads do not wait for each other.
    constexpr int kAtOnce = 8;
    const int count = block.queries * chunk.keys;
    for (int first = thread_index(); first < count; first += kAtOnce * kThreads) {
      float stored[kAtOnce];
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        const int at = min(first + step * kThreads, count - 1);
        const float* row = p.scores.at<float>(block.b, block.first_query + at / chunk.keys);
        stored[step] = row[chunk.first_key + at % chunk.keys];
      }
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        const int at = first + step * kThreads;
        if (at < count) chunk.scores(at / chunk.keys)[at % chunk.keys] = stored[step];
      }
    }
    return 1;
  }
};

}  // namespace attnfast::cuda
