// The ways to compute one element. `add` puts the terms of some units on a sum, and `chain_rule`
// takes a gradient back through the activation.
#pragma once

#include "common/factored.h"
#include "cuda/rows.cuh"

namespace attnfast::cuda {

// exp(2x), for |x| <= kFactoredLimit. The exponent's rounding error grows with x, so it is put
// back.
ATTNFAST_DEVICE float exp_of_twice(float x) {
  const float octaves = x * 2.88539008f;
  const float rest = fmaf(octaves, -0.346573590f, x);
  const float power = approximate_exp2(octaves);
  return fmaf(power + power, rest, power);
}

ATTNFAST_DEVICE Pack exp_of_twice(Pack x) {
#pragma unroll
  for (int u = 0; u < kPack; ++u) x[u] = exp_of_twice(x[u]);
  return x;
}

ATTNFAST_DEVICE Magnitude largest_of(const Pack& x, Magnitude largest = 0) {
#pragma unroll
  for (int u = 0; u < kPack; ++u) largest = max(largest, magnitude_of(x[u]));
  return largest;
}

// The score vector takes part in the range guard only by ruling the factored forms out. A small one
// is safe here, since it multiplies nothing less than 1.
ATTNFAST_DEVICE Magnitude range_check_of_vector(const Pack& vector) {
  return largest_of(vector) > magnitude_of(kVectorLimit) ? INT32_MAX : 0;
}

// These two take exp(2q) and exp(2k), and sum w / (1 + exp(2q) exp(2k)). As tanh = 1 - 2 / (...),
// the score is -2 times a sum that starts at `centre`. Starting there, every few units, keeps the
// sum small when the w share a sign.
template <int kCount>
ATTNFAST_DEVICE float centre(const Floats<kCount>& w) {
  float sum = w[0];
#pragma unroll
  for (int u = 1; u < kCount; ++u) sum += w[u];
  return -0.5f * sum;
}

struct PairedTanh {
  template <int kCount>
  ATTNFAST_DEVICE float add(float sum, const Floats<kCount>& q, const Floats<kCount>& k,
                            const Floats<kCount>& w) const {
#pragma unroll
    for (int u = 0; u < kCount; u += 2) {
      const float d0 = fmaf(q[u], k[u], 1.0f), d1 = fmaf(q[u + 1], k[u + 1], 1.0f);
      sum = fmaf(fmaf(w[u], d1, w[u + 1] * d0), approximate_reciprocal(d0 * d1), sum);
    }
    return sum;
  }
};

// A form whose terms are independent.
template <typename Form>
struct Termwise {
  template <int kCount>
  ATTNFAST_DEVICE float add(float sum, const Floats<kCount>& q, const Floats<kCount>& k,
                            const Floats<kCount>& w) const {
    const Form& form = static_cast<const Form&>(*this);
#pragma unroll
    for (int u = 0; u < kCount; ++u) sum = form.add_term(sum, q[u], k[u], w[u]);
    return sum;
  }
};

// A product that overflows gives 0, which is right.
struct UnpairedTanh : Termwise<UnpairedTanh> {
  ATTNFAST_DEVICE float add_term(float sum, float q, float k, float w) const {
    return fmaf(w, approximate_reciprocal(fmaf(q, k, 1.0f)), sum);
  }
};

// The backward of the weighted sum has the shape of the scores.
struct DotProduct : Termwise<DotProduct> {
  ATTNFAST_DEVICE float add_term(float sum, float q, float k, float) const {
    return fmaf(q, k, sum);
  }
};

// A form that takes q and k as they are.
template <typename Form>
struct Direct : Termwise<Form> {
  ATTNFAST_DEVICE float add_term(float sum, float q, float k, float w) const {
    return fmaf(w, static_cast<const Form&>(*this).value(q + k), sum);
  }
};

struct DirectTanh : Direct<DirectTanh> {
  ATTNFAST_DEVICE float value(float x) const { return tanhf(x); }
  ATTNFAST_DEVICE float chain_rule(float gradient, float, float value) const {
    return gradient * fmaf(-value, value, 1.0f);
  }
};

// The comparisons are those that let a NaN through.
struct Relu : Direct<Relu> {
  ATTNFAST_DEVICE float value(float x) const { return x <= 0.0f ? 0.0f : x; }
  ATTNFAST_DEVICE float chain_rule(float gradient, float x, float) const {
    return x <= 0.0f ? 0.0f : gradient;
  }
};

struct LeakyRelu : Direct<LeakyRelu> {
  float slope;
  ATTNFAST_DEVICE float value(float x) const { return x > 0.0f ? x : x * slope; }
  ATTNFAST_DEVICE float chain_rule(float gradient, float x, float) const {
    return x > 0.0f ? gradient : gradient * slope;
  }
};

// With no default, the compiler refuses an activation that has no form here.
template <typename Use>
ATTNFAST_DEVICE void with_direct_form(const Shape& shape, const Use& use) {
  switch (shape.activation) {
    case Activation::kTanh:
      return use(DirectTanh{});
    case Activation::kRelu:
      return use(Relu{});
    case Activation::kLeakyRelu:
      return use(LeakyRelu{{}, shape.slope});
  }
  __builtin_unreachable();  // `activation_named` gives nothing else
}

// Scoring without a score vector is a dot product.
ATTNFAST_DEVICE bool is_dot_product(const Problem& p) { return !p.score_vector; }

ATTNFAST_DEVICE bool may_factor(const Problem& p) {
  return p.activation == Activation::kTanh && !p.key_bias && !p.key_features && !is_dot_product(p);
}

template <typename Use>
ATTNFAST_DEVICE void with_plain_form(const Problem& p, const Use& use) {
  if (is_dot_product(p)) {
    use(DotProduct{});
  } else {
    with_direct_form(p, use);
  }
}

}  // namespace attnfast::cuda
