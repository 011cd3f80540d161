// The output layer, its log-softmax and the choice of each row's best tokens, in one pass. The
// logits exist a block at a time. The end tokens are not ranked: they always come last.
#pragma once

#include "cpu/decoding/product.h"

namespace attnfast::cpu::ATTNFAST_ISA {

constexpr float kMinusInfinity = -__builtin_inff();

struct Ranked {
  float logit;
  int64_t token;

  ATTNFAST_INLINE bool is_behind(const Ranked& other) const {
    return logit < other.logit || (logit == other.logit && token > other.token);
  }
};

// The best entries so far, with the worst of them first.
template <typename Entry>
struct Best {
  Entry* heap;
  int64_t size;

  void replace_worst(Entry entry) {
    int64_t at = 0;
    for (int64_t child = 1; child < size; at = child, child = 2 * at + 1) {
      if (child + 1 < size && heap[child + 1].is_behind(heap[child])) ++child;
      if (!heap[child].is_behind(entry)) break;
      heap[at] = heap[child];
    }
    heap[at] = entry;
  }

  Entry pop_worst() {
    const Entry worst = heap[0];
    replace_worst(heap[--size]);
    return worst;
  }
};

// One row of a call: what it may choose, and where its choices go.
struct Choices {
  const int64_t *ends, end_count;
  const int64_t others;    // the places before those of the ends
  const uint8_t* allowed;  // null if all are
  float* scores;
  int64_t* tokens;

  Choices(const Call& c, int64_t r)
      : ends(c.ends.at<int64_t>(0)),
        end_count(c.end_count),
        others(c.candidates - c.end_count),
        allowed(c.allowed ? c.allowed.at<uint8_t>(r) : nullptr),
        scores(c.top_scores.at<float>(r)),
        tokens(c.top_tokens.at<int64_t>(r)) {}

  ATTNFAST_INLINE bool allows(int64_t token) const { return !allowed || allowed[token]; }

  ATTNFAST_INLINE bool ranks(int64_t token) const {
    if (!allows(token)) return false;
    for (int64_t at = 0; at < end_count; ++at) {
      if (ends[at] == token) return false;
    }
    return true;
  }
};

// From a row's logits to its scores. All of them are NaN if the row has NaN or +inf.
struct Normaliser {
  float largest, log_sum;

  ATTNFAST_INLINE float operator()(float logit) const { return logit - largest - log_sum; }
};

// What is known of one row from some of its logits.
struct Ranking : Best<Ranked> {
  // Finite, so that a block of -inf adds nothing, where -inf less -inf would be NaN.
  float largest = -__FLT_MAX__;
  double exps = 0.0;  // the sum of exp(logit - largest)

  void raise_largest(float to) {
    if (!(to > largest)) return;
    exps *= __builtin_exp(double{largest} - to);
    largest = to;
  }

  // What a logit must exceed. Of two that tie the earlier token wins, whichever block came first.
  ATTNFAST_INLINE float least_to_enter(Range tokens) const {
    const float worst = heap[0].logit;
    return heap[0].token < tokens.end ? worst
                                      : worst - __builtin_fabsf(worst) * 0x1p-22f - 0x1p-126f;
  }

  // logits has room for four more vectors. Those of the ends wait in the places of their scores.
  void add(float* logits, Range tokens, const Choices& row) {
    const int64_t count = tokens.size(), room = round_up(count, 4 * kLanes);
    for (int64_t at = count; at < room; ++at) logits[at] = kMinusInfinity;
    for (int64_t at = 0; at < row.end_count; ++at) {
      const int64_t end = row.ends[at];
      if (end < tokens.begin || end >= tokens.end) continue;
      row.scores[row.others + at] = row.allows(end) ? logits[end - tokens.begin] : kMinusInfinity;
    }
    Vec most = splat(kMinusInfinity);
    float least = least_to_enter(tokens);
    for (int64_t at = 0; at < count; at += kLanes) {
      const Vec x = load(logits + at);
      most = at_least(most, x);
      for (uint32_t lanes = lanes_above(x, least); lanes; lanes &= lanes - 1) {
        const int64_t place = at + __builtin_ctz(lanes);
        const Ranked entry{logits[place], tokens.begin + place};
        if (!heap[0].is_behind(entry) || !row.ranks(entry.token)) continue;
        replace_worst(entry);
        least = least_to_enter(tokens);
      }
    }
    // A block's sum rests on its own peak, and blocks are joined in doubles. So the scores do not
    // depend on how threads shared the blocks, which depends on the batch.
    const float peak = largest_lane(at_least(most, splat(-__FLT_MAX__)));
    Vec total{};
    for (int64_t at = 0; at < room; at += 4 * kLanes) {
      Vec x[4];
      for (int c = 0; c < 4; ++c) {
        x[c] = at_least(load(logits + at + c * kLanes) - peak, splat(-80.0f));
      }
      exp_each(x);
      total += (x[0] + x[1]) + (x[2] + x[3]);
    }
    raise_largest(peak);
    exps += sum(total) * __builtin_exp(double{peak} - largest);
  }

  void merge(Ranking other) {
    raise_largest(other.largest), other.raise_largest(largest);
    exps += other.exps;
    for (int64_t at = 0; at < size; ++at) {
      if (heap[0].is_behind(other.heap[at])) replace_worst(other.heap[at]);
    }
  }

  // A row with no finite logit is a dead end, unless the step's own log-softmax makes NaN of it.
  Normaliser normaliser(const Call& c) const {
    const float log_sum = __builtin_log(exps), nan = __builtin_nanf("");
    if (c.epilogue == decoding::Epilogue::kLogSoftmax) return {largest, exps < 0.5 ? nan : log_sum};
    return c.log_softmax ? Normaliser{largest, log_sum} : Normaliser{0, exps == exps ? 0 : nan};
  }

  // It leaves the heap empty.
  void write(const Call& c, const Choices& row) {
    const Normaliser score_of = normaliser(c);
    for (int64_t at = 0; at < row.end_count; ++at) {
      row.scores[row.others + at] = score_of(row.scores[row.others + at]);
      row.tokens[row.others + at] = row.ends[at];
    }
    while (size > 0) {
      const Ranked entry = pop_worst();
      row.scores[size] = score_of(entry.logit), row.tokens[size] = entry.token;
    }
  }
};

// From all of a row's logits, writes its ends and, in its first place, its best other token.
inline Normaliser write_best_and_ends(const Call& c, const Choices& row, float* logits) {
  Ranked best{kMinusInfinity, row.ends[0]};
  Ranking ranking{{&best, 1}};
  for_each_block({0, c.outputs}, [&](Range some) { ranking.add(logits + some.begin, some, row); });
  ranking.write(c, row);
  return ranking.normaliser(c);
}

// `living` has the beams' totals. A vacant slot's choices are never read, so they are not made.
inline int64_t list_living_rows(const Call& c, int64_t* list) {
  int64_t count = 0;
  for (int64_t r = 0; r < c.rows; ++r) {
    list[count] = r;
    count += !c.living || c.living.at<double>(r / c.width)[r % c.width] > kMinusInfinity;
  }
  return count;
}

inline void top_tokens_of_rows(const Call& c) {
  Scratch shared;
  int64_t* const list = shared.take<int64_t>(c.rows);
  const int64_t count = list_living_rows(c, list);
  if (count == 0) return;
  const Tasks tasks(c, count, c.logits ? 16 : c.inputs, c.outputs, 1, kBlockOutputs);
  const int64_t size = c.candidates - c.end_count;
  // A thread's heaps lie together, a cache line away from the next thread's.
  const int64_t in_part = count * size + 4;
  Ranked* heaps = shared.take<Ranked>(tasks.parts * in_part);
  Ranking* rankings = shared.take<Ranking>(tasks.parts * (count + 2));
  const auto ranking_of = [&](int64_t part, int64_t r) -> Ranking& {
    return rankings[part * (count + 2) + r];
  };
  tasks.run([&](Range rows, Range tokens, int64_t part, Scratch& scratch) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      ranking_of(part, r) = {{heaps + part * in_part + r * size, size}};
      for (int64_t at = 0; at < size; ++at)
        ranking_of(part, r).heap[at] = {kMinusInfinity, *c.ends.at<int64_t>(0)};
    }
    const Range multiplied = c.logits ? Range{} : rows;
    const Product product = input_product(c, multiplied, scratch, list);
    const Rows block = take_block(rows.size(), scratch);
    const auto rank_block = [&](Range some) {
      const Rows logits = c.logits ? block : product.compute(some, block);
      for (int64_t r = rows.begin; r < rows.end; ++r) {
        float* own = logits[r - rows.begin];
        if (c.logits) load_row(row_of(c.logits, c.dtype, list[r]) + some.begin, some.size(), own);
        ranking_of(part, r).add(own, some, Choices(c, list[r]));
      }
    };
    // Every other step goes backwards, and so starts with the weights that are still in L2.
    for_each_block(tokens, rank_block, c.step % 2 != 0);
  });
  for (int64_t r = 0; r < count; ++r) {
    for (int64_t part = 1; part < tasks.parts; ++part) ranking_of(0, r).merge(ranking_of(part, r));
    ranking_of(0, r).write(c, Choices(c, list[r]));
  }
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
