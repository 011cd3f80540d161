// Compares a tensor's elements with those of a copy, and reads nothing that lies between them.
#pragma once

#include <cstdint>
#include <vector>

#include "common/dlpack.h"

namespace attnfast::cpu::program {

class Comparison {
 public:
  // The copy may have other strides, and more rows.
  Comparison(const dlpack::View& tensor, const dlpack::View& copy);

  int64_t bytes() const { return runs_ * run_bytes_; }
  bool is_equal() const;

 private:
  struct Dimension {
    int64_t size, stride, copy_stride;  // in bytes
  };

  bool are_equal(int64_t begin, int64_t end) const;

  const char *tensor_, *copy_;
  bool has_same_shape_;
  // A run is contiguous in both. The dimensions that remain are listed from the innermost.
  int64_t run_bytes_, runs_ = 1;
  std::vector<Dimension> dimensions_;
};

}  // namespace attnfast::cpu::program
