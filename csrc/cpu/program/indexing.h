// Reads and writes at the places that a tensor of indices names. An index chooses along the first
// dimension of the indexed operand. It is checked as it is read, since a write may have changed it.
#pragma once

#include "cpu/program/runs.h"

namespace attnfast::cpu::ATTNFAST_ISA {

ATTNFAST_INLINE uint64_t index_at(const char* from) {
  uint64_t index;  // a negative one is then too large
  memcpy(&index, from, sizeof index);
  return index;
}

// use(choice, element) for each element of a run of `plain`, and the element of `choices` that its
// index names. Returns whether all indices were in range.
template <typename Use>
ATTNFAST_INLINE bool for_each_choice(const Strided& choices, const Strided& indices,
                                     const Strided& plain, int64_t row, Range run, const Use& use) {
  const uint64_t count = choices.sizes[0];
  const int64_t apart = choices.strides[0] * choices.bytes, choice_step = choices.step();
  const int64_t index_step = indices.step(), plain_step = plain.step();
  char *first = choices.at(row), *element = plain.at(row);
  const char* index = indices.at(row);
  for (int64_t at = run.begin; at < run.end; ++at) {
    const uint64_t chosen = index_at(index + at * index_step);
    if (chosen >= count) return false;
    use(first + chosen * apart + at * choice_step, element + at * plain_step);
  }
  return true;
}

inline bool gather_run(const program::Call& c, int64_t row, Range run) {
  const Strided& source = c.first;
  if (c.second.strides[3] == 0) {  // one index serves the whole run, as in index_select
    const uint64_t chosen = index_at(c.second.at(row));
    if (chosen >= static_cast<uint64_t>(source.sizes[0])) return false;
    move_elements(source.at(row, run.begin) + chosen * source.strides[0] * source.bytes,
                  source.step(), c.output.at(row, run.begin), c.output.step(), run.size(),
                  source.bytes);
    return true;
  }
  bool is_in_range;
  with_element_size(source.bytes, [&](auto size) {
    const auto move = [=](const char* from, char* to) { memmove(to, from, size); };
    is_in_range = for_each_choice(source, c.second, c.output, row, run, move);
  });
  return is_in_range;
}

inline void gather(const program::Call& c) {
  bool met_bad_index = false;
  share_runs(c.output, [&](int64_t row, Range run) {
    if (!gather_run(c, row, run)) __atomic_store_n(&met_bad_index, true, __ATOMIC_RELAXED);
  });
  if (met_bad_index) program::refuse_index();
}

template <typename Number>
ATTNFAST_INLINE void add_element(char* to, const char* from) {
  Number total, term;
  memcpy(&total, to, sizeof total), memcpy(&term, from, sizeof term);
  total += term;
  memcpy(to, &total, sizeof total);
}

// On one thread and in order, since indices may repeat.
inline void scatter(const program::Call& c) {
  const auto each = [&](const auto& write) {
    for (int64_t row = 0; row < c.first.rows(); ++row) {
      const Range run{0, c.first.columns()};
      if (!for_each_choice(c.output, c.second, c.first, row, run, write)) program::refuse_index();
    }
  };
  if (c.function == Function::scatter) {
    with_element_size(c.first.bytes, [&](auto size) {
      each([=](char* to, const char* from) { memmove(to, from, size); });
    });
  } else if (c.first.type == Type::kFloat) {
    each([](char* to, const char* from) { add_element<float>(to, from); });
  } else if (c.first.type == Type::kInt64) {
    each([](char* to, const char* from) { add_element<Wrapping>(to, from); });
  } else {
    each([](char* to, const char* from) { *to = *to || *from; });
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
