#include "cpu/program/program.h"

#include <algorithm>
#include <chrono>

#include "common/problem_builder.h"
#include "cpu/runtime.h"

namespace attnfast::cpu::program {
namespace {

// Only when Python runs again depends on it, and never a result.
constexpr std::chrono::milliseconds kTimeSlice{100};
constexpr size_t kNameBytes = 24, kMostDimensions = 16;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("a program needs ") + what);
}

// How many elements lie from a tensor's first to its last.
int64_t extent_of(const dlpack::View& view) {
  int64_t last = 0;
  for (int dim = 0; dim < view.rank; ++dim) {
    int64_t reach;
    require(view.sizes[dim] > 0 && view.strides[dim] >= 0 &&
                !__builtin_mul_overflow(view.sizes[dim] - 1, view.strides[dim], &reach) &&
                !__builtin_add_overflow(last, reach, &last) && last < INT64_MAX,
            "tensors that hold something");
  }
  return last + 1;
}

class Reader {
 public:
  Reader(std::string_view code, const std::vector<int64_t>& sizes,
         const std::vector<dlpack::View>& buffers)
      : code_(code), sizes_(sizes), buffers_(buffers) {}

  bool is_done() const { return code_.empty(); }

  template <typename Number = int64_t>
  Number number() {
    Number value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view name() {
    const std::string_view field = take(kNameBytes);
    return field.substr(0, field.find('\0'));
  }

  // use(name, view), for each operand of a call. The view lasts until the next.
  template <typename Use>
  void operands(const Use& use) {
    for (int64_t left = number(); left > 0; --left) {
      const std::string_view operand = name();
      use(operand, view());
    }
  }

 private:
  std::string_view take(size_t bytes) {
    require(bytes <= code_.size(), "whole calls");
    const std::string_view taken = code_.substr(0, bytes);
    code_.remove_prefix(bytes);
    return taken;
  }

  template <typename Item>
  const Item& one_of(const std::vector<Item>& items) {
    const size_t index = number();
    require(index < items.size(), "the sizes and buffers that it names");
    return items[index];
  }

  dlpack::View view() {
    dlpack::View view = one_of(buffers_);
    require(view.device == dlpack::kCpu && view.data, "buffers that hold data on the CPU");
    const int64_t room = extent_of(view), rank = number();
    if (rank < 0) return view;
    require(static_cast<size_t>(rank) <= kMostDimensions, "at most 16 dimensions");
    const int64_t offset = one_of(sizes_);
    for (int64_t at = 0; at < 2 * rank; ++at) layout_[at] = one_of(sizes_);
    view.rank = rank, view.sizes = layout_, view.strides = layout_ + rank;
    require(offset >= 0 && extent_of(view) <= room - offset, "operands within their buffers");
    view.byte_offset += offset * (view.bits / 8);
    return view;
  }

  std::string_view code_;
  const std::vector<int64_t>& sizes_;
  const std::vector<dlpack::View>& buffers_;
  int64_t layout_[2 * kMostDimensions];
};

// The key comes first, then the query, then the value if there is one: they give the sizes.
Problem read_problem(Reader& reader, Features features, std::string_view kernel,
                     std::string_view activation, double slope) {
  Problem p{};
  p.avoids_division = features.slow_division;
  p.queries = 1;
  set_score(activation, slope, p);
  ProblemBuilder builder(p, dlpack::kCpu);
  reader.operands([&](std::string_view name, const dlpack::View& view) {
    const auto is_named = [&](const OperandKind& kind) { return name == kind.name; };
    const OperandKind* kind = std::find_if(std::begin(kOperands), std::end(kOperands), is_named);
    require(kind != std::end(kOperands) && view.rank > 0, "known operands");
    const int last = view.rank - 1;
    require(name == "mask" || view.sizes[last] == 1 || view.strides[last] == 1, "dense rows");
    if (view.rank == 3 && name == "key") {
      p.batch = view.sizes[0], p.keys = view.sizes[1], p.width = view.sizes[2];
    }
    if (view.rank == 3 && name == "query") p.queries = view.sizes[1];
    if (name == "value") p.value_width = view.sizes[last];
    require(name != "key_cache" || view.sizes[last] == cache_width(p.width), "a whole cache");
    builder.add(*kind, view);
  });
  const bool can_score = p.query && (p.score_vector || p.score == Score::kDot) && !p.groups;
  require(p.key && (kernel == "cache_keys" ? bool(p.key_cache)
                    : kernel == "scores"   ? can_score && p.scores
                                           : can_score && p.value && p.context),
          "the operands of its attention");
  return p;
}

decoding::Call read_decoding(Reader& reader, Features features, const decoding::Options& options,
                             std::string_view epilogue) {
  decoding::CallBuilder builder(options);
  reader.operands([&](auto name, const auto& view) { builder.add(name, view); });
  decoding::Call call = builder.call();
  call.features = features;
  call.epilogue = decoding::epilogue_named(epilogue);
  return call;
}

}  // namespace

Program::Program(std::string_view instruction_set, std::string_view code,
                 const std::vector<int64_t>& sizes, const std::vector<dlpack::View>& buffers,
                 const decoding::Options& options) {
  const Build& build = build_named(instruction_set);
  std::vector<decoding::Call> products;
  for (Reader reader(code, sizes, buffers); !reader.is_done();) {
    const std::string_view kernel = reader.name(), function = reader.name();
    const double slope = reader.number<double>();
    if (kernel == "strided") {
      CallBuilder builder(function);
      reader.operands([&](auto name, const auto& view) { builder.add(name, view); });
      calls_.emplace_back([run = build.tensors->*builder.kernel(), call = builder.call()] {
        check_indices(call);
        run(call);
      });
    } else if (kernel == "attend" || kernel == "scores" || kernel == "cache_keys") {
      calls_.emplace_back([run = find_kernel(*build.kernels, kernel),
                           problem = read_problem(reader, build.features, kernel, function,
                                                  slope)] { run(problem); });
    } else if (kernel == "linear" || kernel == "linear_with_next") {
      products.push_back(read_decoding(reader, build.features, options, function));
      if (kernel != "linear") continue;
      calls_.emplace_back([&build, all = std::move(products)] {
        decoding::run_linears(*build.decoding, all.data(), all.size());
      });
      products.clear();
    } else {
      decoding::Call call = read_decoding(reader, build.features, options, function);
      if (kernel == "advance") search_ = call;
      if (kernel == "record") room_in_trails_ = lesser(room_in_trails_, call.length);
      calls_.emplace_back(
          [this, &build, name = std::string(kernel), call, first = options.step]() mutable {
            call.step = first + steps_, call.repeat = steps_;
            decoding::run(*build.decoding, name, call);
          });
    }
  }
}

Progress Program::run(int64_t steps, int64_t least_width) {
  require(steps <= room_in_trails_, "trails with room for its steps");
  bool met_bad_index = false;
  with_team([&] {
    const auto deadline = std::chrono::steady_clock::now() + kTimeSlice;
    try {
      do {
        for (const auto& call : calls_) call();
      } while (++steps_ < steps && !should_reshape(least_width) &&
               std::chrono::steady_clock::now() < deadline);
    } catch (const std::out_of_range&) {
      met_bad_index = true;
    }
  });
  return {steps_, met_bad_index};
}

bool Program::should_reshape(int64_t least_width) const {
  if (!search_) return false;
  const int64_t* widths = search_->widths.at<int64_t>(0);
  const auto [narrowest, widest] = std::minmax_element(widths, widths + search_->batch);
  return *narrowest == 0 || *widest < least_width;
}

}  // namespace attnfast::cpu::program
