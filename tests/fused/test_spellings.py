"""What a block finds, and that it computes the same."""

from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast import backends, heuristics
from tests.fused.common import assert_as_eager, infer, infer_strictly, loss_of, train
from tests.spellings import (
    BATCH,
    KEYS,
    VALUES,
    WIDTH,
    Decoder,
    Spelling,
    covering,
    decoder_spellings,
)

pytestmark = pytest.mark.usefixtures("small_problems_count")

# A joined projection leaves no choice of query or join.
COVERING = covering(
    projection=["linear", "once", "joined", "1x1", "3x3"],
    again=["permuted", "copied", "shrinking", "beams", "gathered", "same"],
    query=["unsqueeze", "expand", "repeat", "unsqueeze", "unsqueeze", "repeat"],
    join=["in place", "flat view", "plus", "plus", "expand_as", "plus"],
    term=["dense", None, "coverage", "location"],
    activation=["ReLU in place", "idle Dropout", "tanh", "relu", "leaky_relu", "tanh in place"],
    score=["normalised", "Linear", "convolution", "bmm, expanded", "matmul", "sum"],
    then=["renormalised", "clipped", "halved", "masked"],
    total=["product", "two axes", "einsum", "bmm", "matmul"],
    cell=["GRUCell", "LSTMCell", "GRU 2", "LSTM 2"],
)
runs = st.sampled_from([train, infer, infer_strictly])


@pytest.mark.parametrize("run", [train, infer_strictly])
@pytest.mark.parametrize("spelling", COVERING, ids=range(len(COVERING)))
def test_each_spelling_is_found(cpu, spelling, run):
    report = assert_as_eager(Decoder(spelling), run)
    assert " scores" in report and "passed over" not in report
    assert ("low-rank" in report) == (spelling.term in ("coverage", "location"))
    assert "on kernels: cell" in report
    assert cpu.kernels_run >= ({"scores", "cell"} if run is train else {"program"})
    if spelling.projection != "once":
        assert "hoisted: attention.of_keys" in report
    if run is train:
        assert "deferred: cell" in report
        assert ("gradient of the keys" in report) == (spelling.term != "dense")
        assert ("weighted sum (" in report) == (spelling.total != "two axes")


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])  # each takes a capture, so none is shrunk
@given(decoder_spellings, runs, st.integers(0, 99))
def test_any_mixture_of_spellings(spelling, run, seed):
    assert " scores" in assert_as_eager(Decoder(spelling, seed), run)


@pytest.mark.parametrize("change", [{"term": "coverage"}, {"projection": "joined"}])
def test_large_tensors_are_made_once_and_not_at_every_step(change, monkeypatch):
    def count(steps):
        monkeypatch.setattr("tests.spellings.STEPS", steps)
        with attnfast.fused(model), torch.profiler.profile(profile_memory=True) as profile:
            train(model)
        sizes = {4 * BATCH * KEYS * x for x in (WIDTH, VALUES)}
        return sum(event.self_cpu_memory_usage in sizes for event in profile.events())

    model = Decoder(Spelling(**change))
    with attnfast.fused(model):
        train(model)
    assert 0 < count(23) <= count(11) + 1


@pytest.mark.parametrize(
    ("dtype", "autocast", "change"),
    [
        (torch.bfloat16, True, {}),
        (torch.float16, False, {}),
        (torch.bfloat16, False, {"projection": "joined", "total": "bmm", "cell": "GRU 2"}),
        (torch.float16, True, {"projection": "joined", "total": "bmm", "cell": "GRU 2"}),
    ],
)
def test_half_precision(cpu, dtype, autocast, change):
    def run(model, exact=False):
        with torch.autocast("cpu", dtype, enabled=autocast and not exact):
            outputs = model()
            inferred = infer(model)
        wanted = [model.encoded, model.first]
        return [*outputs, *inferred, *torch.autograd.grad(loss_of(outputs), wanted)]

    model = Decoder(Spelling(term="coverage", **change)).to(dtype)
    model = model.float() if autocast else model
    expected = run(model)
    with attnfast.fused(model) as report:
        actual = run(model)
    with attnfast.use_backend("reference"):
        exact = run(model.double(), exact=True)
    assert "tanh scores and a low-rank term" in str(report)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    joined = [torch.cat([x.float().flatten() for x in each]) for each in (actual, exact, expected)]
    assert attnfast.accuracy.violation(*joined) is None


def test_many_queries_and_heads(cpu):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.of_query, self.of_keys = nn.Linear(9, 8), nn.Linear(9, 8)
            self.v, self.x = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(2, 5, 9))

        def forward(self):
            query, keys = (f(self.x).view(2, 5, 2, 4) for f in (self.of_query, self.of_keys))
            return [((query[:, :, None] + keys[:, None]).tanh() * self.v).sum(-1)]

    assert "tanh scores" in assert_as_eager(Heads(), train, calls=4)


@pytest.mark.parametrize("run", [train, infer])
@pytest.mark.parametrize("prepares", [False, True])
def test_a_step_around_attnfasts_own_layer(cpu, run, prepares):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.cell = attnfast.AdditiveAttention(9, 9, 20), nn.GRUCell(9, 9)
            self.encoded = nn.Parameter(torch.randn(3, 8, 9))

        def step(self, state, keys):
            return self.cell(self.attention(state, keys)[0], state)

        def forward(self):
            keys = self.attention.prepare(self.encoded) if prepares else self.encoded
            states = [self.encoded[:, 0] * 1]
            for _ in range(6):
                states.append(self.step(states[-1], keys))
            return states

    with mock.patch.object(backends.forced, "name", None):  # float64 needs the reference
        report = assert_as_eager(Own(), run)
    assert "on kernels: cell" in report and ("hoisted" in report) != prepares


def test_a_quantized_model(cpu):
    model = attnfast.quantize(Decoder())
    expected = infer(model)
    with attnfast.fused(model) as report:
        torch.testing.assert_close(infer(model), expected)
    assert "fused: step: tanh scores" in str(report)
    assert "hoisted: attention.of_keys" in str(report) and "program" in cpu.kernels_run


class Recurrent(nn.Module):
    """As the tutorial's, with a table that is tied to its output."""

    def __init__(self, read):
        super().__init__()
        self.table, self.gru, self.out = nn.Embedding(9, 8), nn.GRU(8, 8), nn.Linear(8, 9)
        self.out.weight, self.read = self.table.weight, read

    def step(self, tokens, hidden):
        x, hidden = self.gru(self.table(tokens), hidden.to(self.gru.weight_hh_l0.dtype))
        return x @ self.out.weight.T if self.read else self.out(x), hidden

    def forward(self, hidden):
        steps = []
        for token in range(8):
            logits, hidden = self.step(torch.full((1, 3), token), hidden)
            steps.append(logits)
        return torch.stack(steps)


@pytest.mark.parametrize("read", [False, True])
def test_a_quantized_network_is_served_with_gradients_on(cpu, read):
    model, hidden = attnfast.quantize(Recurrent(read)), torch.randn(1, 3, 8)
    expected = model(hidden)
    with attnfast.fused(model) as report:
        torch.testing.assert_close(model(hidden), expected)
    assert ("passed over: step: it reads a quantized layer's weight" in str(report)) == read
    assert read or any(b"int8_lookup" in x[1] for x in cpu.calls if x[0] == "program")
    with attnfast.fused(model), pytest.raises(RuntimeError, match="is for inference"):
        model(hidden.requires_grad_()).sum().backward()


def test_a_problem_that_grows_is_captured_anew(monkeypatch):
    monkeypatch.setattr(heuristics, "SMALLEST_FUSED_IN_TRAINING", BATCH * KEYS * WIDTH)
    model = Decoder(Spelling(projection="once"))
    with attnfast.fused(model) as report:
        model.encoded.data, whole = model.encoded.data[:4], model.encoded.data
        model()
        assert "too small to gain in training" in str(report) and "fused:" not in str(report)
        model.encoded.data = whole
        model()
    assert "tanh scores (3x)" in str(report)
