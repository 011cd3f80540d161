// From the gradient of the scores to all others, where the keys have a low-rank term.
//
// A feature's gradient sums over all H units, so a block takes a run of one row's keys at their
// full width: 64 keys and 32 units at a time. The gradient of their sums goes to shared memory,
// where the two products with it find it. Every sum has one owner and a fixed order: there are no
// atomics.
#include "cuda/low_rank.cuh"

namespace attnfast::cuda {

// The workspace is (B, parts, n + 1 + F, H): each part's share of grad_query, of grad_score_vector
// and of the transposed grad_key_projection.
struct LowRankPlan {
  int64_t parts, part_keys;
  float* feature_sums;  // (blocks, F, kTileKeys): a tile's, from one slab of units to the next
};

struct StagedInputs {
  float at[kTileKeys][kLanes + 1];  // padded, so that a column lies in different banks too
  float vector_sums[kWarps][kLanes];
};

class LowRankThread {
 public:
  ATTNFAST_DEVICE LowRankThread(const Problem& p, const LowRankPlan& plan, int64_t block)
      : p_(p), plan_(plan), block_(block), b_(block / plan.parts) {}

  ATTNFAST_DEVICE void run() {
    for (int64_t row = warp_index(); row < p_.queries + 1 + p_.features; row += kWarps) {
      for (int64_t unit = lane_index(); unit < p_.width; unit += kLanes) share(row, unit) = 0.0f;
    }
    const int64_t begin = block_ % plan_.parts * plan_.part_keys;
    const int64_t end = lesser(begin + plan_.part_keys, p_.keys);
    for (i_ = 0; i_ < p_.queries; ++i_) {
      for (tile_ = begin; tile_ < end; tile_ += kTileKeys) run_tile();
    }
  }

 private:
  ATTNFAST_DEVICE float& share(int64_t row, int64_t unit) const {
    return *p_.workspace.at<float>(block_, row, unit);
  }

  ATTNFAST_DEVICE float gradient_of(int key) const {
    return tile_ + key < p_.keys ? __ldg(p_.grad_scores.at<float>(b_, i_) + tile_ + key) : 0.0f;
  }

  ATTNFAST_DEVICE void run_tile() const {
    // Every warp finds the same, so all or none reach the barriers.
    const int lane = lane_index();
    if (!__any_sync(kAllLanes, gradient_of(lane) != 0.0f || gradient_of(kLanes + lane) != 0.0f)) {
      return add_to_features(0, 0, true);
    }
#pragma unroll 1
    for (int64_t slab = 0; slab < p_.width; slab += kLanes) {
      float vector_sum;
      const Pack grad_inputs = derive(slab + lane, vector_sum);
      __syncthreads();  // the last slab has been read
      StagedInputs& staged = shared<StagedInputs>();
#pragma unroll
      for (int c = 0; c < kWarpKeys; ++c)
        staged.at[warp_index() * kWarpKeys + c][lane] = grad_inputs[c];
      staged.vector_sums[warp_index()][lane] = vector_sum;
      __syncthreads();
      if (slab + lane < p_.width) add_to_shares(slab + lane);
      add_to_features(slab, count_before(p_.width, slab, kLanes), slab + kLanes >= p_.width);
    }
  }

  // The gradient of query + key + term, for one unit of the warp's keys.
  ATTNFAST_DEVICE Pack derive(int64_t unit, float& vector_sum) const {
    const int first = warp_index() * kWarpKeys;
    Pack gradients, grad_inputs;
    unsigned wanted = 0;
#pragma unroll
    for (int c = 0; c < kWarpKeys; ++c) {
      gradients[c] = gradient_of(first + c);
      wanted |= unsigned{gradients[c] != 0.0f} << c;
    }
    const Unit own = load_unit(p_, b_, i_, unit);
    const Pack keys = keys_with_term(p_, b_, i_, tile_ + first, unit, wanted);
    vector_sum = 0.0f;
    with_direct_form(p_, [&](auto form) {
#pragma unroll
      for (int c = 0; c < kWarpKeys; ++c) {
        const float x = gradients[c] == 0.0f ? 0.0f : own.query + keys[c], value = form.value(x);
        grad_inputs[c] = form.chain_rule(gradients[c], x, value) * own.vector;
        vector_sum = fmaf(gradients[c], value, vector_sum);
      }
    });
    if (!p_.key_sums || unit >= p_.width) return grad_inputs;
#pragma unroll
    for (int c = 0; c < kWarpKeys; ++c) {
      if (wanted >> c & 1) *p_.key_sums.at<float>(b_, tile_ + first + c, unit) += grad_inputs[c];
    }
    return grad_inputs;
  }

  // Sums over the tile's keys. A warp takes a pack of features; the last two also take the query
  // and the score vector, since few features leave them idle.
  ATTNFAST_DEVICE void add_to_shares(int64_t unit) const {
    const StagedInputs& staged = shared<StagedInputs>();
    const int lane = lane_index();
    float total = 0.0f;
    if (warp_index() == kWarps - 1) {
      for (int key = 0; key < kTileKeys; ++key) total += staged.at[key][lane];
      share(i_, unit) += total;
    } else if (warp_index() == kWarps - 2) {
      for (int warp = 0; warp < kWarps; ++warp) total += staged.vector_sums[warp][lane];
      share(p_.queries, unit) += total;
    }
#pragma unroll 1
    for (int64_t first = warp_index() * kPack; first < p_.features; first += kWarps * kPack) {
      const int count = count_before(p_.features, first, kPack);
      Pack sums{};
#pragma unroll 2
      for (int key = 0; key < kTileKeys; ++key) {
        // A masked key's features may hold NaN.
        const Address from = address_of(p_.key_features, p_.dtype, b_, i_, tile_ + key, first);
        add_pack(staged.at[key][lane], from, gradient_of(key) != 0.0f ? count : 0, sums);
      }
#pragma unroll
      for (int f = 0; f < kPack; ++f) {
        if (f < count) share(p_.queries + 1 + first + f, unit) += sums[f];
      }
    }
  }

  // Sums over some units. A thread takes a pack of one key's features.
  ATTNFAST_DEVICE void add_to_features(int64_t slab, int units, bool last) const {
    const int key = thread_index() % kTileKeys;
    if (tile_ + key >= p_.keys) return;
    constexpr int kAtOnce = kThreads / kTileKeys * kPack;
#pragma unroll 1
    for (int64_t first = thread_index() / kTileKeys * kPack; first < p_.features;
         first += kAtOnce) {
      const int count = count_before(p_.features, first, kPack);
      Pack sums{};
#pragma unroll 2
      for (int u = 0; u < units; ++u) {
        const Address from = address_of(p_.key_projection, p_.dtype, slab + u, 0, first);
        add_pack(shared<StagedInputs>().at[key][u], from, count, sums);
      }
      float* waiting = plan_.feature_sums + (block_ * p_.features + first) * kTileKeys + key;
#pragma unroll
      for (int f = 0; f < kPack; ++f) {
        if (f < count && slab > 0) sums[f] += waiting[f * kTileKeys];
        if (f < count && !last) waiting[f * kTileKeys] = sums[f];
      }
      const Address to = address_of(p_.grad_key_features, p_.dtype, b_, i_, tile_ + key, first);
      if (last) store(sums, to, p_.dtype, count);
    }
  }

  ATTNFAST_DEVICE void add_pack(float factor, Address from, int count, Pack& sums) const {
    const Pack x = widen(fetch(from, p_.dtype, count), p_.dtype);
#pragma unroll
    for (int f = 0; f < kPack; ++f) sums[f] = fmaf(factor, x[f], sums[f]);
  }

  const Problem& p_;
  const LowRankPlan& plan_;
  const int64_t block_, b_;
  int64_t i_, tile_;
};

__global__ void __launch_bounds__(kThreads, 2)
    low_rank_backward_kernel(const __grid_constant__ Problem p,
                             const __grid_constant__ LowRankPlan plan, int64_t first_block) {
  LowRankThread(p, plan, first_block + blockIdx.x).run();
}

// A thread to each element of the projection.
__global__ void __launch_bounds__(kThreads)
    join_projection_kernel(const __grid_constant__ Problem p, int64_t shares, int64_t first_block) {
  const int64_t at = (first_block + blockIdx.x) * kThreads + thread_index();
  const int64_t unit = at % p.width, f = at / p.width;
  if (f >= p.features) return;
  float sum = 0.0f;
  for (int64_t share = 0; share < shares; ++share) {
    sum += *p.workspace.at<float>(share, p.queries + 1 + f, unit);
  }
  store_one(sum, address_of(p.grad_key_projection, p.dtype, unit, 0, f), p.dtype);
}

namespace {

LowRankPlan plan_low_rank(const Problem& p, const Queue& queue) {
  const int64_t part_keys = keys_in_a_part(p.batch, p.keys, kTileKeys, queue);
  return {ceil_div(p.keys, part_keys), part_keys, nullptr};
}

int64_t floats_of_a_share(const Problem& p) { return (p.queries + 1 + p.features) * p.width; }

}  // namespace

int64_t low_rank_workspace(const Problem& p, const Queue& queue) {
  return p.batch * plan_low_rank(p, queue).parts * (floats_of_a_share(p) + p.features * kTileKeys);
}

void low_rank_backward(const Problem& given, const Queue& queue) {
  Problem p = given;
  LowRankPlan plan = plan_low_rank(p, queue);
  const int64_t blocks = p.batch * plan.parts;
  p.workspace = in_workspace(given, 0, p.queries + 1 + p.features, p.width);
  plan.feature_sums = p.workspace.at<float>(blocks);
  launch(low_rank_backward_kernel, blocks, p, plan, queue);
  join_parts(p, plan.parts, queue);
  launch(join_projection_kernel, ceil_div(p.features * p.width, kThreads), p, blocks, queue);
}

}  // namespace attnfast::cuda
