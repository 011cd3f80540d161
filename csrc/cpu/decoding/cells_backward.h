// The gradients of a GRU's or an LSTM's gates, inputs and old state, for one step or for sequences.
#pragma once

#include "cpu/decoding/cells.h"
#include "cpu/decoding/product_backward.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// What the backward of one row's step reads and writes. Those that a cell lacks have no data.
struct StepRows {
  Row gates, hidden, cell;  // as the forward saved them, and the old state
  Row grad_gates, grad_hidden_gates;
};

ATTNFAST_INLINE Row row_or_none(const Operand& x, DType dtype, int64_t row) {
  return x ? row_of(x, dtype, row) : Row{nullptr, dtype};
}

// Fills the gates' gradients. The new state's gradient becomes the part of the old one's that
// passes no weight.
template <typename Cell>
inline void gates_backward(const StepRows& step, int64_t units, float* grad_hidden,
                           float* grad_cell) {
  constexpr int64_t kChunk = 128;
  alignas(64) float saved[kSavedGates][kChunk], hidden[kChunk], cell[kChunk] = {};
  alignas(64) float grad_x[Cell::kGates][kChunk], grad_h[Cell::kGates][kChunk];
  for (int64_t first = 0; first < units; first += kChunk) {
    const int64_t count = lesser(kChunk, units - first);
    for (int g = 0; g < kSavedGates; ++g) {
      load_row(step.gates + (g * units + first), count, saved[g]);
    }
    load_row(step.hidden + first, count, hidden);
    if (step.cell.data) load_row(step.cell + first, count, cell);
    for (int64_t at = 0; at < padded(count); at += kLanes) {
      float *of_hidden = grad_hidden + first + at, *of_cell = grad_cell + first + at;
      Vec kept[kSavedGates], x[Cell::kGates], h[Cell::kGates];
      for (int g = 0; g < kSavedGates; ++g) kept[g] = load(saved[g] + at);
      const CellState old = Cell::backward(kept, {load(hidden + at), load(cell + at)},
                                           {load(of_hidden), load(of_cell)}, x, h);
      store(of_hidden, old.hidden), store(of_cell, old.cell);
      for (int g = 0; g < Cell::kGates; ++g)
        store(grad_x[g] + at, x[g]), store(grad_h[g] + at, h[g]);
    }
    for (int g = 0; g < Cell::kGates; ++g) {
      store_row(grad_x[g], count, step.grad_gates + (g * units + first));
      if (!step.grad_hidden_gates.data) continue;
      store_row(grad_h[g], count, step.grad_hidden_gates + (g * units + first));
    }
  }
}

// The gradient of row r of the last state, which is 0 where none is given.
inline void load_grad_state(const Call& c, int64_t r, float* of_hidden, float* of_cell) {
  const auto load_or_clear = [&](const Operand& x, float* to) {
    x ? load_row(row_of(x, c.dtype, r), c.units, to) : clear(to, padded(c.units));
  };
  load_or_clear(c.grad_new_hidden, of_hidden), load_or_clear(c.grad_new_cell, of_cell);
}

template <typename Cell>
inline void cell_backward(const Call& c) {
  Scratch scratch;
  const Rows direct = take_rows(c.rows, c.units, scratch);
  const Rows grad_cell = take_rows(c.rows, c.units, scratch);
  for_each_task(c.rows, threads_for(c.rows * c.outputs * 2), [&](int64_t r) {
    load_grad_state(c, r, direct[r], grad_cell[r]);
    const StepRows step{row_of(c.gates, DType::kFloat32, r), row_of(c.hidden, c.dtype, r),
                        row_or_none(c.cell, c.dtype, r), row_of(c.grad_gates, DType::kFloat32, r),
                        row_or_none(c.grad_hidden_gates, DType::kFloat32, r)};
    gates_backward<Cell>(step, c.units, direct[r], grad_cell[r]);
    if (c.grad_cell) store_row(grad_cell[r], c.units, row_of(c.grad_cell, c.dtype, r));
  });
  // In an LSTM both products feed the gates alike.
  const Matrix of_input(c.grad_gates, DType::kFloat32);
  const Matrix of_hidden(c.grad_hidden_gates ? c.grad_hidden_gates : c.grad_gates, DType::kFloat32);
  const auto own = [&](const Operand& x) { return Matrix(x, c.dtype); };
  if (c.grad_hidden) {
    input_gradient(
        {c.rows, c.outputs, c.units, of_hidden, own(c.hidden_weight), own(c.grad_hidden), direct},
        c.features);
  }
  if (!c.grad_input) return;
  input_gradient({c.rows, c.outputs, c.inputs, of_input, own(c.weight), own(c.grad_input)},
                 c.features);
}

// It undoes the steps of `run_sequence`, and writes only the rows that have a place.
template <typename Cell>
inline void run_sequence_backward(const Call& c) {
  Scratch scratch;
  const Rows grad_hidden = take_rows(c.batch, c.units, scratch);
  const Rows grad_cell = take_rows(c.batch, c.units, scratch);
  // These two have a row for each sequence that runs in a step.
  const Rows sums = take_rows(c.batch, c.units, scratch);
  const Rows of_hidden = take_rows(c.batch, c.outputs, scratch);
  int64_t* running = scratch.take<int64_t>(c.batch);
  for (int64_t b = 0; b < c.batch; ++b) load_grad_state(c, b, grad_hidden[b], grad_cell[b]);
  for (int64_t step = 0; step < c.length; ++step) {
    const int64_t t = c.reverse ? step : c.length - 1 - step;
    const int64_t count = list_running(c, t, running);
    if (count == 0) continue;
    const int64_t parts = lesser(count, threads_for(count * c.outputs * 4));
    for_each_task(parts, parts, [&](int64_t part) {
      const Range rows = piece(count, 1, part, parts);
      for (int64_t r = rows.begin; r < rows.end; ++r) {
        const int64_t b = running[r], place = c.places.at<int64_t>(b)[t];
        read_row(row_of(c.grad_states, c.dtype, place), c.units,
                 [&](int64_t at, Vec x) { store(sums[r] + at, load(grad_hidden[b] + at) + x); });
        const auto own = [&](const Operand& x) { return row_or_none(x, DType::kFloat32, place); };
        const StepRows saved{own(c.all_gates), own(c.all_hidden), own(c.all_cells),
                             own(c.grad_all_gates), own(c.grad_all_hidden_gates)};
        gates_backward<Cell>(saved, c.units, sums[r], grad_cell[b]);
        const Row through = c.grad_all_hidden_gates ? saved.grad_hidden_gates : saved.grad_gates;
        load_row(through, c.outputs, of_hidden[r]);
      }
    });
    const Matrix weight(c.hidden_weight, c.dtype);
    input_gradient({count, c.outputs, c.units, of_hidden, weight, sums, sums}, c.features);
    for (int64_t r = 0; r < count; ++r) {
      memcpy(grad_hidden[running[r]], sums[r], c.units * sizeof(float));
    }
  }
  for (int64_t b = 0; b < c.batch; ++b) {
    store_row(grad_hidden[b], c.units, row_of(c.grad_hidden, c.dtype, b));
    if (c.grad_cell) store_row(grad_cell[b], c.units, row_of(c.grad_cell, c.dtype, b));
  }
}

template <typename Cell>
inline void sequence_backward(const Call& c) {
  with_team([&] { run_sequence_backward<Cell>(c); });
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
