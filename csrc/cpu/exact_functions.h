// exp, log and their kin over all floats. A user's step may take the log of a tiny probability,
// so nothing is clamped here: the rare lane that the vector form does not reach goes to libm.
#pragma once

#include "cpu/functions.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// `result`, but with function(x) in the lanes that are marked.
template <typename Function>
ATTNFAST_INLINE Vec with_rare_lanes(Vec result, Vec x, Ints marked, Function function) {
  for (uint32_t lanes = lanes_above(marked ? splat(1.0f) : Vec{}, 0.0f); lanes;
       lanes &= lanes - 1) {
    const int lane = __builtin_ctz(lanes);
    result[lane] = function(x[lane]);
  }
  return result;
}

ATTNFAST_INLINE Vec exact_exp(Vec x) {
  const Ints vanishes = x < -104.0f, is_usual = (x > -87.0f) & (x < 87.0f);
  return with_rare_lanes(is_usual ? exp(is_usual ? x : Vec{}) : Vec{}, x, ~(vanishes | is_usual),
                         [](float one) { return __builtin_expf(one); });
}

ATTNFAST_INLINE Vec exact_sigmoid(Vec x) { return 1.0f / (1.0f + exact_exp(-x)); }

// With x = 2^n m and m within a factor of sqrt(2) of 1, log m = 2 atanh((m - 1) / (m + 1)), and
// five terms of that series are enough.
ATTNFAST_INLINE Vec exact_log(Vec x) {
  const Ints is_usual = (x >= __FLT_MIN__) & (x <= __FLT_MAX__);
  const Ints bits = Ints(is_usual ? x : splat(1.0f));
  const Ints n = (bits - Ints(splat(0.70710678f))) >> 23;
  const Vec m = Vec(Bits(bits) - (Bits(n) << 23)), r = (m - 1.0f) / (m + 1.0f), square = r * r;
  Vec series = fma(square, splat(2.0f / 9), splat(2.0f / 7));
  series = fma(square, fma(square, series, splat(2.0f / 5)), splat(2.0f / 3));
  const Vec usual =
      fma(__builtin_convertvector(n, Vec), splat(0.69314718f), fma(r * square, series, r + r));
  return with_rare_lanes(x == 0.0f ? splat(-__builtin_inff()) : usual, x, ~(is_usual | (x == 0.0f)),
                         [](float one) { return __builtin_logf(one); });
}

// The quotient makes up for what rounding 1 + x has lost.
ATTNFAST_INLINE Vec exact_log1p(Vec x) {
  const Vec rounded = 1.0f + x;
  const Ints is_itself = (rounded == 1.0f) | (x == __builtin_inff());
  return is_itself ? x : exact_log(rounded) * (x / (rounded - 1.0f));
}

ATTNFAST_INLINE Vec exact_sqrt(Vec x) {
#if ATTNFAST_LANES == 16
  return _mm512_sqrt_ps(x);
#elif ATTNFAST_LANES == 8
  return _mm256_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  return _mm_sqrt_ps(x);
#endif
}

// NaN in either one shows.
template <typename X>
ATTNFAST_INLINE X minimum(X a, X b) {
  return ((a < b) | (a != a)) ? a : b;
}

template <typename X>
ATTNFAST_INLINE X maximum(X a, X b) {
  return ((a > b) | (a != a)) ? a : b;
}

ATTNFAST_INLINE Vec magnitude_of(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }

ATTNFAST_INLINE Vec softplus(Vec x, Vec beta, Vec threshold) {
  const Vec scaled = x * beta;
  const Ints is_linear = scaled > threshold;
  return is_linear ? x : exact_log1p(exact_exp(is_linear ? Vec{} : scaled)) / beta;
}

// The normal distribution's tail is erfc(|x| / sqrt(2)) / 2. Abramowitz and Stegun's formula 7.1.26
// gives erfc to within 1.5e-7.
ATTNFAST_INLINE Vec gelu(Vec x) {
  const Vec z = magnitude_of(x) * 0.70710678f, t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f));
  Vec series = fma(t, splat(1.061405429f), splat(-1.453152027f));
  series = fma(t, fma(t, series, splat(1.421413741f)), splat(-0.284496736f));
  series = t * fma(t, series, splat(0.254829592f));
  const Vec tail = z < 8.0f ? 0.5f * series * exp(z < 8.0f ? -z * z : Vec{}) : Vec{};
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

ATTNFAST_INLINE Vec gelu_by_tanh(Vec x) {
  return 0.5f * x * (1.0f + tanh(0.79788456f * fma(x * x * x, splat(0.044715f), x)));
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
