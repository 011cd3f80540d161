// Many rows times an int8 or a bfloat16 weight, on AMX. Neither weight is copied: the lines of an
// int8 one are a right operand as they are stored, and the rows of a bfloat16 one are a left
// operand.
#pragma once

#include "cpu/decoding/float_panels.h"
#include "cpu/decoding/int8_rows.h"

namespace attnfast::cpu::ATTNFAST_ISA::amx {

// Below these, vectors keep up with reading the weight.
constexpr int64_t kFewestInt8Rows = 16, kFewestBFloat16Rows = 6;

using Numbers = float[kRows][kLanes];

// Two operands, each a sequence of tiles.
struct Strips {
  const char* starts[2];
  int64_t stride, step;  // the bytes between a tile's rows, and between tiles

  template <int kFirst, int kCount>
  ATTNFAST_INLINE void load_tiles(int64_t at) const {
    load<kFirst>(starts[0] + at * step, stride);
    if (kCount == 2) load<kFirst + 1>(starts[1] + at * step, stride);
  }
};

// The strips of a weight. A last tile that it does not fill is read from a copy with zeros.
class Weights {
 public:
  // `rows` and `bytes` are the extent of that last tile.
  Weights(const Strips& strips, int64_t whole_tiles, int64_t rows, int64_t bytes)
      : strips_(strips), whole_tiles_(whole_tiles), has_tail_(rows * bytes > 0) {
    if (!has_tail_) return;
    memset(tails_, 0, sizeof tails_);
    for (int side = 0; side < 2; ++side) {
      const char* tail = strips.starts[side] + whole_tiles * strips.step;
      for (int64_t r = 0; r < rows; ++r) memcpy(tails_[side][r], tail + r * strips.stride, bytes);
    }
  }

  int64_t tiles() const { return whole_tiles_ + has_tail_; }

  ATTNFAST_INLINE void load_tiles(int64_t at) const {
    if (at < whole_tiles_) return strips_.load_tiles<4, 2>(at);
    load<4>(tails_[0], kRowBytes), load<5>(tails_[1], kRowBytes);
  }

 private:
  alignas(64) char tails_[2][kRows][kRowBytes];
  const Strips strips_;
  const int64_t whole_tiles_;
  const bool has_tail_;
};

// sums[i][w] = the product of strip i of the inputs with strip w of the weight. Tiles 0 to 3 hold
// those, 4 and 5 the weight, and 6 and 7 the inputs.
template <bool kInt8, int kStrips>
ATTNFAST_INLINE void multiply(const Strips& inputs, const Weights& weights, ReadAhead& ahead,
                              int64_t lines_ahead, Numbers (&sums)[2][2]) {
  zero<0>(), zero<1>(), zero<2>(), zero<3>();
  for (int64_t at = 0, end = weights.tiles(); at < end; ++at) {
    weights.load_tiles(at);
    inputs.load_tiles<6, kStrips>(at);
    if constexpr (kInt8) {
      add_int8<0, 6, 4>(), add_int8<1, 6, 5>();
      if (kStrips == 2) add_int8<2, 7, 4>(), add_int8<3, 7, 5>();
    } else {
      add_bfloat16<0, 4, 6>(), add_bfloat16<1, 5, 6>();
      if (kStrips == 2) add_bfloat16<2, 4, 7>(), add_bfloat16<3, 5, 7>();
    }
    for (int64_t line = 0; line < lines_ahead; ++line) ahead.fetch_line();
  }
  store<0>(sums[0][0]), store<1>(sums[0][1]);
  if (kStrips == 2) store<2>(sums[1][0]), store<3>(sums[1][1]);
}

// use(i, w, the product of strip i of the inputs with strip w of the weight). Meanwhile it fetches
// as much of `ahead` as it reads of the weight.
template <bool kInt8, typename Use>
ATTNFAST_INLINE void for_each_product(const void* inputs, int64_t strips, int64_t strip_bytes,
                                      int64_t stride, int64_t step, const Weights& weights,
                                      ReadAhead ahead, const Use& use) {
  const int64_t lines_ahead = ceil_div(2 * kRows, ceil_div(strips, 2));
  alignas(64) Numbers sums[2][2];
  for (int64_t first = 0; first < strips; first += 2) {
    const char* start = static_cast<const char*>(inputs) + first * strip_bytes;
    with_constant<2>(lesser(2, strips - first), [&](auto count) {
      const Strips own{{start, start + (count - 1) * strip_bytes}, stride, step};
      multiply<kInt8, count>(own, weights, ahead, lines_ahead, sums);
      for (int i = 0; i < count; ++i) use(first + i, 0, sums[i][0]), use(first + i, 1, sums[i][1]);
    });
  }
}

// As add_int8_product, and with the same bits.
inline void add_int8_product(Rows to, const Int8Rows& x, const Operand& weight, Range lines,
                             const float* scales) {
  const Tiles tiles;
  const int64_t stride = x.stride * sizeof(int32_t);
  for (int64_t line = lines.begin; line < lines.end; line += 2) {
    for (int64_t first = 0; first < x.lines; first += kLinesInRun) {
      const int64_t count = lesser(kLinesInRun, x.lines - first);
      const char* start = weight.at<char>(line) + first * kLineBytes;
      const char* second = line + 1 < lines.end ? start + weight.stride[0] : start;
      const Weights weights({{start, second}, kLineBytes, kRows * kLineBytes}, count / kRows,
                            count % kRows, kLineBytes);
      const ReadAhead ahead{start + 2 * weight.stride[0], start + 4 * weight.stride[0]};
      const auto add = [&](int64_t strip, int side, const Numbers& sums) {
        const int64_t column = (line + side - lines.begin) * kLineOutputs;
        for (int64_t r = strip * kRows; r < lesser(x.count, (strip + 1) * kRows); ++r) {
          const Ints whole = Ints(ATTNFAST_ISA::load(sums[r % kRows]));
          add_scaled(whole, x, r, scales + column, to.from(0, column));
        }
      };
      for_each_product<true>(x.fours + first, ceil_div(x.count, kRows), kRows * stride, stride,
                             kRowBytes, weights, ahead, add);
    }
  }
}

// to += x @ weight[outputs].T, for whole tiles of outputs. A column of either is two bfloat16.
inline void add_bfloat16_product(Rows to, const Panels& x, const FloatWeight& weight,
                                 Range outputs) {
  const Tiles tiles;
  for (int64_t n = outputs.begin; n < outputs.end; n += 2 * kRows) {
    const bool has_second = n + kRows < outputs.end;
    const Strips strips{{weight.row(n), weight.row(n + has_second * kRows)}, weight.stride, 64};
    const Weights weights(strips, weight.columns / kLanes, kRows, weight.columns % kLanes * 4);
    const auto add = [&](int64_t panel, int side, Numbers& sums) {
      if (side == 1 && !has_second) return;
      x.add_results(panel, {sums[0], kLanes}, to.from(0, n + side * kRows - outputs.begin));
    };
    for_each_product<false>(x.all.data, x.count, x.all.stride * sizeof(float), kRowBytes,
                            kRows * kRowBytes, weights, weight.rows_ahead(n + 2 * kRows, 2 * kRows),
                            add);
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA::amx
