// Layer normalisation along the last dimension, and batch normalisation with given statistics.
#pragma once

#include "cpu/program/reductions.h"

namespace attnfast::cpu::ATTNFAST_ISA {

inline float epsilon_of(const program::Call& c) {
  float epsilon;
  memcpy(&epsilon, c.epsilon.data, sizeof epsilon);
  return epsilon;
}

inline void layer_norm(const program::Call& c) {
  const int64_t rows = c.first.rows(), count = c.first.columns(), room = padded(count);
  const Range all{0, count};
  share_rows<float>(rows, rows * count, 3 * room, [&](int64_t r, float* spare) {
    const float* row = view_run(c.first, r, all, spare);
    const float* weight = c.weight ? view_run(c.weight, r, all, spare + room) : nullptr;
    const float* bias = c.bias ? view_run(c.bias, r, all, spare + 2 * room) : nullptr;
    const float mean = sum_of(row, count) / count;
    const float squares = sum_over(round_up(count, kLanes), [=](int64_t at) {
      const Vec x = load(row + at) - mean;
      return lane_numbers() < static_cast<int32_t>(lesser(count - at, kLanes)) ? x * x : Vec{};
    });
    const float scale = 1.0f / __builtin_sqrtf(squares / count + epsilon_of(c));
    make_run(c.output, r, all, spare, [=](int64_t at) {
      const Vec x = (load(row + at) - mean) * scale;
      return fma(x, weight ? load(weight + at) : splat(1.0f), bias ? load(bias + at) : Vec{});
    });
  });
}

// The second input is the mean, and the third the variance.
inline void batch_norm(const program::Call& c) {
  const auto is_level = [](const Strided& x) { return !x || x.strides[3] == 0; };
  const bool has_one_channel_in_a_row =
      is_level(c.second) && is_level(c.third) && is_level(c.weight) && is_level(c.bias);
  share_runs(c.output, [&](int64_t r, Range run) {
    alignas(64) float spare[5][kRun];
    const Range channels = has_one_channel_in_a_row ? Range{0, 1} : run;
    const float* mean = view_run(c.second, r, channels, spare[0]);
    const float* variance = view_run(c.third, r, channels, spare[1]);
    const float* weight = c.weight ? view_run(c.weight, r, channels, spare[2]) : nullptr;
    const float* bias = c.bias ? view_run(c.bias, r, channels, spare[3]) : nullptr;
    float *scales = spare[1], *shifts = spare[0];
    for (int64_t at = 0; at < channels.size(); at += kLanes) {
      const Vec inverse = 1.0f / exact_sqrt(load(variance + at) + epsilon_of(c));
      const Vec scale = weight ? inverse * load(weight + at) : inverse;
      store(shifts + at, (bias ? load(bias + at) : Vec{}) - load(mean + at) * scale);
      store(scales + at, scale);
    }
    const float* x = view_run(c.first, r, run, spare[4]);
    const Vec scale = splat(scales[0]), shift = splat(shifts[0]);
    make_run(c.output, r, run, spare[4], [=](int64_t at) {
      return has_one_channel_in_a_row ? fma(load(x + at), scale, shift)
                                      : fma(load(x + at), load(scales + at), load(shifts + at));
    });
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
