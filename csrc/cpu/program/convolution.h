// A convolution of images, channels first, as products of its filters with gathered patches. Vector
// lanes run along the output's positions, so a filter of few taps wastes none.
#pragma once

#include "cpu/program/runs.h"
#include "cpu/small_product.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// What one task takes at a time: the patches stay in L1, and the sums in L2.
constexpr int64_t kPatchPositions = 64, kPatchTaps = 128, kMostFilters = 512;

// Consecutive positions of the output, counted through the whole batch, cut at the ends of rows.
class Positions {
 public:
  struct Stretch {
    int64_t image, y, x, count, column;  // the column is its place among the positions
  };

  Positions(const Strided& output, Range own) {
    const int64_t height = output.sizes[2], width = output.columns();
    for (int64_t at = own.begin; at < own.end; at += stretches_[count_++].count) {
      const int64_t row = at / width, x = at % width;
      const int64_t count = lesser(width - x, own.end - at);
      stretches_[count_] = {row / height, row % height, x, count, at - own.begin};
    }
  }

  const Stretch* begin() const { return stretches_; }
  const Stretch* end() const { return stretches_ + count_; }

 private:
  Stretch stretches_[kPatchPositions];
  int64_t count_ = 0;
};

ATTNFAST_INLINE float* pixel_of(const Strided& x, int64_t image, int64_t channel, int64_t y,
                                int64_t column) {
  const int64_t* by = x.strides;
  return reinterpret_cast<float*>(x.data) + image * by[0] + channel * by[1] + y * by[2] +
         column * by[3];
}

ATTNFAST_INLINE void move_floats(const float* from, int64_t from_step, float* to, int64_t to_step,
                                 int64_t count) {
  if (from_step == 1 && to_step == 1 && count >= kLanes) {
    for (int64_t at = 0; at + kLanes < count; at += kLanes) store(to + at, load(from + at));
    return store(to + count - kLanes, load(from + count - kLanes));
  }
  for (int64_t at = 0; at < count; ++at) to[at * to_step] = from[at * from_step];
}

// What one tap of a filter meets at each position, with zeros for the padding.
ATTNFAST_INLINE void gather_tap(const program::Call& c, const Positions& positions, int64_t channel,
                                int64_t tap_y, int64_t tap_x, float* to) {
  const int64_t height = c.first.sizes[2], width = c.first.columns(), stride = c.across.stride;
  const auto steps_to = [=](int64_t distance) {
    return distance <= 0 ? 0 : stride == 1 ? distance : ceil_div(distance, stride);
  };
  clear(to, kPatchPositions);
  for (const Positions::Stretch& own : positions) {
    const int64_t y = own.y * c.down.stride + tap_y * c.down.dilation - c.down.padding;
    const int64_t x = own.x * stride + tap_x * c.across.dilation - c.across.padding;
    const Range inside{steps_to(-x), lesser(own.count, steps_to(width - x))};
    if (y < 0 || y >= height || inside.size() <= 0) continue;
    const float* from = pixel_of(c.first, own.image, channel, y, x + inside.begin * stride);
    const int64_t step = inside.size() > 1 ? stride * c.first.strides[3] : 1;
    move_floats(from, step, to + own.column + inside.begin, 1, inside.size());
  }
}

// Some filters of one group, which reads the channels from `channel` on.
inline void convolve_part(const program::Call& c, Range own, int64_t channel, Range filters) {
  const Strided& weight = c.weight;
  const int64_t height = weight.sizes[2], width = weight.columns();
  const int64_t taps = weight.sizes[1] * height * width;
  const Positions positions(c.output, own);
  Scratch scratch;
  const Rows sums{scratch.take<float>(filters.size() * kPatchPositions), kPatchPositions};
  const Rows patches{scratch.take<float>(kPatchTaps * kPatchPositions), kPatchPositions};
  for (int64_t f = 0; f < filters.size(); ++f) {
    const float bias = c.bias ? *pixel_of(c.bias, 0, 0, 0, filters.begin + f) : 0.0f;
    for (int64_t at = 0; at < kPatchPositions; at += kLanes) store(sums[f] + at, splat(bias));
  }
  for (int64_t first = 0, y = 0, x = 0; first < taps; first += kPatchTaps) {
    const int64_t count = lesser(kPatchTaps, taps - first);
    for (int64_t tap = 0; tap < count; ++tap) {
      gather_tap(c, positions, channel, y, x, patches[tap]);
      if (++x == width) x = 0, ++y;
      if (y == height) y = 0, ++channel;
    }
    const Numbers factors{pixel_of(weight, filters.begin, 0, 0, 0) + first, weight.strides[0], 1};
    add_product(sums, factors, patches, filters.size(), count, padded(own.size()));
  }
  for (int64_t f = 0; f < filters.size(); ++f) {
    for (const Positions::Stretch& part : positions) {
      float* to = pixel_of(c.output, part.image, filters.begin + f, part.y, part.x);
      move_floats(sums[f] + part.column, 1, to, c.output.strides[3], part.count);
    }
  }
}

inline void convolve(const program::Call& c) {
  const int64_t outputs = c.weight.sizes[0], channels = c.weight.sizes[1];
  const int64_t groups = c.first.sizes[1] / channels, filters = outputs / groups;
  const int64_t positions = c.output.rows() / outputs * c.output.columns();
  const int64_t taps = c.weight.rows() / outputs * c.weight.columns();
  const int64_t tiles = ceil_div(positions, kPatchPositions);
  // Gathering a patch costs about as much as using it for four filters.
  const int64_t threads = threads_for(positions * (outputs + 4 * groups) * taps / 8);
  const int64_t parts =
      greater(lesser(parts_to_balance(tiles * groups, threads), ceil_div(filters, kTile)),
              ceil_div(filters, kMostFilters));
  for_each_task(tiles * groups * parts, threads, [&](int64_t task) {
    const int64_t first = task % tiles * kPatchPositions, group = task / tiles / parts;
    const Range own = piece(filters, kTile, task / tiles % parts, parts);
    convolve_part(c, {first, lesser(first + kPatchPositions, positions)}, group * channels,
                  {group * filters + own.begin, group * filters + own.end});
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
