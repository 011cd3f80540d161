"""Over generated steps: the native runner, the interpreter and the step as written all agree."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from attnfast.capture import cache
from attnfast.decoding import nests, token
from attnfast.decoding.loops import TorchLoop
from attnfast.runtime.interpreter import Executable
from attnfast.runtime.native import NativeExecutable
from tests.decoding.test_generate import searches
from tests.engine.common import as_written, check_search, native_steps, search

WIDTH, WORDS = 6, 7


class Model(nn.Module):
    def __init__(self, moves):
        super().__init__()
        self.moves, self.embed = [MOVES[name] for name in moves], nn.Embedding(WORDS, WIDTH)
        self.one, self.other = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.wide, self.join = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.gru, self.lstm = nn.GRUCell(WIDTH, WIDTH), nn.LSTMCell(WIDTH, WIDTH)
        self.norm, self.output = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
        self.matrix = nn.Parameter(torch.randn(WIDTH, WIDTH))
        self.register_buffer("table", torch.randn(40, WIDTH))

    def step(self, tokens, s):
        """x is the running value. s has x and y of the last step, keys, flags and a count."""
        x = self.embed(tokens) + s["x"]
        for move in self.moves:
            x = move(self, x, s)
        s["count"] += 1
        return x, {**s, "x": x.tanh()}


def rows(x):
    return x.flatten(0, 1)


def edit_a_slice(m, x, s):
    x = x.clone()
    x[..., 1:4:2] *= 2
    x[..., 0] = 0.5
    return x


def edit_through_a_view(m, x, s):
    x = x * 1
    before, view = x + 1, x.transpose(0, 2)
    view.sub_(0.25).unsqueeze_(0)
    return x * before


def edit_the_state(m, x, s):
    s["y"].mul_(0.5).add_(x)
    s["keys"][:, :, 0] += x
    return x + s["y"]


def swap(m, x, s):
    s["y"], s["x"] = s["x"], s["y"]
    return x + s["x"]


def remember(m, x, s):
    s["y"], s["flags"] = x, s["flags"] | (s["keys"][..., 0] > x[..., :1] + 1)
    return x


def attend(m, x, s):
    scores = (m.one(s["keys"]) + m.other(x)[:, :, None]).tanh().sum(-1)
    weights = scores.masked_fill(s["flags"], -1e9).softmax(-1)
    return x + (weights[..., None] * s["keys"]).sum(2)


def lstm(m, x, s):
    hidden, cell = m.lstm(rows(x), (rows(s["x"]), rows(s["y"])))
    s["y"] = cell.view_as(x)
    return hidden.view_as(x)


def unused_random(m, x, s):
    torch.rand(3)
    return x + torch.empty_like(x).normal_()


MOVES = {
    "linear": lambda m, x, s: m.one(x),
    "gates": lambda m, x, s: m.one(x).sigmoid() * m.other(x).tanh() + m.one(x).relu(),
    "maxout": lambda m, x, s: torch.max(*m.wide(x).chunk(2, -1)),
    "glu": lambda m, x, s: functional.glu(m.wide(x)),
    "cat": lambda m, x, s: m.join(torch.cat([x[..., :2], s["y"], x[..., 2:]], -1)),
    "stack": lambda m, x, s: m.join(torch.stack([x, s["y"]], -1).flatten(-2)),
    "matrix": lambda m, x, s: (
        x @ m.matrix / 2 + torch.addmm(m.one.bias, rows(x), m.matrix).view_as(x)
    ),
    "made weight": lambda m, x, s: functional.linear(x, m.matrix.tanh() * 0.5) + m.one(x),
    "gru": lambda m, x, s: m.gru(rows(x), rows(s["y"])).view_as(x),
    "norm": lambda m, x, s: m.norm(x),
    "arithmetic": lambda m, x, s: (1 - x) * 0.5 - (-s["y"]) / (2 + x * x),
    "logs": lambda m, x, s: x.softmax(-1).log() + x.log_softmax(-1).exp(),
    "where": lambda m, x, s: torch.where(s["count"][..., None] % 2 == 0, x, 0.5),
    "position": lambda m, x, s: x + m.table[s["count"]] + functional.embedding(s["count"], m.table),
    "one_hot": lambda m, x, s: x + functional.one_hot(s["count"] % WIDTH, WIDTH),
    "mean key": lambda m, x, s: x + s["keys"].mean(2) * s["keys"].shape[2] ** -0.5,
    "last key": lambda m, x, s: x + s["keys"][:, :, -1] + s["keys"].flip(2)[:, :, 1:].sum(2) / 9,
    "dot": lambda m, x, s: torch.einsum(
        "bwm,bwmd->bwd", (s["keys"] @ x[..., None])[..., 0].softmax(-1), s["keys"]
    ),
    "constant": lambda m, x, s: x * torch.tensor([1.0, -1, 2, 0, 1, 1]) + torch.arange(WIDTH) / 9,
    "repeat": lambda m, x, s: x[..., :3].repeat(1, 1, 2) + x[..., 3:].repeat_interleave(2, -1),
    "sort": lambda m, x, s: x.topk(WIDTH).values + x.cumsum(-1) / 4,
    "scatter": lambda m, x, s: x.scatter_add(2, (s["count"] % WIDTH)[..., None], x),
    "double": lambda m, x, s: (x.double() * 0.7).float(),
    "dropout": lambda m, x, s: functional.dropout(x, 0.3),
    "no dropout": lambda m, x, s: functional.dropout(x + 0, 0.3, training=False).relu_(),
    **{f.__name__: f for f in (edit_a_slice, edit_through_a_view, edit_the_state, swap)},
    **{f.__name__: f for f in (remember, attend, lstm, unused_random)},
}


def first_state(*leading, keys):
    x, y = torch.randn(2, *leading, WIDTH)
    own = {"keys": torch.randn(*leading, keys, WIDTH), "flags": torch.rand(*leading, keys) < 0.3}
    return {"x": x, "y": y, "count": torch.zeros(leading, dtype=torch.int64), **own}


@torch.no_grad()
def check_one_step(model, count, beams, keys, may_capture):
    # Beams agree on what the step does not change.
    start = nests.mapped(first_state(count, 1, keys=keys), lambda x: x.repeat_interleave(beams, 1))
    start["x"] = torch.randn_like(start["x"])
    given = [torch.randint(WORDS, (count, beams)), *nests.tensors_in(start)]
    context = nests.structure_of(start), model.step, model.output
    captures = cache.captures_of(model.step)
    local = {"function": token.token, "given": [x.detach() for x in given], "context": context}
    capture = captures.capture(local) if may_capture else captures.find(local)

    def on(backend):
        executable = backend(capture.program)
        inputs = capture.read_inputs(local | {"given": [x.clone() for x in given]})
        frame = executable.frame(capture.read_symbols(local), inputs)
        executable.run_once(frame)
        executable.run_step(frame)
        return map(frame.tensor, capture.program.results)

    results = []
    for run in (
        lambda: on(Executable),
        lambda: on(NativeExecutable),
        lambda: token.token(given, *context),
    ):
        torch.manual_seed(1)
        results.append([x.clone() for x in run()] + [torch.rand(1)])
    torch.testing.assert_close(results[0], results[2], atol=2e-5, rtol=2e-5)
    torch.testing.assert_close(results[1], results[0], atol=2e-5, rtol=2e-5)


def with_every_move(test):
    for first in range(4):
        test = example(list(MOVES)[first::4], {"max_length": [9, 9], "min_length": 9})(test)
    return test


@settings(max_examples=4)
@given(st.lists(st.sampled_from(list(MOVES)), min_size=3, max_size=7), searches())
@with_every_move
def test_a_generated_step(cpu, monkeypatch, moves, options):
    cache._of_code.clear()
    monkeypatch.setattr(cache.Captures, "is_due", False)  # this one capture serves, or none
    torch.manual_seed(0)
    model = Model(moves).eval()
    check_one_step(model, 2, 3, 5, may_capture=True)
    check_one_step(model, 4, 2, 19, may_capture=False)
    native_steps(cpu)
    options = options | {
        "max_length": [*options["max_length"], 9],
        "beam": options.get("beam", 2) + 1,
    }
    check_search(
        model.step, first_state(len(options["max_length"]), keys=4), model.output, **options
    )
    assert native_steps(cpu) or sorted(options["max_length"])[-2] == 0


def in_dtype(dtype):
    model, start = Model(["linear", "gru", "attend", "cat"]), first_state(2, keys=4)
    start = nests.mapped(start, lambda x: x.to(dtype) if x.is_floating_point() else x)
    return model.to(dtype).step, start, model.output


def test_float64_runs_in_the_interpreter(captures_at_once, monkeypatch):
    steps, call = [], in_dtype(torch.float64)
    real = TorchLoop.advance
    monkeypatch.setattr(TorchLoop, "advance", lambda *given: steps.append(1) or real(*given))
    check_search(*call, no_repeat_ngram=3)
    assert len(steps) == 9


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(cpu, captures_at_once, autocast):
    """With one token allowed, so that rounding cannot send the two searches different ways."""
    call = in_dtype(torch.float32 if autocast else torch.bfloat16)
    options = {"forbidden": range(1, WORDS - 1), "n_best": 1}
    with torch.autocast("cpu", enabled=autocast):
        with as_written():
            expected = search(*call, **options)
        actual = search(*call, **options)
    for (one,), (other,) in zip(actual, expected, strict=True):
        assert one.score == pytest.approx(other.score, rel=2**-7)
    assert native_steps(cpu)
