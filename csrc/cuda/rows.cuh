// Reading and writing rows of any dtype and alignment.
//
// The dtype is a run-time value, so that each kernel is compiled once. Fetching bits is kept apart
// from widening them, so that a thread can have many loads in flight before it waits for one.
#pragma once

#include "cuda/launch.cuh"

namespace attnfast::cuda {

template <int kCount>
struct alignas(16) Floats {
  float at[kCount];
  ATTNFAST_DEVICE float& operator[](int index) { return at[index]; }
  ATTNFAST_DEVICE float operator[](int index) const { return at[index]; }
};

// What one thread moves at a time: 16 bytes of a half-precision row, or twice 16 of float32.
constexpr int kPack = 8;
using Pack = Floats<kPack>;
using Four = Floats<4>;

struct PackBits {
  uint32_t words[kPack];
};

// `from` is aligned to 16 bytes.
ATTNFAST_DEVICE Four load_four(const float* from) {
  const float4 x = *reinterpret_cast<const float4*>(from);
  return {{x.x, x.y, x.z, x.w}};
}

ATTNFAST_DEVICE void store_floats(const Pack& x, float* to) {
  reinterpret_cast<float4*>(to)[0] = {x[0], x[1], x[2], x[3]};
  reinterpret_cast<float4*>(to)[1] = {x[4], x[5], x[6], x[7]};
}

// An integer, because it may lie outside its tensor as long as nothing is read there.
using Address = uintptr_t;

ATTNFAST_DEVICE Address address_of(const Operand& tensor, DType dtype, int64_t b, int64_t i,
                                   int64_t j, int64_t unit) {
  return reinterpret_cast<Address>(tensor.data) + (tensor.offset(b, i, j) + unit) * size_of(dtype);
}

ATTNFAST_DEVICE Address address_of(const Operand& tensor, DType dtype, int64_t b, int64_t i,
                                   int64_t unit) {
  return address_of(tensor, dtype, b, i, 0, unit);
}

// Only for tensors that the running kernel does not write.
template <typename T>
ATTNFAST_DEVICE T read_only(Address from, int index = 0) {
  return __ldg(reinterpret_cast<const T*>(from) + index);
}

ATTNFAST_DEVICE uint32_t fetch_one(Address from, DType dtype) {
  return dtype == DType::kFloat32 ? read_only<uint32_t>(from) : read_only<uint16_t>(from);
}

ATTNFAST_DEVICE float widen(uint32_t bits, DType dtype) {
  if (dtype == DType::kFloat16) return from_float16(static_cast<uint16_t>(bits));
  return __uint_as_float(dtype == DType::kFloat32 ? bits : bits << 16);
}

ATTNFAST_DEVICE uint16_t narrow(float x, DType dtype) {
  return dtype == DType::kFloat16 ? to_float16(x) : to_bfloat16(x);
}

ATTNFAST_DEVICE void store_one(float x, Address to, DType dtype) {
  if (dtype == DType::kFloat32) {
    *reinterpret_cast<float*>(to) = x;
  } else {
    *reinterpret_cast<uint16_t*>(to) = narrow(x, dtype);
  }
}

ATTNFAST_DEVICE bool is_whole_and_aligned(Address address, int count) {
  return count == kPack && address % 16 == 0;
}

// A whole, aligned pack, or zeros if it is not wanted.
ATTNFAST_DEVICE PackBits fetch_wide(Address from, DType dtype, bool wanted) {
  const uint4 low = wanted ? read_only<uint4>(from) : uint4{};
  const uint4 high = wanted && dtype == DType::kFloat32 ? read_only<uint4>(from, 1) : uint4{};
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// The first `count` elements of a pack, one by one; the others are 0.
ATTNFAST_DEVICE PackBits fetch_each(Address from, DType dtype, int count) {
  PackBits bits{};
  if (dtype == DType::kFloat32) {
#pragma unroll
    for (int u = 0; u < kPack; ++u) {
      if (u < count) bits.words[u] = read_only<uint32_t>(from, u);
    }
  } else {
#pragma unroll
    for (int u = 0; u < kPack; ++u) {
      const uint32_t half = u < count ? read_only<uint16_t>(from, u) : 0;
      bits.words[u / 2] |= half << (u % 2 * 16);
    }
  }
  return bits;
}

ATTNFAST_DEVICE PackBits fetch(Address from, DType dtype, int count) {
  if (count == 0 || is_whole_and_aligned(from, count)) return fetch_wide(from, dtype, count != 0);
  return fetch_each(from, dtype, count);
}

ATTNFAST_DEVICE Pack widen(const PackBits& bits, DType dtype) {
  Pack x;
  if (dtype == DType::kFloat32) {
#pragma unroll
    for (int u = 0; u < kPack; ++u) x[u] = __uint_as_float(bits.words[u]);
  } else if (dtype == DType::kFloat16) {
#pragma unroll
    for (int u = 0; u < kPack; ++u) x[u] = widen(bits.words[u / 2] >> (u % 2 * 16), dtype);
  } else {
#pragma unroll
    for (int u = 0; u < kPack; ++u) {
      x[u] = widen(bits.words[u / 2] >> (u % 2 * 16), DType::kBFloat16);
    }
  }
  return x;
}

ATTNFAST_DEVICE void store(const Pack& x, Address to, DType dtype, int count) {
  if (!is_whole_and_aligned(to, count)) {
#pragma unroll
    for (int u = 0; u < kPack; ++u) {
      if (u < count) store_one(x[u], to + u * size_of(dtype), dtype);
    }
  } else if (dtype == DType::kFloat32) {
    store_floats(x, reinterpret_cast<float*>(to));
  } else {
    const auto pair = [&](int u) {
      return narrow(x[u], dtype) | static_cast<uint32_t>(narrow(x[u + 1], dtype)) << 16;
    };
    *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

}  // namespace attnfast::cuda
