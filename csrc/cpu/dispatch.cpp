#include "cpu/dispatch.h"

namespace attnfast::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

struct Build {
  const char* name;
  const Kernels* kernels;
};

std::vector<Build> find_builds() {
#if defined(ATTNFAST_EMULATE_AVX512)
  return {{"avx512", &avx512::kKernels}};
#elif defined(__x86_64__)
  std::vector<Build> runnable{{"sse2", &baseline::kKernels}};
  // Every CPU with both of these has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    runnable.push_back({"avx2", &avx2::kKernels});
    if (__builtin_cpu_supports("avx512f")) runnable.push_back({"avx512", &avx512::kKernels});
  }
  return runnable;
#else
  return {{"neon", &baseline::kKernels}};
#endif
}

const std::vector<Build>& builds() {
  static const std::vector<Build> runnable = find_builds();
  return runnable;
}

Kernels::Kernel find_kernel(const Kernels& kernels, std::string_view name) {
  if (name == "attend") return kernels.attend;
  if (name == "attend_backward") return kernels.attend_backward;
  if (name == "scores") return kernels.scores;
  if (name == "scores_backward") return kernels.scores_backward;
  if (name == "cache_keys") return kernels.cache_keys;
  throw std::invalid_argument("no kernel is named " + std::string(name));
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : builds()) names.emplace_back(build.name);
  return names;
}

void run(std::string_view instruction_set, std::string_view kernel, const Problem& problem) {
  for (const Build& build : builds()) {
    if (instruction_set == build.name) return find_kernel(*build.kernels, kernel)(problem);
  }
  throw std::invalid_argument("this CPU does not run " + std::string(instruction_set));
}

}  // namespace attnfast::cpu
