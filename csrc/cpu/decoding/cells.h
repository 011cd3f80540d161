// GRU and LSTM cells. A task computes every gate of its own units, so one pass does it all.
#pragma once

#include "cpu/decoding/gates.h"
#include "cpu/decoding/product.h"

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

inline void save_units(const float* from, Range units, float* row) {
  store_row(from, units.size(), {reinterpret_cast<char*>(row + units.begin), DType::kFloat32});
}

inline void save_gates(Rows saved, Range units, int64_t all_units, float* row) {
  for (int g = 0; g < kSavedGates; ++g) save_units(saved[g], units, row + g * all_units);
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
        if (c.gates) save_gates(saved, units, c.units, c.gates.at<float>(r));
      }
    });
  });
}

// Lists the sequences that have a position t, and counts them.
inline int64_t list_running(const Call& c, int64_t t, int64_t* running) {
  int64_t count = 0;
  for (int64_t b = 0; b < c.batch; ++b) {
    if (c.places.at<int64_t>(b)[t] >= 0) running[count++] = b;
  }
  return count;
}

// A cell run over whole sequences, given what their inputs add to the gates. `places` has the row
// of each position in `input_gates` and in `states`, or -1 for padding. For a backward it saves
// each position's gates and old state.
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
    const int64_t count = list_running(c, t, running);
    if (count == 0) continue;
    const auto last_state = [&](int64_t r, float* to) {
      load_row({reinterpret_cast<char*>(hidden[running[r]]), DType::kFloat32}, c.units, to);
    };
    const Tasks tasks(c, count, c.units, c.units, Cell::kGates);
    tasks.run([&](Range rows, Range part, int64_t, Scratch& scratch) {
      const Product of_hidden(c, hidden_weight(c), rows, last_state, scratch);
      GateBlocks<Cell> from_input(rows.size(), scratch), from_hidden(rows.size(), scratch);
      const Rows saved = c.all_gates ? take_rows(kSavedGates, kBlockOutputs, scratch) : Rows{};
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
          float* own_cell = cells[b] + units.begin;
          if (c.all_hidden) save_units(own, units, c.all_hidden.at<float>(place));
          if (c.all_cells) save_units(own_cell, units, c.all_cells.at<float>(place));
          update_units(from_input, from_hidden, r, units.size(), own, own_cell, saved);
          if (c.all_gates) save_gates(saved, units, c.units, c.all_gates.at<float>(place));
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

}  // namespace attnfast::cpu::ATTNFAST_ISA
