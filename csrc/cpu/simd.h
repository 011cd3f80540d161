// The vector type of this build. Arithmetic is the compiler's vector extension; only what that
// cannot say is written per instruction set. ATTNFAST_ISA names the build's namespace.
#pragma once

#include <utility>

#include "common/problem.h"

#if defined(ATTNFAST_EMULATE_AVX512)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#undef _mm512_madd_epi16  // version 0.7.4 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#elif defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "the CPU kernels need x86-64 or aarch64"
#endif

#if defined(__AVX512F__) || defined(ATTNFAST_EMULATE_AVX512)
#define ATTNFAST_LANES 16
#elif defined(__AVX2__)
#define ATTNFAST_LANES 8
#else
#define ATTNFAST_LANES 4
#endif

// Loads and stores of part of a vector. The sanitiser would not see their overruns.
#if defined(__AVX512BW__) && !defined(__SANITIZE_ADDRESS__)
#define ATTNFAST_MASKS_LANES
#endif

namespace attnfast::cpu::ATTNFAST_ISA {

constexpr int64_t kLanes = ATTNFAST_LANES;

ATTNFAST_INLINE uint64_t first_bits(int64_t count) { return (uint64_t{1} << count) - 1; }

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Four = float __attribute__((vector_size(16)));

template <typename To, typename From>
ATTNFAST_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Unaligned, and as floats, so that the compiler knows what a store cannot change. They must be
// typedefs: Clang ignores a lowered alignment in a `using` alias, and emits aligned loads.
typedef float LooseVec __attribute__((vector_size(kLanes * 4), aligned(4)));
typedef float LooseFour __attribute__((vector_size(16), aligned(4)));
static_assert(alignof(LooseVec) == 4 && alignof(LooseFour) == 4);
ATTNFAST_INLINE Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
ATTNFAST_INLINE void store(float* to, Vec x) { *reinterpret_cast<LooseVec*>(to) = x; }
ATTNFAST_INLINE Four load_four(const float* from) {
  return *reinterpret_cast<const LooseFour*>(from);
}
ATTNFAST_INLINE void store_four(float* to, Four x) { *reinterpret_cast<LooseFour*>(to) = x; }
ATTNFAST_INLINE Vec splat(float x) { return x - Vec{}; }

// Stops the compiler from loading a vector again for each of its uses.
ATTNFAST_INLINE void keep_in_register([[maybe_unused]] Vec& x) {
#if defined(__x86_64__) && !defined(ATTNFAST_EMULATE_AVX512)
  asm("" : "+v"(x));
#endif
}

// at_least and at_most keep a NaN in x.
#if ATTNFAST_LANES == 16

ATTNFAST_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
ATTNFAST_INLINE Vec at_least(Vec x, Vec bound) { return _mm512_max_ps(bound, x); }
ATTNFAST_INLINE Vec at_most(Vec x, Vec bound) { return _mm512_min_ps(bound, x); }
ATTNFAST_INLINE Vec from_float16(Halves x) {
#ifdef ATTNFAST_EMULATE_AVX512  // it lacks the instruction
  struct Narrow {
    __m128i low, high;
  } in = bit_cast<Narrow>(x);
  struct Wide {
    __m256 low, high;
  } out{_mm256_cvtph_ps(in.low), _mm256_cvtph_ps(in.high)};
  return bit_cast<Vec>(out);
#else
  return _mm512_cvtph_ps(__m256i(x));
#endif
}

#elif ATTNFAST_LANES == 8

ATTNFAST_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
ATTNFAST_INLINE Vec at_least(Vec x, Vec bound) { return _mm256_max_ps(bound, x); }
ATTNFAST_INLINE Vec at_most(Vec x, Vec bound) { return _mm256_min_ps(bound, x); }
ATTNFAST_INLINE Vec from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }

#elif defined(__aarch64__)

ATTNFAST_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
ATTNFAST_INLINE Vec at_least(Vec x, Vec bound) { return vmaxq_f32(bound, x); }
ATTNFAST_INLINE Vec at_most(Vec x, Vec bound) { return vminq_f32(bound, x); }
ATTNFAST_INLINE Vec from_float16(Halves x) { return vcvt_f32_f16(bit_cast<float16x4_t>(x)); }

#else

ATTNFAST_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
ATTNFAST_INLINE Vec at_least(Vec x, Vec bound) { return _mm_max_ps(bound, x); }
ATTNFAST_INLINE Vec at_most(Vec x, Vec bound) { return _mm_min_ps(bound, x); }
ATTNFAST_INLINE Vec from_float16(Halves x) {
  const Bits bits = __builtin_convertvector(x, Bits);
  const Bits size = bits & 0x7fff;
  // Moved to a float's places, the bits stand for the number over 2^(127 - 15), even if subnormal.
  const Bits finite = Bits(Vec(size << 13) * 0x1p112f);
  return Vec((size >= 0x7c00 ? finite | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

#endif

// Only results are stored, so one form serves every build.
//
// A normal number has its exponent lowered by 127 - 15 and loses 13 bits. Adding just under half of
// what is lost, and one more if the last kept bit is set, rounds ties to even; a carry runs on into
// the exponent, as it should. A subnormal one is rounded by the CPU itself: floats near 0.5 are
// 2^-24 apart, as float16's subnormals are, so adding 0.5 leaves the answer in the low bits.
ATTNFAST_INLINE Halves to_float16(Vec x) {
  const Bits size = Bits(x) & 0x7fffffff;
  const Bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(Vec(size) + 0.5f) - Bits(splat(0.5f));
  Bits half = Vec(size) < 0x1p-14f ? subnormal : normal;
  half = Vec(size) >= 65520.0f ? Bits{} + 0x7c00 : half;
  half = x != x ? Bits{} + 0x7e00 : half;
  return __builtin_convertvector(half | (Bits(x) >> 16 & 0x8000), Halves);
}

ATTNFAST_INLINE Vec from_bfloat16(Halves x) {
  // GCC would widen it in two halves.
#if ATTNFAST_LANES == 16 && !defined(ATTNFAST_EMULATE_AVX512)
  return Vec(Bits(_mm512_cvtepu16_epi32(__m256i(x))) << 16);
#elif ATTNFAST_LANES == 8
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(x))) << 16);
#else
  return Vec(__builtin_convertvector(x, Bits) << 16);
#endif
}

// The upper half of a float, rounded as in `to_float16`. That could carry a NaN into infinity.
ATTNFAST_INLINE Halves to_bfloat16(Vec x) {
  const Bits rounded = (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) >> 16;
  return __builtin_convertvector(x != x ? Bits{} + 0x7fc0 : rounded, Halves);
}

ATTNFAST_INLINE Four fold(Vec x) {
#if ATTNFAST_LANES == 16
  const __m256 eight =
      _mm512_castps512_ps256(x) + _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(x), 1));
  return _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
#elif ATTNFAST_LANES == 8
  return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
#else
  return x;
#endif
}

#if ATTNFAST_LANES == 16
// In each four lanes, the sums of those lanes of the four vectors.
ATTNFAST_INLINE Vec sum_within_fours(const Vec (&x)[4]) {
  const auto pairs = [](Vec a, Vec b) -> Vec {
    return _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  };
  const __m512d first = __m512d(pairs(x[0], x[1])), second = __m512d(pairs(x[2], x[3]));
  return Vec(_mm512_unpacklo_pd(first, second)) + Vec(_mm512_unpackhi_pd(first, second));
}
#endif

// The sums of the lanes of four vectors.
ATTNFAST_INLINE Four sum_each(const Vec (&x)[4]) {
#if ATTNFAST_LANES == 16
  return fold(sum_within_fours(x));  // so that only one vector is left to fold
#elif ATTNFAST_LANES == 8
  const auto pairs = [](Vec a, Vec b) -> Vec {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  };
  return fold(pairs(pairs(x[0], x[1]), pairs(x[2], x[3])));
#else
  const auto pairs = [](Four a, Four b) {
    return Four{a[0], a[2], b[0], b[2]} + Four{a[1], a[3], b[1], b[3]};
  };
  return pairs(pairs(x[0], x[1]), pairs(x[2], x[3]));
#endif
}

ATTNFAST_INLINE float sum(Vec x) {
  const Four four = fold(x);
  return (four[0] + four[1]) + (four[2] + four[3]);
}

ATTNFAST_INLINE int32_t sum(Ints x) {
  int32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += x[lane];
  return total;
}

// The lanes of a and b in turns, from lane kFirst of each on.
template <int kFirst, int... kLane>
ATTNFAST_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Each round moves one bit of a number's row into its column, and one back.
ATTNFAST_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int r = 0; r < kLanes / 2; ++r) {
      next[2 * r] = interleave<0>(rows[r], rows[r + kLanes / 2], kAll);
      next[2 * r + 1] = interleave<kLanes / 2>(rows[r], rows[r + kLanes / 2], kAll);
    }
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r) rows[r] = next[r];
  }
}

// Whether a comparison of two Fours holds in any lane.
template <typename Flags>
ATTNFAST_INLINE bool any(Flags flags) {
#if defined(__x86_64__)
  return _mm_movemask_ps(__m128(flags)) != 0;
#else
  return vmaxvq_u32(uint32x4_t(flags)) != 0;
#endif
}

ATTNFAST_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// A bit for each lane that is above the bound.
ATTNFAST_INLINE uint32_t lanes_above(Vec x, float bound) {
#if ATTNFAST_LANES == 16
  return _mm512_cmp_ps_mask(x, splat(bound), _CMP_GT_OQ);
#elif ATTNFAST_LANES == 8
  return _mm256_movemask_ps(Vec(x > bound));
#elif defined(__aarch64__)
  return vaddvq_u32(Bits(x > bound) & Bits{1, 2, 4, 8});
#else
  return _mm_movemask_ps(Vec(x > bound));
#endif
}

template <typename Vector>
ATTNFAST_INLINE auto largest_lane(Vector x) {
  auto largest = x[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
