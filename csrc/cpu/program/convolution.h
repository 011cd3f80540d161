// A convolution of images, channels first, as products of its filters with gathered patches. Vector
// lanes run along the output's positions, so a filter of few taps wastes none.
#pragma once

#include "cpu/program/runs.h"
#include "cpu/small_product.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// What one task takes at a time: the patches stay in L1, and the sums in L2.
constexpr int64_t kPatchPositions = 64, kPatchTaps = 128, kMostFilters = 512;
constexpr int64_t kSpareFloats = kPatchTaps * kPatchPositions;
constexpr int64_t kFewestSlidingTaps = 8, kFewestSlidingPositions = 48;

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
  if (from_step == 2 && to_step == 1) {  // the usual stride, which the compiler then vectorises
    for (int64_t at = 0; at < count; ++at) to[at] = from[2 * at];
  } else {
    for (int64_t at = 0; at < count; ++at) to[at * to_step] = from[at * from_step];
  }
}

// What one tap of a filter meets along a stretch. It leaves out the places of the padding.
ATTNFAST_INLINE void gather_tap(const program::Call& c, const Positions::Stretch& own,
                                int64_t channel, int64_t tap_y, int64_t tap_x, float* to) {
  const int64_t height = c.first.sizes[2], width = c.first.columns(), stride = c.across.stride;
  const auto steps_to = [=](int64_t distance) {
    return distance <= 0 ? 0 : stride == 1 ? distance : ceil_div(distance, stride);
  };
  const int64_t y = own.y * c.down.stride + tap_y * c.down.dilation - c.down.padding;
  const int64_t x = own.x * stride + tap_x * c.across.dilation - c.across.padding;
  const Range inside{steps_to(-x), lesser(own.count, steps_to(width - x))};
  if (y < 0 || y >= height || inside.size() <= 0) return;
  const float* from = pixel_of(c.first, own.image, channel, y, x + inside.begin * stride);
  const int64_t step = inside.size() > 1 ? stride * c.first.strides[3] : 1;
  move_floats(from, step, to + own.column + inside.begin, 1, inside.size());
}

// Some filters of one group, which reads the channels from `channel` on.
struct Filters {
  Numbers taps;
  int64_t count, channel;
};

inline void add_by_patches(const program::Call& c, const Positions& positions, Filters filters,
                           Rows sums, int64_t columns, float* spare) {
  const int64_t height = c.weight.sizes[2], width = c.weight.columns();
  const int64_t taps = c.weight.sizes[1] * height * width;
  const Rows patches{spare, kPatchPositions};
  for (int64_t first = 0, y = 0, x = 0; first < taps; first += kPatchTaps) {
    const int64_t count = lesser(kPatchTaps, taps - first);
    for (int64_t tap = 0; tap < count; ++tap) {
      clear(patches[tap], kPatchPositions);
      for (const auto& own : positions) gather_tap(c, own, filters.channel, y, x, patches[tap]);
      if (++x == width) x = 0, ++y;
      if (y == height) y = 0, ++filters.channel;
    }
    add_product(sums, filters.taps, patches, filters.count, count, columns);
    filters.taps.data += count;
  }
}

ATTNFAST_INLINE int64_t window_of(const program::Call& c) {
  return kPatchPositions + (c.weight.columns() - 1) * c.across.dilation;
}

// With a wide filter on long rows, as in a location term, gathering would cost more than the sums.
ATTNFAST_INLINE bool slides(const program::Call& c) {
  return c.across.stride == 1 && c.weight.columns() >= kFewestSlidingTaps &&
         c.output.columns() >= kFewestSlidingPositions && window_of(c) <= kSpareFloats;
}

// The patches of a row of taps overlap, so they are all read from one copy of the input's row.
inline void add_by_sliding(const program::Call& c, Positions::Stretch own, Filters filters,
                           Rows sums, int64_t columns, float* window) {
  const int64_t width = c.weight.columns();
  own.count = window_of(c);
  for (int64_t channel = 0; channel < c.weight.sizes[1]; ++channel) {
    for (int64_t y = 0; y < c.weight.sizes[2]; ++y, filters.taps.data += width) {
      clear(window, own.count);
      gather_tap(c, own, filters.channel + channel, y, 0, window);
      add_product(sums, filters.taps, {window, c.across.dilation}, filters.count, width, columns);
    }
  }
}

inline void convolve_part(const program::Call& c, Range own, int64_t channel, Range filters) {
  const Positions positions(c.output, own);
  Scratch scratch;
  const Rows sums{scratch.take<float>(filters.size() * kPatchPositions), kPatchPositions};
  float* spare = scratch.take<float>(kSpareFloats);
  for (int64_t f = 0; f < filters.size(); ++f) {
    const float bias = c.bias ? *pixel_of(c.bias, 0, 0, 0, filters.begin + f) : 0.0f;
    for (int64_t at = 0; at < kPatchPositions; at += kLanes) store(sums[f] + at, splat(bias));
  }
  const Numbers taps{pixel_of(c.weight, filters.begin, 0, 0, 0), c.weight.strides[0], 1};
  const Filters some{taps, filters.size(), channel};
  if (slides(c)) {
    add_by_sliding(c, *positions.begin(), some, sums, padded(own.size()), spare);
  } else {
    add_by_patches(c, positions, some, sums, padded(own.size()), spare);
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
  const int64_t span = slides(c) ? c.output.columns() : positions;  // which no tile leaves
  const int64_t tiles_in_span = ceil_div(span, kPatchPositions);
  const int64_t tiles = positions / span * tiles_in_span;
  // Gathering a patch costs about as much as using it for four filters.
  const int64_t threads = threads_for(positions * (outputs + 4 * groups) * taps / 8);
  const int64_t parts =
      greater(lesser(parts_to_balance(tiles * groups, threads), ceil_div(filters, kTile)),
              ceil_div(filters, kMostFilters));
  for_each_task(tiles * groups * parts, threads, [&](int64_t task) {
    const int64_t tile = task % tiles, start = tile / tiles_in_span * span;
    const int64_t first = start + tile % tiles_in_span * kPatchPositions,
                  group = task / tiles / parts;
    const Range own = piece(filters, kTile, task / tiles % parts, parts);
    convolve_part(c, {first, lesser(first + kPatchPositions, start + span)}, group * channels,
                  {group * filters + own.begin, group * filters + own.end});
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
