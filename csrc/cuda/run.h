// The CUDA kernels as their callers see them: no CUDA header, no Python and no torch.
#pragma once

#include <string_view>
#include <vector>

#include "common/problem.h"

namespace attnfast::cuda {

// Where a call runs, and what decides how it is cut into blocks.
struct Queue {
  void* stream;
  int64_t multiprocessors;
  int64_t blocks_each;  // what work is split into, for each multiprocessor
  // Elements that one block works through in about the time that a second launch costs.
  int64_t smallest_split = 1 << 16;
  int64_t largest_grid = INT32_MAX;
  // If there is one, it gets each launch's number of blocks, and nothing is launched.
  std::vector<int64_t>* rehearsal = nullptr;

  // How many parts to cut each of these blocks into. It rounds down, since a few blocks too many
  // would wait for a second wave.
  int64_t parts_wanted(int64_t blocks) const {
    return greater(1, blocks_each * multiprocessors / blocks);
  }
};

// Each queues its kernels on the current device and returns 0. If it needs a workspace and the
// problem has none, it queues nothing and returns the number of floats that it needs.
int64_t scores(const Problem& p, const Queue& queue);
int64_t attend(const Problem& p, const Queue& queue);
int64_t scores_backward(const Problem& p, const Queue& queue);
int64_t attend_backward(const Problem& p, const Queue& queue);

inline int64_t run(std::string_view kernel, const Problem& problem, const Queue& queue) {
  if (problem.score != Score::kAdditive || problem.groups || problem.score_bias) {
    throw std::invalid_argument(
        "the CUDA kernels have only additive scores, with one vector a row");
  }
  if (kernel == "attend") return attend(problem, queue);
  if (kernel == "scores") return scores(problem, queue);
  if (kernel == "attend_backward") return attend_backward(problem, queue);
  if (kernel == "scores_backward") return scores_backward(problem, queue);
  throw std::invalid_argument("no CUDA kernel is named " + std::string(kernel));
}

// Makes current the device that torch holds to be: it may put off switching to one.
void enter_device(int device);

// Throws unless the current device can load the kernels.
void check_kernels_load();

}  // namespace attnfast::cuda
