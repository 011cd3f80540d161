// Dot-product scores, and their gradients.
#pragma once

#include "cpu/gradient_products.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// As `Scorer::score`. A slope of 0 leaves the scores to their bias, so nothing is read for it.
inline void dot_scores(const Problem& p, Block block, const int64_t* index, Range range,
                       float* scores, int64_t stride) {
  if (p.slope == 0.0f) {
    for (int64_t r = 0; r < block.queries.size(); ++r) {
      memset(scores + r * stride + range.begin, 0, range.size() * sizeof(float));
    }
    return;
  }
  const float slope = p.slope;
  dot_products(
      p.query, p.key, p.dtype, p.width, block, index, range,
      [=](int64_t r, int64_t s, Four dots) { store_four(scores + r * stride + s, dots * slope); });
}

inline void dot_scores_backward(const Problem& p) {
  const Coefficients gradients{p.grad_scores, {}, p.slope};
  if (p.grad_query) multiply(p, gradients, p.key, p.width, p.grad_query);
  if (p.grad_key) multiply_transposed(p, gradients, p.query, p.width, p.grad_key);
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
