// The forward kernels, and how a call is cut into blocks.
#include <type_traits>

#include "cuda/low_rank.cuh"
#include "cuda/step_scorer.cuh"
#include "cuda/tile_scorer.cuh"
#include "cuda/weighted_sum.cuh"

namespace attnfast::cuda {

template <typename Scorer>
__global__ void __launch_bounds__(kThreads, 2)
    scores_kernel(const __grid_constant__ Problem p, const ForwardPlan plan, int64_t first_block) {
  const Block block = locate(p, plan, first_block + blockIdx.x);
  const int64_t first_key = block.part * plan.part_size;
  const int keys = count_before(p.keys, first_key, static_cast<int>(plan.part_size));
  const Chunk chunk{first_key, keys, plan.chunk_keys};
  const int pieces = score_chunk<Scorer>(p, block, chunk);
#pragma unroll 1
  for (int at = thread_index(); at < block.queries * keys; at += kThreads) {
    const int r = at / keys, j = at % keys;
    p.scores.at<float>(block.b, block.first_query + r)[first_key + j] =
        masked_score(p, block, chunk, pieces, r, j);
  }
}

template <typename Scorer>
__global__ void __launch_bounds__(kThreads, 2)
    attend_kernel(const __grid_constant__ Problem p, const ForwardPlan plan, int64_t first_block) {
  // In registers, the block and all that follows from it would crowd out the scorer.
  Block& block = shared<Block>();
  if (thread_index() == 0) block = locate(p, plan, first_block + blockIdx.x);
  const bool late_weights = p.weights && p.keys > plan.chunk_keys;
  for (int64_t first_key = 0; first_key < p.keys; first_key += plan.chunk_keys) {
    const Chunk chunk{first_key, count_before(p.keys, first_key, plan.chunk_keys), plan.chunk_keys};
    __syncthreads();
    const int pieces = score_chunk<Scorer>(p, block, chunk);
    normalise(p, block, chunk, pieces, late_weights && !std::is_same_v<Scorer, StoredScorer>);
    __syncthreads();
    weighted_sum(p, plan, block, chunk);
  }
  if (late_weights && block.part == 0) store_weights_from_scores(p, block);
}

namespace {

constexpr int64_t kFewestColumns = kWarps * kPack;

// A key term gives every query keys of its own, which leaves a tile nothing to reuse.
bool uses_tiles(const Problem& p) {
  return p.queries > kBlockQueries && !p.key_bias && !p.key_features;
}

template <typename Use>
void with_scorer(const Problem& p, const Use& use) {
  if (p.key_features) return use(LowRankScorer{});
  uses_tiles(p) ? use(TileScorer{}) : use(StepScorer{});
}

// One block to each 16 queries.
ForwardPlan whole_rows(const Problem& p) {
  const int groups = p.queries <= kGroup ? 1 : p.queries <= 2 * kGroup ? 2 : 4;
  return {ceil_div(p.queries, kBlockQueries), 1, p.value_width, groups, kLongestChunk / groups};
}

int64_t block_count(const Problem& p, const ForwardPlan& plan) {
  return p.batch * plan.query_blocks * plan.parts;
}

// Cuts `size` into parts that fill the chip, each a multiple of `step` and at most `most`.
ForwardPlan split(const Problem& p, const Queue& queue, int64_t size, int64_t step, int64_t most) {
  ForwardPlan plan = whole_rows(p);
  const int64_t wanted = queue.parts_wanted(block_count(p, plan));
  plan.part_size = greater(step, round_up(lesser(ceil_div(size, wanted), most), step));
  plan.parts = greater(1, ceil_div(size, plan.part_size));
  return plan;
}

// Whole rows would leave part of the chip idle, for longer than a second launch takes.
bool should_split(const Problem& p, const Queue& queue) {
  const int64_t work_per_key =
      (p.width + p.value_width) * ceil_div(lesser(p.queries, kBlockQueries), 2);
  return block_count(p, whole_rows(p)) < queue.multiprocessors &&
         p.keys >= ceil_div(queue.smallest_split, work_per_key);
}

}  // namespace

int64_t scores(const Problem& p, const Queue& queue) {
  // Enough keys to give every warp a slab and some queries, in a power of two so that it divides a
  // chunk.
  int64_t step = uses_tiles(p) || p.key_features ? kTileKeys : kGroup;
  const int64_t tasks = ceil_div(p.width, kStepSlab) * ceil_div(p.queries, kFewestQueries);
  while (step * tasks < kWarps * kGroup) step *= 2;
  const ForwardPlan plan = split(p, queue, p.keys, step, whole_rows(p).chunk_keys);
  with_scorer(p, [&](auto scorer) {
    launch(scores_kernel<decltype(scorer)>, block_count(p, plan), p, plan, queue);
  });
  return 0;
}

int64_t attend(const Problem& given, const Queue& queue) {
  if (is_single_query(given)) return attend_single_query(given, queue);
  Problem p = given;
  const ForwardPlan whole = whole_rows(p);
  const bool two_launches = should_split(p, queue), chunked = p.keys > whole.chunk_keys;
  // Stored scores keep the memory linear: only the few queries of a split call have them, unless
  // the caller asked for as many weights.
  const bool stores_scores = two_launches || (chunked && p.weights);
  const int64_t padded_width = round_up(p.value_width, kPack);
  const int64_t context_floats = chunked ? p.batch * p.queries * padded_width : 0;
  const int64_t floats = context_floats + (stores_scores ? p.batch * p.queries * p.keys : 0);
  if (floats > 0 && !p.workspace) return floats;
  if (stores_scores) p.scores = in_workspace(given, context_floats, p.queries, p.keys);
  if (context_floats > 0) p.workspace = in_workspace(given, 0, p.queries, padded_width);

  if (two_launches) {
    // Blocks share out the keys, and then the columns of the values: no partial context to merge.
    scores(p, queue);
    const ForwardPlan plan = split(p, queue, p.value_width, kFewestColumns, p.value_width);
    launch(attend_kernel<StoredScorer>, block_count(p, plan), p, plan, queue);
  } else {
    with_scorer(p, [&](auto scorer) {
      launch(attend_kernel<decltype(scorer)>, block_count(p, whole), p, whole, queue);
    });
  }
  return 0;
}

void dot_with_values(const Problem& p, const Queue& queue) {
  Problem product{};
  static_cast<Shape&>(product) = p;
  product.width = p.value_width;
  product.query = p.grad_context;
  product.key = p.value;
  product.weights = p.weights;
  product.scores = p.grad_scores;
  scores(product, queue);
}

void enter_device(int device) {
  int current = -1;
  check(cudaGetDevice(&current), "find the current device");
  if (current != device) check(cudaSetDevice(device), "switch to the tensors' device");
}

void check_kernels_load() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, attend_kernel<StepScorer>), "load attnfast's kernels");
}

}  // namespace attnfast::cuda
