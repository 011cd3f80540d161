// One step of beam search's bookkeeping. attnfast/decoding/bookkeeping.py defines it, in torch
// operators.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "cpu/decoding/call.h"

namespace attnfast::cpu::decoding {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();
constexpr int64_t kNoEnd = -1;

struct Choice {
  double total;
  int64_t slot, token;
  bool ends = false, is_cut = false;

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
        others_(call.candidates - call.end_count),
        width_(*call.widths.at<int64_t>(b)),
        totals_(call.totals.at<double>(b)),
        best_(call.best_scores.at<double>(b)) {}

  void advance(std::vector<Choice>& choices) {
    choices.clear();
    if (width_ > 0 && has_nan()) {
      best_[0] = std::nan("");
    } else if (width_ > 0) {
      c_.temperature > 0 ? take_samples(choices) : take_best(choices);
    }
    choices.resize(lesser(c_.width, choices.size()));
    const int64_t last_token = *c_.tokens.at<int64_t>(b_);
    int64_t alive = 0;
    for (const Choice& choice : choices) choice.ends ? finish(choice) : place(alive++, choice);
    // A log-probability only falls, so this is the most that going on could score.
    const bool is_beaten = c_.log_softmax && normalised(totals_[0], limit_) <= best_[c_.n_best - 1];
    if (alive == 0 || is_beaten) alive = width_ = 0;
    const int64_t filler = alive ? *c_.tokens.at<int64_t>(b_) : last_token;
    for (; alive < c_.width; ++alive) place(alive, {kNever, 0, filler});
  }

 private:
  bool lives(int64_t slot) const { return totals_[slot] > kNever; }
  bool is_at_limit() const { return c_.step >= limit_; }
  const float* scores_of(int64_t slot) const { return c_.choice_scores.at<float>(b_, slot); }

  Choice choice_at(int64_t slot, int64_t at) const {
    const int64_t token = c_.choice_tokens.at<int64_t>(b_, slot)[at];
    return {totals_[slot] + scores_of(slot)[at], slot, token};
  }

  Choice ending_at(int64_t slot, int64_t at, bool is_cut) const {
    const Choice choice = choice_at(slot, at);
    return {choice.total, slot, choice.token, true, is_cut};
  }

  Choice cut_without_end(int64_t slot) const { return {totals_[slot], slot, kNoEnd, true, true}; }

  int64_t best_end(int64_t slot) const {
    const float* scores = scores_of(slot);
    return std::max_element(scores + others_, scores + c_.candidates) - scores;
  }

  bool has_nan() const {
    for (int64_t slot = 0; slot < c_.stepped; ++slot) {
      if (lives(slot) && std::isnan(scores_of(slot)[c_.candidates - 1])) return true;
    }
    return false;
  }

  void take_best(std::vector<Choice>& choices) const {
    const auto offer = [&](const Choice& choice) {
      if (choice.total > kNever) choices.push_back(choice);
    };
    for (int64_t slot = 0; slot < c_.stepped; ++slot) {
      if (!lives(slot)) continue;
      const float* scores = scores_of(slot);
      const float of_best_end = scores[best_end(slot)];
      bool is_cut = false;
      for (int64_t at = 0; at < others_ && scores[at] > kNever; ++at) {
        if (is_at_limit()) {
          is_cut |= scores[at] > of_best_end;
        } else {
          offer(choice_at(slot, at));
        }
      }
      for (int64_t at = others_; c_.step >= c_.min_length && at < c_.candidates; ++at) {
        offer(ending_at(slot, at, is_cut));
      }
    }
    if (is_at_limit() && choices.empty() && best_[0] == kNever) {
      for (int64_t slot = 0; slot < c_.stepped; ++slot) offer(cut_without_end(slot));
    }
    const int64_t count = lesser(width_, choices.size());
    std::partial_sort(choices.begin(), choices.begin() + count, choices.end());
    choices.resize(count);
  }

  void take_samples(std::vector<Choice>& choices) const {
    const int64_t* ends = c_.ends.at<int64_t>(0);
    for (int64_t slot = 0; slot < c_.stepped; ++slot) {
      for (int64_t at = 0; lives(slot) && at < others_; ++at) {
        Choice choice = choice_at(slot, at);
        choice.ends = choice.total > kNever && std::count(ends, ends + c_.end_count, choice.token);
        if (is_at_limit() && !choice.ends) {
          choice = ending_at(slot, best_end(slot), true);
          if (choice.total == kNever) choice = cut_without_end(slot);
        }
        if (choice.total > kNever) choices.push_back(choice);
      }
    }
  }

  double normalised(double total, int64_t length) const {
    return total / std::pow(static_cast<double>(length) + 1, c_.length_penalty);
  }

  void finish(const Choice& choice) {
    --width_;
    const double score = normalised(choice.total, c_.step);
    const int64_t last = c_.n_best - 1;
    if (!(score > best_[last])) return;
    const int64_t rank = std::upper_bound(best_, best_ + last, score, std::greater()) - best_;
    const auto insert = [&](auto* sorted, auto value) {
      std::copy_backward(sorted + rank, sorted + last, sorted + last + 1);
      sorted[rank] = value;
    };
    insert(best_, score);
    insert(c_.best_totals.at<double>(b_), choice.total);
    insert(c_.best_places.at<int64_t>(b_), c_.step * kSlots + choice.slot);
    insert(c_.best_endings.at<int64_t>(b_), choice.token * 2 + choice.is_cut);
  }

  void place(int64_t slot, const Choice& choice) const {
    totals_[slot] = choice.total;
    c_.tokens.at<int64_t>(b_)[slot] = choice.token;
    c_.origins.at<int64_t>(b_)[slot] = b_ * c_.stepped + choice.slot;
    c_.moves.at<int64_t>(b_)[slot] = choice.token * kSlots + choice.slot;
  }

  const Call& c_;
  const int64_t b_, limit_, others_;
  int64_t& width_;
  double *const totals_, *const best_;
};

}  // namespace

void advance(const Call& call) {
  std::vector<Choice> choices;
  for (int64_t b = 0; b < call.batch; ++b) Sentence(call, b).advance(choices);
}

}  // namespace attnfast::cpu::decoding
