// Many rows times a float weight. The rows are transposed once, so that vector lanes run along them
// and the weight is read a number at a time, where it lies. That loads a third as many vectors as
// float_tiles.h does, and sums over no lanes.
#pragma once

#include "cpu/decoding/float_tiles.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// The sums of a tile fill three quarters of the registers.
constexpr int kPanelsInTile = 3, kOutputsInTile = kLanes / 2;

// A panel is kLanes rows, transposed: a vector for each of their columns.
struct Panels {
  Rows all;  // a row for each panel
  int64_t rows, count;

  Panels() = default;
  Panels(Rows from, int64_t rows, int64_t columns, Scratch& scratch)
      : rows(rows), count(ceil_div(rows, kLanes)) {
    all = take_rows(count, padded(columns) * kLanes, scratch);
    for (int64_t first = 0; first < rows; first += kLanes) {
      for (int64_t at = 0; at < padded(columns); at += kLanes) {
        Vec block[kLanes];
        for (int r = 0; r < kLanes; ++r) block[r] = load(from[lesser(first + r, rows - 1)] + at);
        transpose(block);
        for (int c = 0; c < kLanes; ++c) store(all[first / kLanes] + (at + c) * kLanes, block[c]);
      }
    }
  }

  // sums has a vector for each of kLanes outputs, with the rows of one panel in its lanes.
  void add_results(int64_t panel, Rows sums, Rows to) const {
    Vec block[kLanes];
    for (int c = 0; c < kLanes; ++c) block[c] = load(sums[c]);
    transpose(block);
    for (int64_t r = 0; r < lesser(kLanes, rows - panel * kLanes); ++r) {
      float* results = to[panel * kLanes + r];
      store(results, load(results) + block[r]);
    }
  }
};

// sums (kOutputsInTile, kPanels vectors) += the product over `count` columns.
template <typename Form, int kPanels>
ATTNFAST_INLINE void add_panel_tile(Rows sums, Rows panels,
                                    const char* const (&weights)[kOutputsInTile], int64_t count,
                                    ReadAhead& ahead) {
  Vec own[kOutputsInTile][kPanels];
#pragma GCC unroll 32
  for (int at = 0; at < kOutputsInTile * kPanels; ++at) own[at / kPanels][at % kPanels] = Vec{};
  for (int64_t at = 0; at < count; ++at) {
    ahead.fetch_line();
    Vec x[kPanels];
    for (int p = 0; p < kPanels; ++p) {
      Vec one = load(panels[p] + at * kLanes);
      keep_in_register(one);
      x[p] = one;
    }
    for (int c = 0; c < kOutputsInTile; ++c) {
      int32_t bits;
      memcpy(&bits, weights[c] + at * sizeof bits, sizeof bits);
      const Vec w = Vec(Ints{} + bits);
      for (int p = 0; p < kPanels; ++p) own[c][p] = Form::add(x[p], w, own[c][p]);
    }
  }
#pragma GCC unroll 32
  for (int at = 0; at < kOutputsInTile * kPanels; ++at) {
    float* to = sums[at / kPanels] + at % kPanels * kLanes;
    store(to, load(to) + own[at / kPanels][at % kPanels]);
  }
}

// to (x.rows, kLanes) += x @ weight[outputs].T, for up to kLanes outputs. `sums` is room for kLanes
// rows of a vector for each panel.
template <typename Form>
inline void add_panel_product(Rows to, const Panels& x, const FloatWeight& weight, Range outputs,
                              Rows sums) {
  constexpr int64_t kRun = 256;  // longer sums in one register would lose accuracy
  alignas(64) float widened[kOutputsInTile][kRun];
  clear(sums.data, kLanes * sums.stride);
  for (int64_t n = outputs.begin; n < outputs.end; n += kOutputsInTile) {
    ReadAhead ahead = weight.rows_ahead(n + kOutputsInTile, kOutputsInTile);
    for (int64_t at = 0; at < weight.columns; at += kRun) {
      const int64_t count = lesser(kRun, weight.columns - at);
      const char* tile[kOutputsInTile];
      for (int c = 0; c < kOutputsInTile; ++c) {
        const Row row = Row{weight.row(lesser(n + c, outputs.end - 1)), Form::kType} + at;
        if (Form::kType != DType::kFloat32) load_row(row, count, widened[c]);
        tile[c] = Form::kType == DType::kFloat32 ? row.data : reinterpret_cast<char*>(widened[c]);
      }
      for_each_row_tile<kPanelsInTile>(x.count, [&](int64_t panel, auto size) {
        add_panel_tile<Form, size>(sums.from(n - outputs.begin, panel * kLanes),
                                   x.all.from(panel, at * kLanes), tile, count, ahead);
      });
    }
  }
  for (int64_t panel = 0; panel < x.count; ++panel) {
    x.add_results(panel, sums.from(0, panel * kLanes), to);
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
