#include "cpu/dispatch.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace attnfast::cpu {

#define ATTNFAST_DECLARE(build)                    \
  namespace build {                                \
  extern const Kernels kKernels;                   \
  extern const decoding::Kernels kDecodingKernels; \
  extern const program::Kernels kTensorKernels;    \
  }
ATTNFAST_DECLARE(baseline)
ATTNFAST_DECLARE(avx2)
ATTNFAST_DECLARE(avx512)

namespace {

#define ATTNFAST_BUILD(name, build, ...) \
  Build { name, &build::kKernels, &build::kDecodingKernels, &build::kTensorKernels, __VA_ARGS__ }

#ifdef __x86_64__

constexpr Features kFirstXeons{false, false, false, true}, kWithAmx{true, false, true, true};

struct Extensions {
  bool bfloat16 = false, amx = false;
};

// Not every compiler's __builtin_cpu_supports knows these.
Extensions find_extensions() {
  Extensions found;
#if defined(ATTNFAST_ASSEMBLES_AMX) && defined(__linux__)
  unsigned a = 0, b = 0, c = 0, d = 0;
  found.bfloat16 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // bfloat16, the tiles and int8
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  // Linux kills a process that uses the tiles unasked, and may refuse.
  found.amx = found.bfloat16 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kAmx) == kAmx &&
              syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
  return found;
}

#endif

std::vector<Build> find_builds() {
#if defined(ATTNFAST_EMULATE_AVX512)
  find_extensions();  // where AMX is missing, the tests trap its instructions
  return {ATTNFAST_BUILD("avx512bw", avx512, kFirstXeons),
          ATTNFAST_BUILD("avx512", avx512, {true, true, false, false}),
          ATTNFAST_BUILD("amx", avx512, kWithAmx)};
#elif defined(__x86_64__)
  std::vector<Build> runnable{ATTNFAST_BUILD("sse2", baseline, {})};
  // Every CPU with both of these has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return runnable;
  runnable.push_back(ATTNFAST_BUILD("avx2", avx2, {}));
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return runnable;
  runnable.push_back(ATTNFAST_BUILD("avx512bw", avx512, kFirstXeons));
  const Extensions has = find_extensions();
  const bool vnni = __builtin_cpu_supports("avx512vnni");
  // Intel's product of two bfloat16 is no faster than two of floats.
  const Features own{vnni, has.bfloat16 && !is_intel(), false, is_intel()};
  runnable.push_back(ATTNFAST_BUILD("avx512", avx512, own));
  if (has.amx && vnni) runnable.push_back(ATTNFAST_BUILD("amx", avx512, kWithAmx));
  return runnable;
#else
  return {ATTNFAST_BUILD("neon", baseline, {})};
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

bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

void run(std::string_view instruction_set, std::string_view kernel, Problem problem) {
  const Build& build = build_named(instruction_set);
  problem.avoids_division = build.features.slow_division;
  find_kernel(*build.kernels, kernel)(problem);
}

void run(std::string_view instruction_set, std::string_view kernel, decoding::Call call) {
  const Build& build = build_named(instruction_set);
  call.features = build.features;
  const size_t plus = kernel.find('+');
  if (plus != kernel.npos) call.epilogue = decoding::epilogue_named(kernel.substr(plus + 1));
  decoding::run(*build.decoding, kernel.substr(0, plus), call);
}

}  // namespace attnfast::cpu
