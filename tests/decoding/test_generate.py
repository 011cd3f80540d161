import collections
import math
from itertools import chain

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

import attnfast
from attnfast.core.compiler_internals import DispatchMode
from attnfast.decoding.choices import _top
from tests.decoding.toy import END, START, Decoder, assert_same, sources

quick = settings(max_examples=15)
seeds = st.integers(0, 1000)
each_form = pytest.mark.parametrize("backend", ["cpu", "reference"], ids=["fused", "neutral"])


@st.composite
def searches(draw):
    beam, least = draw(st.integers(1, 9)), draw(st.integers(0, 3))
    return {
        "beam": beam,
        "n_best": draw(st.integers(1, beam)),
        "min_length": least,
        "max_length": draw(st.lists(st.integers(least, 22), min_size=1, max_size=5)),
        "length_penalty": draw(st.sampled_from([0, 0.6, 1, 2])),
        "no_repeat_ngram": draw(st.integers(0, 3)),
        "forbidden": draw(st.sets(st.integers(1, 6), max_size=2)),
    }


def repeats(tokens, size):
    ngrams = [tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1)]
    return size > 0 and len(set(ngrams)) < len(ngrams)


@each_form
@quick
@given(seeds, searches())
def test_a_sentence_decodes_the_same_alone_and_in_a_batch(backend, seed, options):
    decoder, batch = Decoder(seed), sources(len(options["max_length"]), seed=seed)
    with attnfast.use_backend(backend):
        alone = [
            decoder.generate(source[None], **options | {"max_length": limit})[0]
            for source, limit in zip(batch, options["max_length"], strict=True)
        ]
        assert_same(decoder.generate(batch, **options), alone)


@settings(max_examples=40)
@given(seeds, searches())
def test_the_fused_and_the_neutral_form_agree(cpu, seed, options):
    decoder, batch = Decoder(seed), sources(len(options["max_length"]), seed=seed)
    fused = decoder.generate(batch, **options)
    assert "conclude" in cpu.kernels_run
    cpu.calls[1:] = []
    with attnfast.use_backend("reference"):
        assert_same(fused, decoder.generate(batch, **options))
    assert len(cpu.calls) == 1
    for hypothesis in chain(*fused):
        assert not repeats(hypothesis.tokens, options["no_repeat_ngram"])


def constant(logits, **options):
    """A search in which every step has these logits."""
    options = {"start": START, "end": END, **options}
    return attnfast.generate(lambda _, x: (x, x), logits[None], nn.Identity(), **options)


@each_form
def test_a_long_output_keeps_its_precision_and_costs_the_same_at_each_step(backend):
    logits, sizes = torch.tensor([0.0, 0.1, 0.1003]), []

    class Sizes(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with attnfast.use_backend(backend):
        options = {"beam": 2, "n_best": 2, "length_penalty": 0}
        ((best, second),) = constant(logits, min_length=3000, max_length=3000, **options)
        with Sizes():
            constant(logits, min_length=100, max_length=100, **options)
    each = logits.double().log_softmax(0).tolist()
    assert best.tokens == [2] * 3000 and second.tokens.count(1) == 1
    assert best.score == pytest.approx(3000 * each[2] + each[END], rel=2e-7)
    assert best.score - second.score == pytest.approx(3e-4, rel=1e-2)
    assert max(sizes) < 10


def test_the_neutral_form_reads_from_the_device_once_in_eight_steps():
    steps, reads = [], []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("tolist", "item", "cpu", "numpy", "__bool__", "__index__"):
                reads.append(len(steps))
            return function(*args, **kwargs or {})

    class NoWaits(DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in operator.tags
            assert torch.Tag.dynamic_output_shape not in operator.tags
            return operator(*args, **kwargs or {})

    def step(tokens, state):
        steps.append(tokens)
        return state, state

    options = {"beam": 3, "min_length": 20, "max_length": 20, "no_repeat_ngram": 4}
    state = torch.randn(2, 9)
    with attnfast.use_backend("reference"), Reads(), NoWaits():
        attnfast.generate(step, state, nn.Identity(), start=1, end=0, forbidden=[3], **options)
    assert set(reads) == {8, 16, 21}


@each_form
def test_any_nest_moves_with_its_beams(backend):
    Pair = collections.namedtuple("Pair", "history total")
    table, seen = torch.randn(5, 5), []

    def step(tokens, state):
        (history, total), flags = state["pair"], state["rest"][1]
        assert state["rest"][0] is None and flags.shape == (*tokens.shape, 2, 2)
        history = torch.cat([history, tokens[..., None]], -1)  # it grows
        total = total + tokens
        assert torch.equal(history.sum(-1), total.long())
        seen.extend(history.flatten(0, 1).tolist())
        return table[tokens.zero_() + history[..., -1]], {**state, "pair": Pair(history, total)}

    pair = Pair(torch.zeros(3, 0, dtype=torch.int64), torch.zeros(3, dtype=torch.float64))
    state = {"pair": pair, "rest": [None, torch.ones(3, 2, 2, dtype=torch.bool)]}
    with attnfast.use_backend(backend):
        ranked = attnfast.generate(
            step, state, lambda x: x, start=1, end=0, beam=3, n_best=3, max_length=[2, 12, 5]
        )
    assert all([1, *hypothesis.tokens] in seen for hypothesis in chain(*ranked))


@pytest.mark.parametrize("change", ["hook", "subclass", "autocast", "float64", "strided"])
def test_an_output_layer_that_is_not_plain_is_called(cpu, change):
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    layer, state = (Negated if change == "subclass" else nn.Linear)(4, 9), torch.randn(2, 4)
    if change == "hook":
        layer.register_forward_hook(lambda _, __, logits: -logits)
    elif change == "float64":
        layer, state = layer.double(), state.double()
    elif change == "strided":
        layer.weight.data = layer.weight.data.T.contiguous().T
    with torch.autocast("cpu", enabled=change == "autocast"):
        results = [
            attnfast.generate(lambda _, x: (x, x), state, output, start=1, end=0, max_length=3)
            for output in (layer, lambda x: layer(x))
        ]
    assert results[0] == results[1]


def test_edges():
    logits = torch.tensor([0.0, 1.0])
    assert constant(logits, max_length=0) == [[([], pytest.approx(-1.3132617), True)]]
    assert constant(logits, max_length=3, min_length=2, no_repeat_ngram=1) == [[]]
    assert len(constant(logits, max_length=2, beam=50, n_best=50)[0]) == 3
    assert attnfast.generate(print, torch.ones(0, 2), print, start=0, end=0, max_length=5) == []


@each_form
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_no_numbers_name_their_sentence(backend, bad):
    decoder, batch = Decoder(), sources(3)

    def output(features):
        logits = decoder.output(features)
        logits[-1, 0, 3] = bad
        return logits

    with attnfast.use_backend(backend), pytest.raises(ValueError, match="sentence 2 hold NaN"):
        state = decoder.first_state(batch)
        attnfast.generate(decoder.step, state, output, start=1, end=0, max_length=4, beam=2)


@each_form
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beam": 0}, "beam must be from 1 to 1,000, got 0"),
        ({"beam": 2.0}, "beam must be an integer, got 2.0"),
        ({"n_best": 3}, "n_best must be from 1 to 2, the beam, got 3"),
        ({"length_penalty": math.nan}, "length_penalty must be a number"),
        ({"max_length": [3]}, "one for each of the state's 2 sentences, got 1"),
        ({"max_length": None}, "max_length must be an integer, got None"),
        ({"min_length": 9}, "max_length, which is at least min_length"),
        ({"no_repeat_ngram": -1}, "no_repeat_ngram must be from 0"),
        ({"end": 5}, "end must be among the output's 5 tokens, got 5"),
        ({"forbidden": [7]}, "forbidden must be among the output's 5 tokens, got 7"),
        ({"forbidden": [0]}, "forbidden must not hold end"),
        ({"forbidden": 3}, "forbidden must be a list"),
        ({"start": [1]}, "start must be one integer, or one for each of the state's 2 sen.*got 1"),
        ({"start": [1, -1]}, "start must be from 0"),
        ({"start": {1, 2}}, "for each sentence, in order, got a set"),
        ({"start": "1"}, "start must be an integer, got '1'"),
        ({"end": []}, "end must hold at least one token"),
        ({"end": [0, 5]}, "end must be among the output's 5 tokens, got 5"),
        ({"end": [0, 1.5]}, "each token of end must be an integer, got 1.5"),
        ({"end": {0, 2}, "forbidden": [2]}, "forbidden must not hold end, 2"),
        ({"prefix": 3}, "prefix must have a list of tokens for each sentence, got 3"),
        ({"prefix": [2, 3]}, r"prefix\[0\] must be a list of tokens, got 2"),
        ({"prefix": [[2]]}, "prefix must have a list of tokens for each .* 2 sentences, got 1"),
        ({"prefix": [[], [2] * 5]}, r"prefix\[1\] must have at most 4 tokens, its max_length"),
        ({"prefix": [[], [5]]}, r"prefix\[1\] must be among the output's 5 tokens, got 5"),
        ({"prefix": [[-1], []]}, r"each token of prefix\[0\] must be from 0"),
        ({"prefix": [[2, 0], []]}, r"prefix\[0\] must not hold end, got 0"),
        ({"log_softmax": 0}, "log_softmax must be True or False, got 0"),
        ({"temperature": -1}, "temperature must be a number that is finite and at least 0, got -1"),
        ({"temperature": math.inf}, "temperature must be a number that is finite"),
        ({"temperature": 1, "top_k": -1}, "top_k must be from 0"),
        ({"temperature": 1, "top_p": 0}, "top_p must be above 0"),
        ({"temperature": 1, "top_p": 90}, "top_p must be a number from 0 to 1, got 90"),
        ({"temperature": 1, "n_best": 1001}, "n_best must be from 1 to 1,000, got 1,001"),
        ({"top_k": 3}, "top_k is for sampling, which needs a temperature above 0"),
        ({"top_p": 0.5}, "top_p is for sampling"),
        ({"generator": 7}, "generator must be a torch.Generator or None, got 7"),
        ({"step": lambda _, x: (x, x, x, x)}, r"or \(features, state, outputs\)"),
        ({"step": lambda _, x: (x, x, {"a": 3})}, r"outputs\['a'\] must be a tensor, got int"),
        ({"step": lambda _, x: (x, x, x[0])}, r"outputs must have .*\(2, 1\), got \(1, 5\)"),
        (
            {"step": lambda _, x: (x, x, x[..., : x.shape[1]])},
            r"the same sizes at every step, \(2, 2, 1\), got \(2, 2, 2\)",
        ),
        ({"step": lambda _, x: (x, x, [x] * x.shape[1])}, "the same nest at every step"),
        ({"step": lambda _, x: (x, x, x if x.shape[1] > 1 else None)}, "the same nest at every"),
        ({"step": lambda _, x: (x, x, None if x.shape[1] > 1 else x)}, "the same nest at every"),
        ({"cuda_graph": True}, "needs a state on a CUDA device, got cpu"),
        ({"cuda_graph": "yes"}, "cuda_graph must be True, False or None"),
        ({"output": None}, "output must be callable"),
        ({"output": lambda x: x[0]}, r"logits shaped \(B, beams, vocabulary\)"),
        ({"output": lambda x: x.long()}, "floating-point logits, got torch.int64"),
        ({"output": nn.Linear(4, 5)}, "shapes cannot be multiplied"),
        ({"state": [torch.ones(2, 5), torch.ones(3)]}, r"state\[1\] must have a row .* 2 as"),
        ({"state": {"a": torch.ones(2, 5), "b": 3}}, r"state\['b'\] must be a tensor.*got int"),
        ({"state": torch.tensor(1.0)}, "got no batch dimension"),
        ({"state": []}, "state must hold a tensor"),
        ({"step": lambda _, x: x}, r"step must return \(features, state\)"),
        ({"step": lambda _, x: (x[:, 0], x)}, r"features shaped \(B, beams, width\)"),
        ({"step": lambda _, x: (x, [x[:, 0]])}, r"new state\[0\] must start with .*\(2, 1\)"),
    ],
)
def test_a_mistake_is_named(backend, change, message):
    given = {"step": lambda _, x: (x, x), "state": torch.rand(2, 5), "output": nn.Identity()}
    given |= {"start": 1, "end": 0, "max_length": 4, "beam": 2, **change}
    with (
        attnfast.use_backend(backend),
        pytest.raises((TypeError, ValueError, RuntimeError), match=message),
    ):
        attnfast.generate(**given)


@settings(max_examples=40)
@given(seeds, st.integers(1, 1500), st.integers(1, 12))
def test_the_shortlist_finds_what_topk_does(seed, size, count):
    torch.manual_seed(seed)
    scores, count = torch.randn(4, size), min(count, size)
    scores[1] = scores[1].sort().values  # the best are all in the tail
    scores[2, 2:] = -math.inf
    best, places = _top(scores, count)
    assert torch.equal(best, scores.topk(count).values)
    assert torch.equal(best, scores.gather(1, places))
    assert all(len(set(row)) == len(row) for row in places.tolist())
