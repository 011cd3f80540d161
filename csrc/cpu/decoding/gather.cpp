// Rows that move as bytes: those of an embedding, of the beams' states, and of a search's trail.
#include "cpu/decoding/call.h"
#include "cpu/runtime.h"

namespace attnfast::cpu::decoding {

const int64_t* checked_picks(const Call& c, int64_t entries, Scratch& scratch) {
  int64_t* picks = scratch.take<int64_t>(c.rows);
  for (int64_t r = 0; r < c.rows; ++r) {
    picks[r] = c.picks.at<int64_t>(r / c.width)[r % c.width];
    if (picks[r] < 0 || picks[r] >= entries) throw std::out_of_range("a pick is outside its table");
  }
  return picks;
}

void gather(const Call& c) {
  Scratch scratch;
  const int64_t* picks = checked_picks(c, c.entries, scratch);
  const auto row_of = [&](const Operand& x, int64_t r) {
    return static_cast<char*>(x.data) + x.offset(r) * c.element_bytes;
  };
  const int64_t bytes = c.columns * c.element_bytes;
  const int64_t parts = lesser(c.rows, threads_for(c.rows * bytes / 16));
  for_each_task(parts, parts, [&](int64_t part) {
    for (int64_t r = c.rows * part / parts; r < c.rows * (part + 1) / parts; ++r) {
      std::memcpy(row_of(c.picked, r), row_of(c.table, picks[r]), bytes);
    }
  });
}

void record(const Call& c) {
  for (int64_t r = 0; r < c.entries; ++r) {
    std::memcpy(static_cast<char*>(c.trail.data) + c.trail.offset(c.repeat, r) * c.element_bytes,
                static_cast<char*>(c.table.data) + c.table.offset(r) * c.element_bytes,
                c.columns * c.element_bytes);
  }
}

}  // namespace attnfast::cpu::decoding
