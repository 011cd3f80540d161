// What the files of the module `_cpu` share.
#pragma once

#include "common/binding.h"
#include "cpu/decoding/call.h"
#include "cpu/program/program.h"

namespace attnfast {

// It imports torch, and so is made only when a tensor comes. It is never freed, since Python may be
// gone by then. The GIL guards it: a static's own lock could deadlock with the import.
inline const TensorReader& tensor_reader() {
  static const TensorReader* reader = nullptr;
  if (!reader) reader = new TensorReader;
  return *reader;
}

inline cpu::decoding::Options options_of(const pybind11::tuple& given) {
  const auto integer = [&](int at) { return given[at].cast<int64_t>(); };
  const auto real = [&](int at) { return given[at].cast<double>(); };
  return {integer(0), integer(1), integer(2), integer(3), integer(4),
          integer(5), real(6),    real(7),    real(8)};
}

inline cpu::decoding::Call call_of(const cpu::decoding::Options& options,
                                   const pybind11::dict& tensors) {
  cpu::decoding::CallBuilder builder(options);
  for (const auto& [key, tensor] : tensors) {
    const auto name = text_of(key);
    builder.add(name, tensor_reader().view_of(tensor, name));
  }
  return builder.call();
}

// None gives an observer that is never called.
inline cpu::program::Observer observer_of(pybind11::handle function) {
  if (function.is_none()) return {};
  return [function](int64_t stage, int64_t place) {
    const pybind11::gil_scoped_acquire held;
    function(stage, place);
  };
}

void bind_search(pybind11::module_& module);

}  // namespace attnfast
