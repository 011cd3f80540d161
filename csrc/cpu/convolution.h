// Key features from the weights of earlier steps: a centred convolution along the keys.
//
// With the channels of a position side by side, the window of key j is the C K numbers from j C on.
// The windows are thus the rows of a matrix, which overlap, and the convolution is a small product.
// The backward computes the features again, so a training step keeps only its history.
#pragma once

#include "cpu/long_sums.h"
#include "cpu/low_rank.h"
#include "cpu/partition.h"

namespace attnfast::cpu::ATTNFAST_ISA {

class Convolution {
 public:
  // Gives the problem key features, and room for their gradient if it needs one.
  Convolution(Problem& p, Scratch& scratch)
      : p_(p),
        window_(p.channels * p.taps),
        rows_(p.batch * p.queries),
        threads_(threads_for(rows_ * p.keys * window_ * p.features / kLanes)),
        filters_(take_zeros(p.features, window_, scratch)) {
    float* taps = scratch.take<float>(padded(p.taps));
    for (int64_t f = 0; f < p.features; ++f) {
      for (int64_t c = 0; c < p.channels; ++c) {
        load_row(row_of(p.filters, p.dtype, f, c), p.taps, taps);
        for (int64_t t = 0; t < p.taps; ++t) filters_[f][t * p.channels + c] = taps[t];
      }
    }
    const Rows by_tap = take_zeros(window_, p.features, scratch);
    transpose(filters_, p.features, window_, by_tap);
    p.key_features = take_features(scratch);
    if (p.grad_history) p.grad_key_features = take_features(scratch);
    for_each_task(rows_, threads_, [&](int64_t row) { convolve(row, by_tap); });
  }

  // From grad_key_features to the gradients of the history and the filters.
  void backward() const {
    Scratch shared;
    const int64_t tasks = lesser(rows_, 4 * threads_);
    const Rows by_task = take_zeros(tasks * window_, p_.features, shared);
    for_each_task(tasks, threads_, [&](int64_t task) {
      const Range mine = piece(rows_, 1, task, tasks);
      for (int64_t row = mine.begin; row < mine.end; ++row)
        derive(row, by_task.from(task * window_));
    });
    for (int64_t task = 1; task < tasks; ++task) {
      add_row(by_task[task * window_], window_ * by_task.stride, by_task.data);
    }
    float* taps = shared.take<float>(padded(p_.taps));
    clear(taps, padded(p_.taps));
    for (int64_t f = 0; f < p_.features; ++f) {
      for (int64_t c = 0; c < p_.channels; ++c) {
        for (int64_t t = 0; t < p_.taps; ++t) taps[t] = by_task[t * p_.channels + c][f];
        store_row(taps, p_.taps, row_of(p_.grad_filters, p_.dtype, f, c));
      }
    }
  }

 private:
  static constexpr int64_t kPanel = 32;

  Operand take_features(Scratch& scratch) const {
    const int64_t per_query = p_.keys * p_.features;
    return {scratch.take<char>(rows_ * per_query * size_of(p_.dtype)),
            {p_.queries * per_query, per_query, p_.features}};
  }

  Row in_row(const Operand& tensor, int64_t row, int64_t at) const {
    return row_of(tensor, p_.dtype, row / p_.queries, row % p_.queries, at);
  }

  // The positions of one row, with half a window of zeros at each end.
  float* take_positions(Scratch& scratch) const {
    const int64_t size = padded(p_.keys * p_.channels) + padded(window_);
    float* positions = scratch.take<float>(size);
    clear(positions, size);
    return positions;
  }

  int64_t place_of(int64_t key, int64_t channel) const {
    return (key + p_.taps / 2) * p_.channels + channel;
  }

  Numbers windows_of(int64_t row, Scratch& scratch) const {
    float* positions = take_positions(scratch);
    float* channel = scratch.take<float>(padded(p_.keys));
    for (int64_t c = 0; c < p_.channels; ++c) {
      load_row(in_row(p_.history, row, c), p_.keys, channel);
      for (int64_t j = 0; j < p_.keys; ++j) positions[place_of(j, c)] = channel[j];
    }
    return {positions, p_.channels, 1};
  }

  void convolve(int64_t row, Rows by_tap) const {
    Scratch scratch;
    const Numbers windows = windows_of(row, scratch);
    const Rows panel = take_rows(kPanel, p_.features, scratch);
    const Row features = in_row(p_.key_features, row, 0);
    for (int64_t first = 0; first < p_.keys; first += kPanel) {
      const int64_t count = lesser(kPanel, p_.keys - first);
      clear(panel.data, count * panel.stride);
      add_product(panel, windows.from(first), by_tap, count, window_, padded(p_.features));
      for (int64_t c = 0; c < count; ++c) {
        store_row(panel[c], p_.features, features + (first + c) * p_.features);
      }
    }
  }

  void derive(int64_t row, Rows grad_filters) const {
    Scratch scratch;
    const Numbers windows = windows_of(row, scratch);
    const Rows panel = take_rows(kPanel, p_.features, scratch);
    const Rows grad_windows = take_rows(kPanel, window_, scratch);
    const Rows own = take_rows(window_, p_.features, scratch);
    const LongSums own_sums(own.data, window_ * own.stride, p_.keys, scratch);
    float* grad_positions = take_positions(scratch);
    const Row grad_features = in_row(p_.grad_key_features, row, 0);
    own_sums.start();
    for (int64_t first = 0; first < p_.keys; first += kPanel) {
      const int64_t count = lesser(kPanel, p_.keys - first);
      for (int64_t c = 0; c < count; ++c) {
        load_row(grad_features + (first + c) * p_.features, p_.features, panel[c]);
      }
      own_sums.before_term(first);
      add_product(own, windows.from(first).transposed(), panel, window_, count,
                  padded(p_.features));
      clear(grad_windows.data, count * grad_windows.stride);
      add_product(grad_windows, numbers_of(panel), filters_, count, p_.features, padded(window_));
      for (int64_t c = 0; c < count; ++c) {
        // Past the window there is padding, which is NaN if the gradient is infinite.
        for (int64_t at = window_; at < padded(window_); ++at) grad_windows[c][at] = 0.0f;
      }
      for (int64_t c = 0; c < count; ++c) {
        add_row(grad_windows[c], padded(window_), grad_positions + (first + c) * p_.channels);
      }
    }
    own_sums.finish();
    add_row(own.data, window_ * own.stride, grad_filters.data);
    float* channel = scratch.take<float>(padded(p_.keys));
    clear(channel, padded(p_.keys));
    for (int64_t c = 0; c < p_.channels; ++c) {
      for (int64_t j = 0; j < p_.keys; ++j) channel[j] = grad_positions[place_of(j, c)];
      store_row(channel, p_.keys, in_row(p_.grad_history, row, c));
    }
  }

  const Problem& p_;
  const int64_t window_, rows_, threads_;
  const Rows filters_;  // (F, K C)
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
