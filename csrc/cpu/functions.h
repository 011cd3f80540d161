// exp and the activations, on vectors.
#pragma once

#include "cpu/simd.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// exp(x) = power * (1 + rest), for |x| < 87.
struct SplitExp {
  Vec power, rest;
};

ATTNFAST_INLINE SplitExp split_exp(Vec x) {
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  const Vec rounder = splat(0x1.8p23f + 127);
  const Vec shifted = fma(x, splat(1.44269504f), rounder);
  const Vec octaves = shifted - rounder;
  // ln 2 in two parts, the first short enough for an exact product.
  const Vec r = fma(octaves, splat(-3.19461849e-5f), fma(octaves, splat(-0x1.62ep-1f), x));
  Vec series = fma(r, splat(1.0f / 5040), splat(1.0f / 720));
  series = fma(r, series, splat(1.0f / 120));
  series = fma(r, series, splat(1.0f / 24));
  series = fma(r, series, splat(1.0f / 6));
  series = fma(r, series, splat(0.5f));
  return {Vec(Bits(shifted) << 23), fma(r * r, series, r)};
}

ATTNFAST_INLINE Vec exp(Vec x) {
  const auto [power, rest] = split_exp(x);
  return fma(power, rest, power);
}

// Through expm1, which keeps the relative error small near 0. It is exactly 1 from 10 on.
ATTNFAST_INLINE Vec tanh(Vec x) {
  const Vec clamped = at_most(at_least(x, splat(-10.0f)), splat(10.0f));
  const auto [power, rest] = split_exp(clamped + clamped);
  const Vec expm1 = fma(power, rest, power - 1.0f);
  return expm1 / (expm1 + 2.0f);
}

// Each form gives activation(q + k), and carries a gradient back given that value.
struct DirectTanh {
  ATTNFAST_INLINE Vec value(Vec query, Vec key) const { return tanh(query + key); }
  ATTNFAST_INLINE Vec chain_rule(Vec gradient, Vec, Vec, Vec value) const {
    return fma(-(gradient * value), value, gradient);
  }
};

// Takes exp(-2q) and exp(2k).
struct FactoredTanh : DirectTanh {
  ATTNFAST_INLINE Vec value(Vec query, Vec key) const { return (key - query) / (key + query); }
};

struct Relu {
  ATTNFAST_INLINE Vec value(Vec query, Vec key) const { return at_least(query + key, Vec{}); }
  ATTNFAST_INLINE Vec chain_rule(Vec gradient, Vec query, Vec key, Vec) const {
    return query + key <= 0.0f ? Vec{} : gradient;
  }
};

struct LeakyRelu {
  float slope;
  ATTNFAST_INLINE Vec value(Vec query, Vec key) const {
    const Vec x = query + key;
    return x > 0.0f ? x : x * slope;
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
      return use(LeakyRelu{shape.negative_slope});
  }
  __builtin_unreachable();  // `activation_named` gives nothing else
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
