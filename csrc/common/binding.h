// Reads a Problem from Python, and refuses a tensor that a kernel would misread.
//
// Nothing is remembered between calls: a pointer would dangle as soon as a storage was resized or
// moved to shared memory, and torch describes a tensor in a few nanoseconds.
#pragma once

#include <pybind11/pybind11.h>

#include "common/dlpack.h"
#include "common/problem.h"

namespace attnfast {

class TensorReader {
 public:
  TensorReader() : tensor_type_(pybind11::module_::import("torch").attr("Tensor")) {
    const pybind11::object capsule = tensor_type_.attr(dlpack::kAttribute);
    functions_ = static_cast<const dlpack::Functions*>(
        PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsule));
    if (functions_ == nullptr) throw pybind11::error_already_set();
    while (functions_ && functions_->major_version != dlpack::kMajorVersion) {
      functions_ = functions_->older;
    }
    if (!functions_ || !functions_->view) throw pybind11::import_error("torch lacks DLPack 1");
    int index = 0;
    for (const OperandKind& kind : kOperands) {
      indices_[pybind11::reinterpret_steal<pybind11::str>(PyUnicode_InternFromString(kind.name))] =
          index++;
    }
  }

  // sizes: an attnfast.backends.base.Problem. tensors: operand name -> tensor.
  Problem read(const pybind11::tuple& sizes, const pybind11::dict& tensors,
               dlpack::Device device) const {
    Problem problem{};
    problem.batch = sizes[0].cast<int64_t>();
    problem.queries = sizes[1].cast<int64_t>();
    problem.keys = sizes[2].cast<int64_t>();
    problem.width = sizes[3].cast<int64_t>();
    problem.value_width = sizes[4].cast<int64_t>();
    problem.activation = activation_named(sizes[6].cast<std::string_view>());
    problem.negative_slope = sizes[7].cast<float>();

    bool has_dtype = false;
    for (const auto& [name, tensor] : tensors) {
      const OperandKind& kind = kind_named(name);
      const dlpack::View view = view_of(tensor, kind.name);
      if (view.device != device) refuse(kind, "is on another device");
      if (kind.element == Element::kWeights) problem.weights_dtype = dtype_of(view, kind);
      if (kind.element == Element::kInput && !has_dtype) {
        problem.dtype = dtype_of(view, kind);
        has_dtype = true;
      }
      if (!holds_its_element(view, kind, problem)) refuse(kind, "has the wrong dtype");
      problem.*kind.member = operand_of(view, kind, problem);
    }
    return problem;
  }

  dlpack::View view_of(pybind11::handle tensor, std::string_view name) const {
    if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
      throw std::invalid_argument(std::string(name) + " is not a tensor");
    }
    dlpack::View view{};
    if (functions_->view(tensor.ptr(), &view) != 0) throw pybind11::error_already_set();
    return view;
  }

 private:
  [[noreturn]] static void refuse(const OperandKind& kind, const char* reason) {
    throw std::invalid_argument(std::string(kind.name) + " " + reason);
  }

  const OperandKind& kind_named(pybind11::handle name) const {
    PyObject* index = PyDict_GetItem(indices_.ptr(), name.ptr());
    if (!index) throw std::invalid_argument("no operand is named " + name.cast<std::string>());
    return kOperands[PyLong_AsLong(index)];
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

  // The first operand that has an axis F, C or K sets its size.
  static bool fits(char axis, int64_t size, Shape& s) {
    constexpr std::string_view kAxes = "BnmHVFCK";
    int64_t* const sizes[] = {&s.batch,       &s.queries,  &s.keys,     &s.width,
                              &s.value_width, &s.features, &s.channels, &s.taps};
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

  pybind11::object tensor_type_;
  const dlpack::Functions* functions_;
  pybind11::dict indices_;  // of kOperands, by name
};

}  // namespace attnfast
