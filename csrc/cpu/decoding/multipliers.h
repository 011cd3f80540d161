// The rows of an input in the form that suits this CPU, their number and their weight.
#pragma once

#include "cpu/decoding/float_panels.h"
#include "cpu/decoding/packed_tiles.h"

#if ATTNFAST_LANES == 16
#include "cpu/decoding/amx_tiles.h"
#include "cpu/decoding/float_quads.h"
#endif

namespace attnfast::cpu::ATTNFAST_ISA {

// In both, load(r, to) writes row r as floats and then zeros, for each r in `rows`.

class Int8Multiplier {
 public:
  Int8Multiplier() = default;

  template <typename Load>
  Int8Multiplier(Features features, const Operand& balance, int64_t width, Range rows,
                 const Load& load, Scratch& scratch)
      : has_amx_(features.amx),
        x_(features.vnni ? Signs::kOffset : kSigns, rows.size(), width, scratch) {
    const Rows spare = take_rows(2, width, scratch);
    float* row = spare[0];
    const float* factors = view_row(row_of(balance, DType::kFloat32, 0), width, spare[1]);
    for (int64_t r = 0; r < rows.size(); ++r) {
      load(rows.begin + r, row);
      x_.add(r, row, factors, width);
    }
  }

  void add(Rows to, const Operand& weight, Range lines, const float* scales) const {
#if ATTNFAST_LANES == 16
    if (has_amx_ && x_.count >= amx::kFewestInt8Rows) {
      return amx::add_int8_product(to, x_, weight, lines, scales);
    }
    if (x_.form != kSigns) return add_int8_product<Signs::kOffset>(to, x_, weight, lines, scales);
#endif
    add_int8_product<kSigns>(to, x_, weight, lines, scales);
  }

 private:
  [[maybe_unused]] bool has_amx_;
  Int8Rows x_;
};

class FloatMultiplier {
 public:
  // Fewer rows do not repay their transposition.
  static constexpr int64_t kFewestInPanels = 2 * kLanes;

  FloatMultiplier() = default;

  template <typename Load>
  FloatMultiplier([[maybe_unused]] Features features, const Operand& weight, DType dtype,
                  int64_t width, Range rows, const Load& load, Scratch& scratch)
      : dtype_(dtype), rows_(rows.size()) {
#if ATTNFAST_LANES == 16
    const bool can_pair = dtype == DType::kBFloat16 && width % 2 == 0;
    on_amx_ = can_pair && features.amx && rows_ >= amx::kFewestBFloat16Rows;
    in_pairs_ = on_amx_ || (can_pair && features.bfloat16_pairs);
#endif
    const int64_t columns = in_pairs_ ? width / 2 : width;
    w_ = {static_cast<char*>(weight.data), weight.stride[0] * size_of(dtype), columns};
    x_ = take_rows(rows_, columns, scratch);
    float* floats = in_pairs_ ? take_rows(1, width, scratch).data : nullptr;
    for (int64_t r = 0; r < rows_; ++r) {
      load(rows.begin + r, in_pairs_ ? floats : x_[r]);
      if (!in_pairs_) continue;
      store(x_[r] + padded(columns) - kLanes, Vec{});
      store_row(floats, width, {reinterpret_cast<char*>(x_[r]), dtype});
    }
    if (on_amx_ || (kLanes >= 8 && rows_ + kLanes / 4 >= kFewestInPanels)) {
      // A last panel that would be a quarter empty is slower than its rows on their own.
      const int64_t whole = (rows_ + kLanes / 4 - 1) / kLanes * kLanes;
      panels_ = Panels(x_, on_amx_ ? rows_ : lesser(rows_, whole), columns, scratch);
      sums_ = take_rows(kLanes, panels_.count * kLanes, scratch);
    }
#if ATTNFAST_LANES == 16
    if (dtype == DType::kFloat32 && panels_.rows == 0 && Quads::suit(rows_, columns)) {
      quads_ = Quads(x_, rows_, columns, scratch);
    }
#endif
    for (int64_t r = on_amx_ ? 0 : panels_.rows; r < rows_; ++r) move_tail(x_[r], columns);
  }

  // to (rows, outputs) += the rows @ weight[outputs].T. `to` has room for a whole last vector.
  void add(Rows to, Range outputs) const {
#if ATTNFAST_LANES == 16
    if (on_amx_) {
      const int64_t whole = outputs.size() / amx::kRows * amx::kRows, end = outputs.begin + whole;
      amx::add_bfloat16_product(to, panels_, w_, {outputs.begin, end});
      return add_float_product<BFloat16Pairs>(to.from(0, whole), x_, rows_, w_, {end, outputs.end});
    }
    if (in_pairs_) return add_as<BFloat16Pairs>(to, outputs);
    if (quads_) {
      const int64_t whole = outputs.size() / Quads::kOutputs * Quads::kOutputs;
      quads_.add(to, w_, {outputs.begin, outputs.begin + whole});
      to = to.from(0, whole), outputs.begin += whole;
    }
#endif
    if (dtype_ == DType::kFloat32) return add_as<Floats<DType::kFloat32>>(to, outputs);
    if (dtype_ == DType::kFloat16) return add_as<Floats<DType::kFloat16>>(to, outputs);
    add_as<Floats<DType::kBFloat16>>(to, outputs);
  }

 private:
  template <typename Form>
  void add_as(Rows to, Range outputs) const {
    const int64_t first = panels_.rows;
    if (first == 0) return add_float_product<Form>(to, x_, rows_, w_, outputs);
    if constexpr (kLanes >= 8) {
      // A few outputs at a time, so that the rows beyond the panels find their weights in cache.
      for (int64_t n = outputs.begin; n < outputs.end; n += kLanes) {
        const Range few{n, lesser(n + kLanes, outputs.end)};
        const Rows own = to.from(0, n - outputs.begin);
        add_panel_product<Form>(own, panels_, w_, few, sums_);
        add_float_product<Form>(own.from(first), x_.from(first), rows_ - first, w_, few, false);
      }
    }
  }

  DType dtype_;
  int64_t rows_;
  bool in_pairs_ = false, on_amx_ = false;
  FloatWeight w_;
  Rows x_, sums_;
  Panels panels_{};
#if ATTNFAST_LANES == 16
  Quads quads_;
#endif
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
