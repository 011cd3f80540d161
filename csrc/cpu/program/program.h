// Runs a list of kernel calls on one team of threads: once, or for each token of a search.
// attnfast/program/bytecode.py writes the list, and says what is in it.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cpu/dispatch.h"

namespace attnfast::cpu::program {

struct Progress {
  int64_t steps;       // that were completed
  bool met_bad_index;  // the next one took an index from a tensor that was out of range
};

class Program {
 public:
  // Checks every operand against its buffer and its kernel. It keeps pointers into the buffers.
  Program(std::string_view instruction_set, std::string_view code,
          const std::vector<int64_t>& sizes, const std::vector<dlpack::View>& buffers,
          const decoding::Options& options);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  // Up to this many steps. A search also stops when a sentence finishes, when every beam is
  // narrower than least_width, and after a while, so that Python can answer signals.
  Progress run(int64_t steps, int64_t least_width);

 private:
  bool should_reshape(int64_t least_width) const;

  std::vector<std::function<void()>> calls_;
  std::optional<decoding::Call> search_;  // the call of `advance`
  int64_t steps_ = 0, room_in_trails_ = INT64_MAX;
};

}  // namespace attnfast::cpu::program
