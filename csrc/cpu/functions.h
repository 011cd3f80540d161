// exp and the activations, on vectors.
#pragma once

#include "cpu/simd.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// These work on several vectors in step. One alone is a long chain of operations that each wait for
// the last, and a CPU looks too few instructions ahead to overlap whole chains by itself.
#define ATTNFAST_EACH(statement)     \
  for (int c = 0; c < kCount; ++c) { \
    statement;                       \
  }

// exp(x) = power * (1 + rest), for |x| < 87.
//
// Write x = n ln 2 + r with a whole n, so that |r| is at most ln 2 / 2. Then power is 2^n, a float
// whose exponent field is n + 127, and rest is exp(r) - 1, for which seven terms of the series are
// enough in so small a range. The two are kept apart because tanh needs exp(x) - 1, and subtracting
// 1 afterwards would cancel the digits of a small x.
template <int kCount>
ATTNFAST_INLINE void split_exp(const Vec (&x)[kCount], Vec (&power)[kCount], Vec (&rest)[kCount]) {
  // Floats of this size are a whole number apart. So adding it rounds x / ln 2 to n, and leaves
  // n + 127 in the low bits, from where one shift moves it into the exponent field.
  const Vec rounder = splat(0x1.8p23f + 127);
  Vec octaves[kCount], r[kCount], series[kCount];
  ATTNFAST_EACH(power[c] = fma(x[c], splat(1.44269504f), rounder));
  ATTNFAST_EACH(octaves[c] = power[c] - rounder);
  // In one piece, n ln 2 would be rounded to the size of x, and r would lose that many digits. The
  // first of these two pieces is so short that its product with n is exact.
  ATTNFAST_EACH(r[c] = fma(octaves[c], splat(-0x1.62ep-1f), x[c]));
  ATTNFAST_EACH(r[c] = fma(octaves[c], splat(-3.19461849e-5f), r[c]));
  ATTNFAST_EACH(series[c] = fma(r[c], splat(1.0f / 5040), splat(1.0f / 720)));
  ATTNFAST_EACH(series[c] = fma(r[c], series[c], splat(1.0f / 120)));
  ATTNFAST_EACH(series[c] = fma(r[c], series[c], splat(1.0f / 24)));
  ATTNFAST_EACH(series[c] = fma(r[c], series[c], splat(1.0f / 6)));
  ATTNFAST_EACH(series[c] = fma(r[c], series[c], splat(0.5f)));
  ATTNFAST_EACH(rest[c] = fma(r[c] * r[c], series[c], r[c]));
  ATTNFAST_EACH(power[c] = Vec(Bits(power[c]) << 23));
}

template <int kCount>
ATTNFAST_INLINE void exp_each(Vec (&x)[kCount]) {
  Vec power[kCount], rest[kCount];
  split_exp(x, power, rest);
  ATTNFAST_EACH(x[c] = fma(power[c], rest[c], power[c]));
}

// tanh(x) = t / (t + 2) with t = exp(2x) - 1, which keeps the relative error small near 0. From 10
// on tanh rounds to 1, so clamping there changes nothing, and keeps t from overflowing.
template <int kCount>
ATTNFAST_INLINE void tanh_each(Vec (&x)[kCount]) {
  Vec power[kCount], rest[kCount];
  ATTNFAST_EACH(x[c] = at_most(at_least(x[c], splat(-10.0f)), splat(10.0f)));
  ATTNFAST_EACH(x[c] += x[c]);
  split_exp(x, power, rest);
  ATTNFAST_EACH(x[c] = fma(power[c], rest[c], power[c] - 1.0f));
  ATTNFAST_EACH(x[c] /= x[c] + 2.0f);
}

#undef ATTNFAST_EACH

ATTNFAST_INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  exp_each(one);
  return one[0];
}

ATTNFAST_INLINE Vec tanh(Vec x) {
  Vec one[] = {x};
  tanh_each(one);
  return one[0];
}

// Two ways to divide. add(n, d, sum) is sum + n / d.
struct Division {
  static ATTNFAST_INLINE Vec divide(Vec n, Vec d) { return n / d; }
  static ATTNFAST_INLINE Vec add(Vec n, Vec d, Vec sum) { return sum + n / d; }
};

#if ATTNFAST_LANES == 16
// An estimate of 14 bits and one step of Newton's method, for a d whose reciprocal is a normal
// number. On Intel's CPUs that takes 3 cycles, and a division 11.
struct Reciprocal {
  static ATTNFAST_INLINE Vec estimate(Vec d) {
#ifdef ATTNFAST_EMULATE_AVX512  // it lacks the instruction
    return Vec(Bits(1.0f / d) & ~0x1ffu);
#else
    return _mm512_rcp14_ps(d);
#endif
  }
  static ATTNFAST_INLINE Vec divide(Vec n, Vec d) {
    const Vec r = estimate(d), rough = n * r;
    return fma(fma(-d, rough, n), r, rough);
  }
  static ATTNFAST_INLINE Vec add(Vec n, Vec d, Vec sum) {
    const Vec r = estimate(d);
    return fma(n * r, fma(-d, r, splat(2.0f)), sum);
  }
};
#else
using Reciprocal = Division;
#endif

// A form turns keys into activation(query + key), and takes a gradient back given that value.
struct DirectTanh {
  template <int kCount>
  ATTNFAST_INLINE void values(Vec query, const Vec (&keys)[kCount], Vec (&to)[kCount]) const {
    for (int c = 0; c < kCount; ++c) to[c] = query + keys[c];
    tanh_each(to);
  }
  ATTNFAST_INLINE Vec chain_rule(Vec gradient, Vec, Vec, Vec value) const {
    return fma(-(gradient * value), value, gradient);
  }
};

// Takes a = exp(-2q) and e = exp(2k). Multiplying the top and the bottom of
// tanh(q + k) = (exp(2q + 2k) - 1) / (exp(2q + 2k) + 1) by a gives (e - a) / (e + a), in which no
// exponential belongs to a pair. The subtraction makes its error absolute: see common/factored.h.
template <typename Divider>
struct FactoredTanh : DirectTanh {
  template <int kCount>
  ATTNFAST_INLINE void values(Vec query, const Vec (&keys)[kCount], Vec (&to)[kCount]) const {
    for (int c = 0; c < kCount; ++c) to[c] = Divider::divide(keys[c] - query, keys[c] + query);
  }
};

struct Relu {
  template <int kCount>
  ATTNFAST_INLINE void values(Vec query, const Vec (&keys)[kCount], Vec (&to)[kCount]) const {
    for (int c = 0; c < kCount; ++c) to[c] = at_least(query + keys[c], Vec{});
  }
  ATTNFAST_INLINE Vec chain_rule(Vec gradient, Vec query, Vec key, Vec) const {
    return query + key <= 0.0f ? Vec{} : gradient;
  }
};

struct LeakyRelu {
  float slope;
  template <int kCount>
  ATTNFAST_INLINE void values(Vec query, const Vec (&keys)[kCount], Vec (&to)[kCount]) const {
    for (int c = 0; c < kCount; ++c) {
      const Vec x = query + keys[c];
      to[c] = x > 0.0f ? x : x * slope;
    }
  }
  ATTNFAST_INLINE Vec chain_rule(Vec gradient, Vec query, Vec key, Vec) const {
    return query + key > 0.0f ? gradient : gradient * slope;
  }
};

// With no default, the compiler refuses an activation that has no form here.
template <typename Use>
ATTNFAST_INLINE auto with_direct_form(const Shape& shape, const Use& use) {
  switch (shape.activation) {
    case Activation::kTanh:
      return use(DirectTanh{});
    case Activation::kRelu:
      return use(Relu{});
    case Activation::kLeakyRelu:
      return use(LeakyRelu{shape.slope});
  }
  __builtin_unreachable();  // `activation_named` gives nothing else
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
