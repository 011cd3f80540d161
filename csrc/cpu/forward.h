// Scores, softmax and weighted sum.
#pragma once

#include "cpu/dot_scores.h"
#include "cpu/long_sums.h"
#include "cpu/products.h"
#include "cpu/scores.h"

namespace attnfast::cpu::ATTNFAST_ISA {

constexpr float kMasked = -__builtin_inff();

// In place, over whole vectors. Returns whether any key was allowed.
//
// The largest score is subtracted first, so no exponential overflows. A score more than 80 below it
// gives exactly 0: its weight would be near the subnormal numbers, on which CPUs are very slow. A
// masked score is tested on its own, since in a row with no other, -inf - -inf would be NaN.
inline bool softmax(float* row, int64_t count) {
  Vec peaks = splat(kMasked);
  for (int64_t s = 0; s < count; s += kLanes) peaks = at_least(peaks, load(row + s));
  const float peak = largest_lane(peaks);
  const float total = sum_over(count, [=](int64_t s) {
    const Vec x = load(row + s), below = x - peak;
    const Vec e = ((x == kMasked) | (below < -80.0f)) ? Vec{} : exp(below);
    store(row + s, e);
    return e;
  });
  const float scale = 1.0f / total;
  for (int64_t s = 0; s < count; s += kLanes) {
    const Vec e = load(row + s);
    store(row + s, e == 0.0f ? Vec{} : e * scale);  // 0 even beside a NaN
  }
  return total != 0.0f;
}

// A bias of -inf masks its key, whatever the score is.
inline void add_bias(const Problem& p, int64_t b, int64_t i, const KeyList& keys, float* scores) {
  Scratch scratch;
  float* spare = scratch.take<float>(padded(p.keys));
  const float* bias = view_row(row_of(p.score_bias, p.dtype, b, i), p.keys, spare);
  for (int64_t s = 0; s < keys.count; ++s) {
    const float own = bias[keys.index[s]];
    scores[s] = own == kMasked ? own : scores[s] + own;
  }
}

// Turns a block's scores into what multiplies the values, and writes the weights if asked to.
inline void normalise(const Problem& p, Block block, const KeyList& keys, const ListedMask& mask,
                      float* scores, int64_t stride, bool write_weights, bool* has_key) {
  Scratch scratch;
  const bool spread = write_weights && keys.count < p.keys;
  float* all = spread ? scratch.take<float>(padded(p.keys)) : nullptr;
  if (spread) clear(all, padded(p.keys));
  for (int64_t r = 0; r < block.queries.size(); ++r) {
    const int64_t i = block.queries.begin + r;
    float* row = scores + r * stride;
    if (p.score_bias) add_bias(p, block.b, i, keys, row);
    for (int64_t s = keys.count; s < padded(keys.count); ++s) row[s] = kMasked;
    mask.fill_forbidden(r, row, kMasked);
    has_key[r] = softmax(row, padded(keys.count));
    for (int64_t s = 0; spread && s < keys.count; ++s) all[keys.index[s]] = row[s];
    if (write_weights) {
      store_row(spread ? all : row, p.keys, row_of(p.weights, p.weights_dtype, block.b, i));
    }
    for (int64_t s = 0; p.dropout && s < keys.count; ++s) {
      row[s] *= p.dropout.at<float>(block.b, i)[keys.index[s]];
    }
  }
}

inline void finish_block(const Problem& p, Block block, const KeyList& keys, const ListedMask& mask,
                         float* scores, int64_t stride, int64_t part, int64_t parts) {
  Scratch scratch;
  bool* has_key = scratch.take<bool>(block.queries.size());
  normalise(p, block, keys, mask, scores, stride, p.weights && part == 0, has_key);
  const Range columns = piece(p.value_width, kRowPadding, part, parts);
  if (columns.size() == 0) return;
  weighted_sum(p, block, keys, scores, stride, columns);
  for (int64_t r = 0; r < block.queries.size(); ++r) {
    // Another query's values may hold NaN.
    const Row context = row_of(p.context, p.dtype, block.b, block.queries.begin + r);
    if (!has_key[r]) clear_row(context + columns.begin, columns.size());
  }
}

inline void score_keys(const Problem& p, Block block, const KeyList& keys, const ListedMask& mask,
                       Range range, float* scores, int64_t stride) {
  if (range.size() == 0) return;
  if (p.score == Score::kDot) return dot_scores(p, block, keys.index, range, scores, stride);
  if (!p.groups) {
    Scratch scratch;
    return Scorer(p, block, scratch).score(keys.index, range, mask, scores, stride);
  }
  const int64_t each = p.queries / p.groups;
  for (int64_t i = block.queries.begin; i < block.queries.end; i = (i / each + 1) * each) {
    const Block part{block.b, {i, lesser((i / each + 1) * each, block.queries.end)}};
    const int64_t before = i - block.queries.begin;
    Scratch scratch;
    const Problem own = with_vector_of(i / each, p);
    Scorer(own, part, scratch)
        .score(keys.index, range, mask.without(before), scores + before * stride, stride);
  }
}

inline void attend_to_block(const Problem& p, Block block) {
  Scratch scratch;
  const auto [keys, sparse] = allowed_pairs(p, block, scratch);
  if (sparse) return for_each_query(block, [&](Block one) { attend_to_block(p, one); });
  const ListedMask mask(p, block, keys, scratch);
  const int64_t stride = row_stride(keys.count);
  float* scores = scratch.take<float>(block.queries.size() * stride);
  score_keys(p, block, keys, mask, {0, keys.count}, scores, stride);
  finish_block(p, block, keys, mask, scores, stride, 0, 1);
}

inline void attend(const Problem& p) {
  const Blocks blocks(p, 2 * p.width);
  const int64_t parts = blocks.parts, stride = row_stride(p.keys);
  const int64_t block_size = blocks.most_queries() * stride;
  if (parts == 1) {
    return for_each_task(blocks.count, blocks.threads,
                         [&](int64_t at) { attend_to_block(p, blocks[at]); });
  }
  // Threads share out the keys and then the columns of the values. No sum is split, so the bits
  // are those of one thread.
  Scratch shared;
  float* all_scores = shared.take<float>(blocks.count * block_size);
  const auto for_each_part = [&](const auto& work) {
    for_each_task(blocks.count * parts, blocks.threads, [&](int64_t task) {
      const Block block = blocks[task / parts];
      Scratch scratch;
      const KeyList keys = allowed_pairs(p, block, scratch).keys;
      work(block, keys, ListedMask(p, block, keys, scratch), task % parts,
           all_scores + task / parts * block_size);
    });
  };
  for_each_part(
      [&](Block block, const KeyList& keys, const ListedMask& mask, int64_t part, float* scores) {
        score_keys(p, block, keys, mask, piece(keys.count, kTile, part, parts), scores,
                   row_stride(keys.count));
      });
  for_each_part(
      [&](Block block, const KeyList& keys, const ListedMask& mask, int64_t part, float* scores) {
        Scratch scratch;
        const int64_t size = block.queries.size() * row_stride(keys.count);
        float* own = scratch.take<float>(size);
        memcpy(own, scores, size * sizeof(float));
        finish_block(p, block, keys, mask, own, row_stride(keys.count), part, parts);
      });
}

inline void scores(const Problem& p) {
  const Blocks blocks(p, 2 * p.width);
  for_each_task(blocks.count * blocks.parts, blocks.threads, [&](int64_t task) {
    const Block block = blocks[task / blocks.parts];
    const Range range = piece(p.keys, kTile, task % blocks.parts, blocks.parts);
    const int64_t stride = row_stride(p.keys);
    Scratch scratch;
    float* block_scores = scratch.take<float>(block.queries.size() * stride);
    const KeyList keys(p.keys, nullptr, scratch);
    score_keys(p, block, keys, ListedMask(p, block, keys, scratch), range, block_scores, stride);
    for (int64_t r = 0; r < block.queries.size(); ++r) {
      memcpy(p.scores.at<float>(block.b, block.queries.begin + r) + range.begin,
             block_scores + r * stride + range.begin, range.size() * sizeof(float));
    }
  });
}

inline void cache_keys(const Problem& p) {
  const int64_t rows = p.batch * p.keys, threads = threads_for_call(p);
  for_each_task(threads, threads, [&](int64_t part) {
    const Range mine = piece(rows, 1, part, threads);
    for (int64_t at = mine.begin; at < mine.end; ++at) cache_key(p, at / p.keys, at % p.keys);
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
