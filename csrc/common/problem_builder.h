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
    const auto sets = [size](int64_t& own) { return size == (own = own ? own : size); };
    switch (axis) {
      case 'B':
        return size == s.batch;
      case 'n':
        return size == s.queries;
      case 'm':
        return size == s.keys;
      case 'H':
        return size == s.width;
      case 'V':
        return size == s.value_width;
      case 'F':
        return sets(s.features);
      case 'C':
        return sets(s.channels);
      case 'K':
        return sets(s.taps);
      case 'G':
        return sets(s.groups);
      default:
        return true;
    }
  }

  static Operand operand_of(const dlpack::View& view, const OperandKind& kind, Shape& s) {
    Operand operand{static_cast<char*>(view.data) + view.byte_offset, {}};
    const int axes = static_cast<int>(kind.axes.size());
    // A single step has no n, and an input that all rows share has no B.
    char absent = 0;
    if (view.rank == axes - 1 && s.queries == 1 && axes > 1 && kind.axes[1] == 'n') absent = 'n';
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
