// How a call is cut into tasks.
#pragma once

#include "cpu/rows.h"
#include "cpu/runtime.h"

namespace attnfast::cpu::ATTNFAST_ISA {

struct Range {
  int64_t begin, end;
  ATTNFAST_INLINE int64_t size() const { return end - begin; }
};

// Piece `part` of [0, count), cut evenly into `parts` at multiples of `unit`.
ATTNFAST_INLINE Range piece(int64_t count, int64_t unit, int64_t part, int64_t parts) {
  const int64_t units = ceil_div(count, unit);
  return {lesser(units * part / parts * unit, count),
          lesser(units * (part + 1) / parts * unit, count)};
}

ATTNFAST_INLINE int64_t threads_for_call(const Shape& s) {
  return threads_for(s.batch * s.queries * s.keys * (padded(s.width) + padded(s.value_width)));
}

// Into how many parts to cut each of a few tasks, so that no thread is left idle.
ATTNFAST_INLINE int64_t parts_to_balance(int64_t tasks, int64_t threads) {
  int64_t parts = 1;
  while (tasks * parts < 4 * threads && tasks * parts % threads != 0) ++parts;
  return parts;
}

struct Block {
  int64_t b;
  Range queries;
};

template <typename Work>
ATTNFAST_INLINE void for_each_query(Block block, const Work& work) {
  for (int64_t i = block.queries.begin; i < block.queries.end; ++i)
    work(Block{block.b, {i, i + 1}});
}

// The queries are cut into equal groups, and each has a score vector. This gives one group its own.
ATTNFAST_INLINE Problem with_vector_of(int64_t group, const Problem& p) {
  Problem own = p;
  own.score_vector = {p.group_vectors.at<float>(0, group), {p.group_vectors.stride[0]}};
  return own;
}

// A block is some queries of one batch row. Where blocks are few, threads share each in parts.
struct Blocks {
  int64_t queries, per_row, count, threads, parts;

  // floats_per_query: what a task reads again for every tile of keys; it should stay in L2.
  Blocks(const Shape& s, int64_t floats_per_query) : queries(s.queries) {
    const int64_t most = greater(8, lesser(128, (1 << 17) / greater(floats_per_query, 1)));
    per_row = ceil_div(queries, most);
    count = s.batch * per_row;
    threads = threads_for_call(s);
    parts = parts_to_balance(count, threads);
  }

  int64_t most_queries() const { return ceil_div(queries, per_row); }
  Block operator[](int64_t at) const {
    return {at / per_row, piece(queries, 1, at % per_row, per_row)};
  }
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
