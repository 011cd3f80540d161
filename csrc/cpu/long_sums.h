// Sums over very many keys. In one running float32 sum, each term would be rounded to the size of
// all before it, and a million terms would leave four good digits.
#pragma once

#include "cpu/rows.h"
#include "cpu/runtime.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// The terms that one running sum may take.
constexpr int64_t kLongestRun = 1024;

// Adds up term(position), which gives whole vectors.
template <typename Term>
ATTNFAST_INLINE float sum_over(int64_t count, const Term& term) {
  double total = 0.0;
  for (int64_t first = 0; first < count; first += kLongestRun) {
    Vec run{};
    for (int64_t at = first, end = lesser(first + kLongestRun, count); at < end; at += kLanes) {
      run += term(at);
    }
    total += sum(run);
  }
  return static_cast<float>(total);
}

ATTNFAST_INLINE void add_row(const float* from, int64_t count, float* to) {
  for (int64_t at = 0; at < count; at += kLanes) store(to + at, load(to + at) + load(from + at));
}

// Looks after an array of running sums: it sets them aside after each run of terms.
class LongSums {
 public:
  LongSums(float* sums, int64_t size, int64_t terms, Scratch& scratch)
      : sums_(sums),
        size_(size),
        aside_(terms > kLongestRun ? scratch.take<float>(size) : nullptr) {}

  void start() const {
    clear(sums_, size_);
    if (aside_) clear(aside_, size_);
  }

  ATTNFAST_INLINE void before_term(int64_t term) const {
    if (term % kLongestRun != 0 || term == 0) return;
    add_row(sums_, size_, aside_);
    clear(sums_, size_);
  }

  // The array then holds the whole sums.
  void finish() const {
    if (aside_) add_row(aside_, size_, sums_);
  }

 private:
  float* const sums_;
  const int64_t size_;
  float* const aside_;
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
