// Instructions that only some CPUs with AVX-512 have. They are in assembly, so that one build
// serves all of those CPUs, and the compiler never uses them on its own. `Features` says which may
// run.
#pragma once

#include "cpu/simd.h"

#if ATTNFAST_LANES == 16

namespace attnfast::cpu::ATTNFAST_ISA {

// An older assembler lacks the names, and then `find_builds` offers neither bfloat16 nor AMX.
#ifdef ATTNFAST_ASSEMBLES_AMX
#define ATTNFAST_RECENT(instruction) instruction
#else
#define ATTNFAST_RECENT(instruction) "ud2"
#endif

// Adds to each lane the dot product of its four unsigned bytes in w and its four signed ones in x.
ATTNFAST_INLINE Ints add_vnni_fours(Ints sums, Ints w, Ints x) {
#ifdef ATTNFAST_EMULATE_AVX512
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
#else
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
  return sums;
#endif
}

// Adds to each lane the dot product of its two bfloat16 in a and in b.
ATTNFAST_INLINE Vec add_bfloat16_pairs(Vec a, Vec b, Vec sums) {
#ifdef ATTNFAST_EMULATE_AVX512
  sums = fma(Vec(Bits(a) & 0xffff0000), Vec(Bits(b) & 0xffff0000), sums);
  return fma(Vec(Bits(a) << 16), Vec(Bits(b) << 16), sums);
#else
  asm(ATTNFAST_RECENT("vdpbf16ps %2, %1, %0") : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#endif
}

// AMX has eight tiles. Here each has 16 rows of 64 bytes.
namespace amx {

constexpr int64_t kRows = 16, kRowBytes = 64;

// The tiles are set up for as long as this lives. Released, they cost a context switch nothing.
struct Tiles {
  Tiles() {
    struct alignas(64) Configuration {
      uint8_t palette, start_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } configuration{};
    configuration.palette = 1;
    for (int tile = 0; tile < 8; ++tile) {
      configuration.row_bytes[tile] = kRowBytes, configuration.rows[tile] = kRows;
    }
    asm volatile(ATTNFAST_RECENT("ldtilecfg (%0)") : : "r"(&configuration) : "memory");
  }
  ~Tiles() { asm volatile(ATTNFAST_RECENT("tilerelease")); }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;
};

template <int kTo>
ATTNFAST_INLINE void zero() {
  asm volatile(ATTNFAST_RECENT("tilezero %%tmm%c0") : : "i"(kTo));
}

template <int kTo>
ATTNFAST_INLINE void load(const void* from, int64_t stride) {
  asm volatile(ATTNFAST_RECENT("tileloadd (%0,%1,1), %%tmm%c2")
               :
               : "r"(from), "r"(stride), "i"(kTo)
               : "memory");
}

template <int kFrom>
ATTNFAST_INLINE void store(void* to) {
  asm volatile(ATTNFAST_RECENT("tilestored %%tmm%c2, (%0,%1,1)")
               :
               : "r"(to), "r"(kRowBytes), "i"(kFrom)
               : "memory");
}

// sums[m][n] += left[m][k] . right[k][n] over k, where an entry is four int8, or two bfloat16.
template <int kSums, int kLeft, int kRight>
ATTNFAST_INLINE void add_int8() {
  asm volatile(ATTNFAST_RECENT("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0")
               :
               : "i"(kSums), "i"(kLeft), "i"(kRight));
}

template <int kSums, int kLeft, int kRight>
ATTNFAST_INLINE void add_bfloat16() {
  asm volatile(ATTNFAST_RECENT("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0")
               :
               : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace amx

#undef ATTNFAST_RECENT

}  // namespace attnfast::cpu::ATTNFAST_ISA

#endif
