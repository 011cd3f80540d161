"""What a profile calls each part, and what it counts for it."""

import contextlib
import json
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnfast
from attnfast.profiling.contender import Contender
from attnfast.profiling.recorder import Recorder
from tests.profiling import decoders
from tests.profiling.decoders import (
    BATCH,
    STEPS,
    WIDTH,
    WORDS,
    Attention,
    Decoder,
    Heavy,
    Model,
    Sleep,
    decoding,
    generating,
    line_of,
    measured,
    slowest,
    training,
)

MODES = ("eager", "fused")
RUNS = [decoding, training, generating]
PROJECTION = f"decoder.attention.of_keys: linear ({line_of(Attention.forward, 'of_keys')})"
CELL = f"decoder.cell: cell ({line_of(Decoder.step, 'self.cell')})"


@pytest.mark.parametrize("make_run", RUNS)
def test_parts_are_modules_as_written_and_operations_in_a_compiled_step(make_run):
    model = Model()
    profile = attnfast.profile(model, {x: make_run(model, x) for x in (40, 20)}).to_dict()
    assert json.loads(json.dumps(profile, allow_nan=False)) == profile
    shorter, longer = profile["runs"]
    assert (shorter["length"], longer["length"]) == (20, 40)
    assert shorter["fused_captures"] > 0 == longer["fused_captures"]
    assert shorter["fused_capture_seconds"] > 0 == longer["fused_capture_seconds"]
    eager, fused = longer["eager_parts"], longer["fused_parts"]
    assert {"decoder.attention.of_keys", "decoder.cell", "decoder.step", "Python"} <= eager.keys()
    assert not any(".py:" in name for name in eager)
    assert {PROJECTION, CELL, "Python"} <= fused.keys()
    assert any(name.startswith("decoder.attention.score: ") and "scores" in name for name in fused)
    if make_run is training:
        assert {"decoder.cell, backward", "accumulating gradients"} <= eager.keys()
        assert {f"{PROJECTION}, backward", f"{CELL}, backward"} <= fused.keys()
        assert "mean (outside any module), backward" in fused
    for mode in MODES:
        assert sum(longer[f"{mode}_parts"].values()) == pytest.approx(longer[f"{mode}_ms"])
        assert min(longer[f"{mode}_parts"].values()) >= 0
        assert longer[f"{mode}_peak_bytes"] > shorter[f"{mode}_peak_bytes"] > 0
    assert longer["fused_gain"] == longer["eager_ms"] / longer["fused_ms"]

    rows = BATCH * (3 * STEPS - 2 if make_run is generating else STEPS)  # of all steps
    of_a_row, of_the_cell = 40 * WIDTH * WIDTH, 9 * WIDTH * WIDTH
    eager, fused = longer["eager_work"], longer["fused_work"]
    assert eager["decoder.attention.of_keys"]["multiply_adds"] == rows * of_a_row
    assert fused[PROJECTION]["multiply_adds"] == BATCH * of_a_row
    assert fused[PROJECTION]["bytes"] == pytest.approx(4 * (BATCH * 40 + WIDTH) * WIDTH, rel=0.01)
    assert eager["decoder.cell"]["multiply_adds"] == rows * of_the_cell
    assert fused[CELL]["multiply_adds"] == rows * of_the_cell
    assert eager["decoder.embed"]["bytes"] == 4 * rows * WIDTH
    if make_run is generating:
        assert fused["decoder.output: top_tokens"]["multiply_adds"] == rows * WIDTH * WORDS


@pytest.mark.parametrize("delay", [Sleep, Heavy])
@pytest.mark.parametrize("make_run", RUNS)
def test_a_planted_delay_comes_out_on_top_and_is_named(make_run, delay):
    model = Model(delay())
    result = measured(model, make_run(model))
    assert slowest(result["eager_parts"]).removesuffix(", backward") == "decoder.extras.0"
    assert slowest(result["fused_parts"]).startswith("decoder.extras.0")
    is_compiled = line_of(Heavy.forward, "return") in slowest(result["fused_parts"])
    assert is_compiled == (delay is Heavy)


def test_a_delay_in_a_hook_a_method_a_backward_pass_or_the_run_goes_to_where_it_is(monkeypatch):
    def sleep(*_):
        time.sleep(0.004)

    def eager_top(make_run):
        return slowest(measured(model, make_run(model))["eager_parts"])

    monkeypatch.setattr("attnfast.capture.cache.Engine.failure", "this test needs no capture")
    model = Model()
    with model.decoder.cell.register_forward_hook(sleep):
        assert eager_top(decoding) == "decoder.cell"
    with model.decoder.cell.register_forward_hook(lambda *x: x[2].register_hook(sleep) and None):
        assert eager_top(training) == "decoder.cell, backward"
    assert eager_top(lambda _: sleep) == "Python"

    class Slow(Decoder):
        def step(self, *given):
            return sleep() or super().step(*given)

    model.decoder = Slow()
    assert eager_top(decoding) == "decoder.step"


def test_a_delay_of_many_short_pauses_is_its_modules_too():
    class Slow(nn.Module):
        def forward(self, x):
            for _ in range(200):
                x = x + 0 * sum(range(1000))
            return x

    model = nn.Sequential(nn.Linear(2, 2), Slow())
    assert slowest(measured(model, lambda: model(torch.ones(2)))["eager_parts"]) == "Sequential.1"


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_what_is_outside_the_model_is_named_so(use_reentrant):
    model, other = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4))

    def run():
        with torch.profiler.record_function("my range"):
            torch.ones(3).exp()
        checkpoint(model, other(torch.ones(2, 4)), use_reentrant=use_reentrant).cumsum(
            0
        ).sum().backward()

    parts = measured(model, run)["eager_parts"]
    expected = {"my range", "cumsum (outside any module)", "Sequential (outside the model)"}
    assert {*expected, "Linear", "Linear, backward"} <= parts.keys()
    assert not any("Backward0" in name for name in parts)


def test_products_that_run_as_one_have_all_their_names():
    class Gated(Decoder):
        def step(self, tokens, state, encoded):
            return super().step(tokens, state, encoded) * self.gate(state)

    model = Model()
    model.decoder = Gated()
    model.decoder.gate = nn.Linear(WIDTH, WIDTH)
    names = measured(model, generating(model))["fused_parts"]
    assert any(x.startswith("decoder.attention.of_state + decoder.gate: linear") for x in names)


@pytest.mark.parametrize("is_captured_while_traced", [False, True])
def test_a_step_with_hooks_is_served_while_it_is_traced(is_captured_while_traced):
    model = Model()
    model.decoder.cell.register_forward_hook(lambda *_: None)
    contender = Contender(decoding(model), model, torch.device("cpu"), is_fused=True)
    recorder = Recorder(model)
    with recorder.installed() if is_captured_while_traced else contextlib.nullcontext():
        for _ in range(7):
            contender.seconds()
    with contextlib.nullcontext() if is_captured_while_traced else recorder.installed():
        assert contender.seconds() is not None
    assert f"on kernels: decoder.cell: cell ({STEPS}x)" in str(contender.report)


def test_two_modules_that_share_a_capture_keep_their_own_names():
    models = nn.ModuleDict({"left": Model(), "right": Model()})
    runs = list(map(decoding, models.values()))
    parts = measured(models, lambda: [run() for run in runs])["fused_parts"]
    assert {f"left.{CELL}", f"right.{CELL}"} <= parts.keys()


@pytest.mark.parametrize("way", ["patch", "block", "compile=True"])
def test_eager_is_eager_whatever_the_run_asks_for(way):
    model = Model()
    run = generating(model, compile=True) if way == "compile=True" else decoding(model)
    if way == "patch":
        attnfast.patch(model)

    def in_a_block():
        with attnfast.fused(model):
            run()

    result = measured(model, in_a_block if way == "block" else run)
    assert CELL in result["fused_parts"] and not any(".py:" in x for x in result["eager_parts"])
    attnfast.unpatch(model)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_eager_has_no_kernels_of_a_layer_but_keeps_those_of_int8_and_of_a_search(cpu, is_quantized):
    layer, keys = attnfast.AdditiveAttention(WIDTH, WIDTH, WIDTH), torch.randn(1, 9, WIDTH)
    model = nn.ModuleDict({"attention": layer, "output": nn.Linear(WIDTH, WORDS)})
    model, kernels = attnfast.quantize(model) if is_quantized else model, []

    def step(_, state):
        return (new := model.attention(*state)[0]), (new, state[1])

    @torch.no_grad()
    def run():
        cpu.calls.clear()
        state = keys[:, 0], model.attention.prepare(keys)
        attnfast.generate(step, state, model.output, compile=False, **decoders.SEARCH)
        kernels.append({call[0] for call in cpu.calls})

    measured(model, run)
    eager, fused = kernels[:2]
    assert "conclude" in eager and "attend" in fused and ("attend" in eager) == is_quantized


@pytest.mark.parametrize(
    ("layer", "shape", "multiply_adds"),
    [
        (nn.Conv1d(3, 5, 7, padding=3), (2, 3, 20), 2 * 20 * 5 * 3 * 7),
        (nn.Conv2d(4, 6, 3, 2, 1, groups=2), (1, 4, 8, 8), 4 * 4 * 6 * 2 * 9),
        (nn.Conv2d(2, 3, 3, dilation=2), (1, 2, 8, 7), 4 * 3 * 3 * 2 * 9),
        (nn.ConvTranspose1d(3, 5, 4, stride=4), (2, 3, 6), 2 * 6 * 3 * 5 * 4),
        (nn.LSTM(3, 5), (7, 2, 3), 7 * 2 * 20 * 8),
        (nn.GRU(3, 5), (7, 2, 3), 7 * 2 * 15 * 8),
    ],
    ids=lambda x: type(x).__name__,
)
def test_the_multiply_adds_of_torchs_layers(layer, shape, multiply_adds):
    x = torch.randn(shape, requires_grad=True)
    work = measured(layer, lambda: layer(x)[0].sum().backward())["eager_work"]
    name = type(layer).__name__
    assert work[name]["multiply_adds"] == multiply_adds
    inference = measured(layer, torch.no_grad()(lambda: layer(x)))
    assert inference["eager_work"][name]["multiply_adds"] == multiply_adds
    assert work[f"{name}, backward"]["multiply_adds"] == pytest.approx(2 * multiply_adds, rel=0.1)


def test_the_peak_is_the_most_held_at_once():
    def run():
        held = torch.empty(1000)
        torch.empty(3000)
        return held, torch.empty(2000)

    assert measured(nn.Identity(), run)["eager_peak_bytes"] == 4 * 4000


def test_a_compiled_model_is_not_compiled_again():
    model, graphs = Model(), []
    compiled = torch.compile(model.decoder.attention, backend=lambda x, _: graphs.append(x) or x)
    given = torch.ones(BATCH, WIDTH), torch.ones(BATCH, 5, WIDTH)
    compiled(*given)
    measured(model, lambda: compiled(*given))
    assert len(graphs) <= 2  # the second is of `fused`'s wrapper
    torch.compiler.reset()
