// A list of kernel calls, bound to their buffers.
#pragma once

#include <functional>
#include <vector>

#include "cpu/dispatch.h"

namespace attnfast::cpu::program {

class Program {
 public:
  Program() = default;
  // Checks every operand against its buffer and its kernel. It keeps pointers into the buffers.
  Program(const Build& build, std::string_view code, const std::vector<int64_t>& sizes,
          const std::vector<dlpack::View>& buffers);

  // Returns false, and stops, if a call takes an index from a tensor that is out of range.
  bool run() const;

 private:
  std::vector<std::function<void()>> calls_;
};

}  // namespace attnfast::cpu::program
