#include "cpu/dispatch.h"

namespace attnfast::cpu {

namespace baseline {
extern const Kernels kKernels;
extern const decoding::Kernels kDecodingKernels;
extern const program::Kernels kTensorKernels;
}  // namespace baseline
namespace avx2 {
extern const Kernels kKernels;
extern const decoding::Kernels kDecodingKernels;
extern const program::Kernels kTensorKernels;
}  // namespace avx2
namespace avx512 {
extern const Kernels kKernels;
}
namespace vnni {
extern const decoding::Kernels kDecodingKernels;
extern const program::Kernels kTensorKernels;
}  // namespace vnni

namespace {

// The kernels of attention come from one namespace, and all others from a second.
#define ATTNFAST_BUILD(name, attention, others) \
  Build { name, &attention::kKernels, &others::kDecodingKernels, &others::kTensorKernels }

std::vector<Build> find_builds() {
#if defined(ATTNFAST_EMULATE_AVX512)
  return {ATTNFAST_BUILD("avx512", avx512, vnni)};
#elif defined(__x86_64__)
  std::vector<Build> runnable{ATTNFAST_BUILD("sse2", baseline, baseline)};
  // Every CPU with both of these has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    runnable.push_back(ATTNFAST_BUILD("avx2", avx2, avx2));
    // The first CPUs with AVX-512 lack its int8 products, and decode with AVX2.
    if (__builtin_cpu_supports("avx512vnni")) {
      runnable.push_back(ATTNFAST_BUILD("avx512", avx512, vnni));
    } else if (__builtin_cpu_supports("avx512f")) {
      runnable.push_back(ATTNFAST_BUILD("avx512", avx512, avx2));
    }
  }
  return runnable;
#else
  return {ATTNFAST_BUILD("neon", baseline, baseline)};
#endif
}

const std::vector<Build>& builds() {
  static const std::vector<Build> runnable = find_builds();
  return runnable;
}

}  // namespace

const Build& build_named(std::string_view instruction_set) {
  for (const Build& build : builds()) {
    if (instruction_set == build.name) return build;
  }
  throw std::invalid_argument("this CPU does not run " + std::string(instruction_set));
}

Kernels::Kernel find_kernel(const Kernels& kernels, std::string_view name) {
  if (name == "attend") return kernels.attend;
  if (name == "attend_backward") return kernels.attend_backward;
  if (name == "scores") return kernels.scores;
  if (name == "scores_backward") return kernels.scores_backward;
  if (name == "cache_keys") return kernels.cache_keys;
  throw std::invalid_argument("no kernel is named " + std::string(name));
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : builds()) names.emplace_back(build.name);
  return names;
}

void run(std::string_view instruction_set, std::string_view kernel, const Problem& problem) {
  find_kernel(*build_named(instruction_set).kernels, kernel)(problem);
}

void run(std::string_view instruction_set, std::string_view kernel, const decoding::Call& call) {
  decoding::run(*build_named(instruction_set).decoding, kernel, call);
}

}  // namespace attnfast::cpu
