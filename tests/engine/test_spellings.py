"""Attention is recognised, its keys are projected once, and the rest of the step is native."""

import pytest
import torch
from torch import nn

import attnfast
from attnfast.capture import cache
from attnfast.program.ir import views_in
from attnfast.program.kernel_calls import calls_for
from attnfast.rnnsearch import beam_search
from attnfast.rnnsearch.config import ATTENTIONS
from tests.engine.common import as_written, check_search, kinds, native_steps, program_of
from tests.rnnsearch.test_search import assert_same, make_model
from tests.spellings import TokenDecoder, covering

pytestmark = pytest.mark.usefixtures("captures_at_once")

# A joined projection leaves no choice of query or join.
COVERING = covering(
    projection=["linear", "conv 1", "conv 3", "joined", "once", "float"],
    query=["unsqueeze", "expand with -1", "repeat", "repeat", "unsqueeze", "expand"],
    join=["key first"] * 5 + ["flat view"],
    term=[None, "coverage, no bias", "location"],
    activation=["torch.tanh", "relu"],
    score=["Linear", "Linear, no bias", "convolution", "bmm", "matmul"],
    then=["softmax", "scaled", "masked", "renormalised", "clipped"],
    total=["bmm", "matmul", "product", "a unit axis"],
    cell=["GRUCell", "LSTMCell", "GRU 1", "LSTM 2"],
)


@pytest.mark.parametrize("spelling", COVERING, ids=lambda x: x.projection)
@pytest.mark.parametrize(("count", "beam"), [(2, 3), pytest.param(1, 1, marks=pytest.mark.slow)])
def test_every_spelling(cpu, spelling, count, beam):
    decoder = TokenDecoder(spelling)
    check_search(decoder.step, decoder.first_state(count, 6), decoder.output, beam=beam, n_best=1)
    program = program_of(decoder.step)
    (scores,) = [x.arguments for x in program.step if x.kind == "scores"]
    assert not any(scores["key"].buffer in x.writes for x in program.step)
    assert (scores["key_features"] is None) == (spelling.term is None)
    # Nothing as large as the keys is made at each step, and beams share the keys and values.
    keys = scores["key"].shape[1]
    assert not any({keys, 8} <= set(x.shape) for x in views_in([x.results for x in program.step]))
    (total,) = [x.arguments for x in program.step if x.kind == "bmm"]
    assert total["mat2"].shape[0] == program.given[0].shape[0]
    if not spelling.projection.startswith("conv"):
        assert scores["key"].shape[0] == program.given[0].shape[0]
    in_torch = {x.kind for x in program.step if not calls_for(x)}
    assert not in_torch and "cell" in kinds(program.step)
    assert native_steps(cpu) == 9


def test_products_merge_and_take_what_surrounds_them(cpu):
    embed, first, second, output = nn.Embedding(9, 4), *[nn.Linear(x, 8) for x in (12, 12, 8)]

    def step(tokens, hidden):
        both = [torch.cat([hidden, embed(tokens)], -1) for _ in range(2)]
        hidden = first(both[0]).sigmoid() * torch.tanh(second(both[1]))
        return output(hidden).log_softmax(-1), hidden

    check_search(step, torch.randn(2, 8), nn.Identity())
    program = program_of(step)
    assert kinds(program.step) == ["embedding", "linear", "mul", "linear", "_log_softmax"]
    merged = program.step[1].arguments
    assert [layer["activation"] for layer in merged["layers"]] == ["sigmoid", "tanh"]
    assert len(merged["inputs"]) == 2
    assert "= linear(inputs=[%1[" in repr(program) and repr(program).startswith("given [%0[s")
    assert b"softmax" not in cpu.calls[-1][1].native.step and native_steps(cpu) == 9


@pytest.mark.parametrize(
    ("attention", "seed", "int8"),
    [
        ("additive", 0, True),
        ("additive", 1, False),
        ("general", 0, False),
        *[pytest.param(x, 1, True, marks=pytest.mark.slow) for x in ATTENTIONS],
    ],
)
def test_the_translator_takes_the_same_road(cpu, attention, seed, int8):
    model, batch = make_model(seed, attention), [[4, 5, 6], [7], [8, 9]]
    model = attnfast.quantize(model) if int8 else model
    options = {"beam": 3, "min_length": 9, "max_length": 9}
    with as_written():
        expected = beam_search(model, batch, **options)
    for actual, wanted in zip(beam_search(model, batch, **options), expected, strict=True):
        assert_same(actual, wanted)
        assert not int8 or actual.score == pytest.approx(wanted.score, rel=1e-12)
    assert native_steps(cpu) == 9
    (captures,) = [x[True] for x in cache._of_code.values()]
    assert len(captures.kept) == 1


@pytest.mark.parametrize("kind", ["location", "pointer", "in a closure"])
@torch.no_grad()
def test_our_layers_are_operations(cpu, kind):
    keys, embed = torch.randn(2, 7, 6), nn.Embedding(7, 6)
    if kind == "pointer":
        layer = attnfast.PointerAttention(6, 6, 8, glimpses=1, clip=5.0)
    else:
        layer = attnfast.LocationSensitiveAttention(6, 6, 8, filters=3, kernel_size=3)
    memory = layer.prepare(keys, key_lengths=[7, 5])

    def step(tokens, state):
        hidden, history, own = state
        if kind == "pointer":
            return layer(hidden + embed(tokens), own), state
        context, _, history = layer(hidden, own or memory, state=history)
        return context @ embed.weight.T, (context + embed(tokens), history, own)

    state = keys[:, 0], torch.rand(2, 2, 7), None if kind == "in a closure" else memory
    check_search(step, state, nn.Identity())
    assert "attend" in kinds(program_of(step).step) and native_steps(cpu) == 9
