// One call of a kernel on tensors of any strides: the small operations of a user's step.
#pragma once

#include "common/dlpack.h"

namespace attnfast::cpu::program {

constexpr int kRank = 4;

enum class Type { kFloat, kInt64, kBool, kOther };

struct Strided {
  char* data;
  Type type;
  int64_t bytes;  // of an element
  int64_t sizes[kRank], strides[kRank];

  ATTNFAST_INLINE explicit operator bool() const { return data != nullptr; }
  ATTNFAST_INLINE int64_t rows() const { return sizes[0] * sizes[1] * sizes[2]; }
  ATTNFAST_INLINE int64_t columns() const { return sizes[3]; }
  ATTNFAST_INLINE int64_t step() const { return strides[3] * bytes; }

  ATTNFAST_INLINE char* at(int64_t row, int64_t column = 0) const {
    int64_t offset = column * strides[3];
    for (int dim = 2; row > 0; row /= sizes[dim--]) offset += row % sizes[dim] * strides[dim];
    return data + offset * bytes;
  }
};

// Name, number of inputs and kernel. `where` takes its condition last. Those along rows work on the
// last dimension, and one that reduces folds all the last ones in which its output has a size of 1.
// Those from `div` to `softplus` give only floats.
#define ATTNFAST_FUNCTIONS(X)   \
  X(copy, 1, elementwise)       \
  X(add, 2, elementwise)        \
  X(sub, 2, elementwise)        \
  X(mul, 2, elementwise)        \
  X(mul_add, 3, elementwise)    \
  X(cube, 1, elementwise)       \
  X(minimum, 2, elementwise)    \
  X(maximum, 2, elementwise)    \
  X(clamp, 3, elementwise)      \
  X(abs, 1, elementwise)        \
  X(eq, 2, elementwise)         \
  X(ne, 2, elementwise)         \
  X(lt, 2, elementwise)         \
  X(le, 2, elementwise)         \
  X(isfinite, 1, elementwise)   \
  X(isinf, 1, elementwise)      \
  X(where, 3, elementwise)      \
  X(arange, 2, elementwise)     \
  X(one_hot, 1, elementwise)    \
  X(quotient, 2, elementwise)   \
  X(remainder, 2, elementwise)  \
  X(div, 2, elementwise)        \
  X(pow, 2, elementwise)        \
  X(sqrt, 1, elementwise)       \
  X(rsqrt, 1, elementwise)      \
  X(exp, 1, elementwise)        \
  X(log, 1, elementwise)        \
  X(log1p, 1, elementwise)      \
  X(tanh, 1, elementwise)       \
  X(sigmoid, 1, elementwise)    \
  X(leaky_relu, 2, elementwise) \
  X(gelu, 1, elementwise)       \
  X(gelu_tanh, 1, elementwise)  \
  X(silu, 1, elementwise)       \
  X(softplus, 3, elementwise)   \
  X(softmax, 1, along_rows)     \
  X(log_softmax, 1, along_rows) \
  X(cumsum, 1, along_rows)      \
  X(sum, 1, along_rows)         \
  X(mean, 1, along_rows)        \
  X(logsumexp, 1, along_rows)   \
  X(amax, 1, along_rows)        \
  X(amin, 1, along_rows)        \
  X(argmax, 1, along_rows)      \
  X(argmin, 1, along_rows)      \
  X(layer_norm, 1, layer_norm)  \
  X(batch_norm, 3, batch_norm)  \
  X(gather, 2, gather)          \
  X(scatter, 2, scatter)        \
  X(scatter_add, 2, scatter)    \
  X(matmul, 2, matmul)          \
  X(convolution, 1, convolution)

enum class Function {
#define ATTNFAST_NAME(name, inputs, kernel) name,
  ATTNFAST_FUNCTIONS(ATTNFAST_NAME)
#undef ATTNFAST_NAME
};

// Of a convolution along one axis. The padding is that before the input: the output's size says
// how much comes after it.
struct Axis {
  int64_t stride, padding, dilation;
};

struct Call {
  Function function;
  Strided first, second, third, output;
  Strided weight, bias, epsilon;  // of a normalisation or a convolution
  Axis down, across;              // copies, so that no earlier call can change what was checked
};

struct Kernels {
  using Kernel = void (*)(const Call&);
  Kernel elementwise, along_rows, layer_norm, batch_norm, gather, scatter, matmul, convolution;
};

// Fills a Call, and refuses what a kernel would misread.
class CallBuilder {
 public:
  explicit CallBuilder(std::string_view function);
  void add(std::string_view name, const dlpack::View& view);
  const Call& call() const;
  Kernels::Kernel Kernels::* kernel() const { return kernel_; }

 private:
  Call call_{};
  int inputs_ = 0;
  Kernels::Kernel Kernels::* kernel_ = nullptr;
};

// Throws std::out_of_range if the call is a one-hot of a bad class.
void check_indices(const Call& call);
// Throws it for a kernel that checks each index as it reads it.
[[noreturn]] void refuse_index();

}  // namespace attnfast::cpu::program
