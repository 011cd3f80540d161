// From the gradient of the scores to all others, where the keys have a low-rank term.
//
// A feature's gradient sums over all H units, so a task takes a run of one row's keys at their full
// width. What sums over the keys is kept apart for each run, and joined in a fixed order.
#pragma once

#include "cpu/long_sums.h"
#include "cpu/low_rank.h"
#include "cpu/pairs.h"
#include "cpu/products.h"

namespace attnfast::cpu::ATTNFAST_ISA {

class LowRankRun {
 public:
  LowRankRun(const Problem& p, Rows projection, Scratch& scratch)
      : p_(p),
        width_(padded(p.width)),
        panel_(round_up(lesser(p.features, 32), kTile)),
        projection_(projection),
        sums_(take_rows(panel_, p.width, scratch)),
        features_(take_rows(panel_, p.features, scratch)),
        grad_features_(take_rows(panel_, p.features, scratch)),
        grad_projection_(take_rows(p.features, p.width, scratch)),
        query_(scratch.take<float>(width_)),
        vector_(scratch.take<float>(width_)) {}

  // Fills `shares`: a row of each query's gradient, then one of the score vector's. Adds to
  // grad_projection, (F, H).
  void run(int64_t b, Range range, Rows shares, Rows grad_projection, ReadAhead later) {
    later_ = later;
    load_row(row_of(p_.score_vector, DType::kFloat32, b), p_.width, vector_);
    clear(shares.data, (p_.queries + 1) * shares.stride);
    for (int64_t i = 0; i < p_.queries; ++i) {
      Scratch scratch;
      const Operand part{p_.grad_scores.at<float>(b, i) + range.begin, {}};
      const KeyList keys = nonzero_pairs(part, range.size(), {0, {0, 1}}, scratch).keys;
      for (int64_t s = 0; s < keys.count + 2 * kTile; ++s) keys.index[s] += range.begin;
      for (int64_t j = range.begin; j < range.end && keys.count < range.size(); ++j) {
        clear_row(row_of(p_.grad_key_features, p_.dtype, b, i, j), p_.features);
      }
      load_row(row_of(p_.query, p_.dtype, b, i), p_.width, query_);
      clear(grad_projection_.data, p_.features * grad_projection_.stride);
      for (int64_t s = 0; s < keys.count; s += panel_) {
        run_panel(b, i, keys, {s, lesser(s + panel_, keys.count)}, shares[i], shares[p_.queries]);
      }
      add_row(grad_projection_.data, p_.features * grad_projection_.stride, grad_projection.data);
    }
  }

 private:
  void run_panel(int64_t b, int64_t i, const KeyList& keys, Range panel, float* grad_query,
                 float* grad_vector) {
    for (int64_t s = panel.begin; s < panel.end; s += kTile) {
      const int64_t count = lesser(kTile, panel.end - s), at = s - panel.begin;
      load_keys_with_term(p_, b, i, keys.index + s, count, features_.from(at), sums_.from(at),
                          later_);
      with_direct_form(p_, [&](auto form) {
        derive(form, b, i, keys.index + s, count, sums_.from(at), grad_query, grad_vector);
      });
      for (int64_t c = 0; p_.key_sums && c < count; ++c) {
        add_to_key(sums_[at + c], p_.key_sums.at<float>(b, keys.index[s + c]));
      }
    }
    // From here on, sums_ holds the gradient of each key plus its term.
    later_ = add_product(grad_projection_, numbers_of(features_).transposed(), sums_, p_.features,
                         panel.size(), width_, later_);
    project_back(panel.size());
    for (int64_t s = panel.begin; s < panel.end; ++s) {
      store_row(grad_features_[s - panel.begin], p_.features,
                row_of(p_.grad_key_features, p_.dtype, b, i, keys.index[s]));
    }
  }

  // Replaces each sum of a key and its term with the gradient of that sum.
  template <typename Form>
  void derive(Form form, int64_t b, int64_t i, const int64_t* keys, int64_t count, Rows sums,
              float* grad_query, float* grad_vector) const {
    const float *query = query_, *vector = vector_;
    const Tile next = tile_of(p_.key, p_.dtype, b, keys + kTile, 0);
    const Tile to_add =
        p_.key_sums ? tile_of(p_.key_sums, DType::kFloat32, b, keys + kTile, 0) : next;
    float gradients[kTile];
    for (int c = 0; c < kTile; ++c) {
      gradients[c] = c < count ? p_.grad_scores.at<float>(b, i)[keys[c]] : 0.0f;
      if (c >= count) clear(sums[c], width_);
    }
    for (int64_t h = 0, width = width_; h < width; h += kLanes) {
      if (h % kRowPadding == 0) next.fetch(h), to_add.fetch(h);
      const Vec q = load(query + h), w = load(vector + h);
      Vec k[kTile], values[kTile], query_sum{}, vector_sum{};
      for (int c = 0; c < kTile; ++c) k[c] = load(sums[c] + h);
      form.values(q, k, values);
      for (int c = 0; c < kTile; ++c) {
        const Vec gradient = splat(gradients[c]);
        const Vec grad_input = form.chain_rule(gradient, q, k[c], values[c]) * w;
        store(sums[c] + h, grad_input);
        query_sum += grad_input;
        vector_sum = fma(gradient, values[c], vector_sum);
      }
      store(grad_query + h, load(grad_query + h) + query_sum);
      store(grad_vector + h, load(grad_vector + h) + vector_sum);
    }
  }

  // With lanes along the features, few of those leave most lanes idle. With lanes along the units,
  // each result costs a sum over the lanes.
  void project_back(int64_t count) {
    constexpr int64_t kCostOfLaneSum = 6;
    if (p_.features * (width_ / kLanes + kCostOfLaneSum) >
        p_.width * padded(p_.features) / kLanes) {
      clear(grad_features_.data, count * grad_features_.stride);
      later_ = add_product(grad_features_, numbers_of(sums_), projection_, count, p_.width,
                           padded(p_.features), later_);
      return;
    }
    const Rows packed = packed_projection(p_);
    for (int64_t at = 0; at < count; at += kTile) {
      const Tile tile{{sums_[at], sums_[at + 1], sums_[at + 2], sums_[at + 3]}, DType::kFloat32};
      dot_rows_with_tile(packed.data, packed.stride, p_.features, tile, width_, NothingAhead{},
                         [&](int64_t f, Four dots) {
                           for (int c = 0; c < kTile; ++c) grad_features_[at + c][f] = dots[c];
                         });
    }
  }

  void add_to_key(const float* gradient, float* to) const {
    const int64_t whole = p_.width / kLanes * kLanes;
    add_row(gradient, whole, to);
    for (int64_t h = whole; h < p_.width; ++h) to[h] += gradient[h];
  }

  const Problem& p_;
  const int64_t width_;
  // Keys taken together: about as many as there are features, to repay reading the projection.
  const int64_t panel_;
  const Rows projection_, sums_, features_, grad_features_, grad_projection_;
  float* const query_;
  float* const vector_;
  ReadAhead later_;
};

// The values of the first run of keys to which a row's first query gave weight.
inline ReadAhead weighted_values(const Problem& p, int64_t b) {
  const float* weights = p.weights.at<float>(b);
  int64_t first = 0;
  while (first < p.keys - 1 && weights[first] == 0.0f) ++first;
  int64_t last = first;
  while (last < p.keys - 1 && weights[last + 1] != 0.0f) ++last;
  return values_ahead(p, b, first, last);
}

// Into how many runs each row's keys are cut.
ATTNFAST_INLINE int64_t low_rank_parts(const Problem& p) {
  return greater(parts_to_balance(p.batch, threads_for_call(p)), ceil_div(p.keys, 4 * kLongestRun));
}

// before_run(b) may make the scores' gradient for that row, from the values, if it has one part.
template <typename BeforeRun>
inline void low_rank_backward(const Problem& given, const BeforeRun& before_run) {
  Problem p = given;
  Scratch shared;
  const Rows projection = load_projection(p, shared);
  pack_projection(p, projection, shared);

  const int64_t threads = threads_for_call(p), width = padded(p.width);
  const int64_t parts = low_rank_parts(p), runs = p.batch * parts, rows = p.queries + 1;
  const int64_t tasks = lesser(runs, threads);
  const Rows shares = take_rows(runs * rows, p.width, shared);
  const Rows by_task = take_zeros(tasks * p.features, p.width, shared);
  for_each_task(tasks, threads, [&](int64_t task) {
    Scratch scratch;
    LowRankRun worker(p, projection, scratch);
    // In turns, so that a batch sorted by length is shared out evenly.
    for (int64_t at = task; at < runs; at += tasks) {
      const bool reads_values_next = parts == 1 && p.grad_context && at + tasks < runs;
      before_run(at / parts);
      worker.run(at / parts, piece(p.keys, kTile, at % parts, parts), shares.from(at * rows),
                 by_task.from(task * p.features),
                 reads_values_next ? weighted_values(p, at + tasks) : ReadAhead{});
    }
  });

  for (int64_t b = 0; b < p.batch; ++b) {
    const Rows first = shares.from(b * parts * rows);
    for (int64_t part = 1; part < parts; ++part) {
      add_row(first[part * rows], rows * first.stride, first.data);
    }
    for (int64_t i = 0; i < p.queries; ++i) {
      store_row(first[i], p.width, row_of(p.grad_query, p.dtype, b, i));
    }
    store_row(first[p.queries], p.width, row_of(p.grad_score_vector, DType::kFloat32, b));
  }
  for (int64_t row = p.features; row < tasks * p.features; ++row) {
    add_row(by_task[row], width, by_task[row % p.features]);
  }
  transpose(by_task, p.features, p.width, projection);
  for (int64_t h = 0; h < p.width; ++h) {
    store_row(projection[h], p.features, row_of(p.grad_key_projection, p.dtype, h));
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
