// Reads the bytecode that attnfast/program/bytecode.py writes, and checks each view in it.
#pragma once

#include <vector>

#include "cpu/decoding/call.h"

namespace attnfast::cpu::program {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("a program needs ") + what);
}

// How many elements lie from a tensor's first to its last.
inline int64_t extent_of(const dlpack::View& view) {
  int64_t last = 0, count = 1;
  for (int dim = 0; dim < view.rank; ++dim) {
    int64_t reach;
    require(view.sizes[dim] > 0 && view.strides[dim] >= 0 &&
                !__builtin_mul_overflow(view.sizes[dim] - 1, view.strides[dim], &reach) &&
                !__builtin_add_overflow(last, reach, &last) && last < INT64_MAX,
            "tensors that hold something");
    // A stride of 0 takes no memory, but kernels multiply the sizes.
    require(!__builtin_mul_overflow(count, view.sizes[dim], &count) && count < int64_t{1} << 40,
            "tensors of fewer than 2**40 elements");
  }
  return last + 1;
}

class Reader {
 public:
  // What comes before a call's operands.
  struct Head {
    std::string_view kernel, function;
    double slope;
  };

  Reader(std::string_view code, const std::vector<int64_t>& sizes,
         const std::vector<dlpack::View>& buffers)
      : code_(code), sizes_(sizes), buffers_(buffers) {}

  bool is_done() const { return code_.empty(); }

  Head head() { return {name(), name(), number<double>()}; }

  // use(name, view), for each operand of a call. The view lasts until the next.
  template <typename Use>
  void operands(const Use& use) {
    for (int64_t left = number(); left > 0; --left) {
      const std::string_view operand = name();
      use(operand, view());
    }
  }

  decoding::Call decoding_call(Features features, std::string_view epilogue) {
    decoding::CallBuilder builder({});
    operands([&](auto name, const auto& view) { builder.add(name, view); });
    decoding::Call call = builder.call();
    call.features = features;
    call.epilogue = decoding::epilogue_named(epilogue);
    return call;
  }

 private:
  static constexpr size_t kNameBytes = 24, kMostDimensions = 16;

  std::string_view take(size_t bytes) {
    require(bytes <= code_.size(), "whole calls");
    const std::string_view taken = code_.substr(0, bytes);
    code_.remove_prefix(bytes);
    return taken;
  }

  template <typename Number = int64_t>
  Number number() {
    Number value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view name() {
    const std::string_view field = take(kNameBytes);
    return field.substr(0, field.find('\0'));
  }

  template <typename Item>
  const Item& one_of(const std::vector<Item>& items) {
    const size_t index = number();
    require(index < items.size(), "the sizes and buffers that it names");
    return items[index];
  }

  dlpack::View view() {
    dlpack::View view = one_of(buffers_);
    require(view.device == dlpack::kCpu && view.data, "buffers that hold data on the CPU");
    const int64_t room = extent_of(view), rank = number();
    require(static_cast<size_t>(rank) <= kMostDimensions, "at most 16 dimensions");
    const int64_t offset = one_of(sizes_);
    for (int64_t at = 0; at < 2 * rank; ++at) layout_[at] = one_of(sizes_);
    view.rank = rank, view.sizes = layout_, view.strides = layout_ + rank;
    require(offset >= 0 && extent_of(view) <= room - offset, "operands within their buffers");
    view.byte_offset += offset * (view.bits / 8);
    return view;
  }

  std::string_view code_;
  const std::vector<int64_t>& sizes_;
  const std::vector<dlpack::View>& buffers_;
  int64_t layout_[2 * kMostDimensions];
};

}  // namespace attnfast::cpu::program
