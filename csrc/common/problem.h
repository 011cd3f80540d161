// One kernel call: sizes, options, pointers and strides. It knows neither torch nor Python.
// docs/internals/architecture.md says what each kernel reads and writes.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

#ifdef __CUDACC__
#define ATTNFAST_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that the linker cannot hand AVX code to the baseline build.
#define ATTNFAST_INLINE inline __attribute__((always_inline))
#endif

namespace attnfast {

enum class DType : int32_t { kFloat32, kFloat16, kBFloat16 };
enum class Activation : int32_t { kTanh, kRelu, kLeakyRelu };
enum class Score : int32_t { kAdditive, kDot };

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
  float slope;  // of a leaky ReLU below zero, or the factor of a dot score
  int64_t features, channels, taps, groups;  // F, C, K, G; 0 where no operand has that axis
  Score score;
};

// The element type of an operand: the call's `dtype`, the call's `weights_dtype`, or a fixed one.
enum class Element { kInput, kWeights, kFloat, kBool };

// Name, axes and element type. The axes are those of Shape, with V for Dv; ? is the backend's own.
#define ATTNFAST_OPERANDS(X)           \
  X(query, "BnH", kInput)              \
  X(key, "BmH", kInput)                \
  X(value, "BmV", kInput)              \
  X(score_vector, "BH", kFloat)        \
  X(group_vectors, "BGH", kFloat)      \
  X(score_bias, "Bnm", kInput)         \
  X(key_cache, "Bm?", kFloat)          \
  X(key_bias, "BnmH", kInput)          \
  X(key_features, "BnmF", kInput)      \
  X(key_projection, "HF", kInput)      \
  X(history, "BnCm", kInput)           \
  X(filters, "FCK", kInput)            \
  X(live, "Bm", kBool)                 \
  X(mask, "Bnm", kBool)                \
  X(dropout, "Bnm", kFloat)            \
  X(scores, "Bnm", kFloat)             \
  X(weights, "Bnm", kWeights)          \
  X(context, "BnV", kInput)            \
  X(grad_context, "BnV", kInput)       \
  X(grad_weights, "Bnm", kFloat)       \
  X(grad_scores, "Bnm", kFloat)        \
  X(grad_query, "BnH", kInput)         \
  X(grad_key, "BmH", kInput)           \
  X(grad_score_vector, "BH", kFloat)   \
  X(grad_value, "BmV", kInput)         \
  X(grad_group_vectors, "BGH", kFloat) \
  X(grad_group_keys, "BGmH", kInput)   \
  X(grad_key_bias, "BnmH", kInput)     \
  X(grad_key_features, "BnmF", kInput) \
  X(grad_key_projection, "HF", kInput) \
  X(grad_history, "BnCm", kInput)      \
  X(grad_filters, "FCK", kInput)       \
  X(key_sums, "BmH", kFloat)           \
  X(workspace, "?", kFloat)

struct Problem : Shape {
#define ATTNFAST_MEMBER(name, axes, element) Operand name;
  ATTNFAST_OPERANDS(ATTNFAST_MEMBER)
#undef ATTNFAST_MEMBER
  bool avoids_division;  // for a CPU that is slow at it
};

struct OperandKind {
  const char* name;
  std::string_view axes;
  Element element;
  Operand Problem::* member;
};

inline constexpr OperandKind kOperands[] = {
#define ATTNFAST_KIND(name, axes, element) {#name, axes, Element::element, &Problem::name},
    ATTNFAST_OPERANDS(ATTNFAST_KIND)
#undef ATTNFAST_KIND
};

inline Activation activation_named(std::string_view name) {
  if (name == "tanh") return Activation::kTanh;
  if (name == "relu") return Activation::kRelu;
  if (name == "leaky_relu") return Activation::kLeakyRelu;
  throw std::invalid_argument("no kernel has the activation " + std::string(name));
}

// name: the activation of an additive score, or "dot".
inline void set_score(std::string_view name, float slope, Shape& shape) {
  shape.slope = slope;
  shape.score = name == "dot" ? Score::kDot : Score::kAdditive;
  if (shape.score == Score::kAdditive) shape.activation = activation_named(name);
}

ATTNFAST_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
ATTNFAST_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
ATTNFAST_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
ATTNFAST_INLINE int64_t greater(int64_t a, int64_t b) { return a < b ? b : a; }

}  // namespace attnfast
