// Some long rows times a float32 weight, for AVX-512. A vector holds four columns of four rows, and
// four numbers of the weight are broadcast. In float_tiles.h such rows would take several passes
// over each tile, and their loads from L2 would compete with the weight's from memory.
#pragma once

#include "cpu/decoding/float_tiles.h"

namespace attnfast::cpu::ATTNFAST_ISA {

class Quads {
 public:
  static constexpr int kOutputs = 8;

  static bool suit(int64_t rows, int64_t columns) {
    return rows > kFloatRows && columns >= 512 && columns % kLanes == 0;
  }

  Quads() = default;
  Quads(Rows from, int64_t rows, int64_t columns, Scratch& scratch)
      : all_(take_rows(ceil_div(rows, 4), 4 * columns, scratch)), rows_(rows) {
    for (int64_t r = 0; r < round_up(rows, 4); ++r) {
      const float* row = from[lesser(r, rows - 1)];
      float* to = all_[r / 4] + r % 4 * 4;
      for (int64_t at = 0; at < columns; at += 4) store_four(to + 4 * at, load_four(row + at));
    }
  }

  explicit operator bool() const { return rows_ > 0; }

  // to (rows, outputs) += the rows @ weight[outputs].T, for a multiple of kOutputs.
  void add(Rows to, const FloatWeight& weight, Range outputs) const {
    for (int64_t n = outputs.begin; n < outputs.end; n += kOutputs) {
      for (int64_t at = 0; at < weight.columns; at += kRun) {
        for_each_row_tile<3>(ceil_div(rows_, 4), [&](int64_t quad, auto size) {
          add_tile<size>(to.from(0, n - outputs.begin), quad, weight, n,
                         {at, lesser(at + kRun, weight.columns)});
        });
      }
    }
  }

 private:
  static constexpr int64_t kRun = 1024;  // longer sums in one register would lose accuracy
  static constexpr int64_t kColumnsAhead = 192;

  template <int kQuads>
  __attribute__((noinline)) void add_tile(Rows to, int64_t quad, const FloatWeight& weight,
                                          int64_t n, Range run) const {
    Vec sums[kQuads][2][4];
#pragma GCC unroll 32
    for (int at = 0; at < kQuads * kOutputs; ++at) sums[at / 8][at / 4 % 2][at % 4] = Vec{};
    const Rows x = all_.from(quad);
    const char* first = weight.row(n);
    const int64_t stride = weight.stride, columns = weight.columns;
    for (int64_t line = run.begin; line < run.end; line += kLanes) {
      const int64_t soon = line + kColumnsAhead;
      const char* ahead = first + soon * 4 + (soon >= columns) * (kOutputs * stride - columns * 4);
#pragma GCC unroll 1
      for (int64_t at = line; at < line + kLanes; at += 4, ahead += 2 * stride) {
        __builtin_prefetch(ahead), __builtin_prefetch(ahead + stride);
        Vec rows[kQuads];
        for (int q = 0; q < kQuads; ++q) {
          Vec one = load(x[q] + 4 * at);
          keep_in_register(one);
          rows[q] = one;
        }
#pragma GCC unroll 8
        for (int c = 0; c < kOutputs; ++c) {
          const Four four = load_four(reinterpret_cast<const float*>(first + c * stride) + at);
          const Vec w = _mm512_broadcast_f32x4(four);
          for (int q = 0; q < kQuads; ++q) {
            sums[q][c / 4][c % 4] = fma(rows[q], w, sums[q][c / 4][c % 4]);
          }
        }
      }
    }
#pragma GCC unroll 8
    for (int at = 0; at < kQuads * 2; ++at) {
      alignas(64) float results[kLanes];
      store(results, sum_within_fours(sums[at / 2][at % 2]));
      const int64_t row = 4 * (quad + at / 2);
      for (int64_t r = 0; r < lesser(4, rows_ - row); ++r) {
        float* own = to[row + r] + at % 2 * 4;
        store_four(own, load_four(own) + load_four(results + 4 * r));
      }
    }
  }

  Rows all_{};  // a row for each four of the input's
  int64_t rows_ = 0;
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
