// Makes a search's tokens with its step's Program, while the batch shrinks and the beams narrow.
// attnfast/program/loop_plan.py writes the plan, and says what is in it.
#pragma once

#include <memory>

#include "cpu/program/program.h"
#include "cpu/search/search.h"

namespace attnfast::cpu::search {

struct Plan {
  using Polynomial = std::vector<std::pair<Integers, int64_t>>;  // symbols and a coefficient
  struct Buffer {
    dlpack::Code code;
    int64_t bits, extent, sentence_stride;  // the last two are places in `sizes`, or -1
  };

  std::vector<Polynomial> sizes;
  std::vector<Buffer> buffers;
  std::string once, for_each_shape, step, ranking, new_state, outputs;
  Integers state;
  int64_t batch_symbol, beam_symbol;
  bool follows;
};

struct Bytes {
  char* data = nullptr;
  int64_t size = 0;
};

class Loop {
 public:
  enum Status { kGoesOn, kIsOver, kMetBadIndex };
  enum Stage { kOnce, kForEachShape, kStep, kRanking, kBookkeeping };

  // It allocates each buffer that `given` lacks. It writes to the tokens and the state where they
  // lie, and leaves the other inputs as they are. Unless it repeats, it makes a single token.
  Loop(const Plan& plan, Search& search, Integers symbols, const std::vector<Bytes>& given,
       bool repeats);

  // Up to this many steps, and fewer after a while, so that Python can answer signals. It is over
  // when the search is, or when the plan cannot make the next step. Call it within a team.
  Status run(int64_t steps, const program::Observer& observer);

  // The rows of one part of the next step's state.
  Bytes state(size_t at) const { return state_.at(at); }
  // The rows of each output, of all steps so far.
  std::vector<std::vector<char>> outputs;
  int64_t rows = 0;
  // Of the buffers that it has allocated.
  int64_t own_bytes() const;

 private:
  struct Buffer : Bytes {
    std::shared_ptr<char> owned;
  };

  void evaluate(int64_t batch, int64_t beams);
  void allocate();
  void bind();
  bool prepare_step(const program::Observer& observer);
  void conclude(const program::Observer& observer);
  void write_tokens();
  void move_state(bool is_same_shape);
  void drop_sentences();
  int64_t size_at(int64_t place) const;

  const Plan& plan_;
  Search& search_;
  Integers symbols_, sizes_, extents_;
  std::vector<Buffer> buffers_;
  std::vector<dlpack::View> views_;
  std::vector<Bytes> state_;
  const bool repeats_;
  int64_t batch_ = 0, beams_ = 0;  // that the calls below are bound to
  bool has_begun_ = false, is_ready_ = false, is_over_ = false;
  program::Program step_;
  decoding::Call ranking_{};
  std::vector<decoding::Call> new_state_, step_outputs_;
};

}  // namespace attnfast::cpu::search
