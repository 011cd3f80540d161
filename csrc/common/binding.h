// Reads a Problem from Python. Tensors are asked for data_ptr() and stride(), so that no module
// includes or links torch and one build serves every version of it.
#pragma once

#include <pybind11/pybind11.h>

#include "common/problem.h"

namespace attnfast {

inline pybind11::object call_method(PyObject* object, PyObject* name) {
  PyObject* result = PyObject_CallMethodNoArgs(object, name);
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

// shape: what attnfast.backends.native.encode returns. tensors: operand name -> tensor or None.
inline Problem read_problem(const pybind11::tuple& shape, const pybind11::dict& tensors) {
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  static PyObject* const stride = PyUnicode_InternFromString("stride");
  static PyObject* const numel = PyUnicode_InternFromString("numel");

  Problem problem{};
  problem.batch = shape[0].cast<int64_t>();
  problem.queries = shape[1].cast<int64_t>();
  problem.keys = shape[2].cast<int64_t>();
  problem.width = shape[3].cast<int64_t>();
  problem.value_width = shape[4].cast<int64_t>();
  problem.dtype = static_cast<DType>(shape[5].cast<int32_t>());
  problem.weights_dtype = static_cast<DType>(shape[6].cast<int32_t>());
  problem.activation = static_cast<Activation>(shape[7].cast<int32_t>());
  problem.negative_slope = shape[8].cast<float>();

  for (const auto& [key, tensor] : tensors) {
    if (tensor.is_none()) continue;
    const char* name = PyUnicode_AsUTF8(key.ptr());
    if (name == nullptr) throw pybind11::error_already_set();
    Operand& operand = operand_named(problem, name);
    operand.data = reinterpret_cast<void*>(call_method(tensor.ptr(), data_ptr).cast<uintptr_t>());
    if (!operand && call_method(tensor.ptr(), numel).cast<int64_t>() != 0) {
      throw std::invalid_argument(std::string(name) + " must hold data, but its storage is freed");
    }
    const pybind11::tuple strides = call_method(tensor.ptr(), stride);
    for (size_t dim = 0; dim < strides.size() && dim < 3; ++dim) {
      operand.stride[dim] = strides[dim].cast<int64_t>();
    }
  }
  return problem;
}

}  // namespace attnfast
