// Gives a Problem its operands, and refuses a tensor that a kernel would misread.
#pragma once

#include "common/dlpack.h"
#include "common/problem.h"

namespace attnfast {

class ProblemBuilder {
 public:
  // The problem has its sizes already.
  ProblemBuilder(Problem& problem, dlpack::Device device) : problem_(problem), device_(device) {}

  void add(const OperandKind& kind, const dlpack::View& view) {
    if (view.device != device_) refuse(kind, "is on another device");
    if (kind.element == Element::kWeights) problem_.weights_dtype = dtype_of(view, kind);
    if (kind.element == Element::kInput && !has_dtype_) {
      problem_.dtype = dtype_of(view, kind);
      has_dtype_ = true;
    }
    if (!holds_its_element(view, kind, problem_)) refuse(kind, "has the wrong dtype");
    problem_.*kind.member = operand_of(view, kind, problem_);
  }

 private:
  [[noreturn]] static void refuse(const OperandKind& kind, const char* reason) {
    throw std::invalid_argument(std::string(kind.name) + " " + reason);
  }

  static DType dtype_of(const dlpack::View& view, const OperandKind& kind) {
    if (const auto dtype = dlpack::dtype_of(view)) return *dtype;
    refuse(kind, "has the wrong dtype");
  }

  static bool holds_its_element(const dlpack::View& view, const OperandKind& kind, const Shape& s) {
    switch (kind.element) {
      case Element::kInput:
        return dtype_of(view, kind) == s.dtype;
      case Element::kWeights:
        return true;
      case Element::kFloat:
        return dtype_of(view, kind) == DType::kFloat32;
      case Element::kBool:
        return view.code == dlpack::kBool;
    }
    return false;
  }

  // The first operand that has an axis F, C, K or G sets its size.
  static bool fits(char axis, int64_t size, Shape& s) {
    constexpr std::string_view kAxes = "BnmHVFCKG";
    int64_t* const sizes[] = {&s.batch,    &s.queries,  &s.keys, &s.width, &s.value_width,
                              &s.features, &s.channels, &s.taps, &s.groups};
    const size_t at = kAxes.find(axis);
    if (at == kAxes.npos) return true;
    if (at >= kAxes.find('F') && *sizes[at] == 0) *sizes[at] = size;
    return size == *sizes[at];
  }

  static Operand operand_of(const dlpack::View& view, const OperandKind& kind, Shape& s) {
    Operand operand{static_cast<char*>(view.data) + view.byte_offset, {}};
    const int axes = static_cast<int>(std::strlen(kind.axes));
    // A single step has no n, and an input that all rows share has no B.
    char absent = 0;
    if (view.rank == axes - 1 && s.queries == 1 && std::strchr(kind.axes, 'n')) absent = 'n';
    if (view.rank == axes - 1 && kind.member == &Problem::score_vector) absent = 'B';
    bool empty = false;
    int dim = 0;
    for (int axis = 0; axis < axes; ++axis) {
      if (kind.axes[axis] == absent) continue;
      if (dim == view.rank || !fits(kind.axes[axis], view.sizes[dim], s)) {
        refuse(kind, "has the wrong shape");
      }
      empty |= view.sizes[dim] == 0;
      if (axis < 3) operand.stride[axis] = view.strides[dim];
      ++dim;
    }
    if (dim != view.rank) refuse(kind, "has the wrong shape");
    if (!view.data && !empty) refuse(kind, "must hold data, but its storage is freed");
    return operand;
  }

  Problem& problem_;
  const dlpack::Device device_;
  bool has_dtype_ = false;
};

}  // namespace attnfast
