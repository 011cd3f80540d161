// Functions of each element. They work in floats if any operand holds floats, and else in int64.
#pragma once

#include "cpu/exact_functions.h"
#include "cpu/program/runs.h"

namespace attnfast::cpu::ATTNFAST_ISA {

constexpr int64_t kRun = 512;

// Calls each(a function of three Xs), for the functions that floats and integers share.
template <typename X, typename Each>
ATTNFAST_INLINE void with_selection(Function function, X one, const Each& each) {
  const X zero{};
  if (function == Function::eq) each([=](X a, X b, X) { return a == b ? one : zero; });
  if (function == Function::ne) each([=](X a, X b, X) { return a != b ? one : zero; });
  if (function == Function::lt) each([=](X a, X b, X) { return a < b ? one : zero; });
  if (function == Function::le) each([=](X a, X b, X) { return a <= b ? one : zero; });
  if (function == Function::where) each([=](X a, X b, X c) { return c != zero ? a : b; });
  // NaN in either one shows.
  if (function == Function::minimum) each([](X a, X b, X) { return ((a < b) | (a != a)) ? a : b; });
  if (function == Function::maximum) each([](X a, X b, X) { return ((a > b) | (a != a)) ? a : b; });
}

// The result replaces a.
inline void apply(Function function, Range run, float* a, const float* b, const float* c) {
  const auto each = [&](const auto& f) {
    for (int64_t at = 0; at < run.size(); at += kLanes) {
      store(a + at, f(load(a + at), load(b + at), load(c + at)));
    }
  };
  with_selection(function, splat(1.0f), each);
  if (function == Function::add) each([](Vec x, Vec y, Vec) { return x + y; });
  if (function == Function::sub) each([](Vec x, Vec y, Vec) { return x - y; });
  if (function == Function::mul) each([](Vec x, Vec y, Vec) { return x * y; });
  if (function == Function::div) each([](Vec x, Vec y, Vec) { return x / y; });
  if (function == Function::tanh) each([](Vec x, Vec, Vec) { return tanh(x); });
  if (function == Function::sigmoid) each([](Vec x, Vec, Vec) { return exact_sigmoid(x); });
  if (function == Function::exp) each([](Vec x, Vec, Vec) { return exact_exp(x); });
  if (function == Function::log) each([](Vec x, Vec, Vec) { return exact_log(x); });
}

inline void apply(Function function, Range run, int64_t* a, const int64_t* b, const int64_t* c) {
  const auto each = [&](const auto& f) {
    for (int64_t at = 0; at < run.size(); ++at) a[at] = f(a[at], b[at], c[at]);
  };
  with_selection(function, int64_t{1}, each);
  using Wrapping = uint64_t;  // as torch's integers do in practice
  if (function == Function::add) each([](Wrapping x, Wrapping y, Wrapping) { return x + y; });
  if (function == Function::sub) each([](Wrapping x, Wrapping y, Wrapping) { return x - y; });
  if (function == Function::mul) each([](Wrapping x, Wrapping y, Wrapping) { return x * y; });
  for (int64_t at = 0; function == Function::one_hot && at < run.size(); ++at) {
    a[at] = a[at] == run.begin + at;
  }
}

template <typename Number>
inline void apply_to_run(const program::Call& c, int64_t row, Range run) {
  alignas(64) Number a[kRun], b[kRun], third[kRun];
  read_run(c.first, row, run, a);
  if (c.second) read_run(c.second, row, run, b);
  if (c.third) read_run(c.third, row, run, third);
  apply(c.function, run, a, c.second ? b : a, c.third ? third : a);
  write_run(a, c.output, row, run);
}

inline void move_run(const program::Call& c, int64_t row, Range run) {
  const char* from = c.first.at(row, run.begin);
  char* to = c.output.at(row, run.begin);
  if (c.first.strides[3] == 1 && c.output.strides[3] == 1) {
    memcpy(to, from, run.size() * c.first.bytes);
    return;
  }
  for (int64_t at = 0; at < run.size(); ++at) {
    memcpy(to + at * c.output.step(), from + at * c.first.step(), c.first.bytes);
  }
}

inline void elementwise(const program::Call& c) {
  const auto is_float = [](const Strided& x) { return x && x.type == Type::kFloat; };
  const bool floats = is_float(c.first) || is_float(c.second) || is_float(c.output);
  const auto work = c.output.type == Type::kOther ? move_run
                    : floats                      ? apply_to_run<float>
                                                  : apply_to_run<int64_t>;
  const int64_t rows = c.output.rows(), columns = c.output.columns();
  const int64_t runs = ceil_div(columns, kRun);
  share_items(rows * runs, rows * columns, [&](int64_t item) {
    const int64_t first = item % runs * kRun;
    work(c, item / runs, {first, lesser(first + kRun, columns)});
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
