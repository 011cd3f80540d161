// One call of a kernel that surrounds attention in a decoder: a product, a cell, or the search.
// It knows neither torch nor Python. docs/internals/architecture.md says what each kernel reads and
// writes.
#pragma once

#include "common/dlpack.h"
#include "common/problem.h"
#include "cpu/features.h"
#include "cpu/runtime.h"

namespace attnfast::cpu::decoding {

// attnfast.backends.base.Options
struct Options {
  int64_t step, min_length, reverse, ngram, log_softmax, top_k;
  double length_penalty, temperature, top_p;
};

// What a product does to its results. Only `top_tokens` takes the last.
enum class Epilogue { kNone, kTanh, kSigmoid, kRelu, kLogSoftmax };

// An empty name stands for none.
Epilogue epilogue_named(std::string_view name);

// A token or a step shares a number with a slot. SLOTS in beams.py is the same.
constexpr int64_t kSlots = 1 << 16;

// An int8 weight is stored in lines of 64 bytes: 4 inputs of each of 16 outputs. A line of a
// packed float32 weight has one input of each.
constexpr int64_t kLineOutputs = 16, kLineInputs = 4, kLineBytes = kLineOutputs * kLineInputs;

// Letter and name of each axis. R and S stand for all leading dimensions of their tensor.
#define ATTNFAST_DECODING_AXES(X) \
  X('R', rows)                    \
  X('K', inputs)                  \
  X('N', outputs)                 \
  X('H', units)                   \
  X('G', saved)                   \
  X('T', length)                  \
  X('P', output_lines)            \
  X('Q', input_lines)             \
  X('Z', unit_lines)              \
  X('L', line)                    \
  X('B', batch)                   \
  X('W', width)                   \
  X('U', stepped)                 \
  X('C', candidates)              \
  X('X', end_count)               \
  X('F', prefix_length)           \
  X('E', n_best)                  \
  X('M', room) X('D', columns) X('S', entries) X('1', inputs_1) X('2', inputs_2) X('3', inputs_3)

// Name, axes and element type. kInput is the call's own floating-point type, and kAny any type that
// all such operands share. A product's input may come in up to three parts, which lie side by side.
// An addend stands for a part that has been multiplied already.
#define ATTNFAST_DECODING_OPERANDS(X)    \
  X(input, "R1", kInput)                 \
  X(input_2, "R2", kInput)               \
  X(input_3, "R3", kInput)               \
  X(weight, "NK", kInput)                \
  X(weight_int8, "PQL", kInt8)           \
  X(weight_packed, "PKL", kFloat)        \
  X(addend, "RN", kFloat)                \
  X(addend_2, "RN", kFloat)              \
  X(scales, "N", kFloat)                 \
  X(balance, "K", kFloat)                \
  X(embedded, "RK", kInput)              \
  X(bias, "N", kInput)                   \
  X(output, "RN", kInput)                \
  X(float_output, "RN", kFloat)          \
  X(maxima, "RH", kInput)                \
  X(table, "SD", kAny)                   \
  X(picks, "BW", kInt64)                 \
  X(picked, "RD", kAny)                  \
  X(hidden, "RH", kInput)                \
  X(cell, "RH", kInput)                  \
  X(hidden_weight, "NH", kInput)         \
  X(hidden_weight_int8, "PZL", kInt8)    \
  X(hidden_weight_packed, "PHL", kFloat) \
  X(hidden_scales, "N", kFloat)          \
  X(hidden_balance, "H", kFloat)         \
  X(hidden_bias, "N", kInput)            \
  X(new_hidden, "RH", kInput)            \
  X(new_cell, "RH", kInput)              \
  X(gates, "RG", kFloat)                 \
  X(input_gates, "SN", kFloat)           \
  X(places, "BT", kInt64)                \
  X(states, "SH", kInput)                \
  X(all_gates, "SG", kFloat)             \
  X(all_hidden, "SH", kFloat)            \
  X(all_cells, "SH", kFloat)             \
  X(grad_states, "SH", kInput)           \
  X(grad_all_gates, "SN", kFloat)        \
  X(grad_all_hidden_gates, "SN", kFloat) \
  X(grad_weight, "NK", kInput)           \
  X(grad_output, "RN", kInput)           \
  X(grad_new_hidden, "RH", kInput)       \
  X(grad_new_cell, "RH", kInput)         \
  X(grad_input, "RK", kInput)            \
  X(grad_hidden, "RH", kInput)           \
  X(grad_cell, "RH", kInput)             \
  X(grad_gates, "RN", kFloat)            \
  X(grad_hidden_gates, "RN", kFloat)     \
  X(logits, "RN", kInput)                \
  X(allowed, "RN", kBool)                \
  X(permitted, "N", kBool)               \
  X(paths, "RM", kInt64)                 \
  X(new_paths, "RM", kInt64)             \
  X(top_scores, "RC", kFloat)            \
  X(top_tokens, "RC", kInt64)            \
  X(choice_scores, "BUC", kFloat)        \
  X(choice_tokens, "BUC", kInt64)        \
  X(ends, "X", kInt64)                   \
  X(prefixes, "BF", kInt64)              \
  X(seeds, "B", kInt64)                  \
  X(limits, "B", kInt64)                 \
  X(widths, "B", kInt64)                 \
  X(totals, "BW", kDouble)               \
  X(living, "BW", kDouble)               \
  X(tokens, "BW", kInt64)                \
  X(origins, "BW", kInt64)               \
  X(moves, "BW", kInt64)                 \
  X(best_scores, "BE", kDouble)          \
  X(best_totals, "BE", kDouble)          \
  X(best_endings, "BE", kInt64)          \
  X(best_places, "BE", kInt64)

struct Call : Options {
  Features features;
  DType dtype;
  Epilogue epilogue;
  int64_t element_bytes;  // of the operands of kAny
#define ATTNFAST_MEMBER(letter, name) int64_t name;
  ATTNFAST_DECODING_AXES(ATTNFAST_MEMBER)
#undef ATTNFAST_MEMBER
#define ATTNFAST_MEMBER(name, axes, element) Operand name;
  ATTNFAST_DECODING_OPERANDS(ATTNFAST_MEMBER)
#undef ATTNFAST_MEMBER
};

// Fills a Call, and refuses what a kernel would misread. The tensors give all the sizes.
class CallBuilder {
 public:
  explicit CallBuilder(const Options& options);
  void add(std::string_view name, const dlpack::View& view);
  const Call& call();

 private:
  Call call_{};
  bool has_dtype_ = false;
};

struct Kernels {
  using Kernel = void (*)(const Call&);
  // Products that have the same input, in one round of tasks.
  void (*linears)(const Call* calls, int64_t count);
  Kernel maxout, linear_backward, weight_gradient;
  Kernel cell, cell_backward, sequence, sequence_backward, top_tokens;
  void (*int8_lookup)(const Call&, const int64_t* picks);
};

void run(const Kernels& kernels, std::string_view kernel, const Call& call);
void run_linears(const Kernels& kernels, const Call* calls, int64_t count);

// A copy of the picks, so that none can change between its check and its use.
const int64_t* checked_picks(const Call& call, int64_t entries, Scratch& scratch);

// The search's bookkeeping, which has no use for vectors.
void advance(const Call& call);
void gather(const Call& call);
void allow_tokens(const Call& call);

}  // namespace attnfast::cpu::decoding
