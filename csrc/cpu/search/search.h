// All of a search but its step: the beams, their constraints and the hypotheses.
// attnfast/decoding/search.py defines it, in torch operators.
#pragma once

#include <vector>

#include "cpu/dispatch.h"

namespace attnfast::cpu::search {

using Integers = std::vector<int64_t>;

struct Rules {
  decoding::Options options;
  int64_t width, n_best;
  Integers ends, forbidden;
  int64_t wide_beam, free_rows, fewest_slots;  // see attnfast/heuristics.py
};

struct Sentences {
  Integers starts, limits;
  std::vector<Integers> prefixes;  // or none
  Integers seeds;                  // or none
};

struct Hypothesis {
  Integers tokens;
  std::vector<double> token_scores;
  Integers rows;  // that led to it, among the rows of all steps
  double score;
  int64_t end;  // or -1
  bool is_cut;
};

class Search {
 public:
  Search(const Build& build, Rules rules, Sentences sentences);

  // Extends every beam by a token. `logits` has the step's logits, or the product that gives them.
  // Finished sentences then leave the batch, and the beams narrow.
  void conclude(const decoding::Call& logits);

  const Build& build;
  bool is_done() const { return batch() == 0; }
  int64_t steps() const { return steps_; }

  // The next step has `stepped` beams for each sentence of the batch.
  int64_t batch() const { return sentences_.size(); }
  int64_t stepped() const { return steps_ ? slots_ : 1; }
  int64_t most_stepped() const { return slots_; }
  const Integers& sentences() const { return sentences_; }
  void write_tokens(int64_t* to) const;
  // For each of its rows, the row of the last step that it goes on from.
  const Integers& origins() const { return next_origins_; }
  bool rows_stay() const { return rows_stay_; }
  // For each of its sentences, the place in the last step's batch.
  const Integers& places() const { return places_; }

  const std::vector<std::vector<Hypothesis>>& hypotheses() const { return hypotheses_; }
  // The sentence whose logits held NaN or +inf, which ends the search, or -1.
  int64_t sentence_with_nan() const { return sentence_with_nan_; }

 private:
  // The moves of one sentence's living beams, from which its hypotheses are read backwards.
  struct Trail {
    struct Step {
      int64_t first_move, first_row;
    };
    struct Move {
      int64_t move;
      double total;
    };
    std::vector<Step> steps;
    std::vector<Move> moves;
  };

  Operand allowed(int64_t vocabulary);
  void rank(decoding::Call call, const Operand& allowed);
  void advance();
  void record();
  void read_hypotheses(int64_t b);
  void drop_finished();
  void align(int64_t last_rows);
  decoding::Call new_call() const;
  int64_t candidates() const;

  const Rules rules_;
  const bool samples_;
  int64_t steps_ = 0, slots_, rows_so_far_ = 0, sentence_with_nan_ = -1;
  bool rows_stay_ = false;

  // With a row for each sentence of the batch, as in attnfast/decoding/beams.py. The rows stay as
  // long as they were at first when the beams narrow.
  Integers sentences_, limits_, widths_, seeds_, prefixes_, tokens_, origins_, moves_;
  Integers best_places_, best_endings_;
  std::vector<double> totals_, best_scores_, best_totals_;
  int64_t prefix_length_ = 0;

  Integers places_, next_origins_, choice_tokens_;
  std::vector<float> choice_scores_;
  std::vector<uint8_t> permitted_, allowed_;
  Integers paths_, spare_paths_;  // a row of `room_` for each beam
  int64_t room_ = 0;

  std::vector<Trail> trails_;
  std::vector<std::vector<Hypothesis>> hypotheses_;
};

}  // namespace attnfast::cpu::search
