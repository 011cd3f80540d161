// The rows of an input, rounded to int8. attnfast/int8/rounding.py is the definition.
#pragma once

#include "cpu/decoding/call.h"
#include "cpu/small_product.h"

namespace attnfast::cpu::ATTNFAST_ISA {

using decoding::kLineBytes;
using decoding::kLineInputs;
using decoding::kLineOutputs;

// The lines that one integer sum takes: 2^16 * 127 * 255 < 2^31.
constexpr int64_t kLinesInRun = (1 << 16) / kLineInputs;

// Rounding has a variance of 1 / 12, so it costs a row with this mean square 2% of its norm.
constexpr int32_t kLeastMeanSquare = 208;
// A remainder is at most a half.
constexpr float kRemainderFactor = 254;

// How a CPU's instruction for four products wants its operands. Most take one side unsigned.
enum class Signs {
  kBoth,
  // 128 is added to each weight, and the sums start at -128 times the sum of the inputs.
  kOffset,
  // 255 * 127 twice would saturate 16 bits. So the rows hold their magnitudes, and the weight of a
  // negative input has its bits flipped, which makes it -w - 1. The sums start at what that loses.
  // Negating would take the multipliers' turn, and flipping does not.
  kApart,
};

// Each lane holds a number from -127 to 127.
ATTNFAST_INLINE void store_bytes(int32_t* to, Ints x) {
#if ATTNFAST_LANES == 8  // GCC would move them one by one
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  const __m128i bytes = _mm_packs_epi16(halves, halves);
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(x, Bytes);
#endif
  memcpy(to, &bytes, kLanes);
}

// Four inputs to a number. An input that a few large features would ruin takes a second row, for
// what rounding left of it. That depends on its own integers alone, so never on its batch or CPU.
struct Int8Rows {
  Signs form;
  int64_t count = 0, lines, runs, stride;
  int32_t* fours;
  int32_t* signs;   // if they are apart: all bits of a byte where its input is negative
  int32_t* starts;  // what the sums of each run of a row start at
  float* scales;
  int64_t* results;  // the row of the results that each adds to

  Int8Rows() = default;
  Int8Rows(Signs form, int64_t inputs, int64_t width, Scratch& scratch)
      : form(form),
        lines(ceil_div(width, kLineInputs)),
        runs(ceil_div(lines, kLinesInRun)),
        stride(row_stride(lines)) {
    const int64_t room = padded(2 * inputs);  // AMX reads whole tiles
    fours = scratch.take<int32_t>(room * (2 * stride + runs));
    signs = fours + room * stride;
    starts = signs + room * stride;
    scales = scratch.take<float>(room);
    results = scratch.take<int64_t>(room);
  }

  // It overwrites `row`. One with NaN or an infinity becomes zeros with a scale of NaN.
  void add(int64_t result, float* row, const float* balance, int64_t width) {
    Largest largest;
    for (int64_t at = 0; at < width; at += kLanes) {
      const Vec x = load(row + at) * load(balance + at);
      largest.add(x), store(row + at, x);
    }
    const float size = bit_cast<float>(largest.get());
    const bool finite = largest.get() < magnitude_of(__builtin_inff());
    const float scale = finite ? size / 127 : __builtin_nanf("");
    if (!finite) clear(row, padded(width));
    // 127 over a tiny size would overflow.
    const float boost = size < 0x1p-100f ? 0x1p64f : 1;
    const float factor = finite && size > 0 ? 127 / (size * boost) : 0;
    const auto scaled = [=](int64_t at) { return load(row + at) * boost * factor; };
    if (append(result, scale, width, scaled)) return;
    append(result, scale / kRemainderFactor, width, [=](int64_t at) {
      const Vec x = scaled(at);
      return (x - (x + kRounder - kRounder)) * kRemainderFactor;
    });
  }

 private:
  static constexpr float kRounder =
      0x1.8p23f;  // adding it leaves the nearest integer in the low bits

  // Rounds scaled(position). Returns whether that loses little enough.
  template <typename Scaled>
  ATTNFAST_INLINE bool append(int64_t result, float scale, int64_t width, const Scaled scaled) {
    const int64_t r = count++;
    const bool apart = kLanes == 8 || (kLanes == 16 && form == Signs::kApart);
    int32_t *const own = fours + r * stride, *const own_signs = signs + r * stride;
    scales[r] = scale, results[r] = result;
    int64_t excess = 0;  // of the squares, over the least that will do
    for (int64_t run = 0, at = 0; run < runs; ++run) {
      Ints total{}, squares{};
      for (const int64_t end = lesser(width, (run + 1) * kLinesInRun * kLineInputs); at < end;
           at += kLanes) {
        const Vec x = scaled(at);
        const Ints whole = Ints(x + kRounder) - Ints(splat(kRounder));
        const uint64_t place = static_cast<uint64_t>(at) / kLineInputs;
        if (apart) store_bytes(own_signs + place, whole < 0);
        store_bytes(own + place, apart ? (whole < 0 ? -whole : whole) : whole);
        total += apart ? whole & (whole < 0) : whole;
        squares += x != 0.0f ? whole * whole - kLeastMeanSquare : Ints{};
      }
      excess += sum(squares);
      starts[r * runs + run] = (apart ? -1 : form == Signs::kOffset ? -128 : 0) * sum(total);
    }
    return excess >= 0;
  }
};

// Adds one vector of the integer sums of row r to its results.
ATTNFAST_INLINE void add_scaled(Ints sums, const Int8Rows& x, int64_t r, const float* scales,
                                Rows to) {
  float* results = to[x.results[r]];
  store(results, __builtin_convertvector(sums, Vec) * (load(scales) * x.scales[r]) + load(results));
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
