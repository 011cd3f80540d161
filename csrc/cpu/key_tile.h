// Four keys in the forms that the inner loops read.
#pragma once

#include "cpu/rows.h"
#include "cpu/runtime.h"

namespace attnfast::cpu::ATTNFAST_ISA {

using TileRows = const float* [kTile];

// Out of range the result is rubbish, but the magnitude then keeps it from being used.
inline Largest exponentiate_key(Row key, int64_t width, float* to, Largest largest = {}) {
  read_row(key, width, [&largest, to](int64_t at, Vec x) {
    largest.add(x);
    store(to + at, exp(x + x));
  });
  return largest;
}

inline void cache_key(const Problem& p, int64_t b, int64_t j) {
  float* row = p.key_cache.at<float>(b, j);
  const Magnitude magnitude =
      exponentiate_key(row_of(p.key, p.dtype, b, j), p.width, row + kRowPadding).get();
  clear(row, kRowPadding);
  memcpy(row, &magnitude, sizeof magnitude);
}

// Covers the units [first, first + width) of batch row b.
class KeyTile {
 public:
  KeyTile(const Problem& p, int64_t b, int64_t first, int64_t width, Scratch& scratch)
      : p_(p),
        b_(b),
        first_(first),
        width_(width),
        stride_(row_stride(width)),
        plain_spare_(scratch.take<float>(kTile * stride_)),
        exp_spare_(scratch.take<float>(kTile * stride_)) {}

  // Moves to these keys, with the bias of query i if there is one. The next tile's follow them.
  void seek(const int64_t* keys, int64_t i) {
    for (int c = 0; c < kTile; ++c) keys_[c] = keys[c];
    query_ = i;
    has_plain_ = false;
    if (p_.activation != Activation::kTanh) return;
    if (p_.key_cache && !p_.key_bias) return read_cache();
    Largest largest;
    for (int c = 0; c < kTile; ++c) {
      float* exps = exp_spare_ + c * stride_;
      largest = p_.key_bias ? exponentiate_biased(keys[c], keys[c + kTile], exps, largest)
                            : exponentiate_key(key(keys[c]), width_, exps, largest);
      exps_[c] = exps;
    }
    magnitude_ = largest.get();
  }

  // What a later `seek` to these keys will read.
  Tile ahead(const int64_t* keys) const {
    if (p_.key_cache && !p_.key_bias) {
      for (int c = 0; c < kTile; ++c) __builtin_prefetch(p_.key_cache.at<float>(b_, keys[c]));
      return tile_of(p_.key_cache, DType::kFloat32, b_, keys, kRowPadding + first_);
    }
    return tile_of(p_.key, p_.dtype, b_, keys, first_);
  }

  // These two are for tanh only.
  Magnitude magnitude() const { return magnitude_; }
  const TileRows& exps() const { return exps_; }

  const TileRows& plain() {
    for (int c = 0; c < kTile && !has_plain_; ++c) {
      float* spare = plain_spare_ + c * stride_;
      const float* row = plain_[c] = view_row(key(keys_[c]), width_, spare);
      if (p_.key_bias) {
        read_row(bias(keys_[c]), width_,
                 [=](int64_t at, Vec x) { store(spare + at, load(row + at) + x); });
        plain_[c] = spare;
      }
    }
    has_plain_ = true;
    return plain_;
  }

 private:
  // A bias is new at every step and comes from main memory, so row `next` is fetched meanwhile.
  Largest exponentiate_biased(int64_t j, int64_t next, float* to, Largest largest) const {
    const float* row = view_row(key(j), width_, to);
    const Row next_key = key(next), next_bias = bias(next);
    read_row(bias(j), width_, [=, &largest](int64_t at, Vec x) {
      __builtin_prefetch((next_key + at).data);
      __builtin_prefetch((next_bias + at).data);
      x += load(row + at);
      largest.add(x);
      store(to + at, exp(x + x));
    });
    return largest;
  }

  void read_cache() {
    magnitude_ = 0;
    for (int c = 0; c < kTile; ++c) {
      const float* row = p_.key_cache.at<float>(b_, keys_[c]);
      Magnitude magnitude;
      memcpy(&magnitude, row, sizeof magnitude);
      magnitude_ = larger(magnitude_, magnitude);
      exps_[c] = row + kRowPadding + first_;
    }
  }

  Row key(int64_t j) const { return row_of(p_.key, p_.dtype, b_, j) + first_; }
  Row bias(int64_t j) const { return row_of(p_.key_bias, p_.dtype, b_, query_, j) + first_; }

  const Problem& p_;
  const int64_t b_, first_, width_, stride_;
  float* const plain_spare_;
  float* const exp_spare_;
  int64_t keys_[kTile] = {}, query_ = 0;
  TileRows plain_ = {}, exps_ = {};
  Magnitude magnitude_ = 0;
  bool has_plain_ = false;
};

// The keys worth visiting. The last is repeated to fill its tile and one more.
struct KeyList {
  int64_t* index;
  int64_t count = 0;

  template <typename Wanted>
  KeyList(int64_t keys, Scratch& scratch, const Wanted& wanted)
      : index(scratch.take<int64_t>(keys + 2 * kTile)) {
    for (int64_t j = 0; j < keys; ++j) {
      index[count] = j;
      count += wanted(j);
    }
    for (int c = 0; c < 2 * kTile; ++c) index[count + c] = count ? index[count - 1] : 0;
  }
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
