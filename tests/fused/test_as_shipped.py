"""What is captured and when, with no threshold changed."""

import logging

import pytest
import torch
from torch import nn

import attnfast
from attnfast import heuristics
from attnfast.capture import site
from tests.fused.common import infer
from tests.integrations import batched_decoders, decoders, models
from tests.spellings import Decoder


@pytest.fixture
def captured(caplog):
    caplog.set_level(logging.INFO, "attnfast")
    return lambda: [x.split()[1] for x in caplog.messages if x.startswith("captured")]


def check(case, run, calls=2):
    expected = [x.clone() for x in run(case, case.model)]
    for _ in range(calls):
        with attnfast.fused(case.model) as report:
            models.assert_same(run(case, case.model), expected, tolerance=1e-4)
    return str(report)


def written(model, search="__call__"):
    return models.Case(model, "", lambda x: x(), lambda x: getattr(x, search)())


REAL = {
    "captioning": lambda: written(decoders.Captioner(4, 6, 256, 512, 300, 12), "search"),
    "OCR": lambda: written(decoders.TextReader(batch=10, steps=6), "search"),
    "pointer-generator": lambda: written(decoders.Summariser(2, 64, words=300, steps=6)),
    "tutorial": lambda: written(decoders.Tutorial(4, 64, 256, 300, steps=6), "search"),
    "SpeechBrain": lambda: models.speechbrain("content", frames=90, width=256, steps=6),
    "SpeechBrain, location": lambda: models.speechbrain("location", frames=90, width=256, steps=6),
    "Tacotron2": lambda: models.tacotron2(
        steps=6, letters=90, sizes=models.SMALL_TACOTRON2 | {"attention_hidden_dim": 256}
    ),
    "JoeyNMT": lambda: models.joeynmt(length=90, hidden=256),
}


@pytest.mark.parametrize(
    "name", [x if x == "captioning" else pytest.param(x, marks=pytest.mark.slow) for x in REAL]
)
@pytest.mark.filterwarnings("ignore:Reached max decoder steps")
def test_real_decoders(cpu, name):
    case = REAL[name]()
    report = check(case, models.trained)
    assert " scores" in report and "gradient of the keys" in report
    assert "scores_backward" in cpu.kernels_run
    cpu.calls.clear()
    assert " scores" in check(case, models.searched) and "program" in cpu.kernels_run


def test_the_outermost_step_is_captured_once_at_its_fourth_call(captured):
    model = decoders.Tutorial(batch=2, steps=9)
    with attnfast.fused(model) as report, torch.no_grad():
        model.search()
    assert captured() == ["Tutorial.forward_step"]
    assert str(report).splitlines() == [
        "hoisted: of_keys: projection of the keys (5x)",
        "fused: forward_step: tanh scores (6x)",
        "on kernels: of_state: product (6x)",
        "on kernels: gru: cell (6x)",
        "on kernels: output: product (6x)",
    ]


@torch.no_grad()
def test_one_capture_serves_all_sizes_and_copies(captured):
    for batch, keys in [(9, 200), (5, 40), (3, 3), (2, 8)]:
        model = decoders.ImageAttention(8, 8, 64)
        with attnfast.fused(model) as report:
            for _ in range(3):
                model(torch.randn(batch, keys, 8), torch.randn(batch, 8))
        assert "relu scores" in str(report)
    assert captured() == ["ImageAttention.forward"]


@torch.no_grad()
def test_a_call_that_was_too_small_is_tried_again_when_it_has_grown(captured):
    model = decoders.ImageAttention(8, 8, 64)
    for keys, line in [(3, "it is too small to gain"), (900, "relu scores")]:
        with attnfast.fused(model) as report:
            for _ in range(heuristics.UNCOUNTED_CALLS + 9):
                model(torch.randn(2, keys, 8), torch.randn(2, 8))
        assert line in str(report)
    assert captured() == ["ImageAttention.forward"]


@torch.no_grad()
def test_layers_that_cannot_gain_are_seldom_watched_but_not_given_up(monkeypatch):
    watched, due = [], site.Site.is_nearly_due
    monkeypatch.setattr(site.Site, "is_nearly_due", lambda *x: watched.append(1) or due(*x))
    model = decoders.InlineReader(batch=1, keys=3, width=64, steps=6)
    with attnfast.fused(model):
        model(), model()
    watched.clear()
    with attnfast.fused(model) as report:
        for _ in range(10):
            model()
    assert len(watched) == 10
    assert str(report).splitlines() == [
        "passed over: the model: its loop calls layers one by one: "
        "move the step into a method (10x)",
        "passed over: the model: in TextReader.one_hot, it is too small to gain (10x)",
    ]
    model.encoded.data = torch.randn(1, 300, 64)
    with attnfast.fused(model) as report:
        for _ in range(heuristics.UNCOUNTED_CALLS):
            model()
    assert "hoisted: cell.of_keys" in str(report)


def counts(decoder, place, x):
    decoder.kept.append(0)
    return x


@pytest.mark.parametrize(
    ("interfere", "reason"),
    [
        (lambda x, at, y: y if at != "state" or y.sum() > -99 else -y, "reads a tensor's values"),
        (lambda x, at, y: counts(x, at, y) if at == "state" else y, "`len(self.kept)` keeps"),
    ],
)
def test_a_step_that_cannot_be_captured_leaves_it_to_its_callees(captured, interfere, reason):
    class Unsteady(Decoder):
        def step(self, state, values, keys, history):
            context, weights = self.attention(state, values, keys, history)
            return interfere(self, "state", self.update(context, state)), weights

        def forward(self):
            state, self.kept = self.first * 1, []
            for _ in range(30):
                state, _ = self.step(state, self.encoded.permute(1, 0, 2), None, None)
            return state

    model = Unsteady(width=512)
    expected = infer(model)
    with attnfast.fused(model) as report:
        torch.testing.assert_close(infer(model), expected)
    assert "fused: attention: tanh scores" in str(report) and len(captured()) <= 4
    (line,) = [x for x in str(report).splitlines() if x.startswith("passed over: step: ")]
    assert reason in line


def test_a_loop_that_calls_no_module_is_not_unrolled(captured):
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(600))

        def forward(self, x):
            for _ in range(1000):
                x = nn.functional.linear(x, self.weight)
            return x

    model = Bare()
    with attnfast.fused(model) as report, torch.no_grad():
        for _ in range(3):
            model(torch.ones(1, 600))
    assert not captured() and "again and again, as a loop does" in str(report)


def test_a_step_that_is_written_out_in_its_loop(cpu):
    report = check(written(decoders.InlineReader(batch=10, steps=6)), models.trained)
    assert "hoisted: cell.of_keys" in report and "deferred: cell.rnn" in report
    assert "passed over: the model: its loop calls layers one by one" in report


@pytest.mark.parametrize("run", [models.trained, models.searched])
def test_a_model_without_attention_runs_as_written(captured, run):
    case = written(decoders.NoAttention(length=8))
    expected = [x.clone() for x in run(case, case.model)]
    with attnfast.fused(case.model) as report:
        for _ in range(9):
            assert all(map(torch.equal, run(case, case.model), expected))
    assert not captured() and "recurrent network over a whole sequence" in str(report)


def test_float64_runs_as_written(captured):
    model = Decoder().double()
    expected = infer(model)
    with attnfast.fused(model) as report:
        torch.testing.assert_close(infer(model), expected, rtol=0, atol=0)
    assert "no fused kernel serves torch.float64" in str(report)


@torch.no_grad()
def test_a_small_refused_step_stays_in_the_report_and_is_served_once_it_has_grown():
    model = batched_decoders.WindowedReader(width=64, reach=2, words=9, steps=9)

    def report_at(rows, length):
        with attnfast.fused(model) as report:
            model(torch.randn(rows, length, 64), torch.zeros(rows, 10, dtype=torch.long))
        return str(report)

    reports = [report_at(1, 5) for _ in range(5)]
    assert all("passed over" in x and "hoisted" not in x for x in reports)
    assert "passed over: the model: in WindowedReader.step, " in reports[-1]
    assert "hoisted: of_keys" in report_at(4, 200)
