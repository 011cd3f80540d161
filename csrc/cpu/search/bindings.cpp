// The search, its loop and the product that a loaded decoder prepares its tables with, for Python.
// Only `Search.conclude` needs torch.
#include "cpu/bindings.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "cpu/program/reader.h"
#include "cpu/search/loop.h"

namespace py = pybind11;

namespace attnfast {
namespace {

using namespace cpu::search;

// From attnfast.program.loop_plan.NativePlan.
Plan plan_of(const py::handle given) {
  Plan plan{};
  const auto read = [&](const char* name, auto& field) {
    field = given.attr(name).cast<std::remove_reference_t<decltype(field)>>();
  };
#define ATTNFAST_READ(name) read(#name, plan.name)
  ATTNFAST_READ(sizes), ATTNFAST_READ(once), ATTNFAST_READ(for_each_shape), ATTNFAST_READ(step);
  ATTNFAST_READ(ranking), ATTNFAST_READ(new_state), ATTNFAST_READ(outputs), ATTNFAST_READ(state);
  ATTNFAST_READ(batch_symbol), ATTNFAST_READ(beam_symbol), ATTNFAST_READ(follows);
#undef ATTNFAST_READ
  for (const py::handle buffer : given.attr("buffers")) {
    const auto [code, bits, extent, stride] =
        buffer.cast<std::tuple<uint8_t, int64_t, int64_t, int64_t>>();
    plan.buffers.push_back({static_cast<dlpack::Code>(code), bits, extent, stride});
  }
  return plan;
}

// The memory of a dense NumPy array or of a tensor, or none for None.
Bytes bytes_of(const py::handle given) {
  if (given.is_none()) return {};
  if (py::isinstance<py::array>(given)) {
    const auto array = py::reinterpret_borrow<py::array>(given);
    cpu::program::require(array.flags() & py::array::c_style, "dense arrays");
    return {static_cast<char*>(const_cast<void*>(array.data())), array.nbytes()};
  }
  const dlpack::View view = tensor_reader().view_of(given, "a buffer");
  cpu::program::require(view.device == dlpack::kCpu, "buffers on the CPU");
  if (std::count(view.sizes, view.sizes + view.rank, 0)) return {};
  cpu::program::require(view.data, "buffers that hold data");
  return {static_cast<char*>(view.data) + view.byte_offset,
          cpu::program::extent_of(view) * (view.bits / 8)};
}

py::array_t<int64_t> array_of_beams(const Search& search) {
  return py::array_t<int64_t>({search.batch(), search.stepped()});
}

py::array_t<uint8_t> copy_of(const char* data, int64_t size) {
  py::array_t<uint8_t> copy(size);
  std::copy_n(data, size, copy.mutable_data());
  return copy;
}

py::list hypotheses_of(const Search& search, bool need_rows) {
  py::list all;
  for (const std::vector<Hypothesis>& ranked : search.hypotheses()) {
    py::list own;
    for (const Hypothesis& x : ranked) {
      const py::object rows = need_rows ? py::cast(x.rows) : py::none();
      own.append(py::make_tuple(x.tokens, x.score, x.is_cut, x.end, x.token_scores, rows));
    }
    all.append(own);
  }
  return all;
}

using Floats = py::array_t<float, py::array::c_style>;

// result = rows @ weight.T, for a packed weight.
void multiply(std::string_view instruction_set, int64_t threads, const Floats& rows,
              const Floats& weight, const Floats& result) {
  cpu::decoding::CallBuilder builder({});
  const auto add = [&](const char* name, const Floats& array) {
    const int rank = array.ndim();
    Integers sizes(array.shape(), array.shape() + rank), strides(rank, 1);
    for (int dim = rank - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * sizes[dim];
    builder.add(name, {const_cast<float*>(array.data()), dlpack::kCpu, 0, rank, dlpack::kFloat, 32,
                       1, sizes.data(), strides.data(), 0});
  };
  add("input", rows), add("weight_packed", weight), add("output", result);
  py::gil_scoped_release released;
  cpu::with_own_team(threads, [&] { cpu::run(instruction_set, "linear", builder.call()); });
}

}  // namespace

void bind_search(py::module_& module) {
  module.def("multiply", &multiply);

  py::class_<Search>(module, "Search")
      .def(py::init([](std::string_view instruction_set, const py::tuple& options, int64_t width,
                       int64_t n_best, Integers ends, Integers forbidden,
                       std::array<int64_t, 3> thresholds, Integers starts, Integers limits,
                       std::vector<Integers> prefixes, Integers seeds) {
        return new Search(
            cpu::build_named(instruction_set),
            {options_of(options), width, n_best, std::move(ends), std::move(forbidden),
             thresholds[0], thresholds[1], thresholds[2]},
            {std::move(starts), std::move(limits), std::move(prefixes), std::move(seeds)});
      }))
      .def("conclude",
           [](Search& search, const py::dict& tensors) {
             const cpu::decoding::Call logits = call_of({}, tensors);
             py::gil_scoped_release released;
             search.conclude(logits);
             return std::tuple(search.batch(), search.stepped(), search.rows_stay());
           })
      .def("progress",
           [](const Search& x) { return std::tuple(x.steps(), x.batch(), x.stepped()); })
      .def("sentences", &Search::sentences)
      .def("places", &Search::places)
      .def("tokens",
           [](const Search& search) {
             auto tokens = array_of_beams(search);
             search.write_tokens(tokens.mutable_data());
             return tokens;
           })
      .def("origins",
           [](const Search& search) {
             auto origins = array_of_beams(search);
             std::copy(search.origins().begin(), search.origins().end(), origins.mutable_data());
             return origins;
           })
      .def("hypotheses", &hypotheses_of)
      .def("sentence_with_nan", &Search::sentence_with_nan);

  py::class_<Plan>(module, "Plan").def(py::init(&plan_of));

  py::class_<Loop>(module, "Loop")
      .def(py::init([](const Plan& plan, Search& search, Integers symbols, const py::tuple& buffers,
                       bool repeats) {
             std::vector<Bytes> given;
             for (const py::handle buffer : buffers) given.push_back(bytes_of(buffer));
             return new Loop(plan, search, std::move(symbols), given, repeats);
           }),
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>(), py::keep_alive<1, 5>())
      // With 0 threads it runs on torch's.
      .def("run",
           [](Loop& loop, int64_t steps, int64_t threads, py::handle on_call) {
             const cpu::program::Observer observer = observer_of(on_call);
             py::gil_scoped_release released;
             int status = 0;
             const auto lead = [&] { status = loop.run(steps, observer); };
             threads ? cpu::with_own_team(threads, lead) : cpu::with_team(lead);
             return status;
           })
      .def("own_bytes", &Loop::own_bytes)
      .def("rows", [](const Loop& loop) { return loop.rows; })
      .def("state", [](const Loop& loop,
                       size_t at) { return copy_of(loop.state(at).data, loop.state(at).size); })
      .def("take_outputs", [](Loop& loop) {
        py::list all;
        for (std::vector<char>& rows : loop.outputs) {
          all.append(copy_of(rows.data(), rows.size()));
          rows = {};
        }
        return all;
      });
}

}  // namespace attnfast
