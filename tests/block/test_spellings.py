"""What a block finds, and that it computes the same."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast.integrations.block import held
from tests.block.generated import (
    BATCH,
    CHOICES,
    KEYS,
    VALUES,
    WIDTH,
    Decoder,
    Spelling,
    assert_as_eager,
    infer,
    infer_strictly,
    loss_of,
    spellings,
    train,
)
from tests.integrations import models

ONE_AT_A_TIME = [{name: x} for name, options in CHOICES.items() for x in options]
runs = st.sampled_from([train, infer, infer_strictly])


@pytest.mark.parametrize("run", [train, infer_strictly])
@pytest.mark.parametrize("change", ONE_AT_A_TIME, ids=lambda x: "-".join(map(str, *x.items())))
def test_each_spelling_is_found(cpu, change, run):
    spelling = Spelling(**change)
    report = assert_as_eager(Decoder(spelling), run)
    assert " scores" in report and "scores" in cpu.kernels_run
    assert ("low-rank" in report) == (spelling.term in ("coverage", "location"))
    assert "on kernels: cell" in report and "cell" in cpu.kernels_run
    has_new_history = spelling.again == "gathered" and run is train
    if spelling.projection not in ("once", "joined") and not has_new_history:
        assert "hoisted: attention.of_keys" in report
    if run is train:
        assert "weighted sum (" in report and "deferred: cell" in report
    assert has_new_history or spelling.projection == "once" or "passed over" not in report


@settings(max_examples=120)
@given(spellings, runs, st.booleans(), st.integers(0, 99))
def test_any_mixture_of_spellings(monkeypatch, spelling, run, like_a_gpu, seed):
    monkeypatch.setattr(held, "can_compare", lambda _: not like_a_gpu)
    assert_as_eager(Decoder(spelling, seed), run)


@pytest.mark.parametrize("change", [{}, {"again": "shrinking"}, {"projection": "joined"}])
def test_large_tensors_are_made_once_and_not_at_every_step(change, monkeypatch):
    def count(steps):
        monkeypatch.setattr("tests.block.generated.STEPS", steps)
        # Comparing the first rows of a tensor with time first would copy them.
        monkeypatch.setattr(held, "can_compare", lambda _: "again" not in change)
        model = Decoder(Spelling(term="coverage", **change))
        with attnfast.fused(model) as report:
            train(model)
            with torch.profiler.profile(profile_memory=True) as profile:
                model.encoded.data.neg_()
                train(model)
        assert "passed over" not in str(report)
        sizes = {4 * rows * KEYS * x for x in (WIDTH, VALUES) for rows in (2, BATCH)}
        return sum(event.self_cpu_memory_usage in sizes for event in profile.events())

    assert 0 < count(23) <= count(11) + 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("change", [{}, {"projection": "joined", "total": "bmm", "cell": "GRU"}])
def test_half_precision(cpu, dtype, autocast, change):
    def run(model, exact=False):
        with torch.autocast("cpu", dtype, enabled=autocast and not exact):
            outputs = model()
        return [*outputs, *torch.autograd.grad(loss_of(outputs), [model.encoded, model.first])]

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

    assert "tanh scores" in assert_as_eager(Heads(), train)


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.speechbrain("content"),
        lambda: models.speechbrain("location"),
        models.tacotron2,
        models.joeynmt,
    ],
    ids=["speechbrain", "speechbrain location", "tacotron2", "joeynmt"],
)
@pytest.mark.filterwarnings("ignore:Reached max decoder steps")
@pytest.mark.parametrize("patched", [False, True])
def test_real_models(cpu, make, patched):
    case = make()
    if patched:
        attnfast.patch(case.model)
    for run in (models.searched, models.trained):
        expected = [x.clone() for x in run(case, case.model)]
        with attnfast.fused(case.model) as report:
            models.assert_same(run(case, case.model), expected)
        assert patched or "tanh scores" in str(report)


def test_attnfasts_own_layer_stays_on_its_kernels(cpu):
    layer, query, keys = (
        attnfast.AdditiveAttention(9, 9, 20),
        torch.randn(3, 9),
        torch.randn(3, 8, 9),
    )
    expected = layer(query, keys)
    with attnfast.fused(layer):
        for _ in range(4):
            torch.testing.assert_close(layer(query, keys), expected)
    assert [call[0] for call in cpu.calls].count("attend") == 5


def test_small_problems_take_the_plain_path(monkeypatch):
    monkeypatch.undo()
    model = Decoder()
    expected = model()
    with attnfast.fused(model) as report:
        assert all(map(torch.equal, model(), expected))
    assert str(report) == "nothing was large enough to gain, so all ran as written"


def test_a_problem_that_grows_is_noticed(monkeypatch):
    model = Decoder(Spelling(projection="once"))
    with monkeypatch.context() as small, attnfast.fused(model) as report:
        small.setattr("tests.block.generated.KEYS", 3)
        model.encoded.data, whole = model.encoded.data[:3], model.encoded.data
        for _ in range(5):
            infer(model)
        assert "scores" not in str(report)
        small.undo()
        model.encoded.data = whole
        infer(model)
    assert "tanh scores (5x)" in str(report)
