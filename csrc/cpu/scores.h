// The scores of a block of queries. Vector lanes run along H.
//
// With a = exp(-2q) and e = exp(2k), w tanh(q + k) = -2 (w a / (a + e) - w / 2). The denominator
// is then an addition, which many CPUs run beside their multiplications.
#pragma once

#include "cpu/key_tile.h"
#include "cpu/partition.h"

namespace attnfast::cpu::ATTNFAST_ISA {

template <typename Form>
inline Four direct_scores(Form form, const float* query, const TileRows& keys, const float* vector,
                          int64_t width) {
  Vec sums[kTile] = {};
  for (int64_t h = 0; h < width; h += kLanes) {
    const Vec q = load(query + h), w = load(vector + h);
    for (int c = 0; c < kTile; ++c) sums[c] = fma(w, form.value(q, load(keys[c] + h)), sums[c]);
  }
  return sum_each(sums);
}

// The units that share a division, and those between two subtractions of their halves.
constexpr int64_t kQuad = 4 * kLanes, kStretch = 4 * kQuad;

// One query in factored form.
struct Factors {
  const float* exps;        // a
  const float* numerators;  // w a
  const float* halves;      // w / 2
  const float* centres;     // at each end of a stretch, the sum of the halves nearest to it
};

// The first `shared` units take one division for four terms. Subtracting w / 2 on the way, not at
// the end, keeps the sums small when the w share a sign.
template <typename Next>
ATTNFAST_INLINE Four factored_scores(const Factors& f, const TileRows& keys, int64_t shared,
                                     int64_t width, const Next next) {
  Vec sums[kTile];
  for (int c = 0; c < kTile; ++c) sums[c] = shared > 0 ? -load(f.centres) : Vec{};
  int64_t h = 0;
  for (const float* centre = f.centres + kLanes; h < shared; centre += kLanes) {
    for (const int64_t end = lesser(h + kStretch, shared); h < end; h += kQuad) {
      for (int64_t line = 0; line < kQuad; line += kRowPadding) next.fetch(h + line);
      Vec a[4], u[4];
      for (int t = 0; t < 4; ++t) {
        a[t] = load(f.exps + h + t * kLanes);
        u[t] = load(f.numerators + h + t * kLanes);
      }
      for (int c = 0; c < kTile; ++c) {
        const float* e = keys[c] + h;
        const Vec d0 = a[0] + load(e), d1 = a[1] + load(e + kLanes);
        const Vec n01 = fma(u[0], d1, u[1] * d0), d01 = d0 * d1;
        const Vec d2 = a[2] + load(e + 2 * kLanes), d3 = a[3] + load(e + 3 * kLanes);
        const Vec n23 = fma(u[2], d3, u[3] * d2), d23 = d2 * d3;
        sums[c] += fma(n01, d23, n23 * d01) / (d01 * d23);
      }
    }
    for (int c = 0; c < kTile; ++c) sums[c] -= load(centre);
  }
  for (; h < width; h += kLanes) {
    const Vec a = load(f.exps + h), u = load(f.numerators + h), half = load(f.halves + h);
    for (int c = 0; c < kTile; ++c) sums[c] += u / (a + load(keys[c] + h)) - half;
  }
  return sum_each(sums) * -2.0f;
}

class Scorer {
 public:
  Scorer(const Problem& p, Block block, Scratch& scratch)
      : p_(p),
        block_(block),
        width_(padded(p.width)),
        shared_(width_ / kQuad * kQuad),
        stride_(2 * width_ + kRowPadding),
        vector_(scratch.take<float>(width_)),
        halves_(scratch.take<float>(width_)),
        centres_(scratch.take<float>(centres_size())),
        factors_(scratch.take<float>(block.queries.size() * stride_)),
        magnitudes_(scratch.take<Magnitude>(block.queries.size())),
        spare_(scratch.take<float>(width_)),
        tile_(p, block.b, 0, p.width, scratch) {
    load_vector();
    for (int64_t r = 0; factored_ && r < block.queries.size(); ++r) factor_query(r);
  }

  // Fills scores[r * stride + s] for the block's query r and the keys index[s], s in `range`,
  // in whole tiles.
  void score(const int64_t* index, Range range, float* scores, int64_t stride) {
    for (int64_t s = range.begin; s < range.end; s += kTile) {
      tile_.seek(index + s, block_.queries.begin);
      store_four(scores + s, score_tile(0, tile_.ahead(index + s + kTile)));
      for (int64_t r = 1; r < block_.queries.size(); ++r) {
        if (p_.key_bias) tile_.seek(index + s, block_.queries.begin + r);
        store_four(scores + r * stride + s, score_tile(r, NothingAhead{}));
      }
    }
  }

 private:
  Row query(int64_t r) const {
    return row_of(p_.query, p_.dtype, block_.b, block_.queries.begin + r);
  }

  int64_t centres_size() const { return (ceil_div(shared_, kStretch) + 1) * kLanes; }

  void load_vector() {
    Largest largest;
    read_row(row_of(p_.score_vector, DType::kFloat32, block_.b), p_.width, [&](int64_t h, Vec w) {
      largest.add(w);
      store(vector_ + h, w);
      store(halves_ + h, w * 0.5f);
    });
    factored_ = p_.activation == Activation::kTanh && can_factor_vector(largest.get());
    clear(centres_, centres_size());
    for (int64_t h = 0; h < shared_; h += kLanes) {
      float* centre = centres_ + (h + kStretch / 2) / kStretch * kLanes;
      store(centre, load(centre) + load(halves_ + h));
    }
  }

  void factor_query(int64_t r) {
    float* exps = factors_ + r * stride_;
    Largest largest;
    read_row(query(r), p_.width, [&](int64_t h, Vec q) {
      largest.add(q);
      const Vec a = exp(q * -2.0f);
      store(exps + h, a);
      store(exps + width_ + h, a * load(vector_ + h));
    });
    magnitudes_[r] = largest.get();
  }

  template <typename Next>
  ATTNFAST_INLINE Four score_tile(int64_t r, const Next next) {
    if (factored_) {
      const Magnitude largest = larger(magnitudes_[r], tile_.magnitude());
      if (can_factor(largest)) {
        const float* exps = factors_ + r * stride_;
        return factored_scores({exps, exps + width_, halves_, centres_}, tile_.exps(),
                               can_share_division(largest) ? shared_ : 0, width_, next);
      }
    }
    return score_directly(r);
  }

  __attribute__((noinline)) Four score_directly(int64_t r) {
    const float* row = view_row(query(r), p_.width, spare_);
    return with_direct_form(
        p_, [&](auto form) { return direct_scores(form, row, tile_.plain(), vector_, width_); });
  }

  const Problem& p_;
  const Block block_;
  const int64_t width_, shared_, stride_;
  float* const vector_;
  float* const halves_;
  float* const centres_;
  float* const factors_;
  Magnitude* const magnitudes_;
  float* const spare_;
  KeyTile tile_;
  bool factored_ = false;
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
