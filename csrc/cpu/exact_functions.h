// exp, log and the sigmoid over all floats. A user's step may take the log of a tiny probability,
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

}  // namespace attnfast::cpu::ATTNFAST_ISA
