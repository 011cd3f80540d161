// Attention for one query a row, where reading the keys and the values is the whole cost.
//
// A block takes a run of keys, short enough that the grid fills the chip. A warp scores one key at
// a time, and then a thread sums one piece of the values' columns. A piece is 16 bytes, and
// neighbouring lanes take neighbouring pieces. The next batch of pieces is always on its way during
// the arithmetic, also from the last keys to the first values. A second launch joins the runs.
#include "cuda/weighted_sum.cuh"

namespace attnfast::cuda {

constexpr int kLongestRun = kThreads;
constexpr int kInFlight = 8;  // pieces in a batch
constexpr int kPieceBytes = 16;

// The workspace holds, for each run, its weighted values (Dv), and then for each run its peak and
// total, and then the scores (B, m) if weights are wanted.
struct RunPlan {
  int64_t runs;
  int keys;        // in a run
  int run_warps;   // how many warps of a joining block share out the runs
  int64_t blocks;  // joining blocks in a row
  float *partials, *statistics, *scores;
};

struct Batch {
  uint4 pieces[kInFlight];
};

template <int kUnits>
ATTNFAST_DEVICE Floats<kUnits> widen(uint4 piece, DType dtype) {
  const PackBits bits{{piece.x, piece.y, piece.z, piece.w}};
  Floats<kUnits> x;
#pragma unroll
  for (int u = 0; u < kUnits; ++u) {
    x[u] = kUnits == 4 ? __uint_as_float(bits.words[u])
                       : widen(bits.words[u / 2] >> (u % 2 * 16), dtype);
  }
  return x;
}

// kUnits: the elements in a piece.
template <int kUnits>
class Run {
 public:
  ATTNFAST_DEVICE Run(const Problem& p, const RunPlan& plan, int64_t index)
      : p_(p),
        plan_(plan),
        index_(index),
        b_(index / plan.runs),
        first_key_(index % plan.runs * plan.keys),
        keys_(count_before(p.keys, first_key_, plan.keys)),
        turns_((keys_ + kWarps - 1) / kWarps) {}

  ATTNFAST_DEVICE void attend() const {
    const int j = thread_index();
    own().live[j] = j < keys_ && is_live(p_, {b_, 0, 0, 1}, first_key_ + j);
    __syncthreads();
    const Batch first_values = score();
    __syncthreads();
    const Running running = normalise();
    __syncthreads();
    sum_values(first_values, running);
  }

 private:
  static constexpr int kSlab = kInFlight * kLanes * kUnits;  // of a key, in one batch
  static_assert(kInFlight == kWarps, "a turn takes as many keys in both passes");

  struct alignas(16) Shared {
    float query[kSlab], vector[kSlab], scores[kLongestRun], shares[kLongestRun];
    bool live[kLongestRun];
  };
  static ATTNFAST_DEVICE Shared& own() { return shared<Shared>(); }

  ATTNFAST_DEVICE Batch fetch_key(int64_t slab, int turn) const {
    const int j = turn * kWarps + warp_index();
    const int64_t first = slab + lane_index() * kUnits;
    const Address from = address_of(p_.key, p_.dtype, b_, first_key_ + j, first);
    const int units = own().live[j] ? count_before(p_.width, first, kSlab) : 0;
    Batch batch;
#pragma unroll
    for (int at = 0; at < kInFlight; ++at) {
      batch.pieces[at] =
          at * kLanes * kUnits < units ? read_only<uint4>(from, at * kLanes) : uint4{};
    }
    return batch;
  }

  ATTNFAST_DEVICE Batch fetch_values(int64_t column, int turn) const {
    const int first = turn * kInFlight;
    const Address from = address_of(p_.value, p_.dtype, b_, first_key_ + first, column);
    const Address step = p_.value.stride[1] * (kPieceBytes / kUnits);
    Batch batch;
#pragma unroll
    for (int at = 0; at < kInFlight; ++at) {
      const bool wanted = column < p_.value_width && own().live[first + at];
      batch.pieces[at] = wanted ? read_only<uint4>(from + at * step) : uint4{};
    }
    return batch;
  }

  ATTNFAST_DEVICE void stage_query(int64_t slab) const {
    constexpr int kEach = kSlab / kThreads;
    uint32_t bits[kEach];
    float vector[kEach];
#pragma unroll
    for (int at = 0; at < kEach; ++at) {
      const int64_t unit = slab + at * kThreads + thread_index();
      const bool exists = unit < p_.width;
      bits[at] = exists ? fetch_one(address_of(p_.query, p_.dtype, b_, 0, unit), p_.dtype) : 0;
      vector[at] = exists ? p_.score_vector.at<float>(b_)[unit] : 0.0f;
    }
    if (slab > 0) __syncthreads();  // the last slab has been read
#pragma unroll
    for (int at = 0; at < kEach; ++at) {
      own().query[at * kThreads + thread_index()] = widen(bits[at], p_.dtype);
      own().vector[at * kThreads + thread_index()] = vector[at];
    }
    __syncthreads();
  }

  template <typename Form>
  ATTNFAST_DEVICE float score_slab(Form form, const Batch& key, int units) const {
    float sum = 0.0f;
#pragma unroll
    for (int at = 0; at < kInFlight; ++at) {
      if (at * kLanes * kUnits >= units) break;
      const Floats<kUnits> x = widen<kUnits>(key.pieces[at], p_.dtype);
#pragma unroll
      for (int u = 0; u < kUnits; u += 4) {
        const int unit = (at * kLanes + lane_index()) * kUnits + u;
        const Four part{{x[u], x[u + 1], x[u + 2], x[u + 3]}};
        sum = form.add(sum, load_four(own().query + unit), part, load_four(own().vector + unit));
      }
    }
    return sum;
  }

  // Returns the first batch of the values, which it asks for before its last arithmetic.
  ATTNFAST_DEVICE Batch score() const {
    Batch next = fetch_key(0, 0);
#pragma unroll 1
    for (int64_t slab = 0; slab < p_.width; slab += kSlab) {
      stage_query(slab);
#pragma unroll 1
      for (int turn = 0; turn < turns_; ++turn) {
        const Batch key = next;
        const bool ends_slab = turn + 1 == turns_;
        if (ends_slab && slab + kSlab >= p_.width) {
          next = fetch_values(thread_index() * kUnits, 0);
        } else {
          next = fetch_key(ends_slab ? slab + kSlab : slab, ends_slab ? 0 : turn + 1);
        }
        const int j = turn * kWarps + warp_index(), units = count_before(p_.width, slab, kSlab);
        if (!own().live[j]) continue;
        float sum = 0.0f;
        with_direct_form(p_, [&](auto form) { sum = score_slab(form, key, units); });
        sum = warp_sum(sum);
        if (lane_index() == 0) own().scores[j] = slab == 0 ? sum : own().scores[j] + sum;
      }
    }
    return next;
  }

  // A thread to a key. Each warp finds the peak and the total itself, which saves two barriers.
  ATTNFAST_DEVICE Running normalise() const {
    const auto score_of = [&](int j) { return own().live[j] ? own().scores[j] : kMasked; };
    const Running running =
        softmax_of(keys_, [&](int j) { return Running{score_of(j), 1.0f, 0.0f}; });
    const int j = thread_index();
    const float score = score_of(j);
    float share = running.relative(score);
    if (j < keys_) {
      if (p_.dropout) share *= p_.dropout.at<float>(b_)[first_key_ + j];
      if (plan_.scores) plan_.scores[b_ * p_.keys + first_key_ + j] = score;
      if (p_.weights && plan_.runs == 1) store_weight(p_, b_, 0, j, running.weight(score));
    }
    own().shares[j] = share;
    if (j == 0 && plan_.runs > 1) {
      plan_.statistics[2 * index_] = running.peak;
      plan_.statistics[2 * index_ + 1] = running.total;
    }
    return running;
  }

  ATTNFAST_DEVICE void sum_values(Batch next, Running running) const {
    constexpr int kPass = kThreads * kUnits;
#pragma unroll 1
    for (int64_t column = thread_index() * kUnits; column < p_.value_width; column += kPass) {
      Floats<kUnits> sums{};
#pragma unroll 1
      for (int turn = 0; turn < turns_; ++turn) {
        const Batch values = next;
        const bool ends_pass = turn + 1 == turns_;
        next = fetch_values(ends_pass ? column + kPass : column, ends_pass ? 0 : turn + 1);
#pragma unroll
        for (int at = 0; at < kInFlight; ++at) {
          const Floats<kUnits> x = widen<kUnits>(values.pieces[at], p_.dtype);
          const float share = own().shares[turn * kInFlight + at];
#pragma unroll
          for (int u = 0; u < kUnits; ++u) sums[u] = fmaf(share, x[u], sums[u]);
        }
      }
#pragma unroll
      for (int u = 0; u < kUnits; u += 4) {
        if (plan_.runs > 1) {
          float* to = plan_.partials + index_ * p_.value_width + column + u;
          *reinterpret_cast<float4*>(to) = {sums[u], sums[u + 1], sums[u + 2], sums[u + 3]};
          continue;
        }
#pragma unroll
        for (int at = u; at < u + 4; ++at) {
          const Address to = address_of(p_.context, p_.dtype, b_, 0, column + at);
          store_one(running.mean(sums[at]), to, p_.dtype);
        }
      }
    }
  }

  const Problem& p_;
  const RunPlan& plan_;
  const int64_t index_, b_, first_key_;
  const int keys_, turns_;
};

template <int kUnits>
__global__ void __launch_bounds__(kThreads, 2)
    single_query_kernel(const __grid_constant__ Problem p, const __grid_constant__ RunPlan plan,
                        int64_t first_block) {
  Run<kUnits>(p, plan, first_block + blockIdx.x).attend();
}

struct JoinedSums {
  float at[kThreads];
};

// A lane takes one column of the context and one weight. Runs are added in a fixed order.
__global__ void __launch_bounds__(kThreads, 2)
    join_runs_kernel(const __grid_constant__ Problem p, const RunPlan plan, int64_t first_block) {
  const int64_t b = (first_block + blockIdx.x) / plan.blocks;
  const int columns = kThreads / plan.run_warps, share = thread_index() / columns;
  const int64_t column =
      (first_block + blockIdx.x) % plan.blocks * columns + thread_index() % columns;
  const float* statistics = plan.statistics + 2 * b * plan.runs;
  const Running running = softmax_of(plan.runs, [&](int64_t run) {
    return Running{statistics[2 * run], statistics[2 * run + 1], 0.0f};
  });

  float sum = 0.0f;
  const int64_t runs = column < p.value_width ? plan.runs : 0;
#pragma unroll 1
  for (int64_t first = share; first < runs; first += 2 * kInFlight * plan.run_warps) {
    float peaks[2 * kInFlight], parts[2 * kInFlight];
#pragma unroll
    for (int at = 0; at < 2 * kInFlight; ++at) {
      const int64_t run = first + at * plan.run_warps;
      peaks[at] = run < runs ? statistics[2 * run] : kMasked;
      parts[at] = run < runs ? plan.partials[(b * runs + run) * p.value_width + column] : 0.0f;
    }
    float added = 0.0f;
#pragma unroll
    for (int at = 0; at < 2 * kInFlight; ++at) {
      added = fmaf(running.relative(peaks[at]), parts[at], added);
    }
    sum += added;
  }
  shared<JoinedSums>().at[thread_index()] = sum;
  __syncthreads();
  if (share > 0) return;
  for (int other = 1; other < plan.run_warps; ++other) {
    sum += shared<JoinedSums>().at[other * columns + thread_index()];
  }
  if (column < p.value_width) {
    store_one(running.mean(sum), address_of(p.context, p.dtype, b, 0, column), p.dtype);
  }
  if (p.weights && column < p.keys) {
    store_weight(p, b, 0, column, running.weight(plan.scores[b * p.keys + column]));
  }
}

bool is_single_query(const Problem& p) {
  const auto has_whole_pieces = [&](const Operand& rows, int64_t width) {
    const int64_t elements = width | rows.stride[0] | rows.stride[1];
    return (reinterpret_cast<Address>(rows.data) | elements * size_of(p.dtype)) % kPieceBytes == 0;
  };
  return p.queries == 1 && !p.key_bias && !p.key_features && has_whole_pieces(p.key, p.width) &&
         has_whole_pieces(p.value, p.value_width);
}

int64_t attend_single_query(const Problem& p, const Queue& queue) {
  const bool pays = p.keys * (p.width + p.value_width) >= queue.smallest_split;
  const int64_t wanted = pays ? queue.parts_wanted(p.batch) : 1;
  RunPlan plan{};
  plan.keys = static_cast<int>(lesser(round_up(ceil_div(p.keys, wanted), kWarps), kLongestRun));
  plan.runs = ceil_div(p.keys, plan.keys);
  const int64_t blocks = p.batch * plan.runs;
  if (plan.runs > 1) {
    const int64_t floats = blocks * (p.value_width + 2) + (p.weights ? p.batch * p.keys : 0);
    if (!p.workspace) return floats;
    plan.partials = static_cast<float*>(p.workspace.data);
    plan.statistics = plan.partials + blocks * p.value_width;
    plan.scores = p.weights ? plan.statistics + 2 * blocks : nullptr;
  }
  const bool is_wide = p.dtype == DType::kFloat32;
  launch(is_wide ? single_query_kernel<4> : single_query_kernel<8>, blocks, p, plan, queue);
  if (plan.runs > 1) {
    plan.run_warps = 1;
    while (plan.run_warps < kWarps && plan.runs > 2 * kInFlight * plan.run_warps)
      plan.run_warps *= 2;
    const int64_t columns = greater(p.value_width, p.weights ? p.keys : 1);
    plan.blocks = ceil_div(columns, kThreads / plan.run_warps);
    launch(join_runs_kernel, p.batch * plan.blocks, p, plan, queue);
  }
  return 0;
}

}  // namespace attnfast::cuda
