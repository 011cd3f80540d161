// Stands in for csrc/cuda/platform.cuh: as much of CUDA as the kernels use, on top of simt.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <tuple>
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
#define __any_sync(mask, ...) simt::any(mask, __VA_ARGS__, SIMT_HERE)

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

template <typename T>
T shuffle_xor(unsigned mask, T x, int step, Site site) {
  exchange(mask, __builtin_bit_cast(uint32_t, x), site);
  return __builtin_bit_cast(T, given((thread_index() ^ step) % kLanes));
}

inline bool any(unsigned mask, bool holds, Site site) {
  exchange(mask, holds, site);
  for (int lane = 0; lane < kLanes; ++lane) holds |= given(lane) != 0;
  return holds;
}

// As an approximate instruction: subnormals become 0, and the rest is off by up to `ulps`.
inline float roughen(float x, int ulps) {
  if (!std::isnormal(x)) return std::fabs(x) < 1.0f ? 0.0f : x;
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  if (bits << 9 == 0) return x;  // powers of two are exact
  return __uint_as_float(bits + (bits * 2654435761u >> 16) % (2 * ulps + 1) - ulps);
}

template <typename... Arguments, size_t... kAt>
std::tuple<Arguments...> copied(void** arguments, std::index_sequence<kAt...>) {
  return {*static_cast<Arguments*>(arguments[kAt])...};
}

}  // namespace simt

enum cudaError_t : int { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "refused";
}
inline cudaError_t cudaSetDevice(int device) {
  return simt::current_device() = device, cudaSuccess;
}
inline cudaError_t cudaGetDevice(int* device) {
  return *device = simt::current_device(), cudaSuccess;
}

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <typename... Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments...), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t stream) {
  static_assert((sizeof(Arguments) + ...) <= 4096, "CUDA's limit on a kernel's arguments");
  if (grid.x == 0 || grid.x > INT32_MAX || block.x > 1024 || block.x % simt::kLanes != 0) {
    return cudaErrorInvalidConfiguration;
  }
  const auto given = simt::copied<Arguments...>(arguments, std::index_sequence_for<Arguments...>{});
  const auto run = [=] { simt::run_grid(grid.x, block.x, [&] { std::apply(kernel, given); }); };
  const simt::Launch launch{reinterpret_cast<const void*>(kernel), &given, sizeof given, run};
  return static_cast<cudaError_t>(simt::enqueue(stream, launch));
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
