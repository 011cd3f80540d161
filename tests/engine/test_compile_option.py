"""`generate(compile=...)`, with the thresholds that ship."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo import convert_frame
from torch._dynamo.testing import CompileCounter

import attnfast
from attnfast import heuristics
from attnfast.capture import cache, compiler, work
from attnfast.runtime.refusal import Refusal
from tests.decoding import toy
from tests.engine.common import as_written, native_steps, search
from tests.engine.test_cache import steps


@pytest.fixture(autouse=True)
def _nothing_was_compiled(monkeypatch):
    monkeypatch.setattr(convert_frame.output_codes, "seen", [])


WHOLE_WAIT = heuristics.STEPS_BEFORE_FIRST_CAPTURE + 1  # a first step is not captured


def call_of(decoder, count=2):
    return decoder.step, decoder.first_state(toy.sources(count)), decoder.output


def test_true_compiles_in_this_search_and_false_never_uses_that(cpu):
    call = call_of(toy.Decoder())
    with as_written():
        expected = search(*call)
    toy.assert_same(search(*call, compile=True), expected)
    assert native_steps(cpu) == 9
    for option, made in ((None, 10), (True, 10), (False, 0)):
        toy.assert_same(search(*call, compile=option), expected)
        assert native_steps(cpu) == made
    assert cache.captures_of(call[0]).attempts == 1


def test_false_does_not_count_towards_a_capture(cpu, captures_at_once):
    call = call_of(toy.Decoder())
    search(*call, compile=False)
    assert cache.captures_of(call[0]).steps == 0


def test_true_raises_the_reason_with_its_line():
    def step(_, x):
        return x * x.max().item(), x

    line = step.__code__.co_firstlineno + 1
    for _ in range(2):
        with pytest.raises(ValueError, match=rf"compile=True, but .*item.*, at {__file__}:{line}"):
            search(step, torch.randn(2, 4), nn.Identity(), compile=True)
    assert search(step, torch.randn(2, 4), nn.Identity())


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda: attnfast.use_backend("reference"), "use_backend"),
        (torch.overrides.BaseTorchFunctionMode, "BaseTorchFunctionMode"),
    ],
)
def test_true_raises_where_no_capture_may_serve(block, reason):
    call = call_of(toy.Decoder())
    with block(), pytest.raises(ValueError, match=f"compile=True, but .*{reason}"):
        search(*call, compile=True)


def test_true_makes_at_most_two_captures_in_a_search(cpu):
    def step(_, history):
        return sum(history.unbind(2)), torch.cat([history, history[:, :, :1]], 2)

    search(step, torch.randn(2, 2, 4), nn.Identity(), compile=True)
    assert cache.captures_of(step).attempts == 2


@pytest.mark.parametrize("given", [1, "yes"])
def test_another_value_is_refused(given):
    with pytest.raises(TypeError, match=f"compile must be True, False or None, got {given!r}"):
        search(*call_of(toy.Decoder()), compile=given)


def steps_before_capture(monkeypatch, step, state):
    """Of a search whose step is refused, so that no time goes into compiling it."""

    def refuse(*_):
        raise Refusal("it will not")

    def counted(tokens, state):
        made.append(captures.attempts)
        return step(tokens, state)

    monkeypatch.setattr(compiler, "compile_for_all_sizes", refuse)
    made, captures = [], cache.captures_of(counted)
    vars(captures).update(vars(cache.Captures("", None)))
    monkeypatch.setattr(cache.Captures, "has_loaded_dynamo", False)
    while not captures.attempts:
        search(counted, state, lambda x: x[..., :4], **steps(50))
    return made.count(0)


def test_the_wait_follows_the_work(monkeypatch):
    project = nn.Linear(256, 256)

    def step(_, keys):
        return project(keys).tanh().sum(2), keys

    small, large, larger = (
        steps_before_capture(monkeypatch, step, torch.randn(*shape, 256))
        for shape in ((1, 2), (1, 1000), (4, 1000))
    )
    assert small == WHOLE_WAIT
    assert large < small / 5 and larger == pytest.approx(large / 4, rel=0.2)


def test_weights_that_a_step_does_not_read_are_no_work(monkeypatch):
    model = nn.ModuleDict({"encoder": nn.Linear(2000, 2000), "embed": nn.Embedding(50_000, 64)})

    def step(tokens, hidden):
        return model["embed"](tokens) + hidden, hidden

    waited = steps_before_capture(monkeypatch, step, torch.randn(1, 64))
    assert waited == WHOLE_WAIT


def test_a_step_is_counted_seldom(monkeypatch):
    counters, enter = [], work.WorkCounter.__enter__
    monkeypatch.setattr(work.WorkCounter, "__enter__", lambda x: counters.append(x) or enter(x))
    decoder = toy.Decoder()
    for keys in (9, 4, 12, 7, 100):
        search(decoder.step, decoder.first_state(toy.sources(2, keys)), decoder.output)
    assert len(counters) == 2


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_encoder_pads_with_zeros_in_a_step_that_is_counted_or_due(monkeypatch):
    """It leaves numbers there if it finds a function mode, or hears that it is being compiled."""
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    encoder, torchs_own = nn.TransformerEncoder(layer, 1).eval(), torch.overrides.has_torch_function

    def step(tokens, state):
        encoded = encoder(state[0].flatten(0, 1), src_key_padding_mask=state[1].flatten(0, 1))
        return encoded.mean(1).unflatten(0, tokens.shape), state

    state = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]])
    with as_written(), mock.patch.object(work, "can_count", lambda: False):
        expected = search(step, state, nn.Identity())
    monkeypatch.setattr(heuristics, "STEPS_BEFORE_FIRST_CAPTURE", 5)
    toy.assert_same(search(step, state, nn.Identity()), expected)
    captures = cache.captures_of(step)
    assert captures.attempts and captures.weight._operators
    assert torch.overrides.has_torch_function is torchs_own


def test_counting_does_not_make_torch_compile_again():
    counter = CompileCounter()
    compiled = torch.compile(lambda x: x.tanh(), backend=counter, dynamic=True)
    search(lambda _, x: (compiled(x), x), torch.randn(2, 4), nn.Identity(), beam=1, n_best=1)
    assert counter.frame_count == 1
