#include "cpu/dispatch.h"

namespace attnfast::cpu {

namespace baseline {
extern const Kernels kKernels;
extern const decoding::Kernels kDecodingKernels;
}  // namespace baseline
namespace avx2 {
extern const Kernels kKernels;
extern const decoding::Kernels kDecodingKernels;
}  // namespace avx2
namespace avx512 {
extern const Kernels kKernels;
}
namespace vnni {
extern const decoding::Kernels kDecodingKernels;
}

namespace {

struct Build {
  const char* name;
  const Kernels* kernels;
  const decoding::Kernels* decoding;
};

std::vector<Build> find_builds() {
#if defined(ATTNFAST_EMULATE_AVX512)
  return {{"avx512", &avx512::kKernels, &vnni::kDecodingKernels}};
#elif defined(__x86_64__)
  std::vector<Build> runnable{{"sse2", &baseline::kKernels, &baseline::kDecodingKernels}};
  // Every CPU with both of these has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    runnable.push_back({"avx2", &avx2::kKernels, &avx2::kDecodingKernels});
    // The first CPUs with AVX-512 lack its int8 products, and decode with AVX2.
    const bool has_vnni = __builtin_cpu_supports("avx512vnni");
    const auto* decoding = has_vnni ? &vnni::kDecodingKernels : &avx2::kDecodingKernels;
    if (__builtin_cpu_supports("avx512f"))
      runnable.push_back({"avx512", &avx512::kKernels, decoding});
  }
  return runnable;
#else
  return {{"neon", &baseline::kKernels, &baseline::kDecodingKernels}};
#endif
}

const std::vector<Build>& builds() {
  static const std::vector<Build> runnable = find_builds();
  return runnable;
}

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

}  // namespace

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
