// From a chunk's scores to the context: a running softmax, and the weighted sum of the values.
#pragma once

#include "cuda/chunk.cuh"

namespace attnfast::cuda {

// One query's softmax over the chunks so far.
struct Running {
  float peak, total;
  float kept;  // the share of the earlier chunks in the total

  // A masked key gets 0 even in a row of NaN.
  ATTNFAST_DEVICE float relative(float score) const {
    return score == kMasked ? 0.0f : expf(score - peak);
  }
  ATTNFAST_DEVICE float weight(float score) const {
    return score == kMasked ? 0.0f : expf(score - peak) / total;
  }
  // A query without keys gets zeros.
  ATTNFAST_DEVICE float mean(float weighted) const {
    return total == 0.0f ? 0.0f : weighted / total;
  }
};

// Joins part(0) to part(count - 1) with a whole warp, all of whose lanes get the result.
template <typename Count, typename Part>
ATTNFAST_DEVICE Running softmax_of(Count count, const Part& part) {
  Running all{kMasked, 0.0f, 0.0f};
#pragma unroll 8
  for (Count at = lane_index(); at < count; at += kLanes) all.peak = fmaxf(all.peak, part(at).peak);
  all.peak = warp_peak(all.peak);
#pragma unroll 8
  for (Count at = lane_index(); at < count; at += kLanes) {
    const Running one = part(at);
    all.total = fmaf(all.relative(one.peak), one.total, all.total);
  }
  all.total = warp_sum(all.total);
  return all;
}

struct RunningRows {
  Running at[kBlockQueries];
};

ATTNFAST_DEVICE void store_weight(const Problem& p, int64_t b, int64_t i, int64_t j, float weight) {
  store_one(weight, address_of(p.weights, p.weights_dtype, b, i, j), p.weights_dtype);
}

// Turns the scores into what multiplies the values, a warp to a query. Weights are final only if
// there is one chunk; otherwise `store_scores` keeps the scores for `store_weights_from_scores`.
ATTNFAST_DEVICE void normalise(const Problem& p, const Block& block, const Chunk& chunk, int pieces,
                               bool store_scores) {
  const bool store_weights = p.weights && block.part == 0 && chunk.keys == p.keys;
  for (int r = warp_index(); r < block.queries; r += kWarps) {
    const int64_t i = block.first_query + r;
    float* row = chunk.scores(r);
    Running& running = shared<RunningRows>().at[r];
    const Running before = chunk.first_key == 0 ? Running{kMasked, 0.0f, 0.0f} : running;
    Running now = before;
#pragma unroll 1
    for (int j = lane_index(); j < chunk.padded_keys(); j += kLanes) {
      const float score = row[j] = masked_score(p, block, chunk, pieces, r, j);
      now.peak = fmaxf(now.peak, score);
      if (store_scores && j < chunk.keys)
        p.scores.at<float>(block.b, i)[chunk.first_key + j] = score;
    }
    now.peak = warp_peak(now.peak);
    float added = 0.0f;
    for (int j = lane_index(); j < chunk.keys; j += kLanes) added += now.relative(row[j]);
    const float earlier = before.total * now.relative(before.peak);
    now.total = earlier + warp_sum(added);
    now.kept = earlier == 0.0f ? 0.0f : earlier / now.total;
    __syncwarp();  // every lane has read `running`
    if (lane_index() == 0) running = now;
#pragma unroll 1
    for (int j = lane_index(); j < chunk.padded_keys(); j += kLanes) {
      float weight = now.weight(row[j]);
      if (j < chunk.keys) {
        if (store_weights) store_weight(p, block.b, i, j, weight);
        if (p.dropout) weight *= p.dropout.at<float>(block.b, i)[chunk.first_key + j];
      }
      row[j] = weight;
    }
  }
}

ATTNFAST_DEVICE void store_weights_from_scores(const Problem& p, const Block& block) {
  for (int r = 0; r < block.queries; ++r) {
    const int64_t i = block.first_query + r;
    const Running running = shared<RunningRows>().at[r];
#pragma unroll 1
    for (int64_t j = thread_index(); j < p.keys; j += kThreads) {
      store_weight(p, block.b, i, j, running.weight(p.scores.at<float>(block.b, i)[j]));
    }
  }
}

// Between chunks the context waits in the workspace, in float32: Dv is too wide for registers.
ATTNFAST_DEVICE void add_to_context(const Problem& p, const Block& block, const Chunk& chunk, int r,
                                    int64_t column, int columns, Pack sum) {
  const int64_t i = block.first_query + r;
  const Running running = shared<RunningRows>().at[r];
  if (chunk.first_key > 0) {
    const float* earlier = p.workspace.at<float>(block.b, i, column);
    const Four halves[] = {load_four(earlier), load_four(earlier + 4)};
#pragma unroll
    for (int u = 0; u < kPack; ++u) sum[u] = fmaf(halves[u / 4][u % 4], running.kept, sum[u]);
  }
  if (chunk.first_key + chunk.keys < p.keys) {
    return store_floats(sum, p.workspace.at<float>(block.b, i, column));
  }
  // A query without keys gets zeros, though another query's values may hold NaN.
  if (running.total == 0.0f) sum = {};
  store(sum, address_of(p.context, p.dtype, block.b, i, column), p.dtype, columns);
}

// A thread sums one pack of columns for four queries. Where the columns are too few for all
// threads, the lanes of a warp share out the keys as well.
ATTNFAST_DEVICE void weighted_sum(const Problem& p, const ForwardPlan& plan, const Block& block,
                                  const Chunk& chunk) {
  const int query = warp_index() % plan.query_groups * kGroup;
  if (query >= block.queries) return;
  const int64_t begin = block.part * plan.part_size;
  const int64_t end = lesser(begin + plan.part_size, p.value_width);
  const int warps = kWarps / plan.query_groups;
  int key_lanes = 1, column_lanes = kLanes;
  while (column_lanes > 1 && key_lanes * kGroup < chunk.keys &&
         end - begin <= warps * column_lanes / 2 * kPack) {
    key_lanes *= 2;
    column_lanes /= 2;
  }
  const int key_lane = lane_index() / column_lanes, warp_columns = column_lanes * kPack;

  for (int64_t first = begin + warp_index() / plan.query_groups * warp_columns; first < end;
       first += warps * warp_columns) {
    const int64_t column = first + lane_index() % column_lanes * kPack;
    const int columns = count_before(end, column, kPack);
    Pack sums[kGroup] = {};
#pragma unroll 1
    for (int j = key_lane * kGroup; j < chunk.keys && columns > 0; j += key_lanes * kGroup) {
      if (!(chunk.live(j) || chunk.live(j + 1) || chunk.live(j + 2) || chunk.live(j + 3))) continue;
      PackBits bits[kGroup];
      const Address from = address_of(p.value, p.dtype, block.b, chunk.first_key + j, column);
      fetch_group(chunk, j, from, p.value.stride[1], p.dtype, columns, bits);
      Four weights[kGroup];
#pragma unroll
      for (int r = 0; r < kGroup; ++r) {
        weights[r] = load_four(chunk.scores(min(query + r, block.queries - 1)) + j);
      }
#pragma unroll
      for (int c = 0; c < kGroup; ++c) {
        const Pack values = widen(bits[c], p.dtype);
#pragma unroll
        for (int r = 0; r < kGroup; ++r) {
#pragma unroll
          for (int u = 0; u < kPack; ++u) sums[r][u] = fmaf(weights[r][c], values[u], sums[r][u]);
        }
      }
    }
#pragma unroll 1
    for (int r = query; r < min(query + kGroup, block.queries); ++r) {
      Pack sum = sums[0];
      // Moving the rest up keeps them in registers, which an index would not.
#pragma unroll
      for (int next = 1; next < kGroup; ++next) sums[next - 1] = sums[next];
#pragma unroll 1
      for (int step = column_lanes; step < kLanes; step *= 2) {
#pragma unroll
        for (int u = 0; u < kPack; ++u) sum[u] += __shfl_xor_sync(kAllLanes, sum[u], step);
      }
      if (key_lane == 0 && columns > 0) add_to_context(p, block, chunk, r, column, columns, sum);
    }
  }
}

}  // namespace attnfast::cuda
