// The part of DLPack 1's binary interface through which torch describes a tensor in place. It takes
// no call into Python and no link to torch, so one build serves every version of it.
#pragma once

#include <optional>

#include "common/problem.h"

namespace attnfast::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr const char* kAttribute = "__dlpack_c_exchange_api__";
constexpr const char* kCapsule = "dlpack_exchange_api";

enum Device : int32_t { kCpu = 1, kCuda = 2 };
enum Code : uint8_t { kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6 };

// It borrows from the tensor, and lasts until Python runs again.
struct View {
  void* data;
  Device device;
  int32_t device_index, rank;
  Code code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

inline std::optional<DType> dtype_of(const View& view) {
  if (view.code == kFloat && view.bits == 32) return DType::kFloat32;
  if (view.code == kFloat && view.bits == 16) return DType::kFloat16;
  if (view.code == kBFloat && view.bits == 16) return DType::kBFloat16;
  return std::nullopt;
}

struct Functions {
  uint32_t major_version, minor_version;
  const Functions* older;
  void* unused[3];
  // Returns 0, or sets a Python exception.
  int (*view)(void* tensor, View* view);
};

}  // namespace attnfast::dlpack
