#include <cuda_runtime_api.h>
#include <pybind11/pybind11.h>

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
  module.def(
      "run", [reader](std::string_view kernel, const py::tuple& sizes, const py::dict& tensors,
                      int device, uintptr_t stream, int64_t multiprocessors) {
        const Problem problem = reader->read(sizes, tensors, dlpack::kCuda);
        py::gil_scoped_release released;  // a launch waits when the stream's queue is full
        cuda::enter_device(device);
        return cuda::run(kernel, problem, {reinterpret_cast<void*>(stream), multiprocessors});
      });
}
