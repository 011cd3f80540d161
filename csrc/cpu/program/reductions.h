// Functions of a whole row, with torch's results for infinities and NaN.
#pragma once

#include "cpu/exact_functions.h"
#include "cpu/long_sums.h"
#include "cpu/program/runs.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// Pads the row with -inf.
inline float largest_in(float* row, int64_t count) {
  for (int64_t at = count; at % kLanes; ++at) row[at] = -__builtin_inff();
  Vec most = load(row);
  for (int64_t at = kLanes; at < count; at += kLanes) {
    const Vec x = load(row + at);
    most = ((x > most) | (x != x)) ? x : most;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (most[lane] != most[lane]) return most[lane];
  }
  return largest_lane(most);
}

inline void normalise_row(float* row, int64_t count, bool in_logs) {
  const float largest = largest_in(row, count);
  const float total = sum_over(round_up(count, kLanes), [=](int64_t at) {
    const Vec below = load(row + at) - largest, e = exact_exp(below);
    store(row + at, in_logs ? below : e);
    return e;
  });
  const float by = in_logs ? __builtin_logf(total) : 1.0f / total;
  for (int64_t at = 0; at < count; at += kLanes) {
    store(row + at, in_logs ? load(row + at) - by : load(row + at) * by);
  }
}

inline void along_rows(const program::Call& c) {
  const int64_t count = c.first.columns();
  share_items(c.first.rows(), c.first.rows() * count, [&](int64_t r) {
    Scratch scratch;
    float* row = scratch.take<float>(padded(count));
    read_run(c.first, r, {0, count}, row);
    if (c.function == Function::amax) {
      row[0] = largest_in(row, count);
    } else if (c.function == Function::sum || c.function == Function::mean) {
      row[0] = sum_over(round_up(count, kLanes), [=](int64_t at) { return load(row + at); });
      if (c.function == Function::mean) row[0] /= count;
    } else {
      normalise_row(row, count, c.function == Function::log_softmax);
    }
    write_run(row, c.output, r, {0, c.output.columns()});
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
