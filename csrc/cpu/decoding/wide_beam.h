// `top_tokens` for a wide beam, where the best W tokens of each of W rows would be W times too
// many. Given the beams' totals, a row lists only the tokens that may be among its sentence's best
// W, or else its own best. The list has no order, and stops at its first -inf.
#pragma once

#include "cpu/decoding/top_tokens.h"

namespace attnfast::cpu::ATTNFAST_ISA {

struct Extension {
  double total;
  float score;
  int64_t row, token;

  // The order of `advance`.
  ATTNFAST_INLINE bool is_behind(const Extension& other) const {
    if (total != other.total) return total < other.total;
    return row != other.row ? row > other.row : token > other.token;
  }
};

// The best extensions of some rows of one sentence.
class Extensions : Best<Extension> {
 public:
  Extensions(const Call& c, Scratch& scratch)
      : Best{scratch.take<Extension>(c.candidates - c.end_count), c.candidates - c.end_count},
        c_(c),
        listed_(scratch.take<int64_t>(c.width)) {
    restart();
  }

  // logits has room for four more vectors.
  void add_row(int64_t r, float* logits) {
    const Choices row(c_, r);
    const Normaliser score_of = write_best_and_ends(c_, row, logits);
    if (size > 1) row.scores[1] = kMinusInfinity;
    listed_[r % c_.width] = 0;

    const double before = c_.totals.at<double>(r / c_.width)[r % c_.width];
    if (!(before > kMinusInfinity)) return;
    const auto least_logit = [&] {
      const double score = heap[0].total - before,
                   offset = double{score_of.largest} + score_of.log_sum;
      // The margin covers the rounding of a score.
      return static_cast<float>(score + offset -
                                1e-5 * (1 + __builtin_fabs(score) + __builtin_fabs(offset)));
    };
    float least = least_logit();
    for (int64_t at = 0; at < c_.outputs; at += kLanes) {
      for (uint32_t lanes = lanes_above(load(logits + at), least); lanes; lanes &= lanes - 1) {
        const int64_t token = at + __builtin_ctz(lanes);
        const float score = score_of(logits[token]);
        if (before + score > heap[0].total && row.ranks(token)) {
          replace_worst({before + score, score, r, token});
          least = least_logit();
        }
      }
    }
  }

  void write() {
    for (const Extension* best = heap; best < heap + size; ++best) {
      if (!(best->total > kMinusInfinity)) continue;
      const int64_t at = listed_[best->row % c_.width]++;
      float* scores = c_.top_scores.at<float>(best->row);
      scores[at] = best->score, c_.top_tokens.at<int64_t>(best->row)[at] = best->token;
      if (at + 1 < size) scores[at + 1] = kMinusInfinity;
    }
    restart();
  }

 private:
  void restart() {
    for (int64_t at = 0; at < size; ++at) heap[at] = {kMinusInfinity, kMinusInfinity, 0, 0};
  }

  const Call& c_;
  int64_t* const listed_;  // how many tokens each row has listed
};

inline void top_tokens_of_sentences(const Call& c) {
  constexpr int64_t kBand = 48;  // rows whose logits exist at once
  const int64_t parts = lesser(c.rows, threads_for(c.rows * c.outputs));
  for_each_task(parts, parts, [&](int64_t part) {
    const Range own = piece(c.rows, 1, part, parts);
    Scratch scratch;
    Extensions best(c, scratch);
    const Rows logits = take_rows(lesser(kBand, own.size()), c.outputs + kBlockOutputs, scratch);
    for (int64_t first = own.begin; first < own.end; first += kBand) {
      const Range rows{first, lesser(first + kBand, own.end)};
      if (!c.logits) {
        Scratch of_band;
        const Product product = input_product(c, rows, of_band);
        for_each_block({0, c.outputs},
                       [&](Range some) { product.compute(some, logits.from(0, some.begin)); });
      }
      for (int64_t r = rows.begin; r < rows.end; ++r) {
        if (c.logits) load_row(row_of(c.logits, c.dtype, r), c.outputs, logits[r - first]);
        best.add_row(r, logits[r - first]);
        if (r + 1 == own.end || (r + 1) % c.width == 0) best.write();
      }
    }
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
