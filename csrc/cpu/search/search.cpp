#include "cpu/search/search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace attnfast::cpu::search {
namespace {

using decoding::kSlots;

constexpr double kNever = -std::numeric_limits<double>::infinity();
constexpr int64_t kNoToken = -1, kLeastRoom = 16;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("a search needs ") + what);
}

template <typename T>
Operand operand_of(const std::vector<T>& array, int64_t row = 1, int64_t inner = 1) {
  return {array.empty() ? nullptr : const_cast<T*>(array.data()), {row, inner, 1}};
}

template <typename T>
void keep_rows(std::vector<T>& array, const Integers& places, size_t rows) {
  const size_t size = array.size() / rows;
  for (size_t row = 0; row < places.size(); ++row) {
    for (size_t at = 0; at < size; ++at) array[row * size + at] = array[places[row] * size + at];
  }
  array.resize(places.size() * size);
}

}  // namespace

Search::Search(const Build& build, Rules rules, Sentences given)
    : build(build),
      rules_(std::move(rules)),
      samples_(rules_.options.temperature > 0),
      slots_(rules_.width),
      limits_(std::move(given.limits)),
      seeds_(std::move(given.seeds)) {
  const size_t count = limits_.size(), width = slots_, n_best = rules_.n_best;
  require(0 < n_best && n_best <= width && width < kSlots && !rules_.ends.empty(),
          "a width, as many results or fewer, and an end");
  require(given.starts.size() == count && seeds_.size() == (samples_ ? count : 0) &&
              (given.prefixes.empty() || given.prefixes.size() == count),
          "a start and a limit for each sentence, and a seed for each that samples");
  sentences_.resize(count), trails_.resize(count), hypotheses_.resize(count);
  std::iota(sentences_.begin(), sentences_.end(), 0);
  places_ = next_origins_ = sentences_;
  widths_.assign(count, width);
  totals_.assign(count * width, kNever);
  for (Integers* slots : {&tokens_, &origins_, &moves_}) slots->resize(count * width);
  best_scores_.assign(count * n_best, kNever), best_totals_ = best_scores_;
  best_places_.resize(count * n_best), best_endings_ = best_places_;
  for (size_t b = 0; b < count; ++b) {
    totals_[b * width] = 0;
    std::fill_n(&tokens_[b * width], width, given.starts[b]);
  }
  for (const Integers& x : given.prefixes) prefix_length_ = greater(prefix_length_, x.size());
  prefixes_.assign(count * prefix_length_, kNoToken);
  for (size_t b = 0; b < given.prefixes.size(); ++b) {
    const Integers& prefix = given.prefixes[b];
    std::copy(prefix.begin(), prefix.end(), prefixes_.begin() + b * prefix_length_);
  }
  const int64_t ngram = rules_.options.ngram;
  if (count && 0 < ngram && ngram <= *std::max_element(limits_.begin(), limits_.end())) {
    paths_.resize(count * (room_ = kLeastRoom));
  }
}

void Search::write_tokens(int64_t* to) const {
  for (int64_t b = 0; b < batch(); ++b) to = std::copy_n(&tokens_[b * rules_.width], stepped(), to);
}

void Search::conclude(const decoding::Call& logits) {
  const int64_t rows = batch() * stepped();
  require(rows > 0 && logits.rows == rows && logits.outputs > 0, "logits for each beam");
  rank(logits, allowed(logits.outputs));
  advance();
  record();
  ++steps_;
  drop_finished();
  // A few rows cost a kernel no more than one does.
  if (batch() * slots_ > rules_.free_rows && slots_ > rules_.fewest_slots) {
    slots_ = greater(*std::max_element(widths_.begin(), widths_.end()), rules_.fewest_slots);
  }
  align(rows);
}

decoding::Call Search::new_call() const {
  decoding::Call call{};
  static_cast<decoding::Options&>(call) = rules_.options;
  call.step = steps_, call.batch = batch();
  return call;
}

int64_t Search::candidates() const {
  return (samples_ ? slots_ / stepped() : slots_) + rules_.ends.size();
}

Operand Search::allowed(int64_t vocabulary) {
  if (!rules_.forbidden.empty() && permitted_.size() != static_cast<size_t>(vocabulary)) {
    permitted_.assign(vocabulary, 1);
    for (const size_t token : rules_.forbidden) {
      require(token < permitted_.size(), "forbidden tokens within the vocabulary");
      permitted_[token] = 0;
    }
  }
  const bool is_forced = steps_ < prefix_length_;
  if (!is_forced && !room_) return operand_of(permitted_, 0);
  decoding::Call c = new_call();
  c.width = stepped(), c.rows = c.batch * c.width, c.outputs = vocabulary, c.room = room_;
  allowed_.resize(c.rows * vocabulary);
  c.allowed = operand_of(allowed_, vocabulary), c.permitted = operand_of(permitted_);
  c.tokens = operand_of(tokens_, rules_.width);
  c.paths = c.new_paths = operand_of(paths_, room_);
  c.prefixes = operand_of(prefixes_, c.prefix_length = prefix_length_);
  decoding::run(*build.decoding, "allow_tokens", c);
  return c.allowed;
}

void Search::rank(decoding::Call c, const Operand& allowed) {
  static_cast<decoding::Options&>(c) = rules_.options;
  c.features = build.features, c.step = steps_, c.batch = batch(), c.width = stepped();
  c.candidates = candidates(), c.end_count = rules_.ends.size();
  choice_scores_.resize(c.rows * c.candidates), choice_tokens_.resize(c.rows * c.candidates);
  c.top_scores = operand_of(choice_scores_, c.candidates);
  c.top_tokens = operand_of(choice_tokens_, c.candidates);
  c.ends = operand_of(rules_.ends), c.seeds = operand_of(seeds_), c.allowed = allowed;
  // Given `totals`, the kernel ranks a sentence's beams together.
  c.totals = c.living = {};
  (slots_ >= rules_.wide_beam && !samples_ ? c.totals : c.living) =
      operand_of(totals_, rules_.width);
  decoding::run(*build.decoding, "top_tokens", c);
}

void Search::advance() {
  decoding::Call c = new_call();
  c.width = slots_, c.stepped = stepped(), c.n_best = rules_.n_best;
  c.candidates = candidates(), c.end_count = rules_.ends.size(), c.ends = operand_of(rules_.ends);
  c.choice_scores = operand_of(choice_scores_, c.stepped * c.candidates, c.candidates);
  c.choice_tokens = operand_of(choice_tokens_, c.stepped * c.candidates, c.candidates);
  c.limits = operand_of(limits_), c.widths = operand_of(widths_);
  c.totals = operand_of(totals_, rules_.width), c.tokens = operand_of(tokens_, rules_.width);
  c.origins = operand_of(origins_, rules_.width), c.moves = operand_of(moves_, rules_.width);
  c.best_scores = operand_of(best_scores_, c.n_best);
  c.best_totals = operand_of(best_totals_, c.n_best);
  c.best_places = operand_of(best_places_, c.n_best);
  c.best_endings = operand_of(best_endings_, c.n_best);
  decoding::advance(c);
}

void Search::record() {
  for (int64_t b = 0; b < batch(); ++b, rows_so_far_ += stepped()) {
    Trail& trail = trails_[sentences_[b]];
    trail.steps.push_back({static_cast<int64_t>(trail.moves.size()), rows_so_far_});
    const int64_t first = b * rules_.width;
    for (int64_t at = first; at < first + slots_ && totals_[at] > kNever; ++at) {
      trail.moves.push_back({moves_[at], totals_[at]});
    }
  }
}

void Search::read_hypotheses(int64_t b) {
  const Trail trail = std::move(trails_[sentences_[b]]);
  const int64_t first = b * rules_.n_best;
  if (std::isnan(best_scores_[first]) && sentence_with_nan_ < 0) sentence_with_nan_ = sentences_[b];
  for (int64_t at = first; at < first + rules_.n_best && best_scores_[at] > kNever; ++at) {
    const int64_t length = best_places_[at] / kSlots, is_cut = best_endings_[at] & 1;
    Hypothesis one{Integers(length), std::vector<double>(length + 1),  Integers(length + 1),
                   best_scores_[at], (best_endings_[at] - is_cut) / 2, is_cut != 0};
    int64_t slot = best_places_[at] % kSlots;
    double total = best_totals_[at];
    for (int64_t step = length; step > 0; --step) {
      const auto [move, before] = trail.moves.at(trail.steps[step - 1].first_move + slot);
      one.rows[step] = trail.steps[step].first_row + slot;
      one.token_scores[step] = total - before, one.tokens[step - 1] = move / kSlots;
      total = before, slot = move % kSlots;
    }
    one.rows[0] = trail.steps[0].first_row + slot, one.token_scores[0] = total;
    hypotheses_[sentences_[b]].push_back(std::move(one));
  }
}

void Search::drop_finished() {
  const size_t rows = batch();
  places_.clear();
  for (size_t b = 0; b < rows; ++b) widths_[b] ? places_.push_back(b) : read_hypotheses(b);
  if (sentence_with_nan_ >= 0) places_.clear();
  if (places_.size() == rows) return;
  for (Integers* array : {&sentences_, &limits_, &widths_, &seeds_, &prefixes_, &tokens_, &origins_,
                          &best_places_, &best_endings_}) {
    keep_rows(*array, places_, rows);
  }
  for (auto* array : {&totals_, &best_scores_, &best_totals_}) keep_rows(*array, places_, rows);
}

void Search::align(int64_t last_rows) {
  const int64_t rows = batch() * slots_;
  next_origins_.resize(rows);
  rows_stay_ = rows == last_rows;
  for (int64_t r = 0; r < rows; ++r) {
    next_origins_[r] = origins_[r / slots_ * rules_.width + r % slots_];
    rows_stay_ &= next_origins_[r] == r;
  }
  const int64_t room = steps_ > room_ ? 2 * room_ : room_;
  if (!room || (rows_stay_ && room == room_)) return;
  spare_paths_.resize(rows * room);
  for (int64_t r = 0; r < rows; ++r) {
    std::copy_n(&paths_[next_origins_[r] * room_], steps_ - 1, &spare_paths_[r * room]);
  }
  paths_.swap(spare_paths_), room_ = room;
}

}  // namespace attnfast::cpu::search
