#include "cpu/decoding/call.h"

#include <unordered_map>

namespace attnfast::cpu::decoding {
namespace {

enum class Type { kInput, kAny, kFloat, kDouble, kInt8, kInt64, kBool };

struct Kind {
  std::string_view axes;
  Type type;
  Operand Call::* member;
};

const std::unordered_map<std::string_view, Kind> kKinds = {
#define ATTNFAST_KIND(name, axes, type) {#name, {axes, Type::type, &Call::name}},
    ATTNFAST_DECODING_OPERANDS(ATTNFAST_KIND)
#undef ATTNFAST_KIND
};

int64_t& size_named(char axis, Call& call) {
  switch (axis) {
#define ATTNFAST_CASE(letter, name) \
  case letter:                      \
    return call.name;
    ATTNFAST_DECODING_AXES(ATTNFAST_CASE)
#undef ATTNFAST_CASE
  }
  throw std::logic_error("an operand has an unknown axis");
}

// With a stride of 0, a small buffer holds any number of rows. Scratch memory is sized by them,
// so their product with a width must not overflow.
bool is_countable(const dlpack::View& view) {
  constexpr int64_t kMostElements = int64_t{1} << 40;
  int64_t count = 1;
  for (int dim = 0; dim < view.rank; ++dim) {
    if (__builtin_mul_overflow(count, view.sizes[dim], &count) || count > kMostElements)
      return false;
  }
  return true;
}

bool holds(const dlpack::View& view, Type type) {
  const auto is = [&](dlpack::Code code, int bits) {
    return view.code == code && view.bits == bits;
  };
  switch (type) {
    case Type::kInput:
      return dlpack::dtype_of(view).has_value();
    case Type::kAny:
      return view.bits % 8 == 0;
    case Type::kFloat:
      return is(dlpack::kFloat, 32);
    case Type::kDouble:
      return is(dlpack::kFloat, 64);
    case Type::kInt8:
      return is(dlpack::kInt, 8);
    case Type::kInt64:
      return is(dlpack::kInt, 64);
    case Type::kBool:
      return is(dlpack::kBool, 8);
  }
  return false;
}

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("a decoding kernel needs ") + what);
}

// Whether a product of this many inputs has one weight: floats, or int8 of the right extent.
bool has_weight(const Call& c, Operand floats, Operand int8, bool has_factors, int64_t inputs,
                int64_t lines) {
  if (floats) return !int8;
  return int8 && has_factors && c.line == kLineBytes &&
         (lines == 1 || int8.stride[1] == kLineBytes) &&
         c.output_lines == ceil_div(c.outputs, kLineOutputs) &&
         lines == ceil_div(inputs, kLineInputs);
}

bool is_packed(const Call& c, Operand packed, Operand floats, Operand int8, int64_t inputs) {
  return !floats && !int8 && c.dtype == DType::kFloat32 && c.line == kLineOutputs &&
         (inputs == 1 || packed.stride[1] == kLineOutputs) &&
         c.output_lines == ceil_div(c.outputs, kLineOutputs);
}

bool has_product(const Call& c) {
  if (c.weight_packed)
    return c.input && is_packed(c, c.weight_packed, c.weight, c.weight_int8, c.inputs);
  return c.input &&
         has_weight(c, c.weight, c.weight_int8, c.scales && c.balance, c.inputs, c.input_lines);
}

bool has_recurrence(const Call& c, bool lstm) {
  return c.outputs == (lstm ? 4 : 3) * c.units &&
         (!(c.gates || c.all_gates) || c.saved == 4 * c.units) &&
         (c.hidden_weight_packed
              ? is_packed(c, c.hidden_weight_packed, c.hidden_weight, c.hidden_weight_int8, c.units)
              : has_weight(c, c.hidden_weight, c.hidden_weight_int8,
                           c.hidden_scales && c.hidden_balance, c.units, c.unit_lines));
}

// It runs on a copy of the places, so that none can change between its check and its use.
void run_with_places(Kernels::Kernel kernel, Call c) {
  Scratch scratch;
  int64_t* places = scratch.take<int64_t>(c.batch * c.length);
  for (int64_t at = 0; at < c.batch * c.length; ++at) {
    places[at] = c.places.at<int64_t>(at / c.length)[at % c.length];
    require(places[at] < c.entries, "places within the sequences");
  }
  c.places = {places, {c.length, 1}};
  kernel(c);
}

void run_sequence(const Kernels& kernels, Call c, bool reverse) {
  require(c.input_gates && c.places && c.states && c.hidden && c.new_hidden &&
              bool(c.cell) == bool(c.new_cell) && c.rows == c.batch &&
              has_recurrence(c, bool(c.cell)),
          "input gates, their places, states and a weight that fits them");
  c.reverse = reverse;
  run_with_places(kernels.sequence, c);
}

using Launch = void (*)(const Kernels&, const Call&);

const std::unordered_map<std::string_view, Launch> kLaunches = {
    {"linear", [](const Kernels& kernels, const Call& c) { run_linears(kernels, &c, 1); }},
    {"maxout",
     [](const Kernels& kernels, const Call& c) {
       require(has_product(c) && c.maxima && c.outputs == 2 * c.units,
               "an input, a weight that fits it and half as many maxima as outputs");
       kernels.maxout(c);
     }},
    {"gather",
     [](const Kernels&, const Call& c) {
       require(c.table && c.picks && c.picked && c.rows == c.batch * c.width,
               "a table, and room for each row that is picked");
       gather(c);
     }},
    {"int8_lookup",
     [](const Kernels& kernels, const Call& c) {
       require(has_weight(c, {}, c.weight_int8, c.scales && c.balance, c.inputs, c.input_lines) &&
                   c.picks && c.embedded && c.rows == c.batch * c.width,
               "an int8 weight, and room for each row that is picked");
       Scratch scratch;
       kernels.int8_lookup(c, checked_picks(c, c.outputs, scratch));
     }},
    {"allow_tokens",
     [](const Kernels&, const Call& c) {
       require(c.tokens && c.allowed && c.rows == c.batch * c.width && 0 <= c.step,
               "a token for each row of a mask");
       require(!c.paths || (c.new_paths && c.ngram > 0 && c.step <= c.room),
               "room for a token in each path");
       allow_tokens(c);
     }},
    {"linear_backward",
     [](const Kernels& kernels, const Call& c) {
       require(c.grad_output && c.weight && c.grad_input, "a weight and both gradients");
       kernels.linear_backward(c);
     }},
    {"weight_gradient",
     [](const Kernels& kernels, const Call& c) {
       require(c.grad_output && c.input && c.inputs == c.inputs_1 && c.grad_weight,
               "a whole input, and the gradients of the output and of the weight");
       kernels.weight_gradient(c);
     }},
    {"cell",
     [](const Kernels& kernels, const Call& c) {
       const bool has_only_addends =
           c.addend && !c.inputs && !c.inputs_1 && !c.inputs_2 && !c.inputs_3 && !c.weight_int8;
       require((has_product(c) || has_only_addends) && c.hidden &&
                   has_recurrence(c, bool(c.cell)) && c.new_hidden &&
                   bool(c.cell) == bool(c.new_cell),
               "an input, states and weights that fit them");
       kernels.cell(c);
     }},
    {"cell_backward",
     [](const Kernels& kernels, const Call& c) {
       const bool lstm = bool(c.cell);
       require(c.weight && c.hidden_weight && c.hidden && c.gates && has_recurrence(c, lstm) &&
                   c.grad_gates && (lstm || c.grad_hidden_gates),
               "the gates, weights that fit them and room for their gradients");
       kernels.cell_backward(c);
     }},
    {"sequence",
     [](const Kernels& kernels, const Call& c) { run_sequence(kernels, c, c.reverse); }},
    // For a Program, whose calls all have the same options.
    {"reverse_sequence",
     [](const Kernels& kernels, const Call& c) { run_sequence(kernels, c, true); }},
    {"sequence_backward",
     [](const Kernels& kernels, const Call& c) {
       const bool lstm = bool(c.all_cells);
       require(c.all_gates && c.all_hidden && c.places && c.rows == c.batch && c.hidden_weight &&
                   has_recurrence(c, lstm) && c.grad_states && c.grad_hidden && c.grad_all_gates &&
                   (lstm || c.grad_all_hidden_gates),
               "the gates, their places, a weight that fits them and room for their gradients");
       run_with_places(kernels.sequence_backward, c);
     }},
    {"top_tokens",
     [](const Kernels& kernels, const Call& c) {
       require((c.logits || has_product(c)) && c.top_scores && c.top_tokens && c.ends &&
                   c.candidates > c.end_count,
               "logits or their product, end tokens, and room for the results");
       for (int64_t at = 0; at < c.end_count; ++at) {
         const int64_t end = *c.ends.at<int64_t>(at);
         require(0 <= end && end < c.outputs, "end tokens within the vocabulary");
       }
       require(!(c.temperature > 0) || (c.seeds && c.living), "seeds and totals to sample");
       require(!(c.totals || c.living) || c.rows == c.batch * c.width, "a total for each row");
       kernels.top_tokens(c);
     }},
    {"advance",
     [](const Kernels&, const Call& c) {
       require(c.choice_scores && c.choice_tokens && c.limits && c.widths && c.totals && c.tokens &&
                   c.origins && c.moves && c.best_scores && c.best_totals && c.best_endings &&
                   c.best_places && c.ends && c.width > 0 && c.stepped <= c.width &&
                   c.candidates > c.end_count,
               "the choices and every array of the search");
       advance(c);
     }},
};

}  // namespace

Epilogue epilogue_named(std::string_view name) {
  if (name == "tanh") return Epilogue::kTanh;
  if (name == "sigmoid") return Epilogue::kSigmoid;
  if (name == "relu") return Epilogue::kRelu;
  if (name == "log_softmax") return Epilogue::kLogSoftmax;
  require(name.empty(), "an activation that it knows");
  return Epilogue::kNone;
}

CallBuilder::CallBuilder(const Options& options) { static_cast<Options&>(call_) = options; }

void CallBuilder::add(std::string_view name, const dlpack::View& view) {
  const auto refuse = [&](const char* reason) {
    throw std::invalid_argument(std::string(name) + " " + reason);
  };
  const auto entry = kKinds.find(name);
  if (entry == kKinds.end()) refuse("is no operand of the decoding kernels");
  const Kind& kind = entry->second;
  if (view.device != dlpack::kCpu) refuse("is on another device");
  if (!is_countable(view)) refuse("has too many elements");
  if (!holds(view, kind.type)) refuse("has the wrong dtype");
  if (kind.type == Type::kInput) {
    if (has_dtype_ && call_.dtype != dlpack::dtype_of(view)) refuse("has the wrong dtype");
    call_.dtype = *dlpack::dtype_of(view);
    has_dtype_ = true;
  }
  if (kind.type == Type::kAny) {
    if (call_.element_bytes && call_.element_bytes != view.bits / 8) refuse("has the wrong dtype");
    call_.element_bytes = view.bits / 8;
  }

  const int axes = static_cast<int>(kind.axes.size());
  const int leading = view.rank - axes + 1;  // the dimensions that its first axis stands for
  if (kind.axes[0] == 'R' || kind.axes[0] == 'S' ? leading < 0 : leading != 1)
    refuse("has the wrong shape");
  int64_t sizes[3] = {1};
  Operand operand{static_cast<char*>(view.data) + view.byte_offset, {}};
  for (int dim = leading - 1; dim >= 0; --dim) {
    if (view.sizes[dim] == 1) continue;
    if (sizes[0] == 1) operand.stride[0] = view.strides[dim];
    if (view.strides[dim] != operand.stride[0] * sizes[0]) refuse("has rows of uneven spacing");
    sizes[0] *= view.sizes[dim];
  }
  for (int axis = 1; axis < axes; ++axis) {
    sizes[axis] = view.sizes[leading + axis - 1];
    operand.stride[axis] = view.strides[leading + axis - 1];
  }
  for (int axis = 0; axis < axes; ++axis) {
    int64_t& size = size_named(kind.axes[axis], call_);
    if (size == 0) size = sizes[axis];
    if (sizes[axis] == 0 || sizes[axis] != size) refuse("has the wrong shape");
  }
  if (sizes[axes - 1] > 1 && operand.stride[axes - 1] != 1) refuse("must have a last stride of 1");
  if (!view.data) refuse("must hold data, but its storage is freed");
  call_.*kind.member = operand;
}

const Call& CallBuilder::call() {
  if (call_.input) {
    const int64_t inputs = call_.inputs_1 + call_.inputs_2 + call_.inputs_3;
    require(call_.inputs == 0 || call_.inputs == inputs, "an input as wide as its weight");
    call_.inputs = inputs;
  }
  return call_;
}

void run(const Kernels& kernels, std::string_view kernel, const Call& call) {
  const auto launch = kLaunches.find(kernel);
  require(launch != kLaunches.end(), "a name that it knows");
  launch->second(kernels, call);
}

void run_linears(const Kernels& kernels, const Call* calls, int64_t count) {
  for (const Call* c = calls; c < calls + count; ++c) {
    require(has_product(*c) && (c->output || c->float_output) && c->rows == calls->rows,
            "an input, a weight that fits it and an output");
    require(c->epilogue != Epilogue::kLogSoftmax, "an activation of single outputs");
  }
  kernels.linears(calls, count);
}

}  // namespace attnfast::cpu::decoding
