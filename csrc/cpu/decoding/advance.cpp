// One step of beam search's bookkeeping. attnfast/decoding/beams.py defines it, in torch operators.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/decoding/call.h"

namespace attnfast::cpu::decoding {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();

struct Choice {
  double total;
  int64_t slot, token;

  bool operator<(const Choice& other) const {
    if (total != other.total) return total > other.total;
    return slot != other.slot ? slot < other.slot : token < other.token;
  }
};

class Sentence {
 public:
  Sentence(const Call& call, int64_t b)
      : c_(call),
        b_(b),
        limit_(*call.limits.at<int64_t>(b)),
        width_(*call.widths.at<int64_t>(b)),
        totals_(call.totals.at<double>(b)),
        best_(call.best_scores.at<double>(b)) {}

  void advance(std::vector<Choice>& choices) {
    choices.clear();
    if (width_ > 0 && !gather(choices)) {
      choices.clear();
      best_[0] = std::nan("");
    }
    const int64_t count = lesser(lesser(greater(width_, 0), c_.width), choices.size());
    std::partial_sort(choices.begin(), choices.begin() + count, choices.end());
    int64_t alive = 0;
    for (int64_t rank = 0; rank < count; ++rank) {
      if (choices[rank].token == c_.end) {
        finish(choices[rank]);
      } else {
        place(alive++, choices[rank]);
      }
    }
    // A log-probability only falls, so this is the most that going on could score.
    if (alive == 0 || normalised(totals_[0], limit_) <= best_[c_.n_best - 1]) alive = width_ = 0;
    for (; alive < c_.width; ++alive) place(alive, {kNever, 0, c_.end});
  }

 private:
  // False if a living beam has NaN.
  bool gather(std::vector<Choice>& choices) const {
    for (int64_t slot = 0; slot < c_.stepped; ++slot) {
      if (!(totals_[slot] > kNever)) continue;
      const float* scores = c_.choice_scores.at<float>(b_, slot);
      const int64_t* tokens = c_.choice_tokens.at<int64_t>(b_, slot);
      if (std::isnan(scores[c_.candidates - 1])) return false;
      const auto offer = [&](int64_t at) {
        const double total = totals_[slot] + scores[at];
        if (total > kNever) choices.push_back({total, slot, tokens[at]});
      };
      const int64_t last = c_.candidates - 1;  // the end token's place
      for (int64_t at = 0; c_.step < limit_ && at < last && scores[at] > kNever; ++at) offer(at);
      if (c_.step >= c_.min_length) offer(last);
    }
    return true;
  }

  double normalised(double total, int64_t length) const {
    return total / std::pow(static_cast<double>(length) + 1, c_.length_penalty);
  }

  void finish(const Choice& choice) {
    --width_;
    const double score = normalised(choice.total, c_.step);
    int64_t* places = c_.best_places.at<int64_t>(b_);
    for (int64_t at = c_.n_best - 1; at >= 0 && score > best_[at]; --at) {
      if (at + 1 < c_.n_best) best_[at + 1] = best_[at], places[at + 1] = places[at];
      best_[at] = score, places[at] = with_slot(c_.step, choice.slot);
    }
  }

  void place(int64_t slot, const Choice& choice) const {
    totals_[slot] = choice.total;
    c_.tokens.at<int64_t>(b_)[slot] = choice.token;
    c_.origins.at<int64_t>(b_)[slot] = b_ * c_.stepped + choice.slot;
    c_.moves.at<int64_t>(b_)[slot] = with_slot(choice.token, choice.slot);
  }

  // A token or a step, and a slot, in one number. SLOTS in beams.py is the same.
  static int64_t with_slot(int64_t number, int64_t slot) { return number * (1 << 16) + slot; }

  const Call& c_;
  const int64_t b_, limit_;
  int64_t& width_;
  double *const totals_, *const best_;
};

}  // namespace

void advance(const Call& call) {
  std::vector<Choice> choices;
  for (int64_t b = 0; b < call.batch; ++b) Sentence(call, b).advance(choices);
}

}  // namespace attnfast::cpu::decoding
