"""One capture and one native loop serve a whole search, while sentences leave and beams narrow."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast.capture import cache
from attnfast.decoding.native_loop import NativeLoop
from tests.decoding import toy
from tests.decoding.test_generate import searches
from tests.engine.common import as_written, check_search, search
from tests.exported.common import slow_but
from tests.exported.decoders import DECODERS

LEAVING = {"beam": 6, "n_best": 2, "min_length": 0, "max_length": [2, 9, 5, 7]}
pytestmark = pytest.mark.usefixtures("captures_at_once")


@pytest.fixture
def loops(monkeypatch):
    """Gets the plan of each native loop that starts."""
    started, start = [], NativeLoop.__init__

    def noted(loop, *arguments):
        start(loop, *arguments)
        started.append(loop._plan)

    monkeypatch.setattr(NativeLoop, "__init__", noted)
    return started


def check_warm(loops, step, state, output, **options):
    """Capture the step, and then compare a search from its first token."""
    search(step, state, output, **options)
    loops.clear()
    return check_search(step, state, output, **options)


_CAPTURES = {}


@settings(max_examples=60)
@given(st.integers(0, 3), st.integers(2, 9), searches(), st.sampled_from([0, 0, 0.8]), st.data())
def test_it_equals_the_search_in_torch(loops, monkeypatch, seed, keys, options, temperature, data):
    monkeypatch.setattr(cache, "_of_code", _CAPTURES)
    decoder, limits = toy.Decoder(seed), options["max_length"]
    batch = toy.sources(len(limits), keys, seed)
    prefix = [data.draw(st.lists(st.integers(1, 6), max_size=min(x, 3))) for x in limits]
    options |= {"prefix": prefix, "temperature": temperature}

    def generate():
        return decoder.generate(batch, generator=torch.Generator().manual_seed(seed), **options)

    decoder.generate(batch[:1], min_length=2, max_length=2)
    loops.clear()
    actual = generate()
    assert len(loops) == 1 and not loops[0].native.for_each_shape
    assert cache.captures_of(decoder.step).attempts == 1
    with attnfast.use_backend("reference"):
        expected = generate()
    toy.assert_same(actual, expected)
    for own, other in zip(sum(actual, []), sum(expected, []), strict=True):  # noqa: RUF017
        assert own.end == other.end
        assert own.token_scores == pytest.approx(other.token_scores, abs=1e-4)


@pytest.mark.parametrize("name", slow_but(("tutorial", "espnet"), DECODERS))
def test_a_real_decoder_needs_one_capture_and_projects_its_keys_once(loops, name):
    model = DECODERS[name]()
    search(model.step, model.first_state(1, 4), model.output, beam=1, n_best=1, **model.options)
    for batch, options in ((4, LEAVING), (1, {}), (20, {"beam": 1, "n_best": 1})):
        loops.clear()
        check_search(
            model.step, model.first_state(batch, 7), model.output, **options | model.options
        )
        # The attention pass does not see through a layer norm, so each beam projects those keys.
        projects_again = name == "marian"
        assert len(loops) == 1 and (b"linear" in loops[0].native.for_each_shape) == projects_again
    assert cache.captures_of(model.step).attempts == 1


def test_one_key_takes_the_second_capture(loops):
    decoder = toy.Decoder()
    for count, keys, beam in [(1, 1, 1), (3, 1, 4), (1, 5, 4), (4, 9, 1), (2, 1, 2), (1, 2, 1)]:
        state = decoder.first_state(toy.sources(count, keys))
        check_warm(loops, decoder.step, state, decoder.output, beam=beam, n_best=1)
        assert len(loops) == 1
    assert cache.captures_of(decoder.step).attempts == 2


# Each makes what a step adds to its logits from keys (B, beams, 3, 6), which never change.
HOISTED = {
    "a mean over sentences": lambda keys: keys.mean((0, 2)),
    "the first sentence": lambda keys: (keys - keys[:1]).tanh().sum(2),
    "a softmax over sentences": lambda keys: keys.softmax(0).sum(2) * 3,
    "a running sum over sentences": lambda keys: keys.cumsum(0).sum(2),
    "two copies of the batch": lambda keys: torch.cat([keys, -keys]).tanh()[: len(keys)].sum(2),
    "time first": lambda keys: (
        keys.permute(2, 0, 1, 3).contiguous().tanh().permute(1, 2, 0, 3)[:, :, 1]
    ),
    "each row's number": lambda keys: torch.arange(len(keys))[:, None, None] * keys[:, :, 0],
    "each beam's number": lambda keys: torch.arange(keys.shape[1])[:, None] * keys[:, :, 0],
    "the number of sentences": lambda keys: keys[:, :, 0] * len(keys),
    "an operator without a kernel": lambda keys: keys.sin().sum(2),
}


@pytest.mark.parametrize("kind", HOISTED)
def test_what_is_hoisted_follows_the_batch_as_it_would_be_computed_again(loops, kind):
    embed, hoisted = nn.Embedding(6, 6), HOISTED[kind]

    def step(tokens, keys):
        return embed(tokens) + hoisted(keys), keys

    check_warm(loops, step, torch.randn(4, 3, 6), nn.Identity(), **LEAVING)
    assert loops


# Each changes the logits where there is one sentence or one beam.
AT_ONE = {
    "a small branch": lambda x: x + 1e-3 * torch.arange(6) if x.shape[0] == 1 else x,
    "a branch on beams": lambda x: x if x.size(1) > 1 else x * 1.001,
    "a difference": lambda x: x if len(x) - 1 else x * 1.001,
    "a maximum": lambda x: x * (1 + 1e-3 * max(len(x), 2)),
    "a squeeze": lambda x: x * x.squeeze().dim(),
    "a parity": lambda x: x if len(x) % 2 else x * 1.001,
    "a limit": lambda x: x if len(x) > 2 else x * 1.001,
}


@pytest.mark.parametrize("kind", AT_ONE)
def test_a_step_that_asks_about_its_rows_gets_its_own_answer(loops, kind):
    embed, change = nn.Embedding(6, 6), AT_ONE[kind]

    def step(tokens, bias):
        return change(embed(tokens) * 9 + bias), bias

    for count in (4, 1, 4):
        options = LEAVING | {"max_length": LEAVING["max_length"][-count:], "length_penalty": 0}
        check_warm(
            loops,
            step,
            torch.randn(count, 6),
            nn.Identity(),
            min_length=2,
            **{name: x for name, x in options.items() if name != "min_length"},
        )
        assert loops


def test_a_step_for_one_sentence_and_one_beam_is_captured_as_it_is(loops):
    embed, keys = nn.Embedding(6, 6), torch.randn(1, 4, 6)

    def step(tokens, hidden):
        scores = torch.bmm(hidden.view(1, 1, 6), keys.mT).softmax(-1)
        return embed(tokens) + scores @ keys, hidden.tanh()

    check_warm(loops, step, torch.randn(1, 6), nn.Identity(), beam=1, n_best=1)
    assert len(loops) == 1 and cache.captures_of(step).attempts == 1


def test_a_users_own_memory_selects_its_rows_itself(loops):
    @dataclasses.dataclass
    class Fading:
        bias: torch.Tensor

        def select(self, rows):
            return Fading(self.bias[rows] / 2)

    embed = nn.Embedding(6, 6)

    def step(tokens, state):
        return embed(tokens) + state[0] + state[1].bias[:, None], state

    check_warm(
        loops, step, (torch.randn(4, 6), Fading(torch.randn(4, 6))), nn.Identity(), **LEAVING
    )
    assert len(loops) > 1


def test_a_search_goes_on_as_written_from_where_its_loop_has_got_to(loops):
    """A negative index is no error, but no kernel takes it. Sentences have left by then."""
    decoder, table = toy.Decoder(), torch.randn(9, 6)

    def step(tokens, state):
        own, count, bias = state
        features, own = decoder.step(tokens, own)
        return features + table[count] + bias, (own, count - 1, bias), [count, features]

    first = decoder.first_state(toy.sources(4)), torch.full((4,), 6), torch.randn(4, 6)
    options = LEAVING | {"min_length": 2, "max_length": [2, 12, 3, 10], "length_penalty": 3}
    actual = check_warm(loops, step, first, decoder.output, **options)
    with as_written():
        expected = search(step, first, decoder.output, **options)
    assert len(loops) == 1 and len(actual[1][0].tokens) > 7
    torch.testing.assert_close(*[[x.outputs for own in y for x in own] for y in (actual, expected)])


def test_the_inputs_are_left_as_they_were(loops):
    decoder = toy.Decoder()
    first = decoder.first_state(toy.sources(4))
    tensors = [first["hidden"], *first["memory"]._keys[:2]]
    before = [x.clone() for x in tensors]
    check_warm(loops, decoder.step, first, decoder.output, **LEAVING)
    assert len(loops) == 1 and all(map(torch.equal, tensors, before))
