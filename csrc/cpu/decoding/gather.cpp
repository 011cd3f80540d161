// Rows that move as bytes: those of an embedding, of the beams' states, and of their paths.
#include <algorithm>

#include "cpu/decoding/call.h"
#include "cpu/runtime.h"

namespace attnfast::cpu::decoding {

void gather(const Call& c) {
  Scratch scratch;
  // Each pick is read once, so that it cannot change between its check and its use.
  int64_t* picks = scratch.take<int64_t>(c.rows);
  for (int64_t r = 0; r < c.rows; ++r) {
    picks[r] = c.picks.at<int64_t>(r / c.width)[r % c.width];
    if (picks[r] < 0 || picks[r] >= c.entries)
      throw std::out_of_range("a pick is outside its table");
  }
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

// Extends each path by its token, and allows the tokens that repeat none of its n-grams.
// attnfast/decoding/repeats.py defines that.
void unrepeated(const Call& c) {
  const int64_t length = c.step, known = c.ngram - 1;
  for (int64_t r = 0; r < c.rows; ++r) {
    int64_t* path = c.new_paths.at<int64_t>(r);
    std::copy_n(c.paths.at<int64_t>(r), length, path);
    if (length > 0) path[length - 1] = c.tokens.at<int64_t>(r / c.width)[r % c.width];
    uint8_t* allowed = c.allowed.at<uint8_t>(r);
    if (c.permitted) {
      std::memcpy(allowed, c.permitted.data, c.outputs);
    } else {
      std::memset(allowed, 1, c.outputs);
    }
    for (int64_t at = known; at < length; ++at) {
      if (!std::equal(path + at - known, path + at, path + length - known)) continue;
      if (path[at] < 0 || path[at] >= c.outputs)
        throw std::out_of_range("a token is outside the vocabulary");
      allowed[path[at]] = 0;
    }
  }
}

}  // namespace attnfast::cpu::decoding
