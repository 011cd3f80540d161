#include "cpu/program/comparison.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "cpu/runtime.h"

namespace attnfast::cpu::program {

Comparison::Comparison(const dlpack::View& tensor, const dlpack::View& copy)
    : tensor_(static_cast<const char*>(tensor.data) + tensor.byte_offset),
      copy_(static_cast<const char*>(copy.data) + copy.byte_offset),
      has_same_shape_(tensor.rank == copy.rank && tensor.bits == copy.bits),
      run_bytes_(tensor.bits / 8) {
  for (int dim = 0; has_same_shape_ && dim < tensor.rank; ++dim) {
    const int64_t size = tensor.sizes[dim];
    has_same_shape_ = size == copy.sizes[dim] || (dim == 0 && size < copy.sizes[0]);
    const Dimension own{size, tensor.strides[dim] * run_bytes_, copy.strides[dim] * run_bytes_};
    const bool repeats = size == 1 || (own.stride == 0 && own.copy_stride == 0);
    if (size == 0 || !repeats) dimensions_.push_back(own);
  }
  std::sort(dimensions_.begin(), dimensions_.end(),
            [](const Dimension& a, const Dimension& b) { return a.stride < b.stride; });
  while (!dimensions_.empty() && dimensions_[0].stride == run_bytes_ &&
         dimensions_[0].copy_stride == run_bytes_) {
    run_bytes_ *= dimensions_[0].size;
    dimensions_.erase(dimensions_.begin());
  }
  for (const Dimension& dimension : dimensions_) runs_ *= dimension.size;
  const bool are_on_cpu = tensor.device == dlpack::kCpu && copy.device == dlpack::kCpu;
  if (!are_on_cpu || (has_same_shape_ && bytes() > 0 && !(tensor.data && copy.data))) {
    throw std::invalid_argument("a comparison needs tensors that hold data on the CPU");
  }
}

// These bytes, as the runs follow one another.
bool Comparison::are_equal(int64_t begin, int64_t end) const {
  for (int64_t run = begin / run_bytes_; begin < end; ++run) {
    const int64_t skipped = begin - run * run_bytes_;
    int64_t at = skipped, copy_at = skipped, left = run;
    for (const Dimension& dimension : dimensions_) {
      at += left % dimension.size * dimension.stride;
      copy_at += left % dimension.size * dimension.copy_stride;
      left /= dimension.size;
    }
    const int64_t count = lesser(run_bytes_ - skipped, end - begin);
    if (std::memcmp(tensor_ + at, copy_ + copy_at, count) != 0) return false;
    begin += count;
  }
  return true;
}

bool Comparison::is_equal() const {
  const int64_t count = bytes();
  if (!has_same_shape_ || count == 0) return has_same_shape_;
  // Most that differ do so at once, and need wake no thread.
  if (!are_equal(0, lesser(count, 256))) return false;
  const int64_t threads = threads_for(count / 4), share = ceil_div(count, threads);
  std::atomic<bool> same{true};
  for_each_task(threads, threads, [&](int64_t part) {
    if (!are_equal(part * share, lesser((part + 1) * share, count))) same = false;
  });
  return same;
}

}  // namespace attnfast::cpu::program
