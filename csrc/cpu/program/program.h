// A list of kernel calls, bound to their buffers.
#pragma once

#include <functional>
#include <vector>

#include "cpu/dispatch.h"

namespace attnfast::cpu::program {

// Is told of each call before it runs: the number of its list, and its place in that.
using Observer = std::function<void(int64_t stage, int64_t place)>;

class Program {
 public:
  Program() = default;
  // Checks every operand against its buffer and its kernel. It keeps pointers into the buffers.
  Program(const Build& build, std::string_view code, const std::vector<int64_t>& sizes,
          const std::vector<dlpack::View>& buffers);

  // Returns false, and stops, if a call takes an index from a tensor that is out of range.
  // Products that run together count as one call.
  bool run(const Observer& observer = {}, int64_t stage = 0) const;

 private:
  std::vector<std::function<void()>> calls_;
};

}  // namespace attnfast::cpu::program
