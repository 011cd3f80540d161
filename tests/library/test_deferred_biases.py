"""A bias gets its gradient with its weight's, at the end of the pass."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from attnfast.core import cells, products
from attnfast.core.deferred import matrices
from attnfast.core.deferred.weights import deferring


@pytest.mark.parametrize("case", ["plain", "tied", "computed", "frozen", "alone", "spilt", "twice"])
def test_a_linear_layers_bias(any_size_pays, monkeypatch, case):
    weight, bias, other = (nn.Parameter(torch.randn(x) / 2) for x in ((4, 4), 4, 4))
    start, waited, add_up = torch.randn(3, 4), [], matrices.PassBuffer.add_up
    monkeypatch.setattr(
        matrices.PassBuffer, "add_up", lambda x, *y: waited.append(y[-1]) or add_up(x, *y)
    )
    if case == "spilt":
        monkeypatch.setattr(matrices, "MOST_SAVED_BYTES", 100)
    bias.requires_grad_(case != "frozen")
    wanted = {"tied": [weight, bias, other], "frozen": [weight], "alone": [bias]}
    leaves = wanted.get(case, [weight, bias])

    def gradients(linear):
        rows = start
        with deferring({}):
            for step in range(5):
                own = other if case == "tied" and step % 2 else bias
                rows = linear(rows, weight, 2 * own if case == "computed" else own).tanh()
        found = torch.autograd.grad(rows.sum(), leaves, create_graph=case == "twice")
        return torch.autograd.grad(found[1].square().sum(), leaves) if case == "twice" else found

    torch.testing.assert_close(gradients(products.linear), gradients(functional.linear))
    assert set(waited) == {case not in ("computed", "frozen")}


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_a_cells_smaller_weight_and_its_biases_wait_too(monkeypatch, kind):
    cell, rows, waited, add_up = kind(400, 64), torch.randn(2, 400), [], matrices.PassBuffer.add_up
    monkeypatch.setattr(
        matrices.PassBuffer, "add_up", lambda x, *y: waited.append(y[-1]) or add_up(x, *y)
    )

    def gradients(step):
        state = (torch.ones(2, 64),) * (1 + (kind is nn.LSTMCell))
        with deferring({}):
            for _ in range(3):
                state = step(cell, rows, state)
        return torch.autograd.grad(state[0].sum(), list(cell.parameters()))

    def in_torch(cell, rows, state):
        return cell(rows, state) if kind is nn.LSTMCell else (cell(rows, *state),)

    torch.testing.assert_close(gradients(cells.call_cell), gradients(in_torch))
    assert waited == [True, True]
