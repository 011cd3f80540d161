// Rows of an int8 weight as floats, for an embedding that is tied to it.
#pragma once

#include "cpu/decoding/int8_rows.h"
#include "cpu/partition.h"

namespace attnfast::cpu::ATTNFAST_ISA {

inline void int8_lookup(const decoding::Call& c, const int64_t* picks) {
  const int64_t parts = lesser(c.rows, threads_for(c.rows * c.inputs));
  for_each_task(parts, parts, [&](int64_t part) {
    Scratch scratch;
    const Rows rows = take_zeros(2, c.inputs, scratch);
    float *const whole = rows[0], *const balance = rows[1];
    load_row(row_of(c.balance, DType::kFloat32, 0), c.inputs, balance);
    const Range own = piece(c.rows, 1, part, parts);
    for (int64_t r = own.begin; r < own.end; ++r) {
      const int8_t* from =
          c.weight_int8.at<int8_t>(picks[r] / kLineOutputs) + picks[r] % kLineOutputs * kLineInputs;
      for (int64_t line = 0; line < c.input_lines; ++line, from += kLineBytes) {
        for (int at = 0; at < kLineInputs; ++at) whole[line * kLineInputs + at] = from[at];
      }
      const float scale = *c.scales.at<float>(picks[r]);
      write_row(row_of(c.embedded, c.dtype, r), c.inputs,
                [=](int64_t at) { return load(whole + at) * scale * load(balance + at); });
    }
  });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
