// One kernel call: sizes, options, pointers and strides. It knows neither torch nor Python.
// docs/architecture.md says what each kernel reads and writes.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

#ifdef __CUDACC__
#define ATTNFAST_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that the linker cannot hand AVX code to the baseline build.
#define ATTNFAST_INLINE inline __attribute__((always_inline))
#endif

namespace attnfast {

// In the order of DTYPES and ACTIVATIONS in attnfast/backends/base.py.
enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };
enum class Activation : int32_t { kTanh, kRelu, kLeakyRelu };

ATTNFAST_INLINE int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// A tensor, or none if data is null. The last stride is 1, except in the mask.
struct Operand {
  void* data;
  int64_t stride[3];  // of the first three dimensions, in elements

  ATTNFAST_INLINE explicit operator bool() const { return data != nullptr; }

  ATTNFAST_INLINE int64_t offset(int64_t a, int64_t b = 0, int64_t c = 0) const {
    return a * stride[0] + b * stride[1] + c * stride[2];
  }

  template <typename T>
  ATTNFAST_INLINE T* at(int64_t a, int64_t b = 0, int64_t c = 0) const {
    return static_cast<T*>(data) + offset(a, b, c);
  }
};

struct Shape {
  int64_t batch, queries, keys, width, value_width;  // B, n, m, H, Dv
  DType dtype;
  DType weights_dtype;
  Activation activation;
  float negative_slope;
};

// Operands have the type `dtype` unless noted.
struct Problem : Shape {
  Operand query;          // (B, n, H)
  Operand key;            // (B, m, H)
  Operand value;          // (B, m, Dv)
  Operand weight;         // (B, H), float
  Operand key_cache;      // the backend's own
  Operand key_bias;       // (B, n, m, H)
  Operand live;           // (B, m), bool
  Operand mask;           // (B, n, m), bool
  Operand dropout;        // (B, n, m), float
  Operand scores;         // (B, n, m), float
  Operand weights;        // (B, n, m), weights_dtype
  Operand context;        // (B, n, Dv)
  Operand grad_context;   // (B, n, Dv)
  Operand grad_weights;   // (B, n, m), float
  Operand grad_scores;    // (B, n, m), float
  Operand grad_query;     // (B, n, H)
  Operand grad_key;       // (B, m, H)
  Operand grad_weight;    // (B, H), float
  Operand grad_key_bias;  // (B, n, m, H)
  Operand workspace;      // the backend's own
};

inline Operand& operand_named(Problem& problem, const char* name) {
#define ATTNFAST_FIELD(field) \
  {                           \
    #field, &Problem::field   \
  }
  static constexpr struct {
    const char* name;
    Operand Problem::* member;
  } kFields[] = {
      ATTNFAST_FIELD(query),        ATTNFAST_FIELD(key),           ATTNFAST_FIELD(value),
      ATTNFAST_FIELD(weight),       ATTNFAST_FIELD(key_cache),     ATTNFAST_FIELD(context),
      ATTNFAST_FIELD(weights),      ATTNFAST_FIELD(live),          ATTNFAST_FIELD(mask),
      ATTNFAST_FIELD(key_bias),     ATTNFAST_FIELD(dropout),       ATTNFAST_FIELD(scores),
      ATTNFAST_FIELD(grad_context), ATTNFAST_FIELD(grad_weights),  ATTNFAST_FIELD(grad_scores),
      ATTNFAST_FIELD(grad_query),   ATTNFAST_FIELD(grad_key),      ATTNFAST_FIELD(grad_weight),
      ATTNFAST_FIELD(workspace),    ATTNFAST_FIELD(grad_key_bias),
  };
#undef ATTNFAST_FIELD
  for (const auto& field : kFields) {
    if (std::strcmp(field.name, name) == 0) return problem.*field.member;
  }
  throw std::invalid_argument(std::string("no operand is named ") + name);
}

ATTNFAST_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
ATTNFAST_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
ATTNFAST_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
ATTNFAST_INLINE int64_t greater(int64_t a, int64_t b) { return a < b ? b : a; }

}  // namespace attnfast
