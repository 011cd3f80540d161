// A few rows times a float weight, which is read where it lies: a copy could go stale. Vector lanes
// run along the inputs, so each result ends in a sum over the lanes.
#pragma once

#include <type_traits>

#include "cpu/extensions.h"
#include "cpu/partition.h"
#include "cpu/small_product.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// As many rows as leave registers for themselves and for one vector of the weight.
#if ATTNFAST_LANES == 16 || defined(__aarch64__)
constexpr int kFloatRows = 6;
#else
constexpr int kFloatRows = kLanes == 8 ? 3 : 2;
#endif

// Two tiles of such rows fit in L1 beside the one at work.
constexpr int64_t kLongestPlainRow = 256;

// A form says what a column of the weight holds, and multiplies vectors of columns.
template <DType kStored>
struct Floats {
  static constexpr DType kType = kStored;
  static ATTNFAST_INLINE Vec add(Vec x, Vec w, Vec sums) { return fma(x, w, sums); }
};

#if ATTNFAST_LANES == 16
// Two numbers to a column, which moves as a float32 would.
struct BFloat16Pairs {
  static constexpr DType kType = DType::kFloat32;
  static ATTNFAST_INLINE Vec add(Vec x, Vec w, Vec sums) { return add_bfloat16_pairs(x, w, sums); }
};
#endif

struct FloatWeight {
  char* data;
  int64_t stride;  // in bytes
  int64_t columns;

  ATTNFAST_INLINE char* row(int64_t n) const { return data + n * stride; }
  ATTNFAST_INLINE ReadAhead rows_ahead(int64_t first, int64_t count) const {
    return {row(first), row(first + count)};
  }
};

// What a row holds beyond its whole vectors, with zeros in the other lanes. It never reads past the
// row's end: where it can, it takes the last lanes of a vector that ends there.
template <DType kType>
ATTNFAST_INLINE Vec read_tail(const char* row, int64_t count) {
  if (count < kLanes) {
    char tail[sizeof(Vec)] = {};
    memcpy(tail, row, count * size_of(kType));
    return read<kType>(tail);
  }
  const Vec last = read<kType>(row + (count - kLanes) * size_of(kType));
  return lane_numbers() >= static_cast<int32_t>(kLanes - count % kLanes) ? last : Vec{};
}

// Gives a row of inputs its tail in the lanes that a weight's tail has.
inline void move_tail(float* row, int64_t count) {
  if (count % kLanes == 0) return;
  const Vec tail = read_tail<DType::kFloat32>(reinterpret_cast<const char*>(row), count);
  store(row + count / kLanes * kLanes, tail);
}

// to (kRows, 4) += inputs @ weights.T. Meanwhile it fetches the rows that lie `ahead` bytes on.
template <int kRows, typename Form, DType kType = Form::kType>
ATTNFAST_INLINE void add_float_tile(Rows to, Rows inputs, const Tile& weights, int64_t count,
                                    int64_t ahead) {
  Vec sums[kRows][kTile];
  // One by one: GCC would clear the array in memory, which takes a third as long as the tile.
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kTile; ++at) sums[at / kTile][at % kTile] = Vec{};
  const auto add = [&](int64_t at, const auto& weight_of) __attribute__((always_inline)) {
    Vec x[kRows];
    for (int r = 0; r < kRows; ++r) {
      Vec one = load(inputs[r] + at);  // in the array, GCC would also store it at every turn
      keep_in_register(one);
      x[r] = one;
    }
    for (int c = 0; c < kTile; ++c) {
      Vec w = weight_of(c);
      keep_in_register(w);
      for (int r = 0; r < kRows; ++r) sums[r][c] = Form::add(x[r], w, sums[r][c]);
    }
  };
  const char* rows[kTile];
  for (int c = 0; c < kTile; ++c) rows[c] = weights[c].data;
  int64_t at = 0;
  const auto add_next = [&]() __attribute__((always_inline)) {
    const int64_t offset = at * size_of(kType);
    add(at, [&](int c) __attribute__((always_inline)) { return read<kType>(rows[c] + offset); });
    at += kLanes;
  };
  constexpr int64_t kInLine = kType == DType::kFloat32 ? 16 : 32;
  // The next tile goes to L2, where it evicts no inputs. L1 gets only what is needed soon.
  const int64_t bytes = count * size_of(kType);
  while (ahead && at + kInLine <= count) {
    const int64_t here = at * size_of(kType), near = here + 768;
    // Without a branch, for which GCC would split the loop and spill the sums.
    const int64_t soon = near + ((ahead - bytes) & (bytes - 1 - near) >> 63);
    for (int c = 0; c < kTile; ++c) {
      __builtin_prefetch(rows[c] + soon);
      __builtin_prefetch(rows[c] + ahead + here, 0, 2);
    }
    if constexpr (kInLine == kLanes) {
      add_next();  // or GCC would unroll the outer loop in this one's place, and spill
    } else {
#pragma GCC unroll 2
      for (int64_t turn = 0; turn < kInLine / kLanes; ++turn) add_next();
    }
  }
  while (at + kLanes <= count) add_next();
  if (at < count) {
    Vec tails[kTile];
    for (int c = 0; c < kTile; ++c) tails[c] = read_tail<kType>(rows[c], count);
    add(at, [&](int c) __attribute__((always_inline)) { return tails[c]; });
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) store_four(to[r], load_four(to[r]) + sum_each(sums[r]));
}

// As `add_float_tile` for all whole tiles of these outputs, with the same sums, where the rows are
// whole vectors of float32. A short row's tile would spend a third of its time on the other cases.
template <int kRows>
inline void add_plain_tiles(Rows to, Rows inputs, const FloatWeight& weight, Range outputs) {
  const int64_t stride = weight.stride, columns = weight.columns;
  for (int64_t n = outputs.begin; n + kTile <= outputs.end; n += kTile) {
    Vec sums[kRows][kTile];
#pragma GCC unroll 32
    for (int at = 0; at < kRows * kTile; ++at) sums[at / kTile][at % kTile] = Vec{};
    const char* row = weight.row(n);
    int64_t at = 0;
    do {
      Vec x[kRows];
      for (int r = 0; r < kRows; ++r) {
        Vec one = load(inputs[r] + at);
        keep_in_register(one);
        x[r] = one;
      }
      for (int c = 0; c < kTile; ++c) {
        __builtin_prefetch(row + (c + 2 * kTile) * stride);
        Vec w = read<DType::kFloat32>(row + c * stride);
        keep_in_register(w);
        for (int r = 0; r < kRows; ++r) sums[r][c] = fma(x[r], w, sums[r][c]);
      }
      row += sizeof(Vec);
    } while ((at += kLanes) < columns);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      float* results = to[r] + (n - outputs.begin);
      store_four(results, load_four(results) + sum_each(sums[r]));
    }
  }
}

// Calls use(a constant that is `count`), for a count from 1 to kMost.
template <int kMost, typename Use>
ATTNFAST_INLINE void with_constant(int64_t count, const Use& use) {
  if (count == kMost) return use(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, use);
}

// Cuts rows into the fewest tiles, evenly: use(first row, a constant count).
template <int kMost, typename Use>
ATTNFAST_INLINE void for_each_row_tile(int64_t rows, const Use& use) {
  for (int64_t first = 0; first < rows;) {
    const int64_t left = rows - first;
    const int64_t count = left >= 2 * kMost ? kMost : left > kMost ? (left + 1) / 2 : left;
    with_constant<kMost>(count, [&](auto constant) { use(first, constant); });
    first += count;
  }
}

// to (rows, outputs) += inputs @ weight[outputs].T. A row of `to` has room for a whole last tile.
template <typename Form>
inline void add_float_product(Rows to, Rows inputs, int64_t rows, const FloatWeight& weight,
                              Range outputs, bool fetches = true) {
  const int64_t ahead = fetches ? kTile * weight.stride : 0;
  int64_t first = outputs.begin;
  if (std::is_same_v<Form, Floats<DType::kFloat32>> && kLanes == 16 && 0 < rows &&
      rows <= kFloatRows && weight.columns % kLanes == 0 && weight.columns <= kLongestPlainRow) {
    with_constant<kFloatRows>(
        rows, [&](auto size) { add_plain_tiles<size>(to, inputs, weight, outputs); });
    first += outputs.size() / kTile * kTile;
  }
  for (int64_t n = first; n < outputs.end; n += kTile) {
    Tile tile{{}, Form::kType};
    for (int c = 0; c < kTile; ++c) tile.rows[c] = weight.row(lesser(n + c, outputs.end - 1));
    for_each_row_tile<kFloatRows>(rows, [&](int64_t r, auto size) {
      add_float_tile<size, Form>(to.from(r, n - outputs.begin), inputs.from(r), tile,
                                 weight.columns, r == 0 ? ahead : 0);
    });
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
