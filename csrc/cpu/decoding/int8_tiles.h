// Rows times an int8 weight, on vectors.
//
// A lane belongs to one output, and takes four inputs at a time. The sums are exact, so every
// instruction set gives the same ones, and nothing saturates: no input is -128, which keeps two
// products within 16 bits, and a sum goes to floats before it could leave 32.
#pragma once

#include "cpu/decoding/float_tiles.h"
#include "cpu/decoding/int8_rows.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// kSigns is the form that every CPU of this build has. In it, add_fours adds to each lane the dot
// product of its four bytes in w and in x.
#if ATTNFAST_LANES == 16

constexpr int kInt8Rows = 5, kInt8Lines = 4;
constexpr Signs kSigns = Signs::kApart;
ATTNFAST_INLINE Ints add_fours(Ints sums, Ints w, Ints x) {
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(x), __m512i(w));
  return sums + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

#elif ATTNFAST_LANES == 8

constexpr int kInt8Rows = 5, kInt8Lines = 1;
constexpr Signs kSigns = Signs::kApart;
ATTNFAST_INLINE Ints add_fours(Ints sums, Ints w, Ints x) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(x), __m256i(w));
  return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

#elif defined(__aarch64__)

constexpr int kInt8Rows = 5, kInt8Lines = 1;
constexpr Signs kSigns = Signs::kBoth;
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

constexpr int kInt8Rows = 2, kInt8Lines = 1;
constexpr Signs kSigns = Signs::kBoth;
ATTNFAST_INLINE Ints add_fours(Ints sums, Ints w, Ints x) {
  const auto odd = [](Ints bytes) { return _mm_srai_epi16(__m128i(bytes), 8); };
  const auto even = [&](Ints bytes) { return odd(Ints(_mm_slli_epi16(__m128i(bytes), 8))); };
  return sums + Ints(_mm_madd_epi16(even(w), even(x))) + Ints(_mm_madd_epi16(odd(w), odd(x)));
}

#endif

template <Signs kForm>
ATTNFAST_INLINE Ints add_fours_as(Ints sums, Ints w, Ints x) {
#if ATTNFAST_LANES == 16
  if constexpr (kForm == Signs::kOffset) return add_vnni_fours(sums, w, x);
#endif
  return add_fours(sums, w, x);
}

// to (any rows, the outputs of kInt8Lines lines) += the product of kRows rows over one run.
template <Signs kForm, int kRows>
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
      if (kForm == Signs::kOffset) w[v] = Ints(Bits(w[v]) ^ 0x80808080u);
    }
    for (int r = 0; r < kRows; ++r) {
      const Ints four = Ints{} + fours[r * stride + at];
      const Ints flip = Ints{} + (kForm == Signs::kApart ? signs[r * stride + at] : 0);
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = add_fours_as<kForm>(sums[r][v], w[v] ^ flip, four);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      add_scaled(sums[r][v], x, first + r, scales + v * kLanes, to.from(0, v * kLanes));
    }
  }
}

// to += x @ weight.T, for the outputs of these lines. `to` and `scales` start with the first of
// those, and have room for a whole last tile.
template <Signs kForm>
inline void add_int8_product(Rows to, const Int8Rows& x, const Operand& weight, Range lines,
                             const float* scales) {
  constexpr int kRows = kInt8Rows + (kForm == Signs::kOffset);  // it needs fewer spare registers
  for (int64_t line = lines.begin; line < lines.end; line += kInt8Lines) {
    const char* tile[kInt8Lines];
    for (int c = 0; c < kInt8Lines; ++c) tile[c] = weight.at<char>(lesser(line + c, lines.end - 1));
    const int64_t column = (line - lines.begin) * kLineOutputs;
    for (int64_t run = 0; run < x.runs; ++run) {
      for_each_row_tile<kRows>(x.count, [&](int64_t r, auto size) {
        add_int8_tile<kForm, size>(to.from(0, column), x, r, run, tile, scales + column);
      });
    }
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
