#include <cuda_runtime_api.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/binding.h"
#include "cuda/run.h"

namespace py = pybind11;
using namespace attnfast;

PYBIND11_MODULE(_cuda, module) {
  module.doc() = "The CUDA kernels. Private.";
  module.attr("runtime_version") = CUDART_VERSION;
  module.def("driver_version", [] {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
  });
  module.def("check_kernels_load", [](int device) {
    py::gil_scoped_release released;
    cuda::enter_device(device);
    cuda::check_kernels_load();
  });
  const auto* reader = new TensorReader;  // never freed, since Python may be gone by then
  // allocate(floats) gives a tensor for the workspace. Torch hands its memory out again only to
  // later work on this stream, so it may be freed at once.
  const auto run = [reader](std::string_view kernel, Problem problem, const py::object& allocate,
                            const cuda::Queue& queue, int device) {
    const auto enqueue = [&] {
      py::gil_scoped_release released;  // a launch waits when the stream's queue is full
      if (!queue.rehearsal) cuda::enter_device(device);
      return cuda::run(kernel, problem, queue);
    };
    if (const int64_t floats = enqueue()) {
      const py::object workspace = allocate(floats);
      const dlpack::View view = reader->view_of(workspace, "workspace");
      problem.workspace = {static_cast<char*>(view.data) + view.byte_offset, {1}};
      enqueue();
    }
  };
  module.def("run", [=](std::string_view kernel, const py::tuple& sizes, const py::dict& tensors,
                        const py::object& allocate, int device, uintptr_t stream,
                        int64_t multiprocessors, int64_t blocks_each) {
    const cuda::Queue queue{reinterpret_cast<void*>(stream), multiprocessors, blocks_each};
    run(kernel, reader->read(sizes, tensors, dlpack::kCuda), allocate, queue, device);
  });
  // As `run` on CPU tensors, but it only lists the blocks of each launch.
  module.def("rehearse", [=](std::string_view kernel, const py::tuple& sizes,
                             const py::dict& tensors, const py::object& allocate, int, uintptr_t,
                             int64_t multiprocessors, int64_t blocks_each) {
    std::vector<int64_t> blocks;
    cuda::Queue queue{nullptr, multiprocessors, blocks_each};
    queue.rehearsal = &blocks;
    run(kernel, reader->read(sizes, tensors, dlpack::kCpu), allocate, queue, 0);
    return blocks;
  });
}
