// From the gradients of context and weights to that of the scores, and on from there.
#pragma once

#include "cpu/dot_scores.h"
#include "cpu/low_rank_backward.h"
#include "cpu/products.h"
#include "cpu/scores_backward.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// Part `part` of the keys to which some query of the block gave weight.
inline void dot_with_weighted_values(const Problem& p, Block block, int64_t part, int64_t parts) {
  Scratch scratch;
  const auto [keys, sparse] = nonzero_pairs(p.weights, p.keys, block, scratch);
  if (sparse) {
    return for_each_query(block, [&](Block one) { dot_with_weighted_values(p, one, part, parts); });
  }
  dot_with_values(p, block, keys.index, piece(keys.count, kTile, part, parts));
}

// grad_scores holds grad_context . value on entry, but only where the weight is not zero.
inline void softmax_backward(const Problem& p, Block block) {
  Scratch scratch;
  float* row = scratch.take<float>(padded(p.keys));
  float* spare = scratch.take<float>(padded(p.keys));
  for (int64_t i = block.queries.begin; i < block.queries.end; ++i) {
    const Range span = nonzero_span(p.weights.at<float>(block.b, i), p.keys);
    const int64_t keys = span.size(), count = padded(keys);
    const auto of = [&](const Operand& tensor) {
      return row_of(tensor, DType::kFloat32, block.b, i) + span.begin;
    };
    clear_row(of(p.grad_scores) + -span.begin, span.begin);
    clear_row(of(p.grad_scores) + keys, p.keys - span.end);
    if (p.grad_context) {
      load_row(of(p.grad_scores), keys, row);
    } else {
      clear(row, count);
    }
    if (p.dropout) {
      read_row(of(p.dropout), keys, [=](int64_t j, Vec x) { store(row + j, load(row + j) * x); });
    }
    if (p.grad_weights) {
      read_row(of(p.grad_weights), keys,
               [=](int64_t j, Vec x) { store(row + j, load(row + j) + x); });
    }
    const float* weights = view_row(of(p.weights), keys, spare);
    // The weights do not sum to exactly 1, so the mean is off by a rounding of its own size. Taking
    // out what is left of it keeps gradients that should cancel from showing that error.
    float mean = 0.0f;
    for (int round = 0; round < 2; ++round) {
      mean = sum_over(count, [=](int64_t j) {
        const Vec w = load(weights + j), centred = load(row + j) - mean;
        store(row + j, centred);
        return w == 0.0f ? Vec{} : w * centred;
      });
    }
    for (int64_t j = 0; j < count; j += kLanes) {
      const Vec w = load(weights + j);
      store(row + j, w == 0.0f ? Vec{} : w * (load(row + j) - mean));
    }
    store_row(row, keys, of(p.grad_scores));
  }
}

inline void scores_backward(const Problem& p) {
  if (p.score == Score::kDot) return dot_scores_backward(p);
  p.key_features ? low_rank_backward(p, [](int64_t) {}) : backward_by_slabs(p);
}

inline void attend_backward(const Problem& p) {
  if (p.grad_value) {
    multiply_transposed(p, {p.weights, p.dropout, 1.0f}, p.grad_context, p.value_width,
                        p.grad_value);
  }
  if (p.key_features && low_rank_parts(p) == 1) {
    // Row by row, so that one row's arithmetic hides the reading of the next one's values.
    return low_rank_backward(p, [&](int64_t b) {
      if (p.grad_context) dot_with_weighted_values(p, {b, {0, p.queries}}, 0, 1);
      softmax_backward(p, {b, {0, p.queries}});
    });
  }
  const Blocks blocks(p, 2 * p.value_width);
  const int64_t parts = blocks.parts;
  for_each_task(blocks.count * parts, blocks.threads, [&](int64_t task) {
    const Block block = blocks[task / parts];
    if (p.grad_context) dot_with_weighted_values(p, block, task % parts, parts);
    if (parts == 1) softmax_backward(p, block);
  });
  if (parts > 1) {
    for_each_task(blocks.count, blocks.threads,
                  [&](int64_t at) { softmax_backward(p, blocks[at]); });
  }
  scores_backward(p);
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
