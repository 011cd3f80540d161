// left @ right, where vector lanes run along the rows of `right`. Both of a product's gradients
// have that form. Blocks of the factors are copied, so their dtypes and strides cost nothing later.
#pragma once

#include "cpu/decoding/float_tiles.h"
#include "cpu/features.h"

namespace attnfast::cpu::ATTNFAST_ISA {

struct Matrix {
  char* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::kFloat32;

  Matrix() = default;
  Matrix(const Operand& x, DType dtype)
      : data(static_cast<char*>(x.data)), stride(x.stride[0]), dtype(dtype) {}
  Matrix(Rows x) : data(reinterpret_cast<char*>(x.data)), stride(x.stride) {}

  ATTNFAST_INLINE Row operator[](int64_t row) const { return Row{data, dtype} + row * stride; }
};

// result (rows, columns) = left (rows, inner) @ right (inner, columns) + addend
struct MatrixProduct {
  int64_t rows, inner, columns;
  Matrix left, right, result;
  Matrix addend{};             // if it has data. It is float32, and may be the result
  bool is_transposed = false;  // left is stored as (inner, rows)

  // Writes these columns of a row of the result. It may edit the sums.
  void finish(int64_t row, Range part, float* sums) const {
    if (addend.data) {
      read_row(addend[row] + part.begin, part.size(),
               [=](int64_t at, Vec x) { store(sums + at, load(sums + at) + x); });
    }
    store_row(sums, part.size(), result[row] + part.begin);
  }
};

// The sums of a tile fill three quarters of the registers.
constexpr int kSummedRows = 6, kSummedVectors = kFloatRows == 6 ? 4 : 2;
constexpr int64_t kTileColumns = kSummedVectors * kLanes;

// What the tile of a product reads, and where its sums go.
struct SumTile {
  Rows to;
  Numbers left;
  Rows right;
  int64_t inner;
  bool adds;  // to what is there
};

template <typename Form, int kRows, int kVectors>
__attribute__((noinline)) void sum_tile(const SumTile& tile) {
  Vec sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) sums[at / kVectors][at % kVectors] = Vec{};
  const float *left = tile.left.data, *right = tile.right.data;
  const int64_t down = tile.left.row_stride, along = tile.left.column_stride;
  const int64_t stride = tile.right.stride;
  int64_t turns = tile.inner;
  do {
    Vec row[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      Vec one = load(right + v * kLanes);
      keep_in_register(one);
      row[v] = one;
    }
    for (int r = 0; r < kRows; ++r) {
      int32_t bits;
      memcpy(&bits, left + r * down, sizeof bits);
      const Vec factor = Vec(Ints{} + bits);
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Form::add(factor, row[v], sums[r][v]);
    }
    left += along, right += stride;
  } while (--turns);
  const Rows to = tile.to;
  const bool adds = tile.adds;
#pragma GCC unroll 32
  for (int at = 0; at < kRows * kVectors; ++at) {
    float* own = to[at / kVectors] + at % kVectors * kLanes;
    const Vec sum = sums[at / kVectors][at % kVectors];
    store(own, adds ? load(own) + sum : sum);
  }
}

// One task's rows and columns of a product. A block of `right` stays in L2 while strips of `left`
// pass through L1.
template <typename Form>
class BlockProduct {
 public:
  static constexpr int64_t kMostColumns = 256, kMostRows = 384;

  BlockProduct(const MatrixProduct& p, Range rows, Range columns, Scratch& scratch)
      : p_(p),
        rows_(rows),
        columns_(columns),
        width_(padded(columns.size())),
        sums_(take_rows(p.inner > kRun * kInTurn ? rows.size() : kStrip, width_, scratch)),
        strip_(p.is_transposed ? take_rows(kRun, kStrip, scratch)
                               : take_rows(kStrip, kRun, scratch)),
        panels_(scratch.take<float>(kRun * round_up(width_, kTileColumns))) {}

  void run() const {
    for (int64_t first = 0; first < p_.inner; first += kRun * kInTurn) {
      const Range run{first, lesser(first + kRun * kInTurn, p_.inner)};
      const int64_t turns = ceil_div(run.size(), kInTurn);
      for (int64_t turn = 0; turn < turns; ++turn) {
        read_turn(p_.right, run, turn, columns_, [&](int64_t at, Vec x) {
          store(panel(at / kTileColumns)[turn] + at % kTileColumns, x);
        });
      }
      for (int64_t r = rows_.begin; r < rows_.end; r += kStrip) {
        multiply_strip({r, lesser(r + kStrip, rows_.end)}, run, turns);
      }
    }
  }

 private:
  // Longer sums in one register would lose accuracy.
  static constexpr int64_t kRun = 256, kStrip = 8 * kSummedRows;
  // The terms of a sum that a lane holds.
  static constexpr int64_t kInTurn = std::is_same_v<Form, Floats<DType::kFloat32>> ? 1 : 2;

  ATTNFAST_INLINE Rows panel(int64_t at) const {
    return {panels_ + at * kRun * kTileColumns, kTileColumns};
  }

  // As `read_row`, for the one or two rows of a turn.
  template <typename Use>
  static ATTNFAST_INLINE void read_turn(Matrix x, Range run, int64_t turn, Range part,
                                        const Use& use) {
    const int64_t row = run.begin + turn * kInTurn;
    constexpr int64_t kRowsAhead = 8;
    for (int at = 0; at < kInTurn; ++at)
      prefetch(x[row + at + kRowsAhead] + part.begin, part.size());
    if constexpr (kInTurn == 1) return read_row(x[row] + part.begin, part.size(), use);
    alignas(64) float second[kMostColumns];
    row + 1 < run.end ? load_row(x[row + 1] + part.begin, part.size(), second)
                      : clear(second, padded(part.size()));
    read_row(x[row] + part.begin, part.size(), [&](int64_t at, Vec first) {
      use(at, Vec(Bits(first) >> 16 | Bits(load(second + at))));
    });
  }

  Numbers copy_strip(Range rows, Range run, int64_t turns) const {
    if (p_.is_transposed) {
      for (int64_t turn = 0; turn < turns; ++turn) {
        float* to = strip_[turn];
        read_turn(p_.left, run, turn, rows, [=](int64_t at, Vec x) { store(to + at, x); });
      }
      return numbers_of(strip_).transposed();
    }
    if (kInTurn == 1 && p_.left.dtype == DType::kFloat32) {
      return {reinterpret_cast<float*>((p_.left[rows.begin] + run.begin).data), p_.left.stride, 1};
    }
    for (int64_t r = 0; r < rows.size(); ++r) {
      const Row row = p_.left[rows.begin + r] + run.begin;
      if constexpr (kInTurn == 1) {
        load_row(row, run.size(), strip_[r]);
      } else {
        strip_[r][turns - 1] = 0;
        memcpy(strip_[r], row.data, run.size() * size_of(row.dtype));
      }
    }
    return numbers_of(strip_);
  }

  void multiply_strip(Range rows, Range run, int64_t turns) const {
    const Numbers left = copy_strip(rows, run, turns);
    const Rows sums = sums_.from(run.size() < p_.inner ? rows.begin - rows_.begin : 0);
    for_each_row_tile<kSummedRows>(rows.size(), [&](int64_t first, auto count) {
      for (int64_t at = 0; at < width_; at += kTileColumns) {
        const SumTile tile{sums.from(first, at), left.from(first), panel(at / kTileColumns), turns,
                           run.begin > 0};
        with_constant<kSummedVectors>(
            lesser(kTileColumns, width_ - at) / kLanes,
            [&](auto vectors) { sum_tile<Form, decltype(count)::value, vectors>(tile); });
      }
      for (int64_t r = first; run.end == p_.inner && r < first + count; ++r) {
        p_.finish(rows.begin + r, columns_, sums[r]);
      }
    });
  }

  const MatrixProduct& p_;
  const Range rows_, columns_;
  const int64_t width_;
  const Rows sums_, strip_;
  float* const panels_;
};

ATTNFAST_INLINE int64_t threads_for_product(const MatrixProduct& p) {
  // Reading `right` costs about as much as using it for four rows.
  return threads_for((p.rows + 4) * p.inner / 8 * p.columns);
}

// No result depends on how the tasks are cut.
template <typename Form>
inline void multiply_in_blocks_as(const MatrixProduct& p) {
  using Block = BlockProduct<Form>;
  const int64_t threads = threads_for_product(p), panels = ceil_div(p.columns, kTileColumns);
  int64_t bands = ceil_div(p.rows, Block::kMostRows);
  int64_t parts = ceil_div(panels, Block::kMostColumns / kTileColumns);
  // Each band copies its part of `right` again, so the longer side is cut further.
  while (bands * parts < 8 * threads && bands * parts % threads != 0) {
    const bool cuts_columns = parts < panels && p.columns / parts >= p.rows / bands;
    if (!cuts_columns && bands * kSummedRows >= p.rows) break;
    ++(cuts_columns ? parts : bands);
  }
  for_each_task(bands * parts, threads, [&](int64_t task) {
    Scratch scratch;
    const Range rows = piece(p.rows, kSummedRows, task / parts, bands);
    Block(p, rows, piece(p.columns, kTileColumns, task % parts, parts), scratch).run();
  });
}

inline bool multiplies_pairs(const MatrixProduct& p, Features features) {
  return kLanes == 16 && features.bfloat16_pairs && p.left.dtype == DType::kBFloat16 &&
         p.right.dtype == DType::kBFloat16;
}

inline void multiply_in_blocks(const MatrixProduct& p, [[maybe_unused]] Features features) {
#if ATTNFAST_LANES == 16
  if (multiplies_pairs(p, features)) return multiply_in_blocks_as<BFloat16Pairs>(p);
#endif
  multiply_in_blocks_as<Floats<DType::kFloat32>>(p);
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
