// Functions of each element. They work in floats if any operand holds floats, and else in int64.
#pragma once

#include "cpu/exact_functions.h"
#include "cpu/program/runs.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// Calls each(a function of three Xs), for the functions that floats and integers share.
template <typename X, typename Each>
ATTNFAST_INLINE void with_selection(Function function, X one, const Each& each) {
  const X zero{};
  if (function == Function::eq) each([=](X a, X b, X) { return a == b ? one : zero; });
  if (function == Function::ne) each([=](X a, X b, X) { return a != b ? one : zero; });
  if (function == Function::lt) each([=](X a, X b, X) { return a < b ? one : zero; });
  if (function == Function::le) each([=](X a, X b, X) { return a <= b ? one : zero; });
  if (function == Function::where) each([=](X a, X b, X c) { return c != zero ? a : b; });
  if (function == Function::minimum) each([](X a, X b, X) { return minimum(a, b); });
  if (function == Function::maximum) each([](X a, X b, X) { return maximum(a, b); });
  if (function == Function::clamp) each([](X a, X b, X c) { return minimum(maximum(a, b), c); });
  // Zero times a number is zero, unless the number is infinite or NaN.
  if (function == Function::isfinite)
    each([=](X a, X, X) { return a * zero == zero ? one : zero; });
  if (function == Function::isinf) {
    each([=](X a, X, X) { return ((a * zero != zero) & (a == a)) ? one : zero; });
  }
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
  if (function == Function::mul_add) each([](Vec x, Vec y, Vec z) { return fma(x, y, z); });
  if (function == Function::cube) each([](Vec x, Vec, Vec) { return x * x * x; });
  if (function == Function::abs) each([](Vec x, Vec, Vec) { return magnitude_of(x); });
  if (function == Function::div) each([](Vec x, Vec y, Vec) { return x / y; });
  if (function == Function::sqrt) each([](Vec x, Vec, Vec) { return exact_sqrt(x); });
  if (function == Function::rsqrt) each([](Vec x, Vec, Vec) { return 1.0f / exact_sqrt(x); });
  if (function == Function::exp) each([](Vec x, Vec, Vec) { return exact_exp(x); });
  if (function == Function::log) each([](Vec x, Vec, Vec) { return exact_log(x); });
  if (function == Function::log1p) each([](Vec x, Vec, Vec) { return exact_log1p(x); });
  if (function == Function::tanh) each([](Vec x, Vec, Vec) { return tanh(x); });
  if (function == Function::sigmoid) each([](Vec x, Vec, Vec) { return exact_sigmoid(x); });
  if (function == Function::leaky_relu)
    each([](Vec x, Vec y, Vec) { return x > 0.0f ? x : x * y; });
  if (function == Function::gelu) each([](Vec x, Vec, Vec) { return gelu(x); });
  if (function == Function::gelu_tanh) each([](Vec x, Vec, Vec) { return gelu_by_tanh(x); });
  if (function == Function::silu) each([](Vec x, Vec, Vec) { return x / (1.0f + exact_exp(-x)); });
  if (function == Function::softplus) each([](Vec x, Vec y, Vec z) { return softplus(x, y, z); });
  for (int64_t at = 0; function == Function::pow && at < run.size(); ++at) {
    a[at] = __builtin_powf(a[at], b[at]);
  }
  const double first = run.begin;
  for (int32_t at = 0; function == Function::arange && at < run.size(); ++at) {
    a[at] = static_cast<float>(a[at] + b[at] * (first + at));
  }
}

inline void apply(Function function, Range run, int64_t* a, const int64_t* b, const int64_t* c) {
  const auto each = [&](const auto& f) {
    for (int64_t at = 0; at < run.size(); ++at) a[at] = f(a[at], b[at], c[at]);
  };
  with_selection(function, int64_t{1}, each);
  if (function == Function::add) each([](Wrapping x, Wrapping y, Wrapping) { return x + y; });
  if (function == Function::sub) each([](Wrapping x, Wrapping y, Wrapping) { return x - y; });
  if (function == Function::mul) each([](Wrapping x, Wrapping y, Wrapping) { return x * y; });
  if (function == Function::cube) each([](Wrapping x, Wrapping, Wrapping) { return x * x * x; });
  if (function == Function::mul_add) {
    each([](Wrapping x, Wrapping y, Wrapping z) { return x * y + z; });
  }
  // They round down, as Python's do. A divisor that is not positive is never asked for.
  if (function == Function::quotient)
    each([](int64_t x, int64_t y, int64_t) { return y > 0 ? x / y - (x % y < 0) : 0; });
  if (function == Function::remainder)
    each([](int64_t x, int64_t y, int64_t) { return y > 0 ? x % y + (x % y < 0) * y : 0; });
  if (function == Function::abs)
    each([](Wrapping x, Wrapping, Wrapping) { return x >> 63 ? -x : x; });
  for (int64_t at = 0; function == Function::arange && at < run.size(); ++at) {
    a[at] += static_cast<Wrapping>(b[at]) * (run.begin + at);
  }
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
  move_elements(c.first.at(row, run.begin), c.first.step(), c.output.at(row, run.begin),
                c.output.step(), run.size(), c.first.bytes);
}

inline void elementwise(const program::Call& c) {
  const auto is_float = [](const Strided& x) { return x && x.type == Type::kFloat; };
  const bool floats =
      is_float(c.first) || is_float(c.second) || is_float(c.third) || is_float(c.output);
  const auto work = c.output.type == Type::kOther ? move_run
                    : floats                      ? apply_to_run<float>
                                                  : apply_to_run<int64_t>;
  share_runs(c.output, [&](int64_t row, Range run) { work(c, row, run); });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
