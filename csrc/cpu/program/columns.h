// Reductions of floats along a dimension that is not dense, such as a mean over time. Vector lanes
// run along a dense dimension that is kept, so memory is read in order.
#pragma once

#include "cpu/exact_functions.h"
#include "cpu/long_sums.h"
#include "cpu/program/runs.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// The last dimension that a call keeps, if lanes can run along it, or else -1.
inline int dimension_of_lanes(const program::Call& c) {
  const Function f = c.function;
  int dim = program::kRank - 2;
  while (f != Function::cumsum && dim > 0 && c.output.sizes[dim] == 1) --dim;
  const bool is_dense = c.first.strides[dim] == 1 && c.output.sizes[dim] >= 8;
  const bool has_form = f != Function::softmax && f != Function::log_softmax;
  const bool has_floats = c.first.type == Type::kFloat && c.output.type != Type::kBool;
  return is_dense && has_form && has_floats ? dim : -1;
}

inline Strided with_last(Strided x, int dim) {
  for (; dim + 1 < program::kRank; ++dim) {
    const int64_t size = x.sizes[dim], stride = x.strides[dim];
    x.sizes[dim] = x.sizes[dim + 1], x.strides[dim] = x.strides[dim + 1];
    x.sizes[dim + 1] = size, x.strides[dim + 1] = stride;
  }
  return x;
}

// The same run in each of `count` consecutive rows.
struct Columns {
  const Strided& x;
  int64_t first_row, count;
  Range run;

  // before(row), and then use(row, position, vector) along that row's run.
  template <typename Before, typename Use>
  ATTNFAST_INLINE void each(const Before& before, const Use& use) const {
    for (int64_t row = 0; row < count; ++row) {
      before(row);
      read_row_as<DType::kFloat32>(x.at(first_row + row, run.begin), run.size(),
                                   [&](int64_t at, Vec vector) { use(row, at, vector); });
    }
  }

  // Adds up term(position, vector) over the rows.
  template <typename Term>
  ATTNFAST_INLINE void sum(float* sums, const Term& term) const {
    Scratch scratch;
    const LongSums long_sums(sums, padded(run.size()), count, scratch);
    long_sums.start();
    each([&](int64_t row) { long_sums.before_term(row); },
         [&](int64_t, int64_t at, Vec own) { store(sums + at, load(sums + at) + term(at, own)); });
    long_sums.finish();
  }

  // The largest of sign * x, and use(row, position, the lanes in which that row brought a new one).
  template <typename Use>
  ATTNFAST_INLINE void largest(float sign, float* most, const Use& use) const {
    for (int64_t at = 0; at < padded(run.size()); ++at) most[at] = -__builtin_inff();
    each([](int64_t) {},
         [&](int64_t row, int64_t at, Vec own) {
           const Vec old = load(most + at), signed_own = sign * own;
           const Ints is_new = ~(signed_own <= old) & (old == old);  // the first NaN stays
           store(most + at, is_new ? signed_own : old), use(row, at, is_new);
         });
  }
};

inline void add_up_columns(const Columns& columns, const Strided& output) {
  double totals[kRun] = {};
  alignas(64) float numbers[kRun];
  const Range run = columns.run;
  for (int64_t row = columns.first_row; row < columns.first_row + columns.count; ++row) {
    read_run(columns.x, row, run, numbers);
    for (int64_t at = 0; at < run.size(); ++at) {
      numbers[at] = static_cast<float>(totals[at] += numbers[at]);
    }
    write_run(numbers, output, row, run);
  }
}

inline void place_extremes(const Columns& columns, float sign, const Strided& output, int64_t row) {
  alignas(64) float most[kRun];
  Ints places[kRun / kLanes] = {};
  columns.largest(sign, most, [&](int64_t own, int64_t at, Ints is_new) {
    places[at / kLanes] = is_new ? Ints{} + static_cast<int32_t>(own) : places[at / kLanes];
  });
  int64_t wide[kRun];
  for (int64_t at = 0; at < columns.run.size(); ++at) wide[at] = places[at / kLanes][at % kLanes];
  write_run(wide, output, row, columns.run);
}

inline void reduce_columns(Function f, const Columns& columns, const Strided& output, int64_t row) {
  const float sign = f == Function::amin || f == Function::argmin ? -1.0f : 1.0f;
  if (f == Function::cumsum) return add_up_columns(columns, output);
  if (output.type == Type::kInt64) return place_extremes(columns, sign, output, row);
  alignas(64) float most[kRun], sums[kRun];
  const auto finish = [&](const auto& make) { make_run(output, row, columns.run, sums, make); };
  if (f == Function::sum || f == Function::mean) {
    const float divisor = f == Function::mean ? columns.count : 1;
    columns.sum(sums, [](int64_t, Vec x) { return x; });
    return finish([&](int64_t at) { return load(sums + at) / divisor; });
  }
  columns.largest(sign, most, [](int64_t, int64_t, Ints) {});
  if (f != Function::logsumexp) return finish([&](int64_t at) { return sign * load(most + at); });
  columns.sum(sums, [&](int64_t at, Vec x) { return exact_exp(x - load(most + at)); });
  finish([&](int64_t at) {
    const Vec largest = load(most + at);
    return largest * 0.0f == 0.0f ? largest + exact_log(load(sums + at)) : largest;
  });
}

inline void down_columns(const program::Call& c, int dim) {
  const Strided x = with_last(c.first, dim), output = with_last(c.output, dim);
  const int64_t count =
      c.function == Function::cumsum ? c.first.columns() : x.rows() / output.rows();
  const int64_t width = x.columns(), runs = ceil_div(width, kRun);
  share_items(x.rows() / count * runs, x.rows() * width, [&](int64_t item) {
    const int64_t row = item / runs, first = item % runs * kRun;
    const Range run{first, lesser(first + kRun, width)};
    reduce_columns(c.function, {x, row * count, count, run}, output, row);
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
