// inputs @ weight.T + bias, for a float, packed or int8 weight, a block at a time. A block stays in
// cache for whatever comes next: a cell's gates, or the ranking of the logits.
#pragma once

#include "cpu/decoding/multipliers.h"
#include "cpu/exact_functions.h"

namespace attnfast::cpu::ATTNFAST_ISA {

using decoding::Call;

constexpr int64_t kBlockOutputs = 256;
// Threads share the outputs in pieces of whole tiles.
constexpr int64_t kOutputUnit = kInt8Lines * kLineOutputs;

struct Weight {
  Operand floats, packed, int8, scales, balance, bias;
  int64_t inputs;
  Operand addends[2];  // with a row for each of the input's
};

ATTNFAST_INLINE Weight input_weight(const Call& c) {
  return {c.weight,  c.weight_packed, c.weight_int8, c.scales,
          c.balance, c.bias,          c.inputs,      {c.addend, c.addend_2}};
}

ATTNFAST_INLINE Weight hidden_weight(const Call& c) {
  return {c.hidden_weight,
          c.hidden_weight_packed,
          c.hidden_weight_int8,
          c.hidden_scales,
          c.hidden_balance,
          c.hidden_bias,
          c.units,
          {}};
}

// An int8 or packed block starts and ends with a whole tile, so it needs room on both sides.
inline Rows take_block(int64_t rows, Scratch& scratch) {
  return take_rows(rows, kBlockOutputs + kOutputUnit, scratch);
}

class Product {
 public:
  // load(r, to) writes row r as floats and then zeros, for each r in `rows`. With a list, those are
  // places in it.
  template <typename Load>
  Product(const Call& c, const Weight& weight, Range rows, const Load& load, Scratch& scratch,
          const int64_t* list = nullptr)
      : w_(weight), dtype_(c.dtype), rows_(rows), list_(list) {
    if (w_.int8) {
      int8_ = Int8Multiplier(c.features, w_.balance, w_.inputs, rows, load, scratch);
    } else if (w_.packed) {
      x_ = take_rows(rows.size(), w_.inputs, scratch);
      for (int64_t r = 0; r < rows.size(); ++r) load(rows.begin + r, x_[r]);
    } else if (w_.floats) {
      floats_ = FloatMultiplier(c.features, w_.floats, dtype_, w_.inputs, rows, load, scratch);
    }
  }

  // Up to kBlockOutputs outputs of every row. Returns where in `block` they are.
  Rows compute(Range outputs, Rows block) const {
    const Range lines{outputs.begin / kLineOutputs, ceil_div(outputs.end, kLineOutputs)};
    const int64_t first = w_.int8 || w_.packed ? lines.begin * kLineOutputs : outputs.begin;
    const int64_t count = outputs.end - first, room = round_up(count, kOutputUnit);
    clear(block[0], room);
    if (w_.bias) load_row(Row{static_cast<char*>(w_.bias.data), dtype_} + first, count, block[0]);
    for (int64_t r = 1; r < rows_.size(); ++r) {
      for (int64_t at = 0; at < room; at += kLanes) store(block[r] + at, load(block[0] + at));
    }
    for (const Operand& addend : w_.addends) {
      for (int64_t r = rows_.begin; addend && r < rows_.end; ++r) {
        add_exactly(addend.at<float>(list_ ? list_[r] : r) + first, count, block[r - rows_.begin]);
      }
    }
    if (w_.int8) {
      float scales[kBlockOutputs + kOutputUnit];
      clear(scales, room);
      memcpy(scales, static_cast<float*>(w_.scales.data) + first, count * sizeof(float));
      int8_.add(block, w_.int8, lines, scales);
    } else if (w_.packed) {
      add_packed_product(block, x_, rows_.size(), w_.inputs, w_.packed, lines);
    } else if (w_.floats) {
      floats_.add(block, outputs);
    }
    return block.from(0, outputs.begin - first);
  }

 private:
  // It reads nothing beyond the row's end.
  static ATTNFAST_INLINE void add_exactly(const float* row, int64_t count, float* to) {
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) store(to + at, load(to + at) + load(row + at));
    for (; at < count; ++at) to[at] += row[at];
  }

  const Weight w_;
  const DType dtype_;
  const Range rows_;
  const int64_t* const list_;
  Int8Multiplier int8_{};
  FloatMultiplier floats_{};
  Rows x_{};  // for a packed weight
};

// With a list, `rows` are places in that list of the input's rows.
inline Product input_product(const Call& c, Range rows, Scratch& scratch,
                             const int64_t* list = nullptr) {
  const auto load_parts = [&](int64_t at, float* to) {
    const int64_t r = list ? list[at] : at;
    // A part's padding may reach past the row's, which row_stride leaves room for.
    const auto append = [&](const Operand& part, int64_t count) {
      if (part) load_row(row_of(part, c.dtype, r), count, to), to += count;
    };
    append(c.input, c.inputs_1), append(c.input_2, c.inputs_2), append(c.input_3, c.inputs_3);
    store(to, Vec{});
  };
  return Product(c, input_weight(c), rows, load_parts, scratch, list);
}

// A task is a band of rows, small enough for L2, and a part of the outputs. With few rows each
// thread takes one part, and so meets the same weights at every step.
struct Tasks {
  int64_t rows, outputs, unit, threads, bands, parts;

  // Parts are cut at multiples of `unit`.
  Tasks(const Call& c, int64_t rows, int64_t inputs, int64_t outputs, int64_t gates = 1,
        int64_t unit = kOutputUnit)
      : rows(rows),
        outputs(outputs),
        unit(unit),
        // Reading a weight costs about as much as using it for four rows.
        threads(threads_for((rows + 4) * inputs * outputs * gates / products_per_element(c))),
        bands(ceil_div(rows, most_in_band(c, inputs))),
        parts(lesser(parts_to_balance(bands, threads), ceil_div(outputs, unit))) {}

  // How many multiply-adds take as long as one element of attention.
  static int64_t products_per_element(const Call& c) {
    return c.features.vnni && (c.weight_int8 || c.hidden_weight_int8) ? 24 : 8;
  }

  static int64_t most_in_band(const Call& c, int64_t inputs) {
    // AMX would wait for a weight that it read once for every hundred rows. Its CPUs' L2 has 2 MB.
    const bool is_narrow = c.weight_int8 || c.hidden_weight_int8 || c.dtype == DType::kBFloat16;
    if (c.features.amx && is_narrow && inputs <= 4096) return 160;
    constexpr int64_t kRows = kPanelsInTile * kLanes;
    return lesser(96, greater(1, (1 << 16) / inputs / kRows) * kRows);
  }

  // work(rows, outputs, part, scratch)
  template <typename Work>
  void run(const Work& work) const {
    for_each_task(bands * parts, threads, [&](int64_t task) {
      Scratch scratch;
      const int64_t band = task % bands, part = task / bands;
      work(piece(rows, kLanes, band, bands), piece(outputs, unit, part, parts), part, scratch);
    });
  }
};

template <typename Work>
ATTNFAST_INLINE void for_each_block(Range outputs, const Work& work, bool backwards = false) {
  const int64_t blocks = ceil_div(outputs.size(), kBlockOutputs);
  for (int64_t at = 0; at < blocks; ++at) {
    const int64_t first = outputs.begin + (backwards ? blocks - 1 - at : at) * kBlockOutputs;
    work(Range{first, lesser(first + kBlockOutputs, outputs.end)});
  }
}

inline void apply(decoding::Epilogue epilogue, float* row, int64_t count) {
  using decoding::Epilogue;
  for (int64_t at = 0; epilogue != Epilogue::kNone && at < count; at += kLanes) {
    const Vec x = load(row + at);
    store(row + at, epilogue == Epilogue::kTanh      ? tanh(x)
                    : epilogue == Epilogue::kSigmoid ? exact_sigmoid(x)
                                                     : at_least(x, Vec{}));
  }
}

inline void linear_part(const Call& c, Range rows, Range part) {
  Scratch scratch;
  const Product product = input_product(c, rows, scratch);
  const Rows block = take_block(rows.size(), scratch);
  for_each_block(part, [&](Range outputs) {
    const Rows results = product.compute(outputs, block);
    for (int64_t r = 0; r < rows.size(); ++r) {
      apply(c.epilogue, results[r], outputs.size());
      const Row to = c.output ? row_of(c.output, c.dtype, rows.begin + r)
                              : row_of(c.float_output, DType::kFloat32, rows.begin + r);
      store_row(results[r], outputs.size(), to + outputs.begin);
    }
  });
}

// Threads share the outputs of all these products, as if their weights were stacked.
inline void linears(const Call* calls, int64_t count) {
  int64_t outputs = 0;
  for (int64_t at = 0; at < count; ++at) outputs += round_up(calls[at].outputs, kOutputUnit);
  Tasks(*calls, calls->rows, calls->inputs, outputs)
      .run([&](Range rows, Range part, int64_t, Scratch&) {
        int64_t first = 0;
        for (const Call* c = calls; c < calls + count; ++c) {
          const Range own{greater(part.begin - first, 0), lesser(part.end - first, c->outputs)};
          if (own.size() > 0) linear_part(*c, rows, own);
          first += round_up(c->outputs, kOutputUnit);
        }
      });
}

// The larger of output h and output H + h.
inline void maxout(const Call& c) {
  Tasks(c, c.rows, c.inputs, c.units, 2)
      .run([&](Range rows, Range part, int64_t, Scratch& scratch) {
        const Product product = input_product(c, rows, scratch);
        const Rows blocks[] = {take_block(rows.size(), scratch), take_block(rows.size(), scratch)};
        for_each_block(part, [&](Range units) {
          const Rows first = product.compute(units, blocks[0]);
          const Rows second =
              product.compute({c.units + units.begin, c.units + units.end}, blocks[1]);
          for (int64_t r = 0; r < rows.size(); ++r) {
            const Row to = row_of(c.maxima, c.dtype, rows.begin + r) + units.begin;
            write_row(to, units.size(), [&](int64_t at) {
              const Vec a = load(first[r] + at), b = load(second[r] + at);
              return ((a > b) | (a != a)) ? a : b;  // NaN in either one shows
            });
          }
        });
      });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
