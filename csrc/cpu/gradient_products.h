// The backward's products of an (n, m) matrix with rows, as weighted sums. A row whose coefficients
// are all 0 is never read, so it may hold NaN.
#pragma once

#include "cpu/products.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// The matrix, times another if there is one, times a number.
struct Coefficients {
  Operand matrix, times;
  float scale;
};

// In the place of the values and the context, which `weighted_sum` reads and writes.
inline Problem summing(const Problem& p, const Operand& rows, int64_t width, const Operand& sums) {
  Problem other = p;
  other.value = rows, other.value_width = width, other.context = sums;
  return other;
}

// to[b, i] = the sum over j of c[b, i, j] * rows[b, j].
inline void multiply(const Problem& p, const Coefficients& c, const Operand& rows, int64_t width,
                     const Operand& to) {
  const Problem sum = summing(p, rows, width, to);
  const Blocks blocks(p, 2 * width);
  for_each_task(blocks.count * blocks.parts, blocks.threads, [&](int64_t task) {
    const Block block = blocks[task / blocks.parts];
    const Range columns = piece(width, kRowPadding, task % blocks.parts, blocks.parts);
    if (columns.size() == 0) return;
    Scratch scratch;
    const KeyList keys = nonzero_pairs(c.matrix, p.keys, block, scratch).keys;
    const int64_t stride = row_stride(keys.count);
    float* listed = scratch.take<float>(block.queries.size() * stride);
    for (int64_t r = 0; r < block.queries.size(); ++r) {
      const float* from = c.matrix.at<float>(block.b, block.queries.begin + r);
      float* row = listed + r * stride;
      for (int64_t s = 0; s < keys.count; ++s) row[s] = from[keys.index[s]] * c.scale;
      store_four(row + keys.count, Four{});
    }
    weighted_sum(sum, block, keys, listed, stride, columns);
  });
}

// A single query's: each row of the result is a multiple of that query's row.
inline void scale_row(const Problem& p, const Coefficients& c, const Operand& rows, int64_t width,
                      const Operand& to, int64_t b, Range keys) {
  Scratch scratch;
  const float* row = view_row(row_of(rows, p.dtype, b), width, scratch.take<float>(padded(width)));
  const float* matrix = c.matrix.at<float>(b);
  const float* times = c.times ? c.times.at<float>(b) : nullptr;
  const float scale = c.scale;
  const int64_t spacing = to.stride[1];
  const Row first = row_of(to, p.dtype, b);
  for (int64_t j = keys.begin; j < keys.end; ++j) {
    const float by = matrix[j] * (times ? times[j] : 1) * scale;
    if (by == 0.0f) {
      write_row(first + j * spacing, width, [](int64_t) { return Vec{}; });
    } else {
      write_row(first + j * spacing, width, [=](int64_t at) { return load(row + at) * by; });
    }
  }
}

// to[b, j] = the sum over i of c[b, i, j] * rows[b, i].
inline void multiply_transposed(const Problem& p, const Coefficients& c, const Operand& rows,
                                int64_t width, const Operand& to) {
  Problem sum = summing(p, rows, width, to);
  sum.queries = p.keys, sum.keys = p.queries;
  const Blocks blocks(sum, 2 * width);
  for_each_task(blocks.count * blocks.parts, blocks.threads, [&](int64_t task) {
    const auto [b, whole] = blocks[task / blocks.parts];
    const Range part = piece(whole.size(), 1, task % blocks.parts, blocks.parts);
    const Range keys{whole.begin + part.begin, whole.begin + part.end};
    if (keys.size() == 0) return;
    if (p.queries == 1) return scale_row(p, c, rows, width, to, b, keys);
    Scratch scratch;
    uint8_t* counts = scratch.take<uint8_t>(p.queries);
    for (int64_t i = 0; i < p.queries; ++i) {
      const float* from = c.matrix.at<float>(b, i);
      uint8_t any = 0;
      for (int64_t j = keys.begin; j < keys.end; ++j) any |= from[j] != 0.0f;
      counts[i] = any;
    }
    const KeyList queries(p.queries, counts, scratch);
    const int64_t stride = row_stride(queries.count);
    float* listed = scratch.take<float>(keys.size() * stride);
    for (int64_t s = 0; s < queries.count; ++s) {
      const float* from = c.matrix.at<float>(b, queries.index[s]) + keys.begin;
      const float* times = c.times ? c.times.at<float>(b, queries.index[s]) + keys.begin : nullptr;
      for (int64_t r = 0; r < keys.size(); ++r) {
        listed[r * stride + s] = from[r] * (times ? times[r] : 1) * c.scale;
      }
    }
    for (int64_t r = 0; r < keys.size(); ++r)
      store_four(listed + r * stride + queries.count, Four{});
    weighted_sum(sum, {b, keys}, queries, listed, stride, {0, width});
    // Another key's queries may hold NaN, and a key that none attends to must not show it.
    for (int64_t r = 0; r < keys.size(); ++r) {
      const Range span = nonzero_span(listed + r * stride, round_up(queries.count, kTile));
      if (span.size() <= 0) clear_row(row_of(to, p.dtype, b, keys.begin + r), width);
    }
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
