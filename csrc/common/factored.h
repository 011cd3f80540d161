// When tanh(q + k) may be computed from exp(2q) and exp(2k). See docs/internals/numerics.md.
#pragma once

#include "common/problem.h"

namespace attnfast {

// The bits of |x|. They order like the numbers, with NaN above all, so a maximum cannot lose it.
using Magnitude = int32_t;

ATTNFAST_INLINE Magnitude magnitude_of(float x) {
  int32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits & 0x7fffffff;
}

// Four terms may share a division while |q| and |k| stay below this: (2 exp(2 * 10))^4 = 9e35.
constexpr float kSharedDivisionLimit = 10.0f;
// Each term has its own division up to here: exp(2 * 30) = 1e26.
constexpr float kFactoredLimit = 30.0f;
// The factored form has an absolute error of 1e-7, too much if q and k are all smaller than this.
constexpr float kFactoredFloor = 0.125f;
// That error adds up over the units of a sum, whatever its terms are. Where units are mostly tiny,
// or q and k cancel, the sum is too small to bear it. So a sum is computed again, directly, if it
// comes out below this share of the norm of its coefficients: the score vector for a score, and the
// scores' gradients for the score vector's.
constexpr float kSmallestScore = 1.0f / 32, kSmallestGradient = 1.0f / 64;
// The score vector multiplies those exponentials, and must leave them in range.
constexpr float kVectorFloor = 1e-6f, kVectorLimit = 1e6f;

// largest: of all the |q| and |k| that meet.
ATTNFAST_INLINE bool can_factor(Magnitude largest) {
  return largest >= magnitude_of(kFactoredFloor) && largest <= magnitude_of(kFactoredLimit);
}

ATTNFAST_INLINE bool can_share_division(Magnitude largest) {
  return largest <= magnitude_of(kSharedDivisionLimit);
}

ATTNFAST_INLINE bool can_factor_vector(Magnitude largest) {
  return largest >= magnitude_of(kVectorFloor) && largest <= magnitude_of(kVectorLimit);
}

}  // namespace attnfast
