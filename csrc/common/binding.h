// Reads a Problem from Python.
//
// Nothing is remembered between calls: a pointer would dangle as soon as a storage was resized or
// moved to shared memory, and torch describes a tensor in a few nanoseconds.
#pragma once

#include <pybind11/pybind11.h>

#include "common/problem_builder.h"

namespace attnfast {

// It borrows from the string. A cast by pybind11 would allocate, to keep that alive.
inline std::string_view text_of(pybind11::handle string) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(string.ptr(), &size);
  if (!text) throw pybind11::error_already_set();
  return {text, static_cast<size_t>(size)};
}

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
    if (sizes.size() != 8) throw std::invalid_argument("a problem has eight fields");
    const auto field = [&](int at) { return pybind11::handle(PyTuple_GET_ITEM(sizes.ptr(), at)); };
    problem.batch = field(0).cast<int64_t>();
    problem.queries = field(1).cast<int64_t>();
    problem.keys = field(2).cast<int64_t>();
    problem.width = field(3).cast<int64_t>();
    problem.value_width = field(4).cast<int64_t>();
    set_score(text_of(field(6)), field(7).cast<float>(), problem);

    ProblemBuilder builder(problem, device);
    for (const auto& [name, tensor] : tensors) {
      const OperandKind& kind = kind_named(name);
      builder.add(kind, view_of(tensor, kind.name));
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
  const OperandKind& kind_named(pybind11::handle name) const {
    PyObject* index = PyDict_GetItem(indices_.ptr(), name.ptr());
    if (!index) throw std::invalid_argument("no operand is named " + name.cast<std::string>());
    return kOperands[PyLong_AsLong(index)];
  }

  pybind11::object tensor_type_;
  const dlpack::Functions* functions_;
  pybind11::dict indices_;  // of kOperands, by name
};

}  // namespace attnfast
