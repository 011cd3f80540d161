// Rows times a packed float32 weight, which only an exported decoder has: a copy of a live weight
// could go stale. As in int8, a lane belongs to one output, so nothing is transposed or summed over
// lanes, and a row's results do not depend on its batch.
#pragma once

#include "cpu/decoding/int8_tiles.h"

namespace attnfast::cpu::ATTNFAST_ISA {

constexpr int kPackedRows = kLanes > 4 ? kInt8Rows + 1 : kInt8Rows;
// This many inputs of a tile stay in L1 for all rows. Longer sums would also lose accuracy.
constexpr int64_t kPackedRun = 128;

// to (kRows, the outputs of kInt8Lines lines) += the product over `count` inputs.
template <int kRows, bool kFetches>
ATTNFAST_INLINE void add_packed_tile(Rows to, Rows x, const float* const (&lines)[kInt8Lines],
                                     int64_t count, int64_t ahead) {
  constexpr int kInLine = kLineOutputs / kLanes, kVectors = kInt8Lines * kInLine;
  Vec sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) sums[at / kVectors][at % kVectors] = Vec{};
  for (int64_t at = 0; at < count; ++at) {
    Vec w[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const float* line = lines[v / kInLine] + at * kLineOutputs;
      if (kFetches && v % kInLine == 0) __builtin_prefetch(line + ahead, 0, 2);
      Vec one = load(line + v % kInLine * kLanes);
      keep_in_register(one);
      w[v] = one;
    }
    for (int r = 0; r < kRows; ++r) {
      const Vec one = splat(x[r][at]);
      for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(one, w[v], sums[r][v]);
    }
  }
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) {
    float* results = to[at / kVectors] + at % kVectors * kLanes;
    store(results, load(results) + sums[at / kVectors][at % kVectors]);
  }
}

// to += x @ weight.T, for the outputs of these lines. `to` starts with the first of those, and has
// room for a whole last tile.
inline void add_packed_product(Rows to, Rows x, int64_t rows, int64_t inputs, const Operand& weight,
                               Range lines) {
  for (int64_t line = lines.begin; line < lines.end; line += kInt8Lines) {
    const Rows own = to.from(0, (line - lines.begin) * kLineOutputs);
    for (int64_t first = 0; first < inputs; first += kPackedRun) {
      const float* tile[kInt8Lines];
      for (int c = 0; c < kInt8Lines; ++c) {
        tile[c] = weight.at<float>(lesser(line + c, lines.end - 1), first);
      }
      const int64_t count = lesser(kPackedRun, inputs - first);
      const bool is_last = first + count == inputs;
      const int64_t ahead = is_last ? weight.offset(kInt8Lines, -first) : weight.offset(0, count);
      for_each_row_tile<kPackedRows>(rows, [&](int64_t r, auto size) {
        r == 0 ? add_packed_tile<size, true>(own, x.from(0, first), tile, count, ahead)
               : add_packed_tile<size, false>(own.from(r), x.from(r, first), tile, count, 0);
      });
    }
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
