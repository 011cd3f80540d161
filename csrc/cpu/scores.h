// The scores of a block of queries. Vector lanes run along H.
//
// With a = exp(-2q) and e = exp(2k), w tanh(q + k) = -2 (w a / (a + e) - w / 2). The denominator
// is then an addition, which many CPUs run beside their multiplications.
#pragma once

#include "cpu/key_tile.h"
#include "cpu/pairs.h"

namespace attnfast::cpu::ATTNFAST_ISA {

template <typename Form>
inline Four direct_scores(Form form, const float* query, const TileRows& keys, const float* vector,
                          int64_t width) {
  Vec sums[kTile] = {};
  for (int64_t h = 0; h < width; h += kLanes) {
    const Vec q = load(query + h), w = load(vector + h);
    Vec k[kTile], values[kTile];
    for (int c = 0; c < kTile; ++c) k[c] = load(keys[c] + h);
    form.values(q, k, values);
    for (int c = 0; c < kTile; ++c) sums[c] = fma(w, values[c], sums[c]);
  }
  return sum_each(sums);
}

// The units that share a division, and those between two subtractions of their halves.
constexpr int64_t kQuad = 4 * kLanes, kStretch = 4 * kQuad;

// The denominator a + e.
struct Usual {
  ATTNFAST_INLINE Vec operator()(Vec a, Vec e) const { return a + e; }
};

// For inputs so large that exp(2k) overflows. From a = exp(q / 2) and e = exp(k / 2), which reach
// four times as far, the term is w / (1 + (a e)^4). Where the product is clamped tanh is within
// 2e-9 of 1 or -1, and the clamp lets four terms share a division again, with no subnormal on the
// way.
struct Wide {
  static constexpr float kLimit = 170.0f;
  static constexpr int64_t kFewestQueries = 4;  // that repay the keys' second exponential

  ATTNFAST_INLINE Vec operator()(Vec a, Vec e) const {
    const Vec root = at_most(at_least(a * e, splat(1.0f / 181)), splat(181.0f));
    const Vec square = root * root;
    return fma(square, square, splat(1.0f));
  }
};

// One query in factored form.
struct Factors {
  const float* exps;        // a
  const float* numerators;  // w a, or w in the wide form
  const float* halves;      // w / 2
  const float* centres;     // at each end of a stretch, the sum of the halves nearest to it
};

// Gives the scores over -2, that is the sums of u / d - w / 2 over the units, with u = w a.
//
// A division takes as long as several multiplications, so the first `shared` units take one for
// four terms: u0 / d0 + u1 / d1 = (u0 d1 + u1 d0) / (d0 d1), and the same again for two such pairs.
// The product of four denominators overflows sooner than one, so the caller says how many units may
// share. That leaves nine multiplications where a dot product has four, and they set the pace: a
// second query in the same pass, or other block sizes, gain only a few percent.
//
// Each u / d lies between 0 and w. Where the w have one sign their sum grows with the width, and
// subtracting all the halves at the end would leave a small score with a large sum's rounding. So
// they are subtracted on the way, a stretch at a time, which keeps the sums near zero.
template <typename Divider, typename Denominator, typename Next>
ATTNFAST_INLINE Four factored_scores(Denominator d, const Factors& f, const TileRows& keys,
                                     int64_t shared, int64_t width, const Next next) {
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
        const Vec d0 = d(a[0], load(e)), d1 = d(a[1], load(e + kLanes));
        const Vec n01 = fma(u[0], d1, u[1] * d0), d01 = d0 * d1;
        const Vec d2 = d(a[2], load(e + 2 * kLanes)), d3 = d(a[3], load(e + 3 * kLanes));
        const Vec n23 = fma(u[2], d3, u[3] * d2), d23 = d2 * d3;
        sums[c] = Divider::add(fma(n01, d23, n23 * d01), d01 * d23, sums[c]);
      }
    }
    for (int c = 0; c < kTile; ++c) sums[c] -= load(centre);
  }
  for (; h < width; h += kLanes) {
    const Vec a = load(f.exps + h), u = load(f.numerators + h), half = load(f.halves + h);
    for (int c = 0; c < kTile; ++c) sums[c] += Divider::divide(u, d(a, load(keys[c] + h))) - half;
  }
  return sum_each(sums);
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
        scaled_(scratch.take<float>(width_)),
        halves_(scratch.take<float>(width_)),
        centres_(scratch.take<float>(centres_size())),
        factors_(scratch.take<float>(block.queries.size() * stride_)),
        wide_factors_(take_rows(block.queries.size(), p.width, scratch)),
        magnitudes_(scratch.take<Magnitude>(block.queries.size())),
        spare_(scratch.take<float>(width_)),
        tile_(p, block.b, 0, p.width, scratch) {
    load_vector();
    for (int64_t r = 0; factored_ && r < block.queries.size(); ++r) factor_query(r);
  }

  // Fills scores[r * stride + s] for the block's query r and the keys index[s], s in `range`,
  // in whole tiles. A tile that the mask forbids to a query gets zeros.
  void score(const int64_t* index, Range range, const ListedMask& mask, float* scores,
             int64_t stride) {
    const int64_t queries = block_.queries.size();
    const bool own_keys = has_key_term(p_);
    const int64_t first = index[range.begin], last = index[range.end - 1];
    if (p_.key_features && last - first < range.size()) {
      tile_.read_ahead(values_ahead(p_, block_.b, first, last));
    }
    for (int64_t s = range.begin; s < range.end; s += kTile) {
      bool sought = false;
      for (int64_t r = 0; r < queries; ++r) {
        Four tile_scores{};
        if (mask.touches(r, s)) {
          if (own_keys || !sought) tile_.seek(index + s, block_.queries.begin + r);
          tile_scores = sought ? score_tile(r, NothingAhead{}) : score_first(r, index + s + kTile);
          sought = true;
        }
        store_four(scores + r * stride + s, tile_scores);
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
    });
    factored_ = p_.activation == Activation::kTanh && can_factor_vector(largest.get());
    if (!factored_) return;
    // Scaled to below 1, so that no numerator can overflow. Keeping only the exponent's bits gives
    // a power of two, and dividing by that is exact.
    const float power = 2.0f * bit_cast<float>(largest.get() & 0x7f800000);
    Vec squares{};
    for (int64_t h = 0; h < width_; h += kLanes) {
      const Vec w = load(vector_ + h) * (1.0f / power);
      store(scaled_ + h, w);
      store(halves_ + h, w * 0.5f);
      squares = fma(w, w, squares);
    }
    to_scores_ = -2.0f * power;
    least_square_ = sum(squares) * (kSmallestScore * kSmallestScore / 4);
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
      store(exps + width_ + h, a * load(scaled_ + h));
    });
    magnitudes_[r] = largest.get();
  }

  __attribute__((noinline)) Four score_first(int64_t r, const int64_t* next_keys) {
    return score_tile(r, tile_.ahead(next_keys));
  }

  template <typename Next>
  ATTNFAST_INLINE Four score_tile(int64_t r, const Next next) {
    if (!factored_) return score_directly(r);
    const Magnitude largest = larger(magnitudes_[r], tile_.magnitude());
    Four sums;
    if (!can_share_division(largest) && can_widen(largest)) {
      sums = score_widely(r);
    } else if (can_factor(largest)) {
      const float* exps = factors_ + r * stride_;
      const Factors f{exps, exps + width_, halves_, centres_};
      const int64_t shared = can_share_division(largest) ? shared_ : 0;
      sums = kLanes == 16 && p_.avoids_division
                 ? factored_scores<Reciprocal>(Usual{}, f, tile_.exps(), shared, width_, next)
                 : factored_scores<Division>(Usual{}, f, tile_.exps(), shared, width_, next);
    } else {
      return score_directly(r);
    }
    return any(sums * sums >= least_square_) ? sums * to_scores_ : score_directly(r);
  }

  bool can_widen(Magnitude largest) const {
    return largest <= magnitude_of(Wide::kLimit) && block_.queries.size() >= Wide::kFewestQueries &&
           !has_key_term(p_);
  }

  __attribute__((noinline)) Four score_widely(int64_t r) {
    for (int64_t i = 0; !has_wide_factors_ && i < block_.queries.size(); ++i) {
      float* to = wide_factors_[i];
      read_row(query(i), p_.width, [=](int64_t h, Vec q) { store(to + h, exp(q * 0.5f)); });
    }
    has_wide_factors_ = true;
    return factored_scores<Division>(Wide{}, {wide_factors_[r], scaled_, halves_, centres_},
                                     tile_.wide_exps(), shared_, width_, NothingAhead{});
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
  float* const scaled_;
  float* const halves_;
  float* const centres_;
  float* const factors_;
  const Rows wide_factors_;
  Magnitude* const magnitudes_;
  float* const spare_;
  KeyTile tile_;
  float to_scores_ = 0.0f, least_square_ = 0.0f;
  bool factored_ = false, has_wide_factors_ = false;
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
