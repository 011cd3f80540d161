// GRU and LSTM cells. A task computes every gate of its own units, so one pass does it all.
#pragma once

#include "cpu/decoding/gates.h"
#include "cpu/decoding/input_gradient.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// One product's share of each gate, for a block of units.
template <typename Cell>
struct GateBlocks {
  Rows blocks[Cell::kGates], gates[Cell::kGates];

  GateBlocks(int64_t rows, Scratch& scratch) {
    for (int g = 0; g < Cell::kGates; ++g) {
      gates[g] = blocks[g] = take_block(rows, scratch);
    }
  }

  void compute(const Product& product, Range units, int64_t all_units) {
    for (int g = 0; g < Cell::kGates; ++g) {
      gates[g] =
          product.compute({g * all_units + units.begin, g * all_units + units.end}, blocks[g]);
    }
  }
};

// Steps `count` units of row r, in place. `saved` gets a row for each vector that a backward needs.
template <typename Cell>
inline void update_units(const GateBlocks<Cell>& from_input, const GateBlocks<Cell>& from_hidden,
                         int64_t r, int64_t count, float* hidden, float* cell, Rows saved) {
  for (int64_t at = 0; at < count; at += kLanes) {
    Vec x[Cell::kGates], h[Cell::kGates], kept[kSavedGates];
    for (int g = 0; g < Cell::kGates; ++g) {
      x[g] = load(from_input.gates[g][r] + at), h[g] = load(from_hidden.gates[g][r] + at);
    }
    const CellState next = Cell::forward(x, h, {load(hidden + at), load(cell + at)}, kept);
    store(hidden + at, next.hidden), store(cell + at, next.cell);
    for (int g = 0; saved.data && g < kSavedGates; ++g) store(saved[g] + at, kept[g]);
  }
}

template <typename Cell>
inline void cell(const Call& c) {
  const Tasks tasks(c, c.rows, c.inputs + c.units, c.units, Cell::kGates);
  tasks.run([&](Range rows, Range part, int64_t, Scratch& scratch) {
    const auto old_state = [&](int64_t r, float* to) {
      load_row(row_of(c.hidden, c.dtype, r), c.units, to);
    };
    const Product of_input = input_product(c, rows, scratch);
    const Product of_hidden(c, hidden_weight(c), rows, old_state, scratch);
    GateBlocks<Cell> from_input(rows.size(), scratch), from_hidden(rows.size(), scratch);
    const Rows state = take_zeros(2, kBlockOutputs, scratch);
    const Rows saved = c.gates ? take_rows(kSavedGates, kBlockOutputs, scratch) : Rows{};
    for_each_block(part, [&](Range units) {
      from_input.compute(of_input, units, c.units);
      from_hidden.compute(of_hidden, units, c.units);
      const int64_t count = units.size();
      for (int64_t r = rows.begin; r < rows.end; ++r) {
        const auto in = [&](const Operand& x) { return row_of(x, c.dtype, r) + units.begin; };
        load_row(in(c.hidden), count, state[0]);
        if (c.cell) load_row(in(c.cell), count, state[1]);
        update_units(from_input, from_hidden, r - rows.begin, count, state[0], state[1], saved);
        store_row(state[0], count, in(c.new_hidden));
        if (c.cell) store_row(state[1], count, in(c.new_cell));
        for (int g = 0; c.gates && g < kSavedGates; ++g) {
          memcpy(c.gates.at<float>(r) + g * c.units + units.begin, saved[g], count * sizeof(float));
        }
      }
    });
  });
}

// A cell run over whole sequences, given what their inputs add to the gates. `places` has the row
// of each position in `input_gates` and in `states`, or -1 for padding.
template <typename Cell>
inline void run_sequence(const Call& c) {
  Scratch shared;
  // Each step reads all units of the last state while it writes its own, hence two.
  const Rows hidden = take_zeros(c.batch, c.units, shared);
  const Rows next = take_zeros(c.batch, c.units, shared);
  const Rows cells = take_zeros(c.batch, c.units, shared);
  int64_t* running = shared.take<int64_t>(c.batch);
  for (int64_t b = 0; b < c.batch; ++b) {
    load_row(row_of(c.hidden, c.dtype, b), c.units, hidden[b]);
    if (c.cell) load_row(row_of(c.cell, c.dtype, b), c.units, cells[b]);
  }
  for (int64_t step = 0; step < c.length; ++step) {
    const int64_t t = c.reverse ? c.length - 1 - step : step;
    int64_t count = 0;
    for (int64_t b = 0; b < c.batch; ++b) {
      if (c.places.at<int64_t>(b)[t] >= 0) running[count++] = b;
    }
    if (count == 0) continue;
    const auto last_state = [&](int64_t r, float* to) {
      load_row({reinterpret_cast<char*>(hidden[running[r]]), DType::kFloat32}, c.units, to);
    };
    const Tasks tasks(c, count, c.units, c.units, Cell::kGates);
    tasks.run([&](Range rows, Range part, int64_t, Scratch& scratch) {
      const Product of_hidden(c, hidden_weight(c), rows, last_state, scratch);
      GateBlocks<Cell> from_input(rows.size(), scratch), from_hidden(rows.size(), scratch);
      for_each_block(part, [&](Range units) {
        from_hidden.compute(of_hidden, units, c.units);
        for (int64_t r = 0; r < rows.size(); ++r) {
          const int64_t b = running[rows.begin + r], place = c.places.at<int64_t>(b)[t];
          for (int g = 0; g < Cell::kGates; ++g) {
            const Row given =
                row_of(c.input_gates, DType::kFloat32, place) + (g * c.units + units.begin);
            load_row(given, units.size(), from_input.gates[g][r]);
          }
          float* own = next[b] + units.begin;
          memcpy(own, hidden[b] + units.begin, units.size() * sizeof(float));
          update_units(from_input, from_hidden, r, units.size(), own, cells[b] + units.begin, {});
          store_row(own, units.size(), row_of(c.states, c.dtype, place) + units.begin);
        }
      });
    });
    for (int64_t r = 0; r < count; ++r) {
      memcpy(hidden[running[r]], next[running[r]], c.units * sizeof(float));
    }
  }
  for (int64_t b = 0; b < c.batch; ++b) {
    store_row(hidden[b], c.units, row_of(c.new_hidden, c.dtype, b));
    if (c.cell) store_row(cells[b], c.units, row_of(c.new_cell, c.dtype, b));
  }
}

template <typename Cell>
inline void sequence(const Call& c) {
  with_team([&] { run_sequence<Cell>(c); });
}

// Fills the gates' gradients and the cell's, and `direct` with the hidden state's that skips them.
template <typename Cell>
inline void gates_backward(const Call& c, int64_t r, float* direct) {
  Scratch scratch;
  const Rows saved = take_rows(kSavedGates, c.units, scratch);
  const Rows grad_x = take_rows(Cell::kGates, c.units, scratch);
  const Rows grad_h = take_rows(Cell::kGates, c.units, scratch);
  const auto loaded = [&](const Operand& tensor) {
    float* row = take_zeros(1, c.units, scratch).data;
    if (tensor) load_row(row_of(tensor, c.dtype, r), c.units, row);
    return row;
  };
  const float *hidden = loaded(c.hidden), *cell = loaded(c.cell);
  const float* grad_hidden = loaded(c.grad_new_hidden);
  float* grad_cell = loaded(c.grad_new_cell);
  const auto gate_of = [&](const Operand& x, int g) {
    return row_of(x, DType::kFloat32, r) + g * c.units;
  };
  for (int g = 0; g < kSavedGates; ++g) load_row(gate_of(c.gates, g), c.units, saved[g]);
  for (int64_t at = 0; at < padded(c.units); at += kLanes) {
    Vec kept[kSavedGates], x[Cell::kGates], h[Cell::kGates];
    for (int g = 0; g < kSavedGates; ++g) kept[g] = load(saved[g] + at);
    const CellState old = Cell::backward(kept, {load(hidden + at), load(cell + at)},
                                         {load(grad_hidden + at), load(grad_cell + at)}, x, h);
    store(direct + at, old.hidden), store(grad_cell + at, old.cell);
    for (int g = 0; g < Cell::kGates; ++g) store(grad_x[g] + at, x[g]), store(grad_h[g] + at, h[g]);
  }
  for (int g = 0; g < Cell::kGates; ++g) {
    store_row(grad_x[g], c.units, gate_of(c.grad_gates, g));
    if (c.grad_hidden_gates) store_row(grad_h[g], c.units, gate_of(c.grad_hidden_gates, g));
  }
  if (c.grad_cell) store_row(grad_cell, c.units, row_of(c.grad_cell, c.dtype, r));
}

template <typename Cell>
inline void cell_backward(const Call& c) {
  Scratch scratch;
  const Rows direct = take_zeros(c.rows, c.units, scratch);
  for_each_task(c.rows, threads_for(c.rows * c.outputs),
                [&](int64_t r) { gates_backward<Cell>(c, r, direct[r]); });
  // In an LSTM both products feed the gates alike.
  const Operand& grad_gates = c.grad_hidden_gates ? c.grad_hidden_gates : c.grad_gates;
  const Rows grad_hidden = take_rows(c.rows, c.units, scratch);
  input_gradient(grad_gates, DType::kFloat32, c.hidden_weight, c, c.units, grad_hidden);
  add_row(direct.data, c.rows * direct.stride, grad_hidden.data);
  store_rows(grad_hidden, c, c.units, c.grad_hidden);
  if (!c.grad_input) return;
  const Rows grad_input = take_rows(c.rows, c.inputs, scratch);
  input_gradient(c.grad_gates, DType::kFloat32, c.weight, c, c.inputs, grad_input);
  store_rows(grad_input, c, c.inputs, c.grad_input);
}

}  // namespace attnfast::cpu::ATTNFAST_ISA
