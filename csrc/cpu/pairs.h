// Which keys a block of queries has to visit. The others, and their values, are never read.
#pragma once

#include <type_traits>

#include "cpu/partition.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// The last key is repeated to fill its tile and one more.
struct KeyList {
  int64_t* index;
  int64_t count = 0;

  // wanted has a byte for each key, or is null for all.
  KeyList(int64_t keys, const uint8_t* wanted, Scratch& scratch)
      : index(scratch.take<int64_t>(keys + 2 * kTile)) {
    int64_t listed = 0;
    for (int64_t j = 0; j < keys;) {
      uint64_t eight = 1;
      if (wanted && j + 8 <= keys) memcpy(&eight, wanted + j, 8);
      const int64_t end = lesser(j + 8, keys);
      for (j = eight == 0 ? end : j; j < end; ++j) {
        index[listed] = j;
        listed += !wanted || wanted[j];
      }
    }
    count = listed;
    for (int c = 0; c < 2 * kTile; ++c) index[count + c] = count ? index[count - 1] : 0;
  }

  bool has_no_gaps() const { return count == 0 || index[count - 1] - index[0] == count - 1; }
};

struct Pairs {
  KeyList keys;  // those that some query has
  // So few of these pairs count that each query is better taken alone, with its own list.
  bool sparse;
};

// counts(r) gives a function that says whether the block's query r has the key j.
template <typename Counts>
ATTNFAST_INLINE Pairs pairs_where(int64_t queries, int64_t keys, const uint8_t* live,
                                  Scratch& scratch, const Counts& counts) {
  // A query on its own shares no exponential and no load, so a pair costs several times as much.
  constexpr int64_t kSparseBelowOneIn = 10;
  uint8_t* __restrict wanted = scratch.take<uint8_t>(keys);
  memset(wanted, 0, keys);
  int64_t pairs = 0;
  for (int64_t r = 0; r < queries; ++r) {
    const auto has_key = counts(r);
    uint32_t in_row = 0;
    for (int64_t j = 0; j < keys; ++j) {
      const uint8_t has = has_key(j);
      wanted[j] |= has;
      in_row += has;
    }
    pairs += in_row;
  }
  for (int64_t j = 0; live && j < keys; ++j) wanted[j] &= live[j] != 0;
  const KeyList list(keys, wanted, scratch);
  return {list, pairs * kSparseBelowOneIn < queries * list.count};
}

// Whether the queries of a block may differ in the keys that they attend to.
ATTNFAST_INLINE bool masks_differ(const Problem& p, Block block) {
  return p.mask && p.mask.stride[1] != 0 && block.queries.size() > 1;
}

inline Pairs allowed_pairs(const Problem& p, Block block, Scratch& scratch) {
  const uint8_t* live = p.live ? p.live.at<uint8_t>(block.b) : nullptr;
  if (!p.mask) return {KeyList(p.keys, live, scratch), false};
  const auto with_step = [&](auto step) {
    const int64_t queries = masks_differ(p, block) ? block.queries.size() : 1;
    return pairs_where(queries, p.keys, live, scratch, [&](int64_t r) {
      const uint8_t* row = p.mask.at<uint8_t>(block.b, block.queries.begin + r);
      return [=](int64_t j) { return row[j * step] != 0; };
    });
  };
  // The compiler makes vector code only for a step that it knows.
  return p.mask.stride[2] == 1 ? with_step(std::integral_constant<int, 1>{})
                               : with_step(p.mask.stride[2]);
}

// For the backward, which has no masks: where the weights, or the scores' gradients, are not 0.
inline Pairs nonzero_pairs(const Operand& matrix, int64_t keys, Block block, Scratch& scratch) {
  return pairs_where(block.queries.size(), keys, nullptr, scratch, [&](int64_t r) {
    const float* row = matrix.at<float>(block.b, block.queries.begin + r);
    return [=](int64_t j) { return row[j] != 0.0f; };
  });
}

// The part of a row outside which all is 0. It begins at a whole vector.
inline Range nonzero_span(const float* row, int64_t count) {
  Range span{0, count};
  const auto is_zero = [=](int64_t at) { return !any(load_four(row + at) != 0.0f); };
  while (span.size() >= 4 && is_zero(span.end - 4)) span.end -= 4;
  while (span.size() >= 4 && is_zero(span.begin)) span.begin += 4;
  return {span.begin / kRowPadding * kRowPadding, span.end};
}

// A block's mask, with a column for each key of its list. It is empty if that list says it all.
class ListedMask {
 public:
  ListedMask(const Problem& p, Block block, const KeyList& keys, Scratch& scratch)
      : stride_(padded(keys.count)) {
    if (!masks_differ(p, block) || keys.count == 0) return;
    flags_ = scratch.take<uint8_t>(block.queries.size() * stride_);
    const int64_t step = p.mask.stride[2], count = keys.count;
    for (int64_t r = 0; r < block.queries.size(); ++r) {
      const uint8_t* from = p.mask.at<uint8_t>(block.b, block.queries.begin + r);
      uint8_t* __restrict to = flags_ + r * stride_;
      if (step == 1 && keys.has_no_gaps()) {
        memcpy(to, from + keys.index[0], count);
      } else {
        for (int64_t s = 0; s < count; ++s) to[s] = from[keys.index[s] * step];
      }
      memset(to + count, 0, stride_ - count);
    }
  }

  // For the same block without its first queries.
  ListedMask without(int64_t queries) const {
    ListedMask rest = *this;
    if (flags_) rest.flags_ += queries * stride_;
    return rest;
  }

  // Whether query r attends to any key of the tile that starts at s.
  ATTNFAST_INLINE bool touches(int64_t r, int64_t s) const {
    uint32_t tile = 1;
    static_assert(sizeof tile == kTile);
    if (flags_) memcpy(&tile, flags_ + r * stride_ + s, sizeof tile);
    return tile != 0;
  }

  void fill_forbidden(int64_t r, float* __restrict scores, float with) const {
    if (!flags_) return;
    const uint8_t* row = flags_ + r * stride_;
    for (int64_t s = 0, count = stride_; s < count; ++s) {
      const float score = scores[s];
      scores[s] = row[s] ? score : with;
    }
  }

 private:
  const int64_t stride_;
  uint8_t* flags_ = nullptr;
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
