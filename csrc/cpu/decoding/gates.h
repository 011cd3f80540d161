// The arithmetic of torch's GRU and LSTM on one vector of units, forward and backward.
#pragma once

#include "cpu/functions.h"

namespace attnfast::cpu::ATTNFAST_ISA {

// The forward keeps four vectors for the backward.
constexpr int kSavedGates = 4;

template <int kCount>
ATTNFAST_INLINE void sigmoid_each(Vec (&x)[kCount]) {
  for (Vec& one : x) one = at_most(at_least(-one, splat(-80.0f)), splat(80.0f));
  exp_each(x);
  for (Vec& one : x) one = 1.0f / (1.0f + one);
}

struct CellState {
  Vec hidden, cell;
};

struct Gru {
  static constexpr int kGates = 3;

  // x and h: what the input and the old state give each gate.
  static ATTNFAST_INLINE CellState forward(const Vec (&x)[kGates], const Vec (&h)[kGates],
                                           CellState old, Vec (&saved)[kSavedGates]) {
    Vec sigmoids[] = {x[0] + h[0], x[1] + h[1]};
    sigmoid_each(sigmoids);
    const Vec reset = sigmoids[0], update = sigmoids[1], fresh = tanh(fma(reset, h[2], x[2]));
    saved[0] = reset, saved[1] = update, saved[2] = fresh, saved[3] = h[2];
    return {fma(update, old.hidden - fresh, fresh), Vec{}};
  }

  // Fills the gradients of x and h. Returns the part of the old state's that passes no weight.
  static ATTNFAST_INLINE CellState backward(const Vec (&saved)[kSavedGates], CellState old,
                                            CellState grad, Vec (&x)[kGates], Vec (&h)[kGates]) {
    const Vec reset = saved[0], update = saved[1], fresh = saved[2];
    x[2] = grad.hidden * (1.0f - update) * fma(-fresh, fresh, splat(1.0f));
    h[2] = x[2] * reset;
    x[0] = h[0] = h[2] * saved[3] * (1.0f - reset);
    x[1] = h[1] = grad.hidden * (old.hidden - fresh) * update * (1.0f - update);
    return {grad.hidden * update, Vec{}};
  }
};

struct Lstm {
  static constexpr int kGates = 4;

  static ATTNFAST_INLINE CellState forward(const Vec (&x)[kGates], const Vec (&h)[kGates],
                                           CellState old, Vec (&saved)[kSavedGates]) {
    Vec sigmoids[] = {x[0] + h[0], x[1] + h[1], x[3] + h[3]};
    sigmoid_each(sigmoids);
    const Vec in = sigmoids[0], forget = sigmoids[1], out = sigmoids[2], fresh = tanh(x[2] + h[2]);
    saved[0] = in, saved[1] = forget, saved[2] = fresh, saved[3] = out;
    const Vec cell = fma(forget, old.cell, in * fresh);
    return {out * tanh(cell), cell};
  }

  static ATTNFAST_INLINE CellState backward(const Vec (&saved)[kSavedGates], CellState old,
                                            CellState grad, Vec (&x)[kGates], Vec (&h)[kGates]) {
    const Vec in = saved[0], forget = saved[1], fresh = saved[2], out = saved[3];
    const Vec squashed = tanh(fma(forget, old.cell, in * fresh));
    const Vec cell = fma(grad.hidden * out, fma(-squashed, squashed, splat(1.0f)), grad.cell);
    x[0] = h[0] = cell * fresh * in * (1.0f - in);
    x[1] = h[1] = cell * old.cell * forget * (1.0f - forget);
    x[2] = h[2] = cell * in * fma(-fresh, fresh, splat(1.0f));
    x[3] = h[3] = grad.hidden * squashed * out * (1.0f - out);
    return {Vec{}, cell * forget};
  }
};

}  // namespace attnfast::cpu::ATTNFAST_ISA
