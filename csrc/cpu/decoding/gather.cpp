// Rows that move as bytes: those of an embedding, and of the beams' states.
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

namespace {

// For a state that its step edits in place. A row that stays is not touched, and a row that is both
// picked and overwritten is set aside first. Blocks of columns keep what is set aside in cache.
void reorder_in_place(const Call& c, const int64_t* picks, Scratch& scratch) {
  if (c.rows != c.entries) throw std::invalid_argument("a gather in place needs a pick a row");
  int64_t* slots = scratch.take<int64_t>(c.rows);  // of the rows that are set aside, or -1
  std::memset(slots, -1, c.rows * sizeof(int64_t));
  int64_t moved = 0, aside = 0;
  for (int64_t r = 0; r < c.rows; ++r) {
    moved += picks[r] != r;
    if (picks[picks[r]] != picks[r] && slots[picks[r]] < 0) slots[picks[r]] = aside++;
  }
  if (moved == 0) return;
  constexpr int64_t kBlock = 8192;
  const int64_t bytes = c.columns * c.element_bytes, blocks = ceil_div(bytes, kBlock);
  for_each_task(blocks, lesser(blocks, threads_for(moved * bytes / 16)), [&](int64_t block) {
    const int64_t start = block * kBlock, count = lesser(kBlock, bytes - start);
    const auto part_of = [&](int64_t r) {
      return static_cast<char*>(c.table.data) + c.table.offset(r) * c.element_bytes + start;
    };
    Scratch own;
    char* saved = own.take<char>((aside + 1) * count);
    for (int64_t r = 0; r < c.rows; ++r) {
      if (slots[r] >= 0) std::memcpy(saved + slots[r] * count, part_of(r), count);
    }
    for (int64_t r = 0; r < c.rows; ++r) {
      if (picks[r] == r) continue;
      const int64_t slot = slots[picks[r]];
      std::memcpy(part_of(r), slot < 0 ? part_of(picks[r]) : saved + slot * count, count);
    }
  });
}

}  // namespace

void gather(const Call& c) {
  Scratch scratch;
  const int64_t* picks = checked_picks(c, c.entries, scratch);
  const auto row_of = [&](const Operand& x, int64_t r) {
    return static_cast<char*>(x.data) + x.offset(r) * c.element_bytes;
  };
  const int64_t bytes = c.columns * c.element_bytes;
  if (c.table.data == c.picked.data) return reorder_in_place(c, picks, scratch);
  const int64_t parts = lesser(c.rows, threads_for(c.rows * bytes / 16));
  for_each_task(parts, parts, [&](int64_t part) {
    for (int64_t r = c.rows * part / parts; r < c.rows * (part + 1) / parts; ++r) {
      std::memcpy(row_of(c.picked, r), row_of(c.table, picks[r]), bytes);
    }
  });
}

}  // namespace attnfast::cpu::decoding
