// Functions of a whole row, with torch's results for infinities and NaN.
#pragma once

#include "cpu/exact_functions.h"
#include "cpu/long_sums.h"
#include "cpu/program/columns.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// Pads the row with -inf.
inline float largest_in(float* row, int64_t count) {
  for (int64_t at = count; at % kLanes; ++at) row[at] = -__builtin_inff();
  // NaN is looked for on the side, which keeps the chain from vector to vector short.
  Vec most = load(row);
  Ints has_nan = most != most;
  for (int64_t at = kLanes; at < count; at += kLanes) {
    const Vec x = load(row + at);
    most = at_least(most, x), has_nan |= x != x;
  }
  return lanes_above(has_nan ? splat(1.0f) : Vec{}, 0.0f) ? __builtin_nanf("") : largest_lane(most);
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

inline float sum_of(const float* row, int64_t count) {
  return sum_over(round_up(count, kLanes), [=](int64_t at) { return load(row + at); });
}

inline float log_sum_exp(float* row, int64_t count) {
  const float largest = largest_in(row, count);
  if (!__builtin_isfinite(largest)) return largest;
  const auto term = [=](int64_t at) { return exact_exp(load(row + at) - largest); };
  return largest + __builtin_logf(sum_over(round_up(count, kLanes), term));
}

// The first place of the row's largest number, or of its first NaN.
inline int64_t place_of_largest(float* row, int64_t count) {
  const float largest = largest_in(row, count);
  for (int64_t at = 0;; at += kLanes) {
    const Vec x = load(row + at);
    const uint32_t lanes = lanes_above(((x == largest) | (x != x)) ? splat(1.0f) : Vec{}, 0.0f);
    if (lanes) return at + __builtin_ctz(lanes);
  }
}

inline int64_t place_of_largest(const int64_t* row, int64_t count) {
  int64_t place = 0, largest = row[0];
  for (int64_t at = 1; at < count; ++at) {
    if (row[at] > largest) place = at, largest = row[at];
  }
  return place;
}

// These reverse the order of numbers, and undo themselves.
inline void reflect(float* row, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes) store(row + at, -load(row + at));
}

inline void reflect(int64_t* row, int64_t count) {
  for (int64_t at = 0; at < count; ++at) row[at] = ~row[at];
}

// In both, the results replace the start of the row.
inline void apply_along(Function function, float* row, int64_t count) {
  if (function == Function::amax || function == Function::amin) row[0] = largest_in(row, count);
  if (function == Function::sum) row[0] = sum_of(row, count);
  if (function == Function::mean) row[0] = sum_of(row, count) / count;
  if (function == Function::logsumexp) row[0] = log_sum_exp(row, count);
  if (function == Function::softmax) normalise_row(row, count, false);
  if (function == Function::log_softmax) normalise_row(row, count, true);
  double total = 0.0;
  for (int64_t at = 0; function == Function::cumsum && at < count; ++at) {
    row[at] = static_cast<float>(total += row[at]);
  }
}

inline void apply_along(Function function, int64_t* row, int64_t count) {
  Wrapping total = 0;
  if (function == Function::sum) {
    for (int64_t at = 0; at < count; ++at) total += row[at];
    row[0] = total;
  } else if (function == Function::cumsum) {
    for (int64_t at = 0; at < count; ++at) row[at] = total += row[at];
  } else {
    row[0] = row[place_of_largest(row, count)];
  }
}

// An output row comes from `folded` rows of the input, which are joined.
template <typename Number>
inline void along_rows_of(const program::Call& c) {
  const Function f = c.function;
  const int64_t rows = c.output.rows(), folded = c.first.rows() / rows;
  const int64_t columns = c.first.columns(), count = folded * columns;
  share_rows<Number>(rows, rows * count, padded(count) + kLanes, [&](int64_t r, Number* row) {
    for (int64_t at = 0; at < folded; ++at) {
      read_run(c.first, r * folded + at, {0, columns}, row + at * columns);
    }
    for (int64_t at = count; folded > 1 && at % kLanes; ++at) row[at] = 0;
    if (f == Function::amin || f == Function::argmin) reflect(row, count);
    if (f == Function::argmax || f == Function::argmin) {
      const int64_t place = place_of_largest(row, count);
      return write_run(&place, c.output, r, {0, 1});
    }
    apply_along(f, row, count);
    if (f == Function::amin) reflect(row, 1);
    write_run(row, c.output, r, {0, c.output.columns()});
  });
}

inline void along_rows(const program::Call& c) {
  if (const int dim = dimension_of_lanes(c); dim >= 0) return down_columns(c, dim);
  const bool is_whole = c.first.type != Type::kFloat && c.output.type == Type::kInt64;
  is_whole ? along_rows_of<int64_t>(c) : along_rows_of<float>(c);
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
