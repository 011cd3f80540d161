// `top_tokens` at a temperature: a row's first places get tokens drawn at random, ends among them.
// attnfast/decoding/sampling.py defines the draws. Nothing is sorted here: a cut is found by
// bisection, and a draw walks the tokens in their own order.
#pragma once

#include "cpu/decoding/top_tokens.h"

namespace attnfast::cpu::ATTNFAST_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr int64_t kGroup = 4 * kLanes;  // the loops here take this many tokens at a time

// SplitMix64 of Steele, Lea and Flood (2014), at this place in the stream of a seed.
inline double uniform(int64_t seed, int64_t place) {
  uint64_t x = static_cast<uint64_t>(seed) + static_cast<uint64_t>(place + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return static_cast<double>(x >> 11) * 0x1p-53;
}

struct Share {
  double weight;
  int64_t count;
};

// Tokens, each with its gap, which is how far its logit is below the best, and its weight. Their
// count is a multiple of kGroup, and the padding has an infinite gap and no weight.
struct Weighted {
  float *gaps, *weights;
  int64_t* sources;  // once it is a selection, where each came from
  int64_t count;

  Weighted(int64_t tokens, Scratch& scratch) {
    const int64_t room = round_up(tokens, kGroup);
    gaps = scratch.take<float>(room), weights = scratch.take<float>(room);
    sources = scratch.take<int64_t>(room);
    resize(tokens);
  }

  void resize(int64_t tokens) {
    count = round_up(tokens, kGroup);
    for (int64_t at = tokens; at < count; ++at) gaps[at] = kInfinity, weights[at] = 0;
  }

  // Of the tokens whose gap is at most this. Short sums lose no small weight.
  Share within(float gap) const {
    Share share{};
    Ints counts{};
    for_each_block({0, count}, [&](Range some) {
      Vec sums[4] = {};
      for (int64_t at = some.begin; at < some.end; at += kGroup) {
        for (int c = 0; c < 4; ++c) {
          const Ints is_within = load(gaps + at + c * kLanes) <= gap;
          sums[c] += Vec(Ints(load(weights + at + c * kLanes)) & is_within), counts -= is_within;
        }
      }
      share.weight += sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    });
    for (int lane = 0; lane < kLanes; ++lane) share.count += counts[lane];
    return share;
  }

  // Takes those whose gap is above `low` and at most `high`, in order. `from` may be itself.
  void select(const Weighted& from, float low, float high) {
    int64_t taken = 0;
    for (int64_t at = 0; at < from.count; at += kGroup) {
      uint64_t lanes = 0;
      for (int c = 0; c < 4; ++c) {
        const Vec x = load(from.gaps + at + c * kLanes);
        lanes |= uint64_t{lanes_above(x, low) & ~lanes_above(x, high)} << c * kLanes;
      }
      for (; lanes; lanes &= lanes - 1) {
        const int64_t source = at + __builtin_ctzll(lanes);
        gaps[taken] = from.gaps[source], weights[taken] = from.weights[source];
        sources[taken++] = source;
      }
    }
    resize(taken);
  }
};

// The gaps above `low` and up to `high`, among which the sum of the weights reaches a goal. Floats
// of one sign are in the order of their bits, so halving those ends within 31 rounds.
struct Bracket {
  int32_t low = -1, high = bit_cast<int32_t>(__FLT_MAX__);
  Share below{}, within{0, INT64_MAX};  // up to `low`, and up to `high`

  float low_gap() const { return low < 0 ? -1.0f : bit_cast<float>(low); }
  float high_gap() const { return bit_cast<float>(high); }

  // tokens holds all that are in the bracket. Those that it lacks weigh `offset` below it.
  void split(int32_t middle, const Weighted& tokens, double offset, double goal) {
    if (middle <= low || middle >= high) return;
    Share share = tokens.within(bit_cast<float>(middle));
    share.weight += offset;
    if (share.weight >= goal) {
      high = middle, within = share;
    } else {
      low = middle, below = share;
    }
  }

  void halve(const Weighted& tokens, double offset, double goal) {
    split(low + static_cast<int32_t>((int64_t{high} - low) / 2), tokens, offset, goal);
  }

  bool is_closed() const { return high == low + 1; }
};

// Keeps the best tokens, until their weight reaches the goal. Of equal ones the first are kept.
// The others lose their weight. Returns the largest gap that is left.
inline float cut_tail(const Weighted& all, double goal) {
  Bracket bracket;
  // Most cuts fall between two of these gaps, which saves rounds that would find their exponent.
  constexpr float kLikely[] = {1, 8, 0.125f, 64, 0.015625f};
  for (const float gap : kLikely) bracket.split(bit_cast<int32_t>(gap), all, 0, goal);
  // The last rounds read only the few tokens that are still in question.
  while (!bracket.is_closed() && bracket.within.count - bracket.below.count > all.count / 10) {
    bracket.halve(all, 0, goal);
  }
  Scratch scratch;
  Weighted open(all.count, scratch);
  open.select(all, bracket.low_gap(), bracket.high_gap());
  for (const double offset = bracket.below.weight; !bracket.is_closed();)
    bracket.halve(open, offset, goal);

  const float last = bracket.high_gap();
  for (int64_t at = 0; at < all.count; at += kLanes) {
    store(all.weights + at, load(all.gaps + at) <= last ? load(all.weights + at) : Vec{});
  }
  for (int64_t at = 0; at < open.count; ++at) {
    if (open.gaps[at] != last) continue;
    if (bracket.below.weight >= goal) all.weights[open.sources[at]] = 0;
    bracket.below.weight += open.weights[at];
  }
  return last;
}

// For one row.
class Sampler {
 public:
  Sampler(const Call& c, Scratch& scratch)
      : c_(c), all_(c.outputs, scratch), sums_(scratch.take<double>(all_.count / kGroup)) {}

  // logits has room for four more vectors.
  void sample_row(int64_t r, float* logits) {
    const Choices row(c_, r);
    const Normaliser score_of = write_best_and_ends(c_, row, logits);
    float best = row.scores[0] > kMinusInfinity ? logits[row.tokens[0]] : kMinusInfinity;
    for (int64_t at = 0; at < row.end_count; ++at) {
      float& logit = logits[row.ends[at]];
      if (c_.step < c_.min_length || !row.allows(row.ends[at])) logit = kMinusInfinity;
      best = logit > best ? logit : best;
    }
    const bool can_draw = score_of(best) > kMinusInfinity;
    const double total = can_draw ? weigh(logits, best, row.allowed) : 0;
    const int64_t seed = *c_.seeds.at<int64_t>(r / c_.width);
    const int64_t first = c_.step * decoding::kSlots + r % c_.width * row.others;
    for (int64_t at = 0; at < row.others; ++at) {
      row.tokens[at] = can_draw ? token_at(uniform(seed, first + at) * total) : row.ends[0];
      row.scores[at] = can_draw ? score_of(logits[row.tokens[at]]) : kMinusInfinity;
    }
  }

 private:
  bool cuts_by_count() const { return 0 < c_.top_k && c_.top_k < c_.outputs; }

  // Returns the sum of the weights, which is at least that of the best token, 1.
  double weigh(const float* logits, float best, const uint8_t* allowed) {
    for (int64_t at = 0; at < all_.count; at += kLanes) {
      store(all_.gaps + at, Vec(Bits(best - load(logits + at)) & 0x7fffffff));
      store(all_.weights + at, splat(1));
    }
    if (allowed) exclude(all_.gaps, allowed, c_.outputs);
    if (cuts_by_count()) all_.select(all_, -1, cut_tail(all_, c_.top_k));
    const double inverse = 1 / c_.temperature;
    const float scale = inverse < __FLT_MAX__ ? -inverse : -__FLT_MAX__;
    for (int64_t at = 0; at < all_.count; at += kGroup) {
      Vec x[4], kept[4];
      for (int c = 0; c < 4; ++c) {
        x[c] = load(all_.gaps + at + c * kLanes) * scale;
        kept[c] = x[c] > -80.0f ? load(all_.weights + at + c * kLanes) : Vec{};
        x[c] = x[c] > -80.0f ? x[c] : Vec{};
      }
      exp_each(x);
      for (int c = 0; c < 4; ++c) store(all_.weights + at + c * kLanes, x[c] * kept[c]);
    }
    if (c_.top_p < 1) cut_tail(all_, c_.top_p * all_.within(__FLT_MAX__).weight);
    double total = 0;
    for (int64_t at = 0; at < all_.count; at += kGroup) {
      const float* own = all_.weights + at;
      total +=
          sum((load(own) + load(own + kLanes)) + (load(own + 2 * kLanes) + load(own + 3 * kLanes)));
      sums_[at / kGroup] = total;
    }
    return total;
  }

  // On bits, so that the compiler makes a vector loop of it.
  static void exclude(float* __restrict gaps, const uint8_t* __restrict allowed, int64_t count) {
    for (int64_t at = 0; at < count; ++at) {
      const uint32_t kept = -uint32_t{allowed[at] != 0}, infinity = bit_cast<uint32_t>(kInfinity);
      gaps[at] = bit_cast<float>((bit_cast<uint32_t>(gaps[at]) & kept) | (infinity & ~kept));
    }
  }

  // The token at which the running sum of the weights passes this. Rounding cannot make it one
  // that has no weight.
  int64_t token_at(double target) const {
    const double total = sums_[all_.count / kGroup - 1];
    int64_t group = 0;
    while (sums_[group] <= target && sums_[group] < total) ++group;
    double reached = group > 0 ? sums_[group - 1] : 0;
    int64_t token = 0;
    for (int64_t at = group * kGroup; at < (group + 1) * kGroup && reached <= target; ++at) {
      if (all_.weights[at] > 0) token = at, reached += all_.weights[at];
    }
    return cuts_by_count() ? all_.sources[token] : token;
  }

  const Call& c_;
  Weighted all_;
  double* const sums_;  // of the weights, up to the end of each group
};

inline void sample_tokens(const Call& c) {
  constexpr int64_t kBand = 96;  // rows whose logits exist at once
  Scratch shared;
  int64_t* const list = shared.take<int64_t>(c.rows);
  const int64_t living = list_living_rows(c, list);
  const Rows logits = take_rows(lesser(kBand, c.rows), c.outputs + kBlockOutputs, shared);
  for (int64_t first = 0; first < living; first += kBand) {
    const int64_t count = lesser(kBand, living - first);
    const auto multiply = [&](Range rows, Range tokens, int64_t, Scratch& scratch) {
      const Product product = input_product(c, rows, scratch, list + first);
      const Rows block = take_block(rows.size(), scratch);
      for_each_block(tokens, [&](Range some) {
        const Rows own = product.compute(some, block);
        for (int64_t r = rows.begin; r < rows.end; ++r) {
          memcpy(logits[r] + some.begin, own[r - rows.begin], some.size() * sizeof(float));
        }
      });
    };
    if (!c.logits) Tasks(c, count, c.inputs, c.outputs).run(multiply);
    for_each_task(count, lesser(count, threads_for(16 * count * c.outputs)), [&](int64_t at) {
      const int64_t r = list[first + at];
      if (c.logits) load_row(row_of(c.logits, c.dtype, r), c.outputs, logits[at]);
      Scratch scratch;
      Sampler(c, scratch).sample_row(r, logits[at]);
    });
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
