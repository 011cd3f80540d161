// The kernels of each instruction set, and the choice between them at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/problem.h"
#include "cpu/decoding/call.h"
#include "cpu/program/strided.h"

namespace attnfast::cpu {

struct Kernels {
  using Kernel = void (*)(const Problem&);
  Kernel cache_keys, scores, attend, scores_backward, attend_backward;
};

// Rows are padded to the widest vector, so that every instruction set can read one cache.
constexpr int64_t kRowPadding = 16;

// A cached key is its Magnitude, alone in a cache line, and then exp(2k) padded with ones.
ATTNFAST_INLINE int64_t cache_width(int64_t width) {
  return round_up(width, kRowPadding) + kRowPadding;
}

struct Build {
  const char* name;
  const Kernels* kernels;
  const decoding::Kernels* decoding;
  const program::Kernels* tensors;
  Features features;
};

const Build& build_named(std::string_view instruction_set);
Kernels::Kernel find_kernel(const Kernels& kernels, std::string_view name);

// Those that this CPU runs, slowest first.
std::vector<std::string> instruction_sets();

bool is_intel();

void run(std::string_view instruction_set, std::string_view kernel, Problem problem);
// The kernel's name may end in its epilogue's, as in "linear+tanh".
void run(std::string_view instruction_set, std::string_view kernel, decoding::Call call);

}  // namespace attnfast::cpu
