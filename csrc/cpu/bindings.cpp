#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "common/binding.h"
#include "cpu/dispatch.h"
#include "cpu/program/comparison.h"
#include "cpu/program/program.h"
#include "cpu/runtime.h"

namespace py = pybind11;
using namespace attnfast;

namespace {

cpu::decoding::Options options_of(const py::tuple& given) {
  const auto integer = [&](int at) { return given[at].cast<int64_t>(); };
  const auto real = [&](int at) { return given[at].cast<double>(); };
  return {integer(0), integer(1), integer(2), integer(3), integer(4),
          integer(5), real(6),    real(7),    real(8)};
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.doc() = "The CPU kernels. Private.";
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("is_intel", &cpu::is_intel);
  module.def("cache_width", [](int64_t width) { return cpu::cache_width(width); });
  module.def("use_thread_pool", [](uintptr_t parallel_for, uintptr_t thread_count) {
    cpu::use_thread_pool({reinterpret_cast<decltype(cpu::ThreadPool::parallel_for)>(parallel_for),
                          reinterpret_cast<decltype(cpu::ThreadPool::thread_count)>(thread_count)});
  });
  const auto* reader = new TensorReader;  // never freed, since Python may be gone by then
  module.def("run", [reader](py::handle set, py::handle name, const py::tuple& sizes,
                             const py::dict& tensors) {
    const std::string_view instruction_set = text_of(set), kernel = text_of(name);
    const Problem problem = reader->read(sizes, tensors, dlpack::kCpu);
    py::gil_scoped_release released;
    cpu::run(instruction_set, kernel, problem);
  });
  module.def("run_decoding", [reader](std::string_view instruction_set, std::string_view kernel,
                                      const py::tuple& options, const py::dict& tensors) {
    cpu::decoding::CallBuilder builder(options_of(options));
    for (const auto& [key, tensor] : tensors) {
      const auto name = text_of(key);
      builder.add(name, reader->view_of(tensor, name));
    }
    py::gil_scoped_release released;
    cpu::run(instruction_set, kernel, builder.call());
  });
  module.def("same_bytes", [reader](const py::list& tensors, const py::list& copies) {
    std::vector<cpu::program::Comparison> pairs;
    int64_t bytes = 0;
    for (size_t at = 0; at < tensors.size(); ++at) {
      pairs.emplace_back(reader->view_of(tensors[at], "a tensor"),
                         reader->view_of(copies[at], "a copy"));
      bytes += pairs.back().bytes();
    }
    // Another thread would keep the GIL for much longer than a small comparison takes.
    std::optional<py::gil_scoped_release> released;
    if (bytes > (1 << 18)) released.emplace();
    return std::all_of(pairs.begin(), pairs.end(), [](const auto& x) { return x.is_equal(); });
  });
  module.def("run_program", [reader](std::string_view instruction_set, std::string_view code,
                                     const std::vector<int64_t>& sizes, const py::list& tensors,
                                     const py::tuple& options, int64_t steps, int64_t least_width) {
    std::vector<dlpack::View> buffers;
    for (const py::handle tensor : tensors) buffers.push_back(reader->view_of(tensor, "a buffer"));
    cpu::program::Program program(instruction_set, code, sizes, buffers, options_of(options));
    py::gil_scoped_release released;
    const cpu::program::Progress progress = program.run(steps, least_width);
    return std::pair(progress.steps, progress.met_bad_index);
  });
}
