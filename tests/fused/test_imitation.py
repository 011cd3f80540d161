"""Where Dynamo's imitation of Python differs from Python, a step still does what Python does."""

import math
import os

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.compiler import is_compiling as under_another_name
from torch.nn import functional

from attnfast.capture import cache, compiler, verification
from tests.engine.common import check_search, native_steps
from tests.fused.small import WIDTH, Decoder, check_same, new_keys

pytestmark = pytest.mark.usefixtures("small_problems_count")

_NUMBERS = st.sampled_from(["2", "3", "7", "20", "0.1", "0.3", "2.5", "(-3)"])
_EXPRESSIONS = st.recursive(
    st.just("t"),
    lambda inner: (
        st.builds(
            "({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%"]), _NUMBERS
        )
        | st.builds(
            "{}({})".format,
            st.sampled_from(["int", "round", "abs", "math.ceil", "math.floor"]),
            inner,
        )
        | st.builds("max({}, {})".format, inner, _NUMBERS)
    ),
    max_leaves=4,
)


@settings(max_examples=10)
@given(_EXPRESSIONS, st.sampled_from(["x + {}", "x if {} > 3 else -x", "x.roll(int({}), 1)"]))
@example("int((t - 20) / 2)", "x + {}")
@example("math.ceil(t * 0.1 * 3)", "x + {}")
@example("t * 0.1 * 3", "x if {} > 3 else -x")
@example("int((t - 20) / 2) + 8", "x if {} > 3 else -x")
@example("(t * 0.1 * 3 - t * 0.3) * 1e16", "x + {}")
def test_arithmetic_is_pythons(expression, use):
    function = eval(f"lambda x, t: {use.format(expression)}", {"math": math})

    class Counting(Decoder):
        def at(self, state, keys, t):
            return function(self.step(state, keys), t)

    def run(model):
        keys = new_keys()
        return [model.at(keys[:, 0], keys, t) for t in [*range(30, 1, -1), *range(2, 30)]]

    cache._of_code.clear()
    check_same(Counting, run)


def test_arithmetic_that_sympy_gets_right_is_compiled(cpu):
    class Scaled(Decoder):
        def at(self, state, keys, t):
            return (
                self.step(state, keys) / math.sqrt(keys.shape[1]) * (t / 3)
                + t // 2
                + math.prod([t, 2])
            )

    report = check_same(
        Scaled, lambda x: [x.at(k[:, 0], k, t) for k in [new_keys()] for t in range(2, 22)]
    )
    assert "fused: at: tanh scores (18x)" in report


def encoder(**options):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, **options)


# Each is made, and called with the keys and their padding.
OF_TORCH = {
    "encoder": (encoder, lambda f, x, padding: f(x, src_key_padding_mask=padding)),
    "dense encoder": (
        lambda: encoder(enable_nested_tensor=False),
        lambda f, x, padding: f(x, src_key_padding_mask=padding),
    ),
    "self-attention": (
        lambda: nn.MultiheadAttention(WIDTH, 2, batch_first=True),
        lambda f, x, padding: f(x, x, x, padding)[0],
    ),
    "decoder layer": (
        lambda: nn.TransformerDecoderLayer(WIDTH, 2, 16, batch_first=True),
        lambda f, x, padding: f(x, x, None, None, padding),
    ),
    "norm and padding": (lambda: nn.BatchNorm1d(7), lambda f, x, _: functional.pad(f(x), (1, -1))),
}


@pytest.mark.parametrize("name", OF_TORCH)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_own_modules(monkeypatch, name):
    make, call = OF_TORCH[name]

    class Encoding(Decoder):
        def __init__(self):
            super().__init__()
            self.part = make().eval()

        def encode(self, keys, padding):
            return self.step(keys[:, 0], call(self.part, keys, padding))

    def use(model):
        padding = torch.arange(7) >= torch.tensor([[7], [3], [5]])
        return [model.encode(new_keys(), padding & (at > 3)) for at in range(7)]

    monkeypatch.setattr(verification, "check_agrees", lambda *_: None)
    check_same(Encoding, use)


@pytest.mark.parametrize(
    "asks",
    [
        lambda: torch.compiler.is_compiling(),
        lambda: under_another_name(),
        lambda: torch.compiler.is_exporting(),
    ],
)
def test_code_that_asks_if_it_is_compiled_hears_no(cpu, captures_at_once, asks):
    class Asking(Decoder):
        def step(self, state, keys):
            return super().step(state, keys) * (2 if asks() else 1)

    assert "tanh scores (3x)" in check_same(Asking, lambda model: model(new_keys()))
    embed = nn.Embedding(6, 6)
    check_search(
        lambda tokens, x: (embed(tokens) + x * asks(), x), torch.randn(2, 6), nn.Identity()
    )
    assert native_steps(cpu) == 9


def _look_up(table):
    return 0.5 if table.get("HALVE") else 1


@pytest.mark.parametrize("size", [0, 1, 5, 999, "os.environ", "os.getenv"])
def test_a_key_that_comes_later_shows(monkeypatch, size):
    table = os.environ if isinstance(size, str) else dict.fromkeys(range(size))

    class Halving(Decoder):
        def step(self, state, keys):
            factor = (0.5 if os.getenv("HALVE") else 1) if size == "os.getenv" else _look_up(table)
            return super().step(state, keys) * factor

    def use(model):
        with pytest.MonkeyPatch.context() as patch:
            before = model(new_keys())
            patch.setitem(table, "HALVE", "1")
            return before, model(new_keys()), patch.undo(), model(new_keys())

    assert "tanh scores" in check_same(Halving, use)


@pytest.mark.parametrize(
    "error", [verification.TOLERANCE / 4, verification.TOLERANCE * 4, math.nan]
)
def test_a_capture_that_disagrees_with_the_code_is_dropped(
    cpu, captures_at_once, monkeypatch, caplog, error
):
    def with_a_hole(graph, trains):
        for node in graph.nodes:
            if node.args[1:] == (1.5,):
                node.update_arg(1, 1.5 * (1 + error))
        return fuse(graph, trains)

    class Scaled(Decoder):
        def step(self, state, keys):
            return super().step(state, keys) * 1.5

    fuse, embed = compiler.fuse_attention, nn.Embedding(6, 6)
    monkeypatch.setattr(compiler, "fuse_attention", with_a_hole)
    caplog.set_level("INFO", "attnfast")
    if error < verification.TOLERANCE:
        with pytest.raises(AssertionError, match="not close"):
            check_same(Scaled, lambda model: model(new_keys()))
        return
    for mode in (torch.no_grad, torch.enable_grad):
        assert "other results" in check_same(Scaled, lambda model: model(new_keys()), mode)
    caplog.clear(), native_steps(cpu)
    check_search(lambda tokens, x: ((embed(tokens) + x) * 1.5, x), torch.randn(2, 6), nn.Identity())
    assert "other results" in caplog.text and not native_steps(cpu)


@pytest.mark.parametrize(
    "loss", [functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss]
)
def test_a_loss_for_each_row_in_a_search(captures_at_once, loss):
    embed = nn.Embedding(6, 6)

    def step(tokens, state):
        each = loss(state[0].flatten(0, 1), tokens.flatten(), reduction="none")
        total = (state[1].flatten() + each).view_as(state[1])
        return state[0] + embed(tokens) * total[..., None], (state[0], total)

    check_search(step, (torch.randn(2, 6), torch.zeros(2)), nn.Identity())
    assert cache.captures_of(step).attempts
