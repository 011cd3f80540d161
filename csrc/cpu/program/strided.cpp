#include "cpu/program/strided.h"

#include <algorithm>

namespace attnfast::cpu::program {
namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("a kernel on tensors needs ") + what);
}

Type type_of(const dlpack::View& view) {
  if (view.code == dlpack::kFloat && view.bits == 32) return Type::kFloat;
  if (view.code == dlpack::kInt && view.bits == 64) return Type::kInt64;
  return view.code == dlpack::kBool ? Type::kBool : Type::kOther;
}

bool agree(const Strided& a, const Strided& b, int dims) {
  return std::equal(a.sizes, a.sizes + dims, b.sizes);
}

void check_elementwise(const Call& c) {
  bool has_floats = false;
  for (const Strided* x : {&c.first, &c.second, &c.third, &c.output}) {
    if (!*x) continue;
    require(agree(*x, c.output, kRank), "one shape");
    const bool moves_bytes =
        c.function == Function::copy && c.first.type == c.output.type && x->bytes == c.first.bytes;
    require(x->type != Type::kOther || moves_bytes, "float32, int64 or bool");
    has_floats |= x->type == Type::kFloat;
  }
  const Function f = c.function;
  if (f == Function::div || f == Function::tanh || f == Function::sigmoid || f == Function::exp ||
      f == Function::log) {
    require(c.output.type == Type::kFloat, "an output of floats");
  }
  require(!has_floats || c.output.type != Type::kInt64, "no cast from floats to integers");
  require(f != Function::one_hot || (c.first.type == Type::kInt64 && !has_floats), "integers");
}

void check_along_rows(const Call& c) {
  const bool reduces = c.function != Function::softmax && c.function != Function::log_softmax;
  require(agree(c.first, c.output, kRank - 1) &&
              c.output.columns() == (reduces ? 1 : c.first.columns()),
          "an output for each row");
  require(c.first.type != Type::kOther && c.output.type != Type::kOther &&
              c.output.type != Type::kInt64,
          "an output of float32 or bool");
}

// (1, B, n, k) @ (1, B, k, d)
void check_matmul(const Call& c) {
  const Strided &left = c.first, &right = c.second, &output = c.output;
  require(left.type == Type::kFloat && right.type == Type::kFloat && output.type == Type::kFloat,
          "float32");
  require(left.sizes[0] == 1 && agree(left, right, 2) && agree(left, output, 3) &&
              left.columns() == right.sizes[2] && right.columns() == output.columns(),
          "matrices that fit");
  require(right.strides[2] == 1 || right.strides[3] == 1, "dense rows or columns on the right");
}

}  // namespace

CallBuilder::CallBuilder(std::string_view function) {
#define ATTNFAST_FIND(name, inputs, kernel) \
  if (function == #name)                    \
    call_.function = Function::name, inputs_ = inputs, kernel_ = &Kernels::kernel;
  ATTNFAST_FUNCTIONS(ATTNFAST_FIND)
#undef ATTNFAST_FIND
  require(kernel_ != nullptr, "a function that it knows");
}

void CallBuilder::add(std::string_view name, const dlpack::View& view) {
  Strided* x = name == "first"    ? &call_.first
               : name == "second" ? &call_.second
               : name == "third"  ? &call_.third
               : name == "output" ? &call_.output
                                  : nullptr;
  require(x && view.rank <= kRank && view.bits % 8 == 0, "known operands of up to 4 dimensions");
  *x = {static_cast<char*>(view.data) + view.byte_offset, type_of(view), view.bits / 8, {}, {}};
  for (int dim = 0, own = view.rank - kRank; dim < kRank; ++dim, ++own) {
    x->sizes[dim] = own < 0 ? 1 : view.sizes[own];
    x->strides[dim] = x->sizes[dim] == 1 ? 1 : view.strides[own];
  }
}

const Call& CallBuilder::call() const {
  const Call& c = call_;
  require(c.output && c.first && bool(c.second) == (inputs_ > 1) && bool(c.third) == (inputs_ > 2),
          "its inputs and an output");
  if (kernel_ == &Kernels::elementwise) check_elementwise(c);
  if (kernel_ == &Kernels::along_rows) check_along_rows(c);
  if (kernel_ == &Kernels::matmul) check_matmul(c);
  return c;
}

void check_indices(const Call& c) {
  for (int64_t r = 0; c.function == Function::one_hot && r < c.first.rows(); ++r) {
    int64_t index;
    std::memcpy(&index, c.first.at(r), sizeof index);
    if (index < 0 || index >= c.output.columns())
      throw std::out_of_range("a class is outside its one-hot row");
  }
}

}  // namespace attnfast::cpu::program
