// Between a run of elements in a strided tensor, and numbers that lie side by side.
#pragma once

#include <type_traits>

#include "cpu/partition.h"
#include "cpu/program/strided.h"

namespace attnfast::cpu::ATTNFAST_ISA {

using program::Function;
using program::Strided;
using program::Type;

using Wrapping = uint64_t;  // as torch's integers do in practice

constexpr int64_t kRun = 512;

// Calls use(a constant that is `bytes`), so that moving one element takes no call of libc.
template <typename Use>
ATTNFAST_INLINE void with_element_size(int64_t bytes, const Use& use) {
  if (bytes == 4) return use(std::integral_constant<int64_t, 4>{});
  if (bytes == 8) return use(std::integral_constant<int64_t, 8>{});
  if (bytes == 2) return use(std::integral_constant<int64_t, 2>{});
  if (bytes == 1) return use(std::integral_constant<int64_t, 1>{});
  use(bytes);
}

// The steps are in bytes. The two sides may overlap, in a damaged program.
inline void move_elements(const char* from, int64_t from_step, char* to, int64_t to_step,
                          int64_t count, int64_t bytes) {
  if (from_step == bytes && to_step == bytes) {
    memmove(to, from, count * bytes);
    return;
  }
  with_element_size(bytes, [&](auto size) {
    for (int64_t at = 0; at < count; ++at) memmove(to + at * to_step, from + at * from_step, size);
  });
}

// With a constant step, the compiler makes the loop one of vectors.
template <typename Stored, typename Number>
ATTNFAST_INLINE void read_as(const char* from, int64_t stride, int64_t count, Number* to) {
  const auto read_by = [=](int64_t step) __attribute__((always_inline)) {
    for (int64_t at = 0; at < count; ++at) {
      Stored x;
      memcpy(&x, from + at * step, sizeof x);
      to[at] = static_cast<Number>(x);
    }
  };
  constexpr int64_t kBytes = sizeof(Stored);
  stride == 0 ? read_by(0) : stride == 1 ? read_by(kBytes) : read_by(stride * kBytes);
}

// Fills `to` with the run, and then with zeros up to a whole vector.
template <typename Number>
inline void read_run(const Strided& x, int64_t row, Range run, Number* to) {
  const char* from = x.at(row, run.begin);
  const int64_t count = run.size();
  if (x.type == Type::kFloat && sizeof(Number) == sizeof(float) && x.strides[3] == 1) {
    memcpy(to, from, count * sizeof(float));
  } else if (x.type == Type::kFloat) {
    read_as<float>(from, x.strides[3], count, to);
  } else if (x.type == Type::kInt64) {
    read_as<int64_t>(from, x.strides[3], count, to);
  } else {
    read_as<uint8_t>(from, x.strides[3], count, to);
  }
  for (int64_t at = count; at % kLanes; ++at) to[at] = 0;
}

template <typename Number>
inline void write_run(const Number* from, const Strided& x, int64_t row, Range run) {
  char* to = x.at(row, run.begin);
  const int64_t count = run.size(), step = x.step();
  if (x.type == Type::kBool && step == 1) {
    for (int64_t at = 0; at < count; ++at) to[at] = from[at] != 0;
  } else if (x.type == Type::kBool) {
    for (int64_t at = 0; at < count; ++at) to[at * step] = from[at] != 0;
  } else if (x.strides[3] == 1) {
    memcpy(to, from, count * sizeof(Number));
  } else {
    for (int64_t at = 0; at < count; ++at) memcpy(to + at * step, from + at, sizeof(Number));
  }
}

// A run of floats in whole vectors: where it lies if it is that already, else a copy in `spare`.
ATTNFAST_INLINE const float* view_run(const Strided& x, int64_t row, Range run, float* spare) {
  if (x.strides[3] == 1 && run.size() % kLanes == 0) {
    return reinterpret_cast<const float*>(x.at(row, run.begin));
  }
  read_run(x, row, run, spare);
  return spare;
}

// Fills a run of floats from make(position), which gives whole vectors.
template <typename Make>
ATTNFAST_INLINE void make_run(const Strided& x, int64_t row, Range run, float* spare,
                              const Make& make) {
  if (x.strides[3] == 1) return write_row_as(x.at(row, run.begin), run.size(), make);
  for (int64_t at = 0; at < run.size(); at += kLanes) store(spare + at, make(at));
  write_run(spare, x, row, run);
}

// work(item) for each of `count` items, which together have this many elements.
template <typename Work>
ATTNFAST_INLINE void share_items(int64_t count, int64_t elements, const Work& work) {
  const int64_t parts = lesser(count, threads_for(elements));
  for_each_task(parts, parts, [&](int64_t part) {
    const Range own = piece(count, 1, part, parts);
    for (int64_t item = own.begin; item < own.end; ++item) work(item);
  });
}

// work(row, spare) for each of `count` rows, where `spare` has room for this many numbers.
template <typename Number, typename Work>
ATTNFAST_INLINE void share_rows(int64_t count, int64_t elements, int64_t room, const Work& work) {
  const int64_t parts = lesser(count, threads_for(elements));
  for_each_task(parts, parts, [&](int64_t part) {
    Scratch scratch;
    Number* spare = scratch.take<Number>(room);
    const Range own = piece(count, 1, part, parts);
    for (int64_t row = own.begin; row < own.end; ++row) work(row, spare);
  });
}

// work(row, run) for each run of up to kRun elements of a tensor with this shape.
template <typename Work>
ATTNFAST_INLINE void share_runs(const Strided& shape, const Work& work) {
  const int64_t rows = shape.rows(), columns = shape.columns(), runs = ceil_div(columns, kRun);
  share_items(rows * runs, rows * columns, [&](int64_t item) {
    const int64_t first = item % runs * kRun;
    work(item / runs, Range{first, lesser(first + kRun, columns)});
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
