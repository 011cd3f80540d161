"""Autograd's details are as in eager code, whichever parameters are frozen."""

import gc
import weakref

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast import heuristics
from attnfast.capture import cache
from attnfast.core import kernels
from attnfast.core.deferred import weights as deferred_weights
from tests.fused.small import WIDTH, Decoder, check_same, new_keys

pytestmark = pytest.mark.usefixtures("small_problems_count")

PARTS = ["of_query", "of_keys", "score", "cell", "keys"]


class Returning(Decoder):
    def parts(self, state, keys):
        state = self.step(state, keys)
        return state, (2 * state)[:, :5], keys.detach(), state.detach()


@settings(max_examples=5)
@given(st.sets(st.sampled_from(PARTS)), st.booleans(), st.booleans())
@example(set(PARTS), False, False)
@example(set(), True, True)
@example(set(PARTS[:-1]), True, False)
def test_frozen_parts(cpu, frozen, shrinks, truncates):
    def use(model):
        keys, bias = (
            new_keys(6).requires_grad_("keys" not in frozen),
            torch.ones(5, requires_grad=True),
        )
        for name in frozen - {"keys"}:
            getattr(model, name).requires_grad_(False)
        state, needs = torch.ones(6, WIDTH), []
        for rows in [6] * 5 + [5, 4, 3] * shrinks:
            state = state[:rows].detach() if truncates else state[:rows]
            state, part, *_ = results = model.parts(state, keys[:rows])
            needs.append([x.requires_grad for x in results])
        leaves = [x for x in (keys, bias, *model.parameters()) if x.requires_grad]
        return needs, torch.autograd.grad(part.add_(bias).square().sum(), leaves)

    cache._of_code.clear()
    assert "tanh scores" in check_same(Returning, use, torch.enable_grad)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_the_input_of_a_frozen_cell_may_be_reused(cpu, kind):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.adapter = (
                kind(WIDTH, WIDTH).requires_grad_(False),
                nn.Linear(WIDTH, WIDTH),
            )

        def forward(self, x, state):
            new = self.cell(x, state if kind is nn.GRUCell else (state, state + 1))
            return self.adapter(new if kind is nn.GRUCell else new[0])

    def use(model):
        x, state = torch.ones(3, WIDTH), torch.ones(3, WIDTH)
        for _ in range(9):
            state = model(x.normal_(), state)
        return torch.autograd.grad(state.sum(), model.adapter.weight)

    assert "cell" in check_same(Adapted, use, torch.enable_grad)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("name", ["of_query", "of_keys", "cell"])
@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_the_older_backward_hook_sees_torchs_own_node(name, early):
    def clamp(_, gradients, __):
        return tuple([x if x is None else x.clamp(-0.01, 0.01) for x in gradients])

    def use(model):
        early or model(new_keys())
        getattr(model, name).register_backward_hook(clamp)
        return [
            torch.autograd.grad(model(new_keys()).sum(), list(model.parameters())) for _ in range(2)
        ]

    check_same(Decoder, use, torch.enable_grad)


@pytest.mark.parametrize("backward", [False, True])
def test_patch_keeps_no_batch_alive_for_a_loop_outside_the_model(backward):
    model, encoder = Decoder(), nn.Linear(WIDTH, WIDTH)

    def train():
        batch = new_keys()
        keys, state = encoder(batch).tanh(), torch.ones(3, WIDTH)
        for _ in range(6):
            state = model.step(state, keys)
        backward and state.sum().backward(retain_graph=True)
        return weakref.ref(batch.untyped_storage()), weakref.ref(keys.untyped_storage())

    attnfast.patch(model)
    for _ in range(5):  # until every step has its capture
        train()
    gc.disable()
    try:
        assert [x() for x in train()] == [None, None]
    finally:
        gc.enable()
        attnfast.unpatch(model)


@pytest.mark.parametrize(
    ("kind", "batch_first", "rows"), [(nn.GRU, True, 1), (nn.LSTM, True, 3), (nn.GRU, False, 3)]
)
def test_the_output_of_one_layer_is_not_its_state(cpu, kind, batch_first, rows):
    class OneLayer(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = kind(WIDTH, WIDTH, bias=batch_first, batch_first=batch_first)

        def forward(self, x, state):
            return self.network(x, state)

    def use(model):
        x, state = torch.ones(rows, WIDTH).unsqueeze(int(batch_first)), torch.ones(1, rows, WIDTH)
        state = state if kind is nn.GRU else (state, state + 1)
        for _ in range(9):
            x, state = model(x, state)
            x = x.mul_(2) if kind is nn.GRU else 2 * x  # torch's LSTM saves its output
        return x, state, torch.autograd.grad(x.square().sum(), list(model.parameters()))

    assert "network: cell" in check_same(OneLayer, use, torch.enable_grad)
    assert "cell_backward" in cpu.kernels_run


def test_a_layer_of_many_rows_trains_on_kernels_where_blas_is_slow(cpu, monkeypatch):
    monkeypatch.setattr(deferred_weights, "pays", lambda *_: False)
    monkeypatch.setattr(heuristics, "MOST_ROWS_IN_TRAINING", 0)
    monkeypatch.setattr(heuristics, "SMALLEST_SERVED_WORK_TO_OUTRUN_BLAS", 0)
    monkeypatch.setattr(kernels, "outrun_blas", lambda *_: True)

    def use(model):
        return torch.autograd.grad(model(new_keys()).sum(), list(model.parameters()))

    assert "on kernels: cell: cell" in check_same(Decoder, use, torch.enable_grad)
    assert "weight_gradient" in cpu.kernels_run
