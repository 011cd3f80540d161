"""One step of a stacked `nn.LSTM` or `nn.GRU` runs on our cells, with torch's own dropout."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from attnfast.runtime.fused_operators import is_stack_of_cells, stack_of_cells
from tests.engine.common import check_search, kinds, program_of
from tests.fused.small import WIDTH, Decoder, check_same, new_keys


def torchs_cell(rows, state, *weights):
    if len(state) == 1:
        return [torch.gru_cell(rows, state[0], *weights)]
    return torch.lstm_cell(rows, state, *weights)


@given(
    kind=st.sampled_from([nn.GRU, nn.LSTM]),
    layers=st.integers(2, 4),
    rows=st.integers(1, 9),
    dropout=st.sampled_from([0.1, 0.5, 1.0]),
    switches=st.tuples(*[st.booleans()] * 5),
)
def test_the_random_numbers_are_torchs(kind, layers, rows, dropout, switches):
    bias, batch_first, train, with_onednn, records = switches
    network = kind(5, 19, layers, bias, batch_first, dropout).train(train)
    inputs, state = torch.randn(rows, 5).unsqueeze(int(batch_first)), torch.randn(layers, rows, 19)
    state = (state, state.cos()) if kind is nn.LSTM else state
    given = list(network.parameters()), bias, layers, dropout, train, False, batch_first
    assert is_stack_of_cells(*given)
    with pytest.MonkeyPatch.context() as patch, torch.set_grad_enabled(records):
        patch.setattr(torch.backends.mkldnn, "enabled", with_onednn)
        with torch.random.fork_rng([]):
            output, last = network(inputs, state)
            expected = output, *(last if kind is nn.LSTM else [last]), torch.rand(3)
        actual = *stack_of_cells(torchs_cell, inputs, state, *given), torch.rand(3)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("dropout", "train"), [(0.3, True), (0.3, False), (0.0, True)])
def test_a_gpu_keeps_cudnns_dropout(dropout, train):
    with FakeTensorMode():
        weights = [torch.empty(4, 4, device="cuda")] * 8
    is_stack = is_stack_of_cells(weights, True, 2, dropout, train, False, False)
    assert is_stack != (dropout > 0 and train)


class Stacked(Decoder):
    def __init__(self, kind):
        super().__init__()
        self.stack = kind(WIDTH, WIDTH, 3, dropout=0.4, batch_first=kind is nn.GRU)

    def step(self, state, keys):
        rows = super().step(state, keys).unsqueeze(int(self.stack.batch_first))
        return self.stack(rows)[0].view_as(state)


@pytest.mark.usefixtures("small_problems_count")
@pytest.mark.parametrize(
    ("kind", "mode"),
    [(nn.LSTM, "training"), (nn.GRU, "training"), (nn.LSTM, "program"), (nn.GRU, "autocast")],
)
def test_a_block_gives_eagers_results_for_the_same_seed(cpu, kind, mode):
    def use(model):
        casts = torch.autocast("cpu") if mode == "autocast" else contextlib.nullcontext()
        with casts:
            state = model(new_keys())
        if mode == "training":
            state.sum().backward()
        # Half precision rounds otherwise in fused scores, but another mask would change far more.
        return (
            state.float() / (1000 if mode == "autocast" else 1),
            torch.rand(3),
            [x.grad for x in model.parameters()],
        )

    report = check_same(
        lambda: Stacked(kind), use, torch.no_grad if mode == "program" else torch.enable_grad
    )
    assert ("on kernels: stack: cell" in report) == (mode != "autocast")
    assert "tanh scores" in report and ("program" in cpu.kernels_run) == (mode == "program")


def test_a_search_draws_as_the_step_would(cpu, captures_at_once):
    embed, network, output = nn.Embedding(9, 8), nn.GRU(8, 8, 2, dropout=0.4), nn.Linear(8, 9)

    def step(tokens, hidden):
        first = hidden.flatten(0, 1).transpose(0, 1).contiguous()
        top, last = network(embed(tokens.view(1, -1)), first)
        return top.view(*tokens.shape, 8), last.transpose(0, 1).reshape(hidden.shape)

    check_search(step, torch.randn(2, 2, 8), output)
    found = [x for x in kinds(program_of(step).step) if x in ("cell", "dropout")]
    assert found == ["cell", "dropout", "cell"]
