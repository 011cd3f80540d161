// The tokens that each beam may take next. attnfast/decoding/constraints.py defines them.
#include <algorithm>

#include "cpu/decoding/call.h"

namespace attnfast::cpu::decoding {
namespace {

uint8_t& flag_of(const Call& c, int64_t r, int64_t token) {
  if (token < 0 || token >= c.outputs) throw std::out_of_range("a token is outside the vocabulary");
  return c.allowed.at<uint8_t>(r)[token];
}

// new_paths may be paths itself.
void extend_path(const Call& c, int64_t r) {
  if (c.step == 0) return;  // the start token is no part of an n-gram
  int64_t* path = c.new_paths.at<int64_t>(r);
  std::memmove(path, c.paths.at<int64_t>(r), c.step * sizeof *path);
  path[c.step - 1] = c.tokens.at<int64_t>(r / c.width)[r % c.width];
}

void forbid_repeats(const Call& c, int64_t r) {
  const int64_t *path = c.new_paths.at<int64_t>(r), known = c.ngram - 1;
  for (int64_t at = known; at < c.step; ++at) {
    if (std::equal(path + at - known, path + at, path + c.step - known))
      flag_of(c, r, path[at]) = 0;
  }
}

}  // namespace

void allow_tokens(const Call& c) {
  for (int64_t r = 0; r < c.rows; ++r) {
    if (c.paths) extend_path(c, r);
    const int64_t forced =
        c.step < c.prefix_length ? c.prefixes.at<int64_t>(r / c.width)[c.step] : -1;
    if (forced < 0 && c.permitted) {
      std::memcpy(c.allowed.at<uint8_t>(r), c.permitted.data, c.outputs);
    } else {
      std::memset(c.allowed.at<uint8_t>(r), forced < 0, c.outputs);
    }
    if (forced >= 0) {
      flag_of(c, r, forced) = 1;
    } else if (c.paths) {
      forbid_repeats(c, r);
    }
  }
}

}  // namespace attnfast::cpu::decoding
