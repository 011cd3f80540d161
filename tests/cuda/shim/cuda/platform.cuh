// Stands in for csrc/cuda/platform.cuh: as much of CUDA as the kernels use, on top of simt.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "simt.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx (dim3{simt::thread_index()})
#define blockIdx (dim3{simt::block_index()})

#define SIMT_HERE (simt::Site{__FILE__, __LINE__})
#define __syncthreads() simt::block_barrier(SIMT_HERE)
#define __syncwarp() simt::warp_barrier(SIMT_HERE)
#define __shfl_xor_sync(...) simt::shuffle_xor(__VA_ARGS__, SIMT_HERE)
#define __reduce_max_sync(...) simt::warp_max(__VA_ARGS__, SIMT_HERE)
#define __any_sync(mask, ...) (simt::warp_max(mask, bool(__VA_ARGS__), SIMT_HERE) != 0)

using std::max, std::min;

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x) : x(x) {}
};
// Aligned as on a GPU, where a misaligned access is a fault.
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

template <typename T>
T __ldg(const T* from) {
  return *from;
}

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

namespace simt {

inline void exchange(unsigned mask, uint32_t value, Site site) {
  if (mask != ~0u) std::abort();  // only whole warps are modelled
  warp_exchange(value, site);
}

inline float shuffle_xor(unsigned mask, float x, int step, Site site) {
  exchange(mask, __builtin_bit_cast(uint32_t, x), site);
  return __uint_as_float(given((thread_index() ^ step) % kLanes));
}

inline int warp_max(unsigned mask, int x, Site site) {
  exchange(mask, x, site);
  for (int lane = 0; lane < kLanes; ++lane) x = max<int>(x, given(lane));
  return x;
}

// As an approximate instruction: subnormals become 0, and the rest is off by up to `ulps`.
inline float roughen(float x, int ulps) {
  if (!std::isnormal(x)) return std::fabs(x) < 1.0f ? 0.0f : x;
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  if (bits << 9 == 0) return x;  // powers of two are exact
  return __uint_as_float(bits + (bits * 2654435761u >> 16) % (2 * ulps + 1) - ulps);
}

inline int64_t launches = 0;

template <typename... Arguments, size_t... kAt>
void call(void (*kernel)(Arguments...), void** arguments, std::index_sequence<kAt...>) {
  kernel(*static_cast<Arguments*>(arguments[kAt])...);
}

}  // namespace simt

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <typename... Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments...), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  static_assert((sizeof(Arguments) + ...) <= 4096, "CUDA's limit on a kernel's arguments");
  if (grid.x == 0 || grid.x > INT32_MAX || block.x > 1024 || block.x % simt::kLanes != 0) {
    return cudaErrorInvalidConfiguration;
  }
  ++simt::launches;
  simt::run_grid(grid.x, block.x,
                 [=] { simt::call(kernel, arguments, std::index_sequence_for<Arguments...>{}); });
  return cudaSuccess;
}

namespace attnfast::cuda {

template <typename T>
T& shared() {
  static const char identity = 0;
  return *static_cast<T*>(simt::shared_memory(&identity, sizeof(T)));
}

// NVIDIA gives 2 ulps for the first and 1 for the second.
inline float approximate_exp2(float x) { return simt::roughen(std::exp2(x), 2); }
inline float approximate_reciprocal(float x) { return simt::roughen(1.0f / x, 1); }

inline float from_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
inline uint16_t to_float16(float x) { return __builtin_bit_cast(uint16_t, _Float16(x)); }

inline uint16_t to_bfloat16(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace attnfast::cuda
