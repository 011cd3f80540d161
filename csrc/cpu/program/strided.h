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
// last dimension, and the output of one that reduces has a size of 1 there.
#define ATTNFAST_FUNCTIONS(X)   \
  X(copy, 1, elementwise)       \
  X(add, 2, elementwise)        \
  X(sub, 2, elementwise)        \
  X(mul, 2, elementwise)        \
  X(div, 2, elementwise)        \
  X(minimum, 2, elementwise)    \
  X(maximum, 2, elementwise)    \
  X(eq, 2, elementwise)         \
  X(ne, 2, elementwise)         \
  X(lt, 2, elementwise)         \
  X(le, 2, elementwise)         \
  X(where, 3, elementwise)      \
  X(tanh, 1, elementwise)       \
  X(sigmoid, 1, elementwise)    \
  X(exp, 1, elementwise)        \
  X(log, 1, elementwise)        \
  X(one_hot, 1, elementwise)    \
  X(softmax, 1, along_rows)     \
  X(log_softmax, 1, along_rows) \
  X(sum, 1, along_rows)         \
  X(mean, 1, along_rows)        \
  X(amax, 1, along_rows)        \
  X(matmul, 2, matmul)

enum class Function {
#define ATTNFAST_NAME(name, inputs, kernel) name,
  ATTNFAST_FUNCTIONS(ATTNFAST_NAME)
#undef ATTNFAST_NAME
};

struct Call {
  Function function;
  Strided first, second, third, output;
};

struct Kernels {
  using Kernel = void (*)(const Call&);
  Kernel elementwise, along_rows, matmul;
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

// Throws std::out_of_range if the call would take a bad index from a tensor.
void check_indices(const Call& call);

}  // namespace attnfast::cpu::program
