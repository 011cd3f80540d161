#include "cpu/program/program.h"

#include <algorithm>

#include "common/problem_builder.h"
#include "cpu/program/reader.h"

namespace attnfast::cpu::program {
namespace {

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
    require(kind != std::end(kOperands) && view.rank > 0 && name.substr(0, 4) != "grad",
            "known operands");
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
  require(bool(p.key_projection) == (p.key_features || p.history) &&
              bool(p.history) == bool(p.filters) && (!p.filters || p.taps % 2 == 1),
          "all the operands of a key term, or none");
  return p;
}

}  // namespace

Program::Program(const Build& build, std::string_view code, const std::vector<int64_t>& sizes,
                 const std::vector<dlpack::View>& buffers) {
  std::vector<decoding::Call> products;
  for (Reader reader(code, sizes, buffers); !reader.is_done();) {
    const auto [kernel, function, slope] = reader.head();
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
      products.push_back(reader.decoding_call(build.features, function));
      if (kernel != "linear") continue;
      calls_.emplace_back([&build, all = std::move(products)] {
        decoding::run_linears(*build.decoding, all.data(), all.size());
      });
      products.clear();
    } else {
      calls_.emplace_back([&build, name = std::string(kernel),
                           call = reader.decoding_call(build.features, function)] {
        decoding::run(*build.decoding, name, call);
      });
    }
  }
}

bool Program::run(const Observer& observer, int64_t stage) const {
  try {
    for (size_t at = 0; at < calls_.size(); ++at) {
      if (observer) observer(stage, at);
      calls_[at]();
    }
  } catch (const std::out_of_range&) {
    return false;
  }
  return true;
}

}  // namespace attnfast::cpu::program
