// Four keys in the forms that the inner loops read.
#pragma once

#include "cpu/low_rank.h"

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

// A row of the cache is the key's magnitude, padded to a whole line, and then exp(2k). It is
// float32 for keys of 16 bits too, so their steps read a third more bytes than the inputs have. In
// 16 bits it would round the keys a second time, and computing exp at every step is slower than
// reading it.
inline void cache_key(const Problem& p, int64_t b, int64_t j) {
  float* row = p.key_cache.at<float>(b, j);
  const Magnitude magnitude =
      exponentiate_key(row_of(p.key, p.dtype, b, j), p.width, row + kRowPadding).get();
  clear(row, kRowPadding);
  memcpy(row, &magnitude, sizeof magnitude);
}

// Whether each query has keys of its own, to which a term is added.
ATTNFAST_INLINE bool has_key_term(const Problem& p) { return p.key_bias || p.key_features; }

// Covers the units [first, first + width) of batch row b; all of them if there are features.
class KeyTile {
 public:
  KeyTile(const Problem& p, int64_t b, int64_t first, int64_t width, Scratch& scratch)
      : p_(p),
        b_(b),
        first_(first),
        width_(width),
        stride_(row_stride(width)),
        plain_spare_(scratch.take<float>(kTile * stride_)),
        exp_spare_(scratch.take<float>(kTile * stride_)),
        wide_spare_(scratch.take<float>(kTile * stride_)),
        features_(p.key_features ? take_rows(kTile, p.features, scratch) : Rows{}) {}

  // Moves to these keys, with the term of query i if there is one. The next tile's follow them.
  void seek(const int64_t* keys, int64_t i) {
    for (int c = 0; c < kTile; ++c) keys_[c] = keys[c];
    query_ = i;
    has_plain_ = has_wide_ = false;
    if (p_.key_features) return add_low_rank_term(keys + kTile);
    if (p_.activation != Activation::kTanh) return;
    if (p_.key_cache && !has_key_term(p_)) return read_cache();
    if (!p_.key_bias && width_ == padded(width_)) {
      return exponentiate(tile_of(p_.key, p_.dtype, b_, keys, first_), keys + kTile);
    }
    Largest largest;
    for (int c = 0; c < kTile; ++c) {
      float* exps = exp_spare_ + c * stride_;
      largest = p_.key_bias ? exponentiate_biased(keys[c], keys[c + kTile], exps, largest)
                            : exponentiate_key(key(keys[c]), width_, exps, largest);
      exps_[c] = exps;
    }
    magnitude_ = largest.get();
  }

  void read_ahead(ReadAhead later) { later_ = later; }

  // What a later `seek` to these keys will read.
  Tile ahead(const int64_t* keys) const {
    if (p_.key_cache && !has_key_term(p_)) {
      for (int c = 0; c < kTile; ++c) __builtin_prefetch(p_.key_cache.at<float>(b_, keys[c]));
      return tile_of(p_.key_cache, DType::kFloat32, b_, keys, kRowPadding + first_);
    }
    return tile_of(p_.key, p_.dtype, b_, keys, first_);
  }

  // These three are for tanh only.
  Magnitude magnitude() const { return magnitude_; }
  const TileRows& exps() const { return exps_; }

  // exp(k / 2)
  const TileRows& wide_exps() {
    for (int c = 0; c < kTile && !has_wide_; ++c) {
      const float* row = plain()[c];
      float* to = wide_spare_ + c * stride_;
      for (int64_t at = 0; at < padded(width_); at += kLanes)
        store(to + at, exp(load(row + at) * 0.5f));
      wide_[c] = to;
    }
    has_wide_ = true;
    return wide_;
  }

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
  void add_low_rank_term(const int64_t* next_keys) {
    const Rows sums{plain_spare_, stride_};
    ReadAhead later = later_;
    load_keys_with_term(p_, b_, query_, keys_, kTile, features_, sums, later);
    later_ = later;
    Tile tile{{}, DType::kFloat32};
    for (int c = 0; c < kTile; ++c) tile.rows[c] = plain_[c] = sums[c];
    has_plain_ = true;
    if (p_.activation == Activation::kTanh) exponentiate(tile, next_keys);
  }

  // For rows of whole vectors. The four go in step, which hides the exponential's latency.
  void exponentiate(const Tile& tile, const int64_t* next_keys) {
    const Tile next = tile_of(p_.key, p_.dtype, b_, next_keys, first_);
    if (tile.dtype == DType::kFloat32) return exponentiate_as<DType::kFloat32>(tile, next);
    if (tile.dtype == DType::kFloat16) return exponentiate_as<DType::kFloat16>(tile, next);
    exponentiate_as<DType::kBFloat16>(tile, next);
  }

  template <DType kType>
  void exponentiate_as(const Tile tile, const Tile next) {
    const Rows exps{exp_spare_, stride_};
    Largest largest;
    for (int64_t at = 0, end = padded(width_); at < end; at += kLanes) {
      if (at % kRowPadding == 0) next.fetch(at);
      Vec x[kTile];
      for (int c = 0; c < kTile; ++c) {
        x[c] = tile.read<kType>(c, at);
        largest.add(x[c]);
        x[c] += x[c];
      }
      exp_each(x);
      for (int c = 0; c < kTile; ++c) store(exps[c] + at, x[c]);
    }
    for (int c = 0; c < kTile; ++c) exps_[c] = exps[c];
    magnitude_ = largest.get();
  }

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
  float* const wide_spare_;
  const Rows features_;
  ReadAhead later_;
  int64_t keys_[kTile] = {}, query_ = 0;
  TileRows plain_ = {}, exps_ = {}, wide_ = {};
  Magnitude magnitude_ = 0;
  bool has_plain_ = false, has_wide_ = false;
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
