// Between rows of tensors, of any dtype and length, and float rows of whole vectors.
#pragma once

#include "common/factored.h"
#include "cpu/dispatch.h"
#include "cpu/functions.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// Loops work on this many keys at a time.
constexpr int kTile = 4;

ATTNFAST_INLINE int64_t padded(int64_t count) { return round_up(count, kRowPadding); }

// Rows a multiple of 4 KB apart would compete for the same few cache lines.
ATTNFAST_INLINE int64_t row_stride(int64_t count) { return padded(count) + kRowPadding; }

// A run of elements in a tensor.
struct Row {
  char* data;
  DType dtype;

  ATTNFAST_INLINE Row operator+(int64_t count) const {
    return {data + count * size_of(dtype), dtype};
  }
};

ATTNFAST_INLINE Row row_of(const Operand& tensor, DType dtype, int64_t a, int64_t b = 0,
                           int64_t c = 0) {
  return Row{static_cast<char*>(tensor.data), dtype} + tensor.offset(a, b, c);
}

template <DType kType>
ATTNFAST_INLINE Vec read(const char* from) {
  if constexpr (kType == DType::kFloat32) {
    Vec x;
    memcpy(&x, from, sizeof x);
    return x;
  } else {
    Halves x;
    memcpy(&x, from, sizeof x);
    return kType == DType::kFloat16 ? from_float16(x) : from_bfloat16(x);
  }
}

// Fewer elements than a vector has, followed by zeros.
template <DType kType>
ATTNFAST_INLINE Vec read_part(const char* from, int64_t count) {
#ifdef ATTNFAST_MASKS_LANES
  const __m512i bytes = _mm512_maskz_loadu_epi8(first_bits(count * size_of(kType)), from);
  return read<kType>(reinterpret_cast<const char*>(&bytes));
#else
  char bytes[sizeof(Vec)] = {};
  memcpy(bytes, from, count * size_of(kType));
  return read<kType>(bytes);
#endif
}

// The first bytes of a vector of floats or of halves, but not all.
template <typename Vector>
ATTNFAST_INLINE void write_part(char* to, Vector x, int64_t bytes) {
#ifdef ATTNFAST_MASKS_LANES
  if constexpr (sizeof x == 64) {
    _mm512_mask_storeu_epi8(to, first_bits(bytes), __m512i(x));
  } else {
    _mm512_mask_storeu_epi8(to, first_bits(bytes), _mm512_castsi256_si512(__m256i(x)));
  }
#else
  memcpy(to, &x, bytes);
#endif
}

template <DType kType, typename Use>
ATTNFAST_INLINE void read_row_as(const char* from, int64_t count, const Use& use) {
  const int64_t size = size_of(kType);
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) use(at, read<kType>(from + at * size));
  if (at < count) {
    use(at, read_part<kType>(from + at * size, count - at));
    at += kLanes;
  }
  for (; at < padded(count); at += kLanes) use(at, Vec{});
}

// Calls use(position, vector) over the row, padded with zeros.
template <typename Use>
ATTNFAST_INLINE void read_row(Row row, int64_t count, const Use& use) {
  if (row.dtype == DType::kFloat32) return read_row_as<DType::kFloat32>(row.data, count, use);
  if (row.dtype == DType::kFloat16) return read_row_as<DType::kFloat16>(row.data, count, use);
  read_row_as<DType::kBFloat16>(row.data, count, use);
}

inline void load_row(Row row, int64_t count, float* to) {
  read_row(row, count, [=](int64_t at, Vec x) { store(to + at, x); });
}

// The row as padded floats: itself if it is that already, else a copy in `spare`.
ATTNFAST_INLINE const float* view_row(Row row, int64_t count, float* spare) {
  if (row.dtype == DType::kFloat32 && count == padded(count)) {
    return reinterpret_cast<const float*>(row.data);
  }
  load_row(row, count, spare);
  return spare;
}

template <typename Make>
ATTNFAST_INLINE void write_row_as(char* to, int64_t count, const Make& make) {
  constexpr int64_t size = sizeof(make(0)) / kLanes;
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    const auto x = make(at);
    memcpy(to + at * size, &x, sizeof x);
  }
  if (at < count) write_part(to + at * size, make(at), (count - at) * size);
}

// Fills the row from make(position), which gives whole vectors.
template <typename Make>
ATTNFAST_INLINE void write_row(Row row, int64_t count, const Make& make) {
  if (row.dtype == DType::kFloat32) {
    write_row_as(row.data, count, make);
  } else if (row.dtype == DType::kFloat16) {
    write_row_as(row.data, count, [&](int64_t at) { return to_float16(make(at)); });
  } else {
    write_row_as(row.data, count, [&](int64_t at) { return to_bfloat16(make(at)); });
  }
}

inline void store_row(const float* from, int64_t count, Row row) {
  write_row(row, count, [=](int64_t at) { return load(from + at); });
}

ATTNFAST_INLINE void clear_row(Row row, int64_t count) {
  memset(row.data, 0, count * size_of(row.dtype));
}

ATTNFAST_INLINE void clear(float* row, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes) store(row + at, Vec{});
}

ATTNFAST_INLINE void prefetch(Row row, int64_t count) {
  for (int64_t at = 0; at < count * size_of(row.dtype); at += 64) __builtin_prefetch(row.data + at);
}

// The rows of four keys.
struct Tile {
  const void* rows[kTile];
  DType dtype;

  ATTNFAST_INLINE Row operator[](int c) const {
    return {static_cast<char*>(const_cast<void*>(rows[c])), dtype};
  }

  template <DType kType>
  ATTNFAST_INLINE Vec read(int c, int64_t position) const {
    return ATTNFAST_ISA::read<kType>((*this)[c].data + position * size_of(kType));
  }

  template <DType kType>
  ATTNFAST_INLINE Vec read_part(int c, int64_t position, int64_t count) const {
    return ATTNFAST_ISA::read_part<kType>((*this)[c].data + position * size_of(kType), count);
  }

  // For the tile that a loop will read next. Fetching it a line at a time, in step with the current
  // one, keeps memory busy through the arithmetic and across the page ends where hardware stops.
  ATTNFAST_INLINE void fetch(int64_t position) const {
    for (int c = 0; c < kTile; ++c) __builtin_prefetch(((*this)[c] + position).data);
  }
};

ATTNFAST_INLINE Tile tile_of(const Operand& tensor, DType dtype, int64_t b, const int64_t* keys,
                             int64_t first) {
  Tile tile{{}, dtype};
  for (int c = 0; c < kTile; ++c) tile.rows[c] = (row_of(tensor, dtype, b, keys[c]) + first).data;
  return tile;
}

// Memory that a later loop will read, and do little else with. A loop that is bound by arithmetic
// brings it into L2 meanwhile, a line at each turn, so that neither waits for the other.
struct ReadAhead {
  const char *next = nullptr, *end = nullptr;

  ATTNFAST_INLINE void fetch_line() {
    if (next >= end) return;
    __builtin_prefetch(next, 0, 2);
    next += 64;
  }
};

// The values of the keys [first, last] of batch row b, as far as L2 holds them.
ATTNFAST_INLINE ReadAhead values_ahead(const Problem& p, int64_t b, int64_t first, int64_t last) {
  constexpr int64_t kMostBytes = 1 << 19;
  if (!p.value || p.value.stride[1] != p.value_width) return {};
  const char* start = row_of(p.value, p.dtype, b, first).data;
  return {start, start + lesser(kMostBytes, (last + 1 - first) * p.value_width * size_of(p.dtype))};
}

// In place of the next tile, for all but the first pass over the current one.
struct NothingAhead {
  ATTNFAST_INLINE void fetch(int64_t) const {}
};

// The largest Magnitude among the vectors that it has seen.
struct Largest {
  Ints lanes{};

  ATTNFAST_INLINE void add(Vec x) {
    const Ints size = Ints(x) & 0x7fffffff;
    lanes = size > lanes ? size : lanes;
  }
  ATTNFAST_INLINE Magnitude get() const { return largest_lane(lanes); }
};

ATTNFAST_INLINE Magnitude larger(Magnitude a, Magnitude b) { return a < b ? b : a; }

}  // namespace attnfast::cpu::ATTNFAST_ISA
