// Two H100s. Their memory is the host's, and their work goes to a log. If they compute, work is
// done as it is launched or replayed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

// A function of CUDA's, which succeeds and does nothing.
#define SUCCEEDS(name) \
  extern "C" int name() { return 0; }

namespace mock {

constexpr int kDevices = 2, kVersion = 13020;
constexpr int kNotPermittedInCapture = 900, kCaptureInvalidated = 901;

using Addresses = std::vector<const void*>;
using Action = std::function<int()>;  // returns an error of CUDA's, or 0

int& current_device();
int attribute(int which);  // the runtime and the driver number them alike
bool is_on_a_device(const void* address);
// Logs a kernel or a copy, or adds it to the stream's capture. Returns an error of CUDA's, or 0.
// A mock that computes refuses a kernel without an action.
int enqueue(const void* stream, const std::string& work, const Addresses& used = {},
            Action action = {});
bool is_capturing(const void* stream);

}  // namespace mock
