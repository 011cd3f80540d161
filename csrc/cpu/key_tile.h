// Four keys in the forms that the inner loops read.
#pragma once

#include "cpu/rows.h"
#include "cpu/runtime.h"

namespace attnfast::cpu::ATTNFAST_ISA {

using TileRows = const float* [kTile];

// Out of range the result is rubbish, but the magnitude then keeps it from being used.
inline Magnitude exponentiate_key(Row key, int64_t width, float* to) {
  Largest largest;
  read_row(key, width, [&](int64_t at, Vec x) {
    largest.add(x);
    store(to + at, exp(x + x));
  });
  return largest.get();
}

inline void cache_key(const Problem& p, int64_t b, int64_t j) {
  float* row = p.key_cache.at<float>(b, j);
  const Magnitude magnitude = exponentiate_key(row_of(p.key, p.dtype, b, j), p.width, row);
  clear(row + padded(p.width), kRowPadding);
  memcpy(row + padded(p.width), &magnitude, sizeof magnitude);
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

  // Moves to these keys, with the bias of query i if there is one.
  void seek(const int64_t* keys, int64_t i) {
    for (int c = 0; c < kTile; ++c) keys_[c] = keys[c];
    query_ = i;
    has_plain_ = false;
    if (p_.activation != Activation::kTanh) return;
    magnitude_ = 0;
    if (p_.key_bias) plain();
    for (int c = 0; c < kTile; ++c) {
      Magnitude magnitude;
      if (p_.key_cache && !p_.key_bias) {
        const float* row = p_.key_cache.at<float>(b_, keys[c]);
        exps_[c] = row + first_;
        memcpy(&magnitude, row + padded(p_.width), sizeof magnitude);
      } else {
        const Row biased{reinterpret_cast<char*>(plain_spare_ + c * stride_), DType::kFloat32};
        exps_[c] = exp_spare_ + c * stride_;
        magnitude =
            exponentiate_key(p_.key_bias ? biased : key(keys[c]), width_, exp_spare_ + c * stride_);
      }
      magnitude_ = larger(magnitude_, magnitude);
    }
  }

  // Starts the reads of a later `seek`, for tiles whose rows are too short for the hardware to.
  void announce(const int64_t* keys) const {
    for (int c = 0; c < kTile; ++c) {
      const bool cached = p_.key_cache && !p_.key_bias;
      prefetch(cached ? row_of(p_.key_cache, DType::kFloat32, b_, keys[c]) + first_ : key(keys[c]),
               width_);
    }
  }

  // These two are for tanh only.
  Magnitude magnitude() const { return magnitude_; }
  const TileRows& exps() const { return exps_; }

  const TileRows& plain() {
    for (int c = 0; c < kTile && !has_plain_; ++c) {
      float* spare = plain_spare_ + c * stride_;
      const float* row = plain_[c] = view_row(key(keys_[c]), width_, spare);
      if (p_.key_bias) {
        read_row(row_of(p_.key_bias, p_.dtype, b_, query_, keys_[c]) + first_, width_,
                 [=](int64_t at, Vec bias) { store(spare + at, load(row + at) + bias); });
        plain_[c] = spare;
      }
    }
    has_plain_ = true;
    return plain_;
  }

 private:
  Row key(int64_t j) const { return row_of(p_.key, p_.dtype, b_, j) + first_; }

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
