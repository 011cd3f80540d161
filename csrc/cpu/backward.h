// From the gradients of context and weights to that of the scores, and on from there.
#pragma once

#include "cpu/products.h"
#include "cpu/scores_backward.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// The keys to which some query of the block gave weight.
inline KeyList weighted_keys(const Problem& p, Block block, Scratch& scratch) {
  return KeyList(p.keys, scratch, [&](int64_t j) {
    for (int64_t i = block.queries.begin; i < block.queries.end; ++i) {
      if (p.weights.at<float>(block.b, i)[j] != 0.0f) return true;
    }
    return false;
  });
}

// grad_scores holds grad_context . value on entry, but only where the weight is not zero.
inline void softmax_backward(const Problem& p, Block block) {
  const int64_t count = padded(p.keys);
  Scratch scratch;
  float* row = scratch.take<float>(count);
  float* spare = scratch.take<float>(count);
  for (int64_t i = block.queries.begin; i < block.queries.end; ++i) {
    const auto of = [&](const Operand& tensor) {
      return row_of(tensor, DType::kFloat32, block.b, i);
    };
    if (p.grad_context) {
      load_row(of(p.grad_scores), p.keys, row);
    } else {
      clear(row, count);
    }
    if (p.dropout) {
      read_row(of(p.dropout), p.keys, [=](int64_t j, Vec x) { store(row + j, load(row + j) * x); });
    }
    if (p.grad_weights) {
      read_row(of(p.grad_weights), p.keys,
               [=](int64_t j, Vec x) { store(row + j, load(row + j) + x); });
    }
    const float* weights = view_row(of(p.weights), p.keys, spare);
    // The weights do not sum to exactly 1, so the mean is off by a rounding of its own size. Taking
    // out what is left of it keeps gradients that should cancel from showing that error.
    float mean = 0.0f;
    for (int round = 0; round < 2; ++round) {
      Vec means{};
      for (int64_t j = 0; j < count; j += kLanes) {
        const Vec w = load(weights + j), centred = load(row + j) - mean;
        store(row + j, centred);
        means += w == 0.0f ? Vec{} : w * centred;
      }
      mean = sum(means);
    }
    for (int64_t j = 0; j < count; j += kLanes) {
      const Vec w = load(weights + j);
      store(row + j, w == 0.0f ? Vec{} : w * (load(row + j) - mean));
    }
    store_row(row, p.keys, of(p.grad_scores));
  }
}

inline void attend_backward(const Problem& p) {
  const Blocks blocks(p, 2 * p.value_width);
  const int64_t parts = blocks.parts;
  for_each_task(blocks.count * parts, blocks.threads, [&](int64_t task) {
    const Block block = blocks[task / parts];
    if (p.grad_context) {
      Scratch scratch;
      const KeyList keys = weighted_keys(p, block, scratch);
      dot_with_values(p, block, keys.index, piece(keys.count, kTile, task % parts, parts));
    }
    if (parts == 1) softmax_backward(p, block);
  });
  if (parts > 1) {
    for_each_task(blocks.count, blocks.threads,
                  [&](int64_t at) { softmax_backward(p, blocks[at]); });
  }
  scores_backward(p);
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
