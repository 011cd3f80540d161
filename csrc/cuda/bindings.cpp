#include <cuda_runtime_api.h>
#include <pybind11/pybind11.h>

#include "common/binding.h"
#include "cuda/run.h"

namespace py = pybind11;
using namespace attnfast;

PYBIND11_MODULE(_cuda, module) {
  module.doc() = "The CUDA kernels. Private: they trust the sizes that they are given.";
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
  module.def("run", [](std::string_view kernel, const py::tuple& shape, const py::dict& tensors,
                       int device, uintptr_t stream, int64_t multiprocessors) {
    const Problem problem = read_problem(shape, tensors);
    py::gil_scoped_release released;  // a launch waits when the stream's queue is full
    cuda::enter_device(device);
    return cuda::run(kernel, problem, {reinterpret_cast<void*>(stream), multiprocessors});
  });
}
