// From the gradient of the scores to those of query, key, score vector and key bias.
//
// A task takes one batch row and a slab of the H units, for all queries and keys. Every sum then
// belongs to one task, so threads need neither atomics nor a merge.
#pragma once

#include <type_traits>

#include "cpu/key_tile.h"
#include "cpu/long_sums.h"
#include "cpu/pairs.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// Per-query arrays are stored [vector of the slab][query], the order of the inner loop.
struct TileSums {
  int64_t queries, width;
  int64_t count;     // of the queries that have a gradient in this tile
  int64_t* places;   // of those, in a vector's array
  float* gradients;  // of their scores: [such a query][key of the tile]
  float* query;      // to be multiplied by the score vector
  float* key;        // [key of the tile][unit], likewise
  float* vector;
};

// The sums are plain additions on purpose. Multiply-adds would be fewer instructions, but slower:
// the multipliers are the busiest units here.
template <bool kNeedKeys, typename Form>
inline void backward_tile(Form form, const float* packed, const TileRows& keys, TileSums sums,
                          const Tile next) {
  constexpr int64_t kRun = 256;  // longer sums in one register would lose accuracy
  const int64_t queries = sums.queries;
  for (int64_t first = 0; first < sums.count; first += kRun) {
    const int64_t last = lesser(first + kRun, sums.count);
    for (int64_t h = 0; h < sums.width; h += kLanes) {
      if (h % kRowPadding == 0) next.fetch(h);
      Vec k[kTile], key_sums[kTile] = {}, vector_sum{};
      for (int c = 0; c < kTile; ++c) k[c] = load(keys[c] + h);
      for (int64_t i = first; i < last; ++i) {
        const int64_t at = h * queries + sums.places[i];
        const Vec q = load(packed + at);
        Vec query_sum = load(sums.query + at), vector_part{}, values[kTile];
        form.values(q, k, values);
        for (int c = 0; c < kTile; ++c) {
          const Vec gradient = splat(sums.gradients[i * kTile + c]);
          Vec value = values[c];
          // A masked query or key may hold NaN, and only the direct forms can meet it.
          if constexpr (!std::is_same_v<Form, FactoredTanh<Division>> &&
                        !std::is_same_v<Form, FactoredTanh<Reciprocal>>) {
            value = gradient == 0.0f ? Vec{} : value;
          }
          const Vec grad_input = form.chain_rule(gradient, q, k[c], value);
          query_sum += grad_input;
          key_sums[c] += grad_input;
          vector_part = c == 0 ? gradient * value : vector_part + gradient * value;
        }
        store(sums.query + at, query_sum);
        vector_sum += vector_part;
      }
      if constexpr (kNeedKeys) {
        for (int c = 0; c < kTile; ++c) {
          float* to = sums.key + c * sums.width + h;
          store(to, first == 0 ? key_sums[c] : load(to) + key_sums[c]);
        }
        store(sums.vector + h, load(sums.vector + h) + vector_sum);
      }
    }
  }
}

class Slab {
 public:
  // With a key bias every query has keys of its own, so queries are taken one at a time.
  Slab(const Problem& p, int64_t b, Range units, Scratch& scratch)
      : p_(p),
        b_(b),
        units_(units),
        queries_(p.key_bias ? 1 : p.queries),
        width_(padded(units.size())),
        plain_(scratch.take<float>(queries_ * width_)),
        exps_(scratch.take<float>(queries_ * width_)),
        vector_(scratch.take<float>(width_)),
        spans_(scratch.take<Range>(queries_)),
        sums_{queries_,
              width_,
              0,
              scratch.take<int64_t>(queries_),
              scratch.take<float>(queries_ * kTile),
              scratch.take<float>(queries_ * width_),
              scratch.take<float>(kTile * width_),
              scratch.take<float>(width_)},
        query_sums_(sums_.query, queries_ * width_, p.keys, scratch),
        vector_sums_(sums_.vector, width_, p.keys, scratch),
        tile_(p, b, units.begin, units.size(), scratch) {}

  void run() {
    load_row(slab_of(p_.score_vector, DType::kFloat32, 0), units_.size(), vector_);
    run_all(p_.activation == Activation::kTanh);
    if (!p_.grad_score_vector) return;
    if (vector_gradient_is_too_small()) run_all(false);
    store_row(sums_.vector, units_.size(), slab_of(p_.grad_score_vector, DType::kFloat32, 0));
  }

 private:
  void run_all(bool may_factor) {
    may_factor_ = may_factor;
    vector_sums_.start();
    for (int64_t first = 0; first < p_.queries; first += queries_) {
      pack_queries(first);
      query_sums_.start();
      for (int64_t j = 0; j < p_.keys; j += kTile) {
        query_sums_.before_term(j);
        vector_sums_.before_term(j);
        run_tile(first, j);
      }
      query_sums_.finish();
      for (int64_t i = 0; i < queries_; ++i) {
        write_scaled(sums_.query + i * kLanes, queries_,
                     slab_of(p_.grad_query, p_.dtype, first + i));
      }
    }
    vector_sums_.finish();
  }

  // It alone shows the absolute error of the factored tanh; the others take 1 - tanh^2.
  bool vector_gradient_is_too_small() const {
    const float* gradient = sums_.vector;
    const float size =
        sum_over(width_, [=](int64_t h) { return load(gradient + h) * load(gradient + h); });
    const float squares = (squares_[0] + squares_[1]) + (squares_[2] + squares_[3]);
    return size < squares * units_.size() * (kSmallestGradient * kSmallestGradient);
  }

  Row slab_of(const Operand& tensor, DType dtype, int64_t i, int64_t j = 0) const {
    return row_of(tensor, dtype, b_, i, j) + units_.begin;
  }

  void pack_queries(int64_t first) {
    Largest largest;
    for (int64_t i = 0; i < queries_; ++i) {
      spans_[i] = nonzero_span(p_.grad_scores.at<float>(b_, first + i), p_.keys);
      if (i + 4 < queries_) prefetch(slab_of(p_.query, p_.dtype, first + i + 4), units_.size());
      read_row(slab_of(p_.query, p_.dtype, first + i), units_.size(), [&](int64_t h, Vec q) {
        largest.add(q);
        store(plain_ + h * queries_ + i * kLanes, q);
      });
    }
    magnitude_ = largest.get();
    if (!may_factor_) return;
    for (int64_t at = 0; at < queries_ * width_; at += kLanes) {
      store(exps_ + at, exp(load(plain_ + at) * -2.0f));
    }
  }

  // Leaves out the queries whose four are all 0, as where a mask was. Returns the sums of squares.
  Four pack_gradients(int64_t first, int64_t j, int64_t count) {
    Four squares{};
    int64_t packed = 0;
    for (int64_t i = 0; i < queries_; ++i) {
      if (j < spans_[i].begin || j >= spans_[i].end) continue;
      const float* from = p_.grad_scores.at<float>(b_, first + i) + j;
      const Four four = count == kTile
                            ? load_four(from)
                            : Four{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
      squares += four * four;
      store_four(sums_.gradients + packed * kTile, four);
      sums_.places[packed] = i * kLanes;
      packed += any(four != 0.0f);
    }
    sums_.count = packed;
    return squares;
  }

  template <typename Form>
  void run_form(Form form, const float* packed, const TileRows& keys, const Tile& next) {
    if (p_.grad_score_vector) return backward_tile<true>(form, packed, keys, sums_, next);
    backward_tile<false>(form, packed, keys, sums_, next);
  }

  void run_tile(int64_t first, int64_t j) {
    const int64_t count = lesser(kTile, p_.keys - j);
    const Four squares = pack_gradients(first, j, count);
    const bool matters = sums_.count > 0;
    if (matters) {
      int64_t keys[2 * kTile];
      for (int c = 0; c < 2 * kTile; ++c) keys[c] = lesser(j + c, p_.keys - 1);
      tile_.seek(keys, first);
      for (int c = kTile; p_.grad_key && queries_ > 4 && c < 2 * kTile; ++c) {
        prefetch(slab_of(p_.grad_key, p_.dtype, keys[c]), units_.size());
      }
      const Tile next = tile_.ahead(keys + kTile);
      if (may_factor_ && can_factor(larger(magnitude_, tile_.magnitude()))) {
        squares_ += squares;
        p_.avoids_division ? run_form(FactoredTanh<Reciprocal>{}, exps_, tile_.exps(), next)
                           : run_form(FactoredTanh<Division>{}, exps_, tile_.exps(), next);
      } else {
        with_direct_form(p_, [&](auto form) { run_form(form, plain_, tile_.plain(), next); });
      }
    }
    for (int64_t c = 0; p_.grad_score_vector && c < count; ++c) {
      const Row to = p_.key_bias ? slab_of(p_.grad_key_bias, p_.dtype, first, j + c)
                                 : slab_of(p_.grad_key, p_.dtype, j + c);
      if (matters) {
        write_scaled(sums_.key + c * width_, 1, to);
      } else {
        clear_row(to, units_.size());
      }
    }
  }

  void write_scaled(const float* sums, int64_t spacing, Row to) {
    const float* vector = vector_;
    write_row(to, units_.size(),
              [=](int64_t h) { return load(sums + h * spacing) * load(vector + h); });
  }

  const Problem& p_;
  const int64_t b_;
  const Range units_;
  const int64_t queries_, width_;
  float* const plain_;
  float* const exps_;
  float* const vector_;
  Range* const spans_;  // of each query's gradients
  TileSums sums_;
  const LongSums query_sums_, vector_sums_;
  KeyTile tile_;
  Magnitude magnitude_ = 0;
  Four squares_{};  // of the scores' gradients in the factored tiles
  bool may_factor_ = false;
};

// The call that one group of queries would be on its own.
inline Problem group_alone(int64_t group, const Problem& p) {
  Problem own = with_vector_of(group, p);
  own.queries = p.queries / p.groups;
  const int64_t first = group * own.queries;
  own.query.data = row_of(p.query, p.dtype, 0, first).data;
  own.grad_query.data = row_of(p.grad_query, p.dtype, 0, first).data;
  own.grad_scores.data = p.grad_scores.at<float>(0, first);
  if (!p.grad_group_vectors) return own;
  const Operand &vectors = p.grad_group_vectors, &keys = p.grad_group_keys;
  own.grad_score_vector = {vectors.at<float>(0, group), {vectors.stride[0]}};
  own.grad_key = {row_of(keys, p.dtype, 0, group).data, {keys.stride[0], keys.stride[2]}};
  return own;
}

inline void backward_by_slabs(const Problem& p) {
  const int64_t threads = threads_for_call(p);
  const int64_t widest = greater(32, padded(16384 / (p.key_bias ? 1 : p.queries)));
  int64_t slabs = ceil_div(p.width, widest);
  slabs *= parts_to_balance(p.batch * slabs, threads);
  for_each_task(p.batch * slabs, threads, [&](int64_t task) {
    const Range units = piece(p.width, kRowPadding, task % slabs, slabs);
    const auto run = [&](const Problem& own) {
      Scratch scratch;
      if (units.size() > 0) Slab(own, task / slabs, units, scratch).run();
    };
    if (!p.groups) return run(p);
    for (int64_t group = 0; group < p.groups; ++group) run(group_alone(group, p));
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
