// The shape of a block, sums over a warp, and checked launches.
#pragma once

#include "cuda/platform.cuh"
#include "cuda/run.h"

#define ATTNFAST_DEVICE __device__ __forceinline__

namespace attnfast::cuda {

constexpr int kLanes = 32, kWarps = 8, kThreads = kLanes * kWarps;
// Every shuffle names all lanes, so it may only stand where a whole warp takes the same path.
constexpr unsigned kAllLanes = 0xffffffffu;

ATTNFAST_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
ATTNFAST_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kLanes); }
ATTNFAST_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kLanes); }

// How many of `most` items, starting at `begin`, lie before `end`.
ATTNFAST_DEVICE int count_before(int64_t end, int64_t begin, int most) {
  return static_cast<int>(greater(0, lesser(end - begin, most)));
}

ATTNFAST_DEVICE float warp_sum(float x) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

ATTNFAST_DEVICE float sum_of(const float (&by_warp)[kWarps]) {
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += by_warp[warp];
  return sum;
}

ATTNFAST_DEVICE float warp_peak(float x) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  }
  return x;
}

ATTNFAST_DEVICE int warp_max(int x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, x);
#else
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) x = max(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
#endif
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the error would be reported again
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

// A kernel's last argument is the number of its first block, since one grid may not hold them all.
template <typename Plan>
void launch(void (*kernel)(Problem, Plan, int64_t), int64_t blocks, Problem problem, Plan plan,
            const Queue& queue) {
  if (queue.rehearsal) return queue.rehearsal->push_back(blocks);
  for (int64_t first = 0; first < blocks; first += queue.largest_grid) {
    const dim3 grid(static_cast<unsigned>(lesser(blocks - first, queue.largest_grid)));
    void* arguments[] = {&problem, &plan, &first};
    check(cudaLaunchKernel(kernel, grid, dim3(kThreads), arguments, 0,
                           static_cast<cudaStream_t>(queue.stream)),
          "launch an attnfast kernel");
  }
}

// A contiguous (B, rows, columns) array of floats, `offset` floats into the workspace.
inline Operand in_workspace(const Problem& p, int64_t offset, int64_t rows, int64_t columns) {
  return {static_cast<float*>(p.workspace.data) + offset, {rows * columns, columns, 1}};
}

// One query a row, no key term, and rows of whole, aligned pieces: single_query.cu serves those.
bool is_single_query(const Problem& p);
int64_t attend_single_query(const Problem& p, const Queue& queue);

// grad_scores = grad_context . value, wherever the weight is not 0.
void dot_with_values(const Problem& p, const Queue& queue);

// How many keys, in whole tiles, each block of a backward takes, where `rows` blocks would take
// all. Parts fill the chip, and keep a running sum short enough to stay accurate. Their number is
// bounded, which keeps the workspace linear in n.
inline int64_t keys_in_a_part(int64_t rows, int64_t keys, int64_t tile, const Queue& queue) {
  constexpr int64_t kLongestRun = 128, kMostPartsForThat = 128;
  const int64_t tiles = ceil_div(keys, tile);
  const int64_t for_accuracy = lesser(ceil_div(tiles, kLongestRun), kMostPartsForThat);
  return ceil_div(tiles, greater(for_accuracy, 2 * queue.multiprocessors / rows)) * tile;
}

// Adds up the first n + 1 rows of each part in the workspace: grad_query and grad_score_vector.
void join_parts(const Problem& p, int64_t parts, const Queue& queue);

int64_t low_rank_workspace(const Problem& p, const Queue& queue);
void low_rank_backward(const Problem& p, const Queue& queue);

}  // namespace attnfast::cuda
