// Scores for many queries, where arithmetic is the cost.
//
// The block stages 64 units of 16 queries and 64 keys in shared memory, as exponentials if the
// range guard allows. A warp takes 8 of the keys, and a thread a 4 x 4 tile of scores over a
// quarter of the units: so few queries to a block keep the chip full at usual batch sizes.
#pragma once

#include "cuda/chunk.cuh"

namespace attnfast::cuda {

constexpr int kTileSlab = 64;
constexpr int kQuarters = 4, kUnitStep = kQuarters * 4;
constexpr int kPacksPerRow = kTileSlab / kPack, kRowsPerRound = kThreads / kPacksPerRow;
// The staged rows are the keys, the queries and the score vector. Each thread brings one pack a
// round.
constexpr int kQueryRow = kTileKeys, kVectorRow = kQueryRow + kBlockQueries;
constexpr int kRounds = kVectorRow / kRowsPerRound + 1;

struct alignas(16) StagedRows {
  // The padding puts the two queries that a quarter of a warp reads in different banks.
  float at[kVectorRow + 1][kTileSlab + 16];
};

struct WarpMagnitudes {
  Magnitude at[kWarps];
};

// Brings the slabs of one tile from global to shared memory, one slab ahead of the arithmetic.
class Stager {
 public:
  ATTNFAST_DEVICE Stager(const Problem& p, const Block& block, const Chunk& chunk, int tile)
      : p_(p) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int at = row(round);
      rows_[round] = 0;
      if (round < kQueryRow / kRowsPerRound) {
        const int64_t j = chunk.first_key + tile + at;
        if (chunk.live(tile + at)) rows_[round] = address_of(p.key, p.dtype, block.b, j, 0);
      } else if (at - kQueryRow < block.queries) {
        rows_[round] = address_of(p.query, p.dtype, block.b, block.first_query + at - kQueryRow, 0);
      } else if (holds_vector(round)) {
        rows_[round] = address_of(p.score_vector, DType::kFloat32, block.b, 0, 0);
      }
    }
    prefetch(0);
  }

  // Returns the largest magnitude in the slab, which is staged as exponentials if it can_factor.
  ATTNFAST_DEVICE Magnitude stage(int64_t slab, bool factored) {
    Pack packs[kRounds];
    Magnitude largest = factored ? 0 : INT32_MAX;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      packs[round] = widen(bits_[round], dtype(round));
      largest = max(largest, holds_vector(round) ? range_check_of_vector(packs[round])
                                                 : largest_of(packs[round]));
    }
    WarpMagnitudes& magnitudes = shared<WarpMagnitudes>();
    largest = warp_max(largest);
    if (lane_index() == 0) magnitudes.at[warp_index()] = largest;
    __syncthreads();  // it also ends the reading of the last slab
    largest = warp_max(magnitudes.at[lane_index() % kWarps]);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (row(round) > kVectorRow) continue;
      if (can_factor(largest) && !holds_vector(round)) packs[round] = exp_of_twice(packs[round]);
      store_floats(packs[round], &shared<StagedRows>().at[row(round)][unit()]);
    }
    prefetch(slab + kTileSlab);
    __syncthreads();
    return largest;
  }

 private:
  static ATTNFAST_DEVICE int row(int round) {
    return round * kRowsPerRound + thread_index() / kPacksPerRow;
  }
  static ATTNFAST_DEVICE int unit() { return thread_index() % kPacksPerRow * kPack; }
  static ATTNFAST_DEVICE bool holds_vector(int round) {
    return round == kRounds - 1 && row(round) == kVectorRow;
  }
  ATTNFAST_DEVICE DType dtype(int round) const {
    return holds_vector(round) ? DType::kFloat32 : p_.dtype;
  }

  ATTNFAST_DEVICE void prefetch(int64_t slab) {
    const int64_t first = slab + unit();
    const int units = count_before(p_.width, first, kPack);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      bits_[round] = fetch(rows_[round] + first * size_of(dtype(round)), dtype(round),
                           rows_[round] != 0 ? units : 0);
    }
  }

  const Problem& p_;
  Address rows_[kRounds];  // 0 for a row of zeros
  PackBits bits_[kRounds];
};

// One thread's scores: of the queries `query` + 4 r and the keys `key` + c.
struct RegisterTile {
  int quarter = lane_index() % kQuarters;
  int query = lane_index() / kQuarters % kGroup;
  int key = thread_index() / (kQuarters * kGroup) * kGroup;
  Four totals[kGroup] = {};

  ATTNFAST_DEVICE Four staged(int row, int unit) const {
    return load_four(&shared<StagedRows>().at[row][unit + quarter * 4]);
  }

  template <typename Form>
  ATTNFAST_DEVICE void add_slab(Form form, float start, float scale) {
    Four sums[kGroup];
#pragma unroll
    for (int r = 0; r < kGroup; ++r) sums[r] = {{start, start, start, start}};
#pragma unroll 1
    for (int unit = 0; unit < kTileSlab; unit += kUnitStep) {
      const Four vector = staged(kVectorRow, unit);
      Four keys[kGroup];
#pragma unroll
      for (int c = 0; c < kGroup; ++c) keys[c] = staged(key + c, unit);
#pragma unroll
      for (int r = 0; r < kGroup; ++r) {
        const Four queries = staged(kQueryRow + query + r * kGroup, unit);
#pragma unroll
        for (int c = 0; c < kGroup; ++c)
          sums[r][c] = form.add(sums[r][c], queries, keys[c], vector);
      }
    }
#pragma unroll
    for (int r = 0; r < kGroup; ++r) {
#pragma unroll
      for (int c = 0; c < kGroup; ++c) totals[r][c] = fmaf(sums[r][c], scale, totals[r][c]);
    }
  }

  ATTNFAST_DEVICE void add_slab(const Problem& p, Magnitude largest) {
    if (!can_factor(largest)) {
      return with_plain_form(p, [&](auto form) { add_slab(form, 0.0f, 1.0f); });
    }
    float start = 0.0f;
#pragma unroll
    for (int unit = 0; unit < kTileSlab; unit += kUnitStep) {
      start += centre(staged(kVectorRow, unit));
    }
    if (can_share_division(largest)) {
      add_slab(PairedTanh{}, start, -2.0f);
    } else {
      add_slab(UnpairedTanh{}, start, -2.0f);
    }
  }

  // Joins the quarters, each of which ends up with one of the four keys.
  ATTNFAST_DEVICE void emit(const Chunk& chunk, int tile) const {
#pragma unroll
    for (int r = 0; r < kGroup; ++r) {
      chunk.scores(query + r * kGroup)[tile + key + quarter] = sum_each(totals[r]);
    }
  }
};

// It needs the scores of all 16 queries to fit in the chunk.
struct TileScorer {
  static constexpr bool kFactors = true;

  static ATTNFAST_DEVICE int score(const Problem& p, const Block& block, const Chunk& chunk,
                                   bool factored) {
    constexpr int kWarpKeys = kTileKeys / kWarps;
    const int lane = lane_index();
    for (int tile = 0; tile < chunk.keys; tile += kTileKeys) {
      // Every warp finds the same, so all or none reach the barriers.
      if (!__any_sync(kAllLanes, chunk.live(tile + lane) || chunk.live(tile + kLanes + lane))) {
        continue;
      }
      const bool has_keys =
          __any_sync(kAllLanes, chunk.live(tile + warp_index() * kWarpKeys + lane % kWarpKeys));
      Stager stager(p, block, chunk, tile);
      RegisterTile registers;
      for (int64_t slab = 0; slab < p.width; slab += kTileSlab) {
        const Magnitude largest = stager.stage(slab, factored);
        if (has_keys) registers.add_slab(p, largest);
      }
      if (has_keys) registers.emit(chunk, tile);
    }
    return 1;
  }
};

}  // namespace attnfast::cuda
