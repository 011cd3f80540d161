// The backward kernels, for steps and many queries alike.
//
// A block takes one batch row, 32 units (a lane to each) and a run of key tiles. A warp keeps 8
// keys and their gradients in registers while all queries pass by, so each activation is computed
// once. Every sum has one owner and a fixed order: there are no atomics.
#include "cuda/low_rank.cuh"

namespace attnfast::cuda {

constexpr int kKeyTile = kWarps * kWarpKeys, kQueryTile = 16;

// The workspace is (B, parts, n + 1, H): each part's share of grad_query, then of
// grad_score_vector.
struct BackwardPlan {
  int64_t slabs, parts, part_keys;
};

struct StagedQueries {
  float plain[kQueryTile][kLanes];
  float exps[kQueryTile][kLanes];  // exp(-2q)
  Magnitude magnitudes[kQueryTile];
};

struct alignas(16) StagedGradients {
  float at[kQueryTile][kKeyTile];
};

struct QuerySums {
  float at[kQueryTile][kWarps][kLanes];
};

struct VectorSums {
  float at[kWarps][kLanes];
  float squares[kWarps];  // of the scores' gradients that met the factored form
};

ATTNFAST_DEVICE float sum_over_warps(const float (&sums)[kWarps][kLanes]) {
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += sums[warp][lane_index()];
  return sum;
}

// One thread's work: one unit of its warp's keys.
class BackwardThread {
 public:
  ATTNFAST_DEVICE BackwardThread(const Problem& p, const BackwardPlan& plan, int64_t block)
      : p_(p),
        plan_(plan),
        b_(block / plan.slabs / plan.parts),
        part_(block / plan.slabs % plan.parts),
        unit_(block % plan.slabs * kLanes + lane_index()),
        has_unit_(unit_ < p.width),
        vector_(has_unit_ ? p.score_vector.at<float>(b_)[unit_] : 0.0f) {}

  ATTNFAST_DEVICE void run() {
    factored_ = may_factor(p_);
    while (!run_once()) factored_ = false;
  }

 private:
  // Returns whether the results are accurate.
  ATTNFAST_DEVICE bool run_once() {
    squares_ = 0.0f;
    const int64_t begin = part_ * plan_.part_keys, end = lesser(begin + plan_.part_keys, p_.keys);
    float grad_vector = 0.0f;
    for (int64_t tile = begin; tile < end; tile += kKeyTile) {
      start_tile(tile);
      for (int64_t first = 0; first < p_.queries; first += kQueryTile) {
        const int queries = count_before(p_.queries, first, kQueryTile);
        stage(first, queries, tile);
        __syncthreads();
        derive(first, queries);
        __syncthreads();
        add_to_queries(first, queries, tile == begin, tile + kKeyTile >= end);
      }
      if (p_.grad_key) store_key_gradients();
      grad_vector += vector_sum_;
    }
    return !p_.grad_score_vector || store_vector_gradient(grad_vector);
  }

  ATTNFAST_DEVICE Address address(const Operand& tensor, int64_t i, int64_t j = 0) const {
    return address_of(tensor, p_.dtype, b_, i, j, unit_);
  }

  ATTNFAST_DEVICE float& partial(int64_t row) const {
    return *p_.workspace.at<float>(b_ * plan_.parts + part_, row, unit_);
  }

  // This unit of the warp's keys, or of their biases: `step` elements apart from `first` on.
  ATTNFAST_DEVICE Pack load_column(Address first, int64_t step) const {
    uint32_t bits[kWarpKeys];
#pragma unroll
    for (int c = 0; c < kWarpKeys; ++c) {
      bits[c] = c < key_count_ ? fetch_one(first + c * step * size_of(p_.dtype), p_.dtype) : 0;
    }
    Pack column;
#pragma unroll
    for (int c = 0; c < kWarpKeys; ++c) column[c] = widen(bits[c], p_.dtype);
    return column;
  }

  ATTNFAST_DEVICE void store_column(const Pack& sums, Address first, int64_t step) const {
#pragma unroll
    for (int c = 0; c < kWarpKeys; ++c) {
      if (c < key_count_)
        store_one(sums[c] * vector_, first + c * step * size_of(p_.dtype), p_.dtype);
    }
  }

  ATTNFAST_DEVICE void start_tile(int64_t tile) {
    first_key_ = tile + warp_index() * kWarpKeys;
    key_count_ = has_unit_ ? count_before(p_.keys, first_key_, kWarpKeys) : 0;
    has_keys_ = false;
    key_sums_ = {};
    vector_sum_ = 0.0f;
  }

  ATTNFAST_DEVICE void stage(int64_t first, int queries, int64_t tile) const {
    StagedQueries& staged = shared<StagedQueries>();
    const int lane = lane_index(), keys = count_before(p_.keys, tile, kKeyTile);
#pragma unroll 1
    for (int r = warp_index(); r < queries; r += kWarps) {
      const uint32_t bits = has_unit_ ? fetch_one(address(p_.query, first + r), p_.dtype) : 0;
      const float* gradients = p_.grad_scores.at<float>(b_, first + r) + tile;
#pragma unroll
      for (int half = 0; half < kKeyTile; half += kLanes) {
        const int j = half + lane;
        shared<StagedGradients>().at[r][j] = j < keys ? __ldg(gradients + j) : 0.0f;
      }
      const float query = widen(bits, p_.dtype);
      staged.plain[r][lane] = query;
      staged.exps[r][lane] = exp_of_twice(-query);
      const Magnitude largest = warp_max(magnitude_of(query));
      if (lane == 0) staged.magnitudes[r] = largest;
    }
  }

  static ATTNFAST_DEVICE Pack staged_gradients(int r) {
    const float* from = &shared<StagedGradients>().at[r][warp_index() * kWarpKeys];
    const Four low = load_four(from), high = load_four(from + 4);
    return {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
  }

  static ATTNFAST_DEVICE float& query_sum(int r) {
    return shared<QuerySums>().at[r][warp_index()][lane_index()];
  }

  ATTNFAST_DEVICE void derive(int64_t first, int queries) {
    // Two lanes look at each query's gradients. Where a mask made them all 0, no key is read.
    const int lane = lane_index();
    const float* row = &shared<StagedGradients>().at[lane / 2][warp_index() * kWarpKeys];
    const Four own = lane / 2 < queries ? load_four(row + lane % 2 * 4) : Four{};
    const bool matters = own[0] != 0.0f || own[1] != 0.0f || own[2] != 0.0f || own[3] != 0.0f;
    if (!__any_sync(kAllLanes, matters) && !p_.grad_key_bias) {
      for (int r = 0; r < queries; ++r) query_sum(r) = 0.0f;
      return;
    }
    if (!has_keys_) keys_ = load_column(address(p_.key, first_key_), p_.key.stride[1]);
    has_keys_ = true;
    const Magnitude of_query = lane < queries ? shared<StagedQueries>().magnitudes[lane] : 0;
    const Magnitude largest = warp_max(largest_of(keys_, of_query));
    if (factored_ && can_factor(largest)) {
      squares_ += own[0] * own[0] + own[1] * own[1] + own[2] * own[2] + own[3] * own[3];
      derive_factored(queries);
    } else {
      derive_directly(first, queries);
    }
  }

  // With a = exp(-2q) and e = exp(2k), tanh = (e - a) / (e + a) and tanh' = 4 e a / (e + a)^2,
  // which stays accurate where the unit is saturated.
  ATTNFAST_DEVICE void derive_factored(int queries) {
    const Pack exps = exp_of_twice(keys_);
    Pack key_sums{};
    float vector_sum = 0.0f;
#pragma unroll 2
    for (int r = 0; r < queries; ++r) {
      const float a = shared<StagedQueries>().exps[r][lane_index()];
      const Pack gradients = staged_gradients(r);
      float sum = 0.0f;
#pragma unroll
      for (int c = 0; c < kWarpKeys; ++c) {
        const float reciprocal = approximate_reciprocal(a + exps[c]);
        const float falling = a * reciprocal, rising = exps[c] * reciprocal;
        const float scaled = gradients[c] * falling;
        sum = fmaf(scaled, rising, sum);
        key_sums[c] = fmaf(scaled, rising, key_sums[c]);
        vector_sum = fmaf(gradients[c], rising - falling, vector_sum);
      }
      query_sum(r) = 4.0f * sum;
    }
#pragma unroll
    for (int c = 0; c < kWarpKeys; ++c) key_sums_[c] = fmaf(4.0f, key_sums[c], key_sums_[c]);
    vector_sum_ += vector_sum;
  }

  ATTNFAST_DEVICE void derive_directly(int64_t first, int queries) {
    Pack key_sums{};
    float vector_sum = 0.0f;
#pragma unroll 1
    for (int r = 0; r < queries; ++r) {
      const float query = shared<StagedQueries>().plain[r][lane_index()];
      const Pack gradients = staged_gradients(r);
      Pack bias{}, grad_input;
      if (p_.key_bias) {
        bias = load_column(address(p_.key_bias, first + r, first_key_), p_.key_bias.stride[2]);
      }
      float sum = 0.0f;
      with_direct_form(p_, [&](auto form) {
#pragma unroll
        for (int c = 0; c < kWarpKeys; ++c) {
          // What is masked may hold NaN, and has a gradient of 0.
          const float x = gradients[c] == 0.0f ? 0.0f : query + (keys_[c] + bias[c]);
          const float value = form.value(x);
          grad_input[c] = form.chain_rule(gradients[c], x, value);
          sum += grad_input[c];
          key_sums[c] += grad_input[c];
          vector_sum = fmaf(gradients[c], value, vector_sum);
        }
      });
      query_sum(r) = sum;
      if (p_.grad_key_bias) {
        store_column(grad_input, address(p_.grad_key_bias, first + r, first_key_),
                     p_.grad_key_bias.stride[2]);
      }
    }
#pragma unroll
    for (int c = 0; c < kWarpKeys; ++c) key_sums_[c] += key_sums[c];
    vector_sum_ += vector_sum;
  }

  // The same thread has a query's unit at every tile, so the workspace needs no barrier.
  ATTNFAST_DEVICE void add_to_queries(int64_t first, int queries, bool first_tile,
                                      bool last_tile) const {
#pragma unroll 1
    for (int r = warp_index(); r < queries && has_unit_; r += kWarps) {
      float sum = sum_over_warps(shared<QuerySums>().at[r]) * vector_;
      if (!first_tile) sum += partial(first + r);
      if (last_tile && plan_.parts == 1) {
        store_one(sum, address(p_.grad_query, first + r), p_.dtype);
      } else {
        partial(first + r) = sum;
      }
    }
  }

  ATTNFAST_DEVICE void store_key_gradients() const {
    store_column(key_sums_, address(p_.grad_key, first_key_), p_.grad_key.stride[1]);
  }

  // Returns whether it is large enough to bear the error of the factored form.
  ATTNFAST_DEVICE bool store_vector_gradient(float own) const {
    VectorSums& sums = shared<VectorSums>();
    const float squares = warp_sum(squares_);
    sums.at[warp_index()][lane_index()] = own;
    if (lane_index() == 0) sums.squares[warp_index()] = squares;
    __syncthreads();
    const float gradient = sum_over_warps(sums.at);
    if (warp_index() == 0 && has_unit_) {
      (plan_.parts == 1 ? p_.grad_score_vector.at<float>(b_)[unit_] : partial(p_.queries)) =
          gradient;
    }
    // A few large units cannot speak for the rest, as they may cancel against another part's.
    const float least = sum_of(sums.squares) * (kSmallestGradient * kSmallestGradient);
    const float surplus = fminf(gradient * gradient, 4.0f * least) - least;
    return warp_sum(has_unit_ ? surplus : 0.0f) >= 0.0f || !factored_;
  }

  const Problem& p_;
  const BackwardPlan plan_;
  const int64_t b_, part_, unit_;
  const bool has_unit_;
  const float vector_;
  int64_t first_key_;
  int key_count_;
  bool has_keys_, factored_;
  Pack keys_, key_sums_;
  float vector_sum_, squares_;
};

__global__ void __launch_bounds__(kThreads, 2)
    scores_backward_kernel(const __grid_constant__ Problem p, const BackwardPlan plan,
                           int64_t first_block) {
  BackwardThread(p, plan, first_block + blockIdx.x).run();
}

// A thread to each element of the workspace's (B, n + 1, H).
__global__ void __launch_bounds__(kThreads)
    join_parts_kernel(const __grid_constant__ Problem p, int64_t parts, int64_t first_block) {
  const int64_t at = (first_block + blockIdx.x) * kThreads + thread_index();
  const int64_t unit = at % p.width, rows = at / p.width;
  const int64_t row = rows % (p.queries + 1), b = rows / (p.queries + 1);
  if (b >= p.batch || (row == p.queries && !p.grad_score_vector)) return;
  float sum = 0.0f;
  for (int64_t part = 0; part < parts; ++part) {
    sum += *p.workspace.at<float>(b * parts + part, row, unit);
  }
  if (row == p.queries) {
    p.grad_score_vector.at<float>(b)[unit] = sum;
  } else {
    store_one(sum, address_of(p.grad_query, p.dtype, b, row, unit), p.dtype);
  }
}

// A warp to each of the B n rows. On entry grad_scores holds what `dot_with_values` left.
__global__ void __launch_bounds__(kThreads)
    softmax_backward_kernel(const __grid_constant__ Problem p, int64_t rows, int64_t first_block) {
  const int64_t row = (first_block + blockIdx.x) * kWarps + warp_index();
  if (row >= rows) return;
  const auto row_of = [&](const Operand& tensor) {
    return static_cast<float*>(tensor.data) + row * p.keys;
  };
  const auto gradient_of_weight = [&](int64_t j) {
    float gradient = p.grad_context ? row_of(p.grad_scores)[j] : 0.0f;
    if (p.dropout) gradient *= row_of(p.dropout)[j];
    return p.grad_weights ? gradient + row_of(p.grad_weights)[j] : gradient;
  };
  double long_sum = 0.0;  // in float32, a million terms would lose three digits
#pragma unroll 2
  for (int64_t j = lane_index(); j < p.keys; j += kLanes) {
    const float weight = row_of(p.weights)[j], gradient = gradient_of_weight(j);
    if (weight != 0.0f) long_sum += weight * gradient;
  }
  const float mean = warp_sum(static_cast<float>(long_sum));
#pragma unroll 2
  for (int64_t j = lane_index(); j < p.keys; j += kLanes) {
    const float weight = row_of(p.weights)[j], gradient = gradient_of_weight(j);
    row_of(p.grad_scores)[j] = weight == 0.0f ? 0.0f : weight * (gradient - mean);
  }
}

namespace {

BackwardPlan plan_backward(const Problem& p, const Queue& queue) {
  const int64_t slabs = ceil_div(p.width, kLanes);
  const int64_t part_keys = keys_in_a_part(p.batch * slabs, p.keys, kKeyTile, queue);
  return {slabs, ceil_div(p.keys, part_keys), part_keys};
}

int64_t missing_workspace(const Problem& p, const Queue& queue) {
  if (p.workspace) return 0;
  if (p.key_features) return low_rank_workspace(p, queue);
  if (p.keys <= kKeyTile) return 0;
  return p.batch * plan_backward(p, queue).parts * (p.queries + 1) * p.width;
}

}  // namespace

void join_parts(const Problem& p, int64_t parts, const Queue& queue) {
  const int64_t elements = p.batch * (p.queries + 1) * p.width;
  launch(join_parts_kernel, ceil_div(elements, kThreads), p, parts, queue);
}

int64_t scores_backward(const Problem& given, const Queue& queue) {
  if (const int64_t floats = missing_workspace(given, queue)) return floats;
  if (given.key_features) {
    low_rank_backward(given, queue);
    return 0;
  }
  Problem p = given;
  const BackwardPlan plan = plan_backward(p, queue);
  if (p.workspace) p.workspace = in_workspace(given, 0, p.queries + 1, p.width);
  launch(scores_backward_kernel, p.batch * plan.parts * plan.slabs, p, plan, queue);
  if (plan.parts > 1) join_parts(p, plan.parts, queue);
  return 0;
}

int64_t attend_backward(const Problem& p, const Queue& queue) {
  if (const int64_t floats = missing_workspace(p, queue)) return floats;
  if (p.grad_context) dot_with_values(p, queue);
  const int64_t rows = p.batch * p.queries;
  launch(softmax_backward_kernel, ceil_div(rows, kWarps), p, rows, queue);
  return scores_backward(p, queue);
}

}  // namespace attnfast::cuda
