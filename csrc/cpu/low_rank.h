// The key term features @ projection^T, which exists for a few keys at a time only.
#pragma once

#include "cpu/small_product.h"

namespace attnfast::cpu::ATTNFAST_ISA {

inline void transpose(Rows from, int64_t rows, int64_t columns, Rows to) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) to[c][r] = from[r][c];
  }
}

// (H, F), as floats.
inline Rows load_projection(const Problem& p, Scratch& scratch) {
  const Rows rows = take_rows(p.width, p.features, scratch);
  for (int64_t h = 0; h < p.width; ++h) {
    load_row(row_of(p.key_projection, p.dtype, h), p.features, rows[h]);
  }
  return rows;
}

// Makes the workspace the transposed projection, (F, H), whose rows run along the vector lanes. It
// is made anew for each call: that costs as much as one key does, and it can never be stale.
inline void pack_projection(Problem& p, Rows projection, Scratch& scratch) {
  const Rows packed = take_zeros(p.features, p.width, scratch);
  transpose(projection, p.width, p.features, packed);
  p.workspace = {packed.data, {packed.stride}};
}

ATTNFAST_INLINE Rows packed_projection(const Problem& p) {
  return {p.workspace.at<float>(0), p.workspace.stride[0]};
}

// Fills `sums` with these keys plus their term for query i, and `features` with their features.
inline void load_keys_with_term(const Problem& p, int64_t b, int64_t i, const int64_t* keys,
                                int64_t count, Rows features, Rows sums, ReadAhead& ahead) {
  for (int64_t c = 0; c < count; ++c) {
    load_row(row_of(p.key_features, p.dtype, b, i, keys[c]), p.features, features[c]);
    load_row(row_of(p.key, p.dtype, b, keys[c]), p.width, sums[c]);
  }
  ahead = add_product(sums, numbers_of(features), packed_projection(p), count, p.features,
                      padded(p.width), ahead);
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
