// Rows times an int8 weight. Each row of either is scaled so that its largest magnitude is 127.
//
// A lane belongs to one output, and takes four inputs at a time. The sums are exact, so every
// instruction set gives the same ones, and nothing saturates: no input is -128, which keeps two
// products within 16 bits, and a sum goes to floats before it could leave 32.
#pragma once

#include "cpu/decoding/call.h"
#include "cpu/decoding/float_tiles.h"

namespace attnfast::cpu::ATTNFAST_ISA {

using decoding::kLineBytes;
using decoding::kLineInputs;
using decoding::kLineOutputs;

// The lines that one integer sum takes: 2^16 * 127 * 255 < 2^31.
constexpr int64_t kLinesInRun = (1 << 16) / kLineInputs;

// add_fours adds to each lane the dot product of its four bytes in w and in x.
#if ATTNFAST_LANES == 16

// The instruction takes one side unsigned. So 128 is added to each weight, and the sums start at
// -128 times the sum of the inputs.
constexpr int kInt8Rows = 6, kInt8Lines = 4, kWeightOffset = 128;
ATTNFAST_INLINE Ints add_fours(Ints sums, Ints w, Ints x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
}

#elif ATTNFAST_LANES == 8

// This one takes one side unsigned too, but 255 * 127 twice would saturate. So x holds the inputs'
// magnitudes, and the weight of a negative input has had its bits flipped, which makes it -w - 1.
// The sums start at what that loses. Negating would take the multipliers' turn, and flipping does
// not.
constexpr int kInt8Rows = 5, kInt8Lines = 1, kWeightOffset = 0;
ATTNFAST_INLINE Ints add_fours(Ints sums, Ints w, Ints x) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(x), __m256i(w));
  return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

#elif defined(__aarch64__)

constexpr int kInt8Rows = 5, kInt8Lines = 1, kWeightOffset = 0;
ATTNFAST_INLINE Ints add_fours(Ints sums, Ints w, Ints x) {
  const int8x16_t a = int8x16_t(w), b = int8x16_t(x);
#ifdef __ARM_FEATURE_DOTPROD
  return vdotq_s32(sums, a, b);
#else
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
  return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(a, b)));
#endif
}

#else

constexpr int kInt8Rows = 2, kInt8Lines = 1, kWeightOffset = 0;
ATTNFAST_INLINE Ints add_fours(Ints sums, Ints w, Ints x) {
  const auto odd = [](Ints bytes) { return _mm_srai_epi16(__m128i(bytes), 8); };
  const auto even = [&](Ints bytes) { return odd(Ints(_mm_slli_epi16(__m128i(bytes), 8))); };
  return sums + Ints(_mm_madd_epi16(even(w), even(x))) + Ints(_mm_madd_epi16(odd(w), odd(x)));
}

#endif

constexpr bool kSignsApart = kLanes == 8;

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

// Rows of inputs as int8, four to a number.
struct Int8Rows {
  int32_t* fours;
  int32_t* signs;   // if they are apart: all bits of a byte where its input is negative
  int32_t* starts;  // what the sums of each run of a row start at
  float* scales;
  int64_t lines, runs, stride;

  Int8Rows() = default;
  Int8Rows(int64_t rows, int64_t count, Scratch& scratch)
      : lines(ceil_div(count, kLineInputs)),
        runs(ceil_div(lines, kLinesInRun)),
        stride(row_stride(lines)) {
    fours = scratch.take<int32_t>(rows * (2 * stride + runs));
    signs = fours + rows * stride;
    starts = signs + rows * stride;
    scales = scratch.take<float>(rows);
  }

  // A row with NaN or an infinity becomes zeros with a scale of NaN, so all its results are NaN.
  void set(int64_t r, const float* from, int64_t count) const {
    Largest largest;
    for (int64_t at = 0; at < count; at += kLanes) largest.add(load(from + at));
    const float size = bit_cast<float>(largest.get());
    const bool finite = largest.get() < magnitude_of(__builtin_inff());
    scales[r] = finite ? size / 127 : __builtin_nanf("");
    const Vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
    for (int64_t run = 0, at = 0; run < runs; ++run) {
      Ints total{};
      for (; at < lesser(count, (run + 1) * kLinesInRun * kLineInputs); at += kLanes) {
        const Vec x = finite && size > 0 ? load(from + at) / size * 127.0f : Vec{};
        const Ints whole = Ints(x + rounder) - Ints(rounder);
        const int64_t place = r * stride + at / kLineInputs;
        if constexpr (kSignsApart) store_bytes(signs + place, whole < 0);
        store_bytes(fours + place, kSignsApart ? (whole < 0 ? -whole : whole) : whole);
        total += kSignsApart ? whole & (whole < 0) : whole;
      }
      const int32_t factor = kSignsApart ? -1 : -kWeightOffset;
      starts[r * runs + run] =
          factor * static_cast<int32_t>(sum(__builtin_convertvector(total, Vec)));
    }
  }
};

// to (kRows, the outputs of kInt8Lines lines) += the product over one run of the inputs.
template <int kRows>
ATTNFAST_INLINE void add_int8_tile(Rows to, const Int8Rows& x, int64_t first, int64_t run,
                                   const char* const (&lines)[kInt8Lines], const float* scales) {
  constexpr int kInLine = kLineOutputs / kLanes, kVectors = kInt8Lines * kInLine;
  Ints sums[kRows][kVectors];
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Ints{} + x.starts[(first + r) * x.runs + run];
  }
  const int32_t *fours = x.fours + first * x.stride, *signs = x.signs + first * x.stride;
  const int64_t stride = x.stride, end = lesser(x.lines, (run + 1) * kLinesInRun);
  for (int64_t at = run * kLinesInRun; at < end; ++at) {
    Ints w[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const char* line = lines[v / kInLine] + at * kLineBytes;
      if (v % kInLine == 0) __builtin_prefetch(line + 16 * kLineBytes);
      memcpy(&w[v], line + v % kInLine * sizeof(Ints), sizeof(Ints));
      w[v] = Ints(Bits(w[v]) ^ kWeightOffset * 0x01010101u);
    }
    for (int r = 0; r < kRows; ++r) {
      const Ints four = Ints{} + fours[r * stride + at];
      const Ints flip = Ints{} + (kSignsApart ? signs[r * stride + at] : 0);
      for (int v = 0; v < kVectors; ++v) sums[r][v] = add_fours(sums[r][v], w[v] ^ flip, four);
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = load(scales + v * kLanes) * x.scales[first + r];
      float* cell = to[r] + v * kLanes;
      store(cell, __builtin_convertvector(sums[r][v], Vec) * scale + load(cell));
    }
  }
}

// to += x[rows] @ weight.T, for the outputs of these lines. `to` and `scales` start with the first
// of those, and have room for a whole last tile.
inline void add_int8_product(Rows to, const Int8Rows& x, Range rows, const Operand& weight,
                             Range lines, const float* scales) {
  for (int64_t line = lines.begin; line < lines.end; line += kInt8Lines) {
    const char* tile[kInt8Lines];
    for (int c = 0; c < kInt8Lines; ++c) tile[c] = weight.at<char>(lesser(line + c, lines.end - 1));
    const int64_t column = (line - lines.begin) * kLineOutputs;
    for (int64_t run = 0; run < x.runs; ++run) {
      for_each_row_tile<kInt8Rows>(rows.size(), [&](int64_t r, auto size) {
        add_int8_tile<size>(to.from(r, column), x, rows.begin + r, run, tile, scales + column);
      });
    }
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
