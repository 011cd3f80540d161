#include "cpu/program/strided.h"

#include <algorithm>

namespace attnfast::cpu::program {
namespace {

// A broadcast operand can claim any size. Within these bounds, no kernel's arithmetic overflows.
constexpr int64_t kMostElements = int64_t{1} << 40, kMostWork = int64_t{1} << 56;
constexpr int64_t kLongestSide = int64_t{1} << 31, kLargestGeometry = 1 << 20;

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

bool is_absent_or_floats(const Strided& x) { return !x || x.type == Type::kFloat; }

void check_product(std::initializer_list<int64_t> factors, int64_t most) {
  int64_t product = 1;
  for (const int64_t factor : factors) {
    require(factor > 0 && !__builtin_mul_overflow(product, factor, &product) && product <= most,
            "sizes that it can count");
  }
}

// With `has_choices`, an index selects along the first dimension, which no loop runs over.
void check_sizes(const Strided& x, bool has_choices, int64_t longest) {
  if (!x) return;
  check_product({has_choices ? 1 : x.sizes[0], x.sizes[1], x.sizes[2], x.sizes[3]}, kMostElements);
  check_product({*std::max_element(x.sizes, x.sizes + kRank)}, longest);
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
  const bool is_of_floats = f >= Function::div && f <= Function::softplus;
  require(!is_of_floats || c.output.type == Type::kFloat, "an output of floats");
  require(!has_floats || c.output.type != Type::kInt64, "no cast from floats to integers");
  require(!has_floats || (f != Function::quotient && f != Function::remainder), "integers");
  require(f != Function::one_hot || (c.first.type == Type::kInt64 && !has_floats), "integers");
}

void check_along_rows(const Call& c) {
  const Function f = c.function;
  const bool reduces =
      f != Function::softmax && f != Function::log_softmax && f != Function::cumsum;
  int kept = kRank;
  while (reduces && kept > 0 && c.output.sizes[kept - 1] == 1) --kept;
  require(agree(c.first, c.output, kept) && (!reduces || kept < kRank), "an output for each row");
  check_product({c.first.rows() / c.output.rows(), c.first.columns()}, kLongestSide);
  require(c.first.type != Type::kOther && c.output.type != Type::kOther, "float32, int64 or bool");
  const bool has_integer_form =
      f == Function::sum || f == Function::cumsum || f == Function::amax || f == Function::amin;
  if (f == Function::argmax || f == Function::argmin) {
    require(c.output.type == Type::kInt64, "an output of integers");
  } else if (c.output.type == Type::kInt64) {
    require(has_integer_form && c.first.type != Type::kFloat, "no cast from floats to integers");
  }
}

// The statistics, the weight and the bias are broadcast to the input's shape.
void check_normalisation(const Call& c) {
  for (const Strided* x : {&c.first, &c.second, &c.third, &c.weight, &c.bias, &c.output}) {
    require(is_absent_or_floats(*x), "float32");
    require(!*x || agree(*x, c.output, kRank), "one shape");
  }
  require(c.epsilon && c.epsilon.type == Type::kFloat, "an epsilon");
}

// Each index chooses along the first dimension of `choices`, whose others are those of the indices.
void check_indexing(const Call& c, const Strided& choices, const Strided& chosen) {
  const Strided& indices = c.second;
  require(indices.type == Type::kInt64, "indices of int64");
  require(choices.type == chosen.type && choices.bytes == chosen.bytes, "one dtype");
  require(indices.sizes[0] == 1 && agree(indices, chosen, kRank) &&
              std::equal(indices.sizes + 1, indices.sizes + kRank, choices.sizes + 1),
          "an index for each element");
  require(c.function != Function::scatter_add || chosen.type != Type::kOther,
          "float32, int64 or bool");
}

// (B, C, H, W) with a weight of (outputs, C / groups, height, width)
void check_convolution(const Call& c) {
  const Strided& weight = c.weight;
  require(weight && c.down.stride > 0, "a weight and a geometry");
  for (const Strided* x : {&c.first, &weight, &c.bias, &c.output}) {
    require(is_absent_or_floats(*x), "float32");
  }
  const int64_t channels = c.first.sizes[1], outputs = weight.sizes[0];
  require(c.first.sizes[0] == c.output.sizes[0] && c.output.sizes[1] == outputs &&
              channels % weight.sizes[1] == 0 && outputs % (channels / weight.sizes[1]) == 0,
          "channels that fit");
  require(!c.bias || (c.bias.rows() == 1 && c.bias.columns() == outputs), "a bias for each output");
  int64_t taps = 1;
  for (int dim = kRank - 1; dim > 0; taps *= weight.sizes[dim--]) {
    require(weight.sizes[dim] == 1 || weight.strides[dim] == taps, "dense filters");
  }
  check_product({c.output.rows(), c.output.columns(), taps}, kMostWork);
}

// Its stride, padding and dilation down the rows, and then across them.
void read_geometry(const Strided& x, Call& c) {
  int64_t numbers[6];
  require(x.type == Type::kInt64 && x.sizes[0] == 1 && x.sizes[1] == 1 && x.sizes[2] == 1 &&
              x.columns() == std::end(numbers) - numbers,
          "a geometry of six integers");
  for (int64_t at = 0; at < x.columns(); ++at) {
    std::memcpy(numbers + at, x.at(0, at), sizeof *numbers);
    const bool is_padding = at % 3 == 1;
    require(numbers[at] >= (is_padding ? 0 : 1) && numbers[at] <= kLargestGeometry,
            "strides, paddings and dilations in range");
  }
  c.down = {numbers[0], numbers[1], numbers[2]}, c.across = {numbers[3], numbers[4], numbers[5]};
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
  check_product({left.rows() + 4 * left.sizes[1], left.columns(), right.columns()}, kMostWork);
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
  Strided geometry;
  Strided* x = name == "first"      ? &call_.first
               : name == "second"   ? &call_.second
               : name == "third"    ? &call_.third
               : name == "output"   ? &call_.output
               : name == "weight"   ? &call_.weight
               : name == "bias"     ? &call_.bias
               : name == "epsilon"  ? &call_.epsilon
               : name == "geometry" ? &geometry
                                    : nullptr;
  require(x && view.rank <= kRank && view.bits % 8 == 0, "known operands of up to 4 dimensions");
  *x = {static_cast<char*>(view.data) + view.byte_offset, type_of(view), view.bits / 8, {}, {}};
  for (int dim = 0, own = view.rank - kRank; dim < kRank; ++dim, ++own) {
    x->sizes[dim] = own < 0 ? 1 : view.sizes[own];
    x->strides[dim] = x->sizes[dim] == 1 ? 1 : view.strides[own];
  }
  if (x == &geometry) read_geometry(geometry, call_);
}

const Call& CallBuilder::call() const {
  const Call& c = call_;
  require(c.output && c.first && bool(c.second) == (inputs_ > 1) && bool(c.third) == (inputs_ > 2),
          "its inputs and an output");
  const bool gathers = kernel_ == &Kernels::gather, scatters = kernel_ == &Kernels::scatter;
  const bool takes_runs = kernel_ == &Kernels::elementwise || kernel_ == &Kernels::batch_norm;
  for (const Strided* x : {&c.first, &c.second, &c.third, &c.output, &c.weight, &c.bias}) {
    const bool has_choices = (gathers && x == &c.first) || (scatters && x == &c.output);
    check_sizes(*x, has_choices, takes_runs || gathers || scatters ? kMostElements : kLongestSide);
  }
  if (kernel_ == &Kernels::elementwise) check_elementwise(c);
  if (kernel_ == &Kernels::along_rows) check_along_rows(c);
  if (kernel_ == &Kernels::layer_norm || kernel_ == &Kernels::batch_norm) check_normalisation(c);
  if (gathers) check_indexing(c, c.first, c.output);
  if (scatters) check_indexing(c, c.output, c.first);
  if (kernel_ == &Kernels::matmul) check_matmul(c);
  if (kernel_ == &Kernels::convolution) check_convolution(c);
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

void refuse_index() { throw std::out_of_range("an index is outside its dimension"); }

}  // namespace attnfast::cpu::program
