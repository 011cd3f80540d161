#include "cpu/search/loop.h"

#include <chrono>
#include <cstdlib>

#include "cpu/program/reader.h"

namespace attnfast::cpu::search {
namespace {

using program::require;

// Only when Python runs again depends on it, and never a result.
constexpr std::chrono::milliseconds kTimeSlice{100};
constexpr int64_t kUnitStride = 1;

int64_t times(int64_t a, int64_t b) {
  require(!__builtin_mul_overflow(a, b, &a), "sizes below 2**63");
  return a;
}

std::shared_ptr<char> new_bytes(int64_t size) {
  void* data = nullptr;
  require(size >= 0, "sizes that are not negative");
  if (posix_memalign(&data, 64, greater(size, 1)) != 0) throw std::bad_alloc();
  return {static_cast<char*>(data), std::free};
}

int64_t bytes_of_a_row(const decoding::Call& c) { return c.columns * c.element_bytes; }

}  // namespace

Loop::Loop(const Plan& plan, Search& search, Integers symbols, const std::vector<Bytes>& given,
           bool repeats)
    : plan_(plan), search_(search), symbols_(std::move(symbols)), repeats_(repeats) {
  require(given.size() == plan.buffers.size() && !given.empty() && !search.is_done(),
          "a place for each buffer, and a search that goes on");
  for (const Bytes& bytes : given) buffers_.push_back({bytes, nullptr});
  allocate();
  for (const size_t at : plan.state) {
    require(at < buffers_.size(), "buffers for its state");
    state_.push_back(buffers_[at]);
  }
}

int64_t Loop::own_bytes() const {
  int64_t bytes = 0;
  for (const Buffer& buffer : buffers_) bytes += buffer.owned ? buffer.size : 0;
  return bytes;
}

int64_t Loop::size_at(int64_t place) const {
  require(static_cast<size_t>(place) < sizes_.size(), "the sizes that it names");
  return sizes_[place];
}

void Loop::evaluate(int64_t batch, int64_t beams) {
  const auto value_of = [&](int64_t symbol) {
    require(static_cast<size_t>(symbol) < symbols_.size(), "a value for each symbol");
    return symbol == plan_.batch_symbol  ? batch
           : symbol == plan_.beam_symbol ? beams
                                         : symbols_[symbol];
  };
  sizes_.clear();
  for (const Plan::Polynomial& size : plan_.sizes) {
    int64_t sum = 0;
    for (const auto& [symbols, coefficient] : size) {
      int64_t term = coefficient;
      for (const int64_t symbol : symbols) term = times(term, value_of(symbol));
      require(!__builtin_add_overflow(sum, term, &sum), "sizes below 2**63");
    }
    sizes_.push_back(sum);
  }
}

// With room for the widest step that this loop may make.
void Loop::allocate() {
  evaluate(search_.batch(), plan_.follows ? search_.most_stepped() : search_.stepped());
  for (size_t at = 0; at < buffers_.size(); ++at) {
    const Plan::Buffer& kind = plan_.buffers[at];
    require(kind.bits > 0 && kind.bits <= 128 && kind.bits % 8 == 0, "elements of whole bytes");
    if (kind.extent < 0 || buffers_[at].data) continue;
    buffers_[at].size = times(size_at(kind.extent), kind.bits / 8);
    buffers_[at].data = (buffers_[at].owned = new_bytes(buffers_[at].size)).get();
  }
}

void Loop::bind() {
  evaluate(batch_ = search_.batch(), beams_ = search_.stepped());
  Buffer& tokens = buffers_[0];
  if (const int64_t size = batch_ * beams_ * sizeof(int64_t); tokens.size < size) {
    tokens.data = (tokens.owned = new_bytes(tokens.size = size)).get();
  }
  extents_.resize(buffers_.size()), views_.resize(buffers_.size());
  for (size_t at = 0; at < buffers_.size(); ++at) {
    const Plan::Buffer& kind = plan_.buffers[at];
    extents_[at] = buffers_[at].size / (kind.bits / 8);
    views_[at] = {
        buffers_[at].data, dlpack::kCpu, 0, 1, kind.code, static_cast<uint8_t>(kind.bits), 1,
        &extents_[at],     &kUnitStride, 0};
  }
  const auto calls_in = [&](const std::string& code) {
    std::vector<decoding::Call> calls;
    for (program::Reader reader(code, sizes_, views_); !reader.is_done();) {
      calls.push_back(reader.decoding_call(search_.build.features, reader.head().function));
      require(
          calls.back().table ? calls.back().entries == batch_ * beams_ : &code == &plan_.ranking,
          "results with a row for each beam");
    }
    return calls;
  };
  step_ = program::Program(search_.build, plan_.step, sizes_, views_);
  const std::vector<decoding::Call> rankings = calls_in(plan_.ranking);
  new_state_ = calls_in(plan_.new_state), step_outputs_ = calls_in(plan_.outputs);
  require(rankings.size() == 1 && new_state_.size() == state_.size(), "logits and a new state");
  ranking_ = rankings[0];
  outputs.resize(step_outputs_.size());
}

// Returns false at a bad index.
bool Loop::prepare_step(const program::Observer& observer) {
  if (is_ready_) return true;
  bind();
  write_tokens();
  const auto run_code = [&](const std::string& code, Stage stage) {
    return program::Program(search_.build, code, sizes_, views_).run(observer, stage);
  };
  has_begun_ = has_begun_ || run_code(plan_.once, kOnce);
  return is_ready_ = has_begun_ && run_code(plan_.for_each_shape, kForEachShape);
}

Loop::Status Loop::run(int64_t steps, const program::Observer& observer) {
  const auto deadline = std::chrono::steady_clock::now() + kTimeSlice;
  for (; steps > 0 && !is_over_; --steps) {
    if (!prepare_step(observer) || !step_.run(observer, kStep)) return kMetBadIndex;
    conclude(observer);
    if (std::chrono::steady_clock::now() > deadline) break;
  }
  return is_over_ ? kIsOver : kGoesOn;
}

void Loop::conclude(const program::Observer& observer) {
  if (observer) observer(kRanking, 0);
  search_.conclude(ranking_);
  if (observer) observer(kBookkeeping, 0);
  rows += batch_ * beams_;
  for (size_t at = 0; at < outputs.size(); ++at) {
    const decoding::Call& c = step_outputs_[at];
    for (int64_t r = 0; r < c.entries; ++r) {
      const char* row = static_cast<char*>(c.table.data) + c.table.offset(r) * c.element_bytes;
      outputs[at].insert(outputs[at].end(), row, row + bytes_of_a_row(c));
    }
  }
  if ((is_over_ = search_.is_done())) return;
  const bool has_left = search_.batch() != batch_;
  is_ready_ = !has_left && search_.stepped() == beams_;
  move_state(is_ready_ && repeats_);
  is_over_ = !repeats_ || !(is_ready_ || plan_.follows);
  if (has_left && !is_over_) drop_sentences();
  if (is_ready_) write_tokens();
}

void Loop::write_tokens() { search_.write_tokens(reinterpret_cast<int64_t*>(buffers_[0].data)); }

// Gives each beam the state of the one that it goes on from.
void Loop::move_state(bool is_same_shape) {
  std::vector<std::shared_ptr<char>> replaced;  // a new state may lie in an old one's buffer
  for (size_t at = 0; at < state_.size(); ++at) {
    decoding::Call& c = new_state_[at];
    c.rows = c.width = search_.origins().size(), c.batch = 1;
    const int64_t size = times(c.rows, bytes_of_a_row(c));
    Buffer& buffer = buffers_[plan_.state[at]];
    if (!is_same_shape && (buffer.size < size || buffer.data == c.table.data)) {
      replaced.push_back(buffer.owned);
      buffer.data = (buffer.owned = new_bytes(buffer.size = size)).get();
    }
    require(size <= buffer.size, "a state that keeps its size");
    c.picks = {const_cast<int64_t*>(search_.origins().data()), {0, 1}};
    c.picked = {buffer.data, {c.columns, 1}};
    decoding::gather(c);
    state_[at] = {buffer.data, size};
  }
}

// Closes the gaps in each buffer that holds something for each sentence. An input is copied first.
void Loop::drop_sentences() {
  const Integers& places = search_.places();
  for (size_t at = 0; at < buffers_.size(); ++at) {
    const Plan::Buffer& kind = plan_.buffers[at];
    if (kind.sentence_stride < 0) continue;
    Buffer& buffer = buffers_[at];
    const int64_t row = times(size_at(kind.sentence_stride), kind.bits / 8);
    const int64_t size = times(size_at(kind.extent), kind.bits / 8);
    if (size == 0) continue;
    require(row > 0 && size > 0 && size <= buffer.size && size % times(row, batch_) == 0,
            "buffers of whole sentences");
    const char* from = buffer.data;
    if (!buffer.owned) {
      buffer.data = (buffer.owned = new_bytes(buffer.size = size / batch_ * places.size())).get();
    }
    char* to = buffer.data;
    for (const char* end = from + size; from < end; from += batch_ * row) {
      for (const int64_t place : places) {
        if (to != from + place * row) std::memmove(to, from + place * row, row);
        to += row;
      }
    }
  }
}

}  // namespace attnfast::cpu::search
