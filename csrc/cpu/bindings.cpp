#include "cpu/bindings.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "cpu/dispatch.h"
#include "cpu/program/comparison.h"
#include "cpu/program/program.h"
#include "cpu/runtime.h"

namespace py = pybind11;
using namespace attnfast;

PYBIND11_MODULE(_cpu, module) {
  module.doc() = "The CPU kernels. Private.";
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("is_intel", &cpu::is_intel);
  module.def("cache_width", [](int64_t width) { return cpu::cache_width(width); });
  module.def("use_thread_pool", [](uintptr_t parallel_for, uintptr_t thread_count) {
    cpu::use_thread_pool({reinterpret_cast<decltype(cpu::ThreadPool::parallel_for)>(parallel_for),
                          reinterpret_cast<decltype(cpu::ThreadPool::thread_count)>(thread_count)});
  });
  module.def("run",
             [](py::handle set, py::handle name, const py::tuple& sizes, const py::dict& tensors) {
               const std::string_view instruction_set = text_of(set), kernel = text_of(name);
               const Problem problem = tensor_reader().read(sizes, tensors, dlpack::kCpu);
               py::gil_scoped_release released;
               cpu::run(instruction_set, kernel, problem);
             });
  module.def("run_decoding", [](std::string_view instruction_set, std::string_view kernel,
                                const py::tuple& options, const py::dict& tensors) {
    const cpu::decoding::Call call = call_of(options_of(options), tensors);
    py::gil_scoped_release released;
    cpu::run(instruction_set, kernel, call);
  });
  module.def("same_bytes", [](const py::list& tensors, const py::list& copies) {
    std::vector<cpu::program::Comparison> pairs;
    int64_t bytes = 0;
    for (size_t at = 0; at < tensors.size(); ++at) {
      pairs.emplace_back(tensor_reader().view_of(tensors[at], "a tensor"),
                         tensor_reader().view_of(copies[at], "a copy"));
      bytes += pairs.back().bytes();
    }
    // Another thread would keep the GIL for much longer than a small comparison takes.
    std::optional<py::gil_scoped_release> released;
    if (bytes > (1 << 18)) released.emplace();
    return std::all_of(pairs.begin(), pairs.end(), [](const auto& x) { return x.is_equal(); });
  });
  module.def("run_program", [](std::string_view instruction_set, std::string_view code,
                               const std::vector<int64_t>& sizes, const py::list& tensors,
                               py::handle on_call) {
    std::vector<dlpack::View> buffers;
    for (const py::handle tensor : tensors)
      buffers.push_back(tensor_reader().view_of(tensor, "a buffer"));
    const cpu::program::Program program(cpu::build_named(instruction_set), code, sizes, buffers);
    const cpu::program::Observer observer = observer_of(on_call);
    py::gil_scoped_release released;
    bool is_complete = false;
    cpu::with_team([&] { is_complete = program.run(observer); });
    return is_complete;
  });
  bind_search(module);
}
