#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/binding.h"
#include "cpu/dispatch.h"
#include "cpu/runtime.h"

namespace py = pybind11;
using namespace attnfast;

PYBIND11_MODULE(_cpu, module) {
  module.doc() = "The CPU kernels. Private.";
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("cache_width", [](int64_t width) { return cpu::cache_width(width); });
  module.def("use_thread_pool", [](uintptr_t parallel_for, uintptr_t thread_count) {
    cpu::use_thread_pool({reinterpret_cast<decltype(cpu::ThreadPool::parallel_for)>(parallel_for),
                          reinterpret_cast<decltype(cpu::ThreadPool::thread_count)>(thread_count)});
  });
  module.def("same_bytes", [](uintptr_t first, uintptr_t second, int64_t count) {
    py::gil_scoped_release released;
    return cpu::same_bytes(reinterpret_cast<char*>(first), reinterpret_cast<char*>(second), count);
  });
  const auto* reader = new TensorReader;  // never freed, since Python may be gone by then
  module.def("run", [reader](std::string_view instruction_set, std::string_view kernel,
                             const py::tuple& sizes, const py::dict& tensors) {
    const Problem problem = reader->read(sizes, tensors, dlpack::kCpu);
    py::gil_scoped_release released;
    cpu::run(instruction_set, kernel, problem);
  });
  module.def("run_decoding", [reader](std::string_view instruction_set, std::string_view kernel,
                                      const py::tuple& options, const py::dict& tensors) {
    cpu::decoding::CallBuilder builder({options[0].cast<int64_t>(), options[1].cast<int64_t>(),
                                        options[2].cast<int64_t>(), options[3].cast<int64_t>(),
                                        options[4].cast<double>(), options[5].cast<double>()});
    for (const auto& [key, tensor] : tensors) {
      const auto name = key.cast<std::string_view>();
      builder.add(name, reader->view_of(tensor, name));
    }
    py::gil_scoped_release released;
    cpu::run(instruction_set, kernel, builder.call());
  });
}
