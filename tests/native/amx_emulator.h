// AMX for a CPU that lacks it. The kernels run as they are compiled: each tile instruction traps,
// and is carried out here from its encoding, as Intel's instruction set reference defines it.
#pragma once

#ifdef ATTNFAST_EMULATE_AMX

#include <cpuid.h>
#include <signal.h>
#include <ucontext.h>

#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace attnfast::testing::amx {

inline std::atomic<int64_t> products{0};
// Such a CPU runs the configuring instructions itself, even where Linux withholds the tiles.
inline bool has_hardware = false;

struct State {
  bool is_configured;
  uint8_t tiles[8][16][64];
};
inline thread_local State state;

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "AMX needs %s\n", what);
  std::abort();
}

inline void configure(const uint8_t* given) {
  uint8_t whole_tiles[64] = {1};
  for (int tile = 0; tile < 8; ++tile) whole_tiles[16 + 2 * tile] = 64, whole_tiles[48 + tile] = 16;
  require(std::memcmp(given, whole_tiles, 64) == 0, "palette 1, and here eight whole tiles");
  state = {true, {}};
}

inline float from_bfloat16(const uint8_t* from) {
  const uint32_t bits = uint32_t{from[0]} << 16 | uint32_t{from[1]} << 24;
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return std::fpclassify(x) == FP_SUBNORMAL ? 0 : x;
}

// add(the four bytes of a sum, of the left operand, of the right one)
template <typename Add>
void multiply(int sums, int left, int right, const Add& add) {
  require(sums != left && sums != right && left != right && right < 8, "three different tiles");
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 16; ++n) {
        add(state.tiles[sums][m] + 4 * n, state.tiles[left][m] + 4 * k,
            state.tiles[right][k] + 4 * n);
      }
    }
  }
  ++products;
}

inline void add_int8(uint8_t* sum, const uint8_t* a, const uint8_t* b) {
  uint32_t total;
  std::memcpy(&total, sum, 4);
  for (int at = 0; at < 4; ++at) total += int8_t(a[at]) * int8_t(b[at]);
  std::memcpy(sum, &total, 4);
}

inline void add_bfloat16(uint8_t* sum, const uint8_t* a, const uint8_t* b) {
  float total;
  std::memcpy(&total, sum, 4);
  for (int at = 0; at < 4; at += 2) total += from_bfloat16(a + at) * from_bfloat16(b + at);
  std::memcpy(sum, &total, 4);
}

struct Address {
  uint8_t* base;
  int64_t stride;  // the scaled index
  int length;      // of the instruction
};

inline Address address_in(const uint8_t* code, const greg_t* registers) {
  constexpr int kByNumber[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                               REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                               REG_R12, REG_R13, REG_R14, REG_R15};
  const int mode = code[4] >> 6;
  int base = code[4] & 7, length = 5;
  int64_t stride = 0;
  if (base == 4) {
    const int sib = code[length++], index = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
    base = sib & 7, stride = index == 4 ? 0 : registers[kByNumber[index]] * (1 << (sib >> 6));
  }
  require(mode == 1 ? code[length++] == 0 : mode == 0 && base != 5, "here a plain base register");
  return {reinterpret_cast<uint8_t*>(registers[kByNumber[base | (~code[1] >> 2 & 8)]]), stride,
          length};
}

inline void emulate(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  require(code[0] == 0xc4 && (code[1] & 0x1f) == 2, "an instruction of its own to trap");
  // The prefix (none, 66, F3 or F2), the opcode, and whether it reaches memory.
  const bool in_memory = code[4] >> 6 != 3;
  const int kind = (code[2] & 3) << 12 | code[3] << 4 | in_memory;
  const int tile = code[4] >> 3 & 7, left = code[4] & 7, right = ~code[2] >> 3 & 15;
  const Address address = in_memory ? address_in(code, registers) : Address{nullptr, 0, 5};
  registers[REG_RIP] += address.length;
  if (kind == 0x0491) return configure(address.base);
  require(state.is_configured || has_hardware, "its tiles configured");
  switch (kind) {
    case 0x0490:  // tilerelease
      state.is_configured = false;
      return;
    case 0x3490:  // tilezero
      std::memset(state.tiles[tile], 0, sizeof state.tiles[tile]);
      return;
    case 0x34b1:  // tileloadd
    case 0x24b1:  // tilestored
      for (int r = 0; r < 16; ++r) {
        uint8_t *own = state.tiles[tile][r], *memory = address.base + r * address.stride;
        kind == 0x34b1 ? std::memcpy(own, memory, 64) : std::memcpy(memory, own, 64);
      }
      return;
    case 0x35e0:  // tdpbssd
      return multiply(tile, left, right, add_int8);
    case 0x25c0:  // tdpbf16ps
      return multiply(tile, left, right, add_bfloat16);
  }
  require(false, "an instruction that is emulated");
}

inline const bool is_installed = [] {
  unsigned a, b, c, d;
  has_hardware = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 24 & 1);
  struct sigaction action{};
  action.sa_sigaction = emulate, action.sa_flags = SA_SIGINFO;
  return sigaction(SIGILL, &action, nullptr) == 0;
}();

// How many products of tiles have been emulated. It is -1 where the CPU may have done them.
inline int64_t count_products() { return has_hardware ? -1 : products.load(); }

}  // namespace attnfast::testing::amx

#endif
