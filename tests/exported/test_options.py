"""Every option of a loaded decoder's search, against the search in torch's operators."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnfast
from tests.exported.common import WORDS, assert_same


@st.composite
def searches(draw):
    batch, width = draw(st.integers(1, 5)), draw(st.sampled_from([1, 2, 3, 7, 30]))

    def for_each(strategy):
        return [draw(strategy) for _ in range(batch)]

    ends = draw(st.sampled_from([[0], [WORDS - 1, 0]]))
    others = st.sampled_from([x for x in range(WORDS) if x not in ends])
    least = draw(st.integers(0, 2))
    limits = for_each(st.integers(least, 9))
    options = {
        "start": for_each(st.integers(0, WORDS - 1)),
        "end": ends,
        "min_length": least,
        "max_length": limits,
        "beam": width,
        "n_best": draw(st.integers(1, width)),
        "prefix": [draw(st.lists(others, max_size=min(limit, 3))) for limit in limits],
        "forbidden": draw(st.sets(others, max_size=2)),
        "no_repeat_ngram": draw(st.sampled_from([0, 0, 1, 2])),
        "length_penalty": draw(st.sampled_from([0, 0.6, 1, 2])),
        "log_softmax": draw(st.booleans()),
    }
    if draw(st.booleans()):
        options["temperature"] = draw(st.sampled_from([0.4, 1, 2.5]))
        options["top_k"] = draw(st.sampled_from([0, 2, 5]))
        options["top_p"] = draw(st.sampled_from([1, 0.9, 0.6]))
        options["seed"] = draw(st.sampled_from([0, 7, 2**32 + 1, 2**64 - 1]))
    return (batch, draw(st.sampled_from([1, 2, 5, 33]))), options


@settings(max_examples=60)
@given(searches())
def test_any_options_give_what_generate_does(case, model, search):
    torch.manual_seed(0)
    inputs, options = model.inputs(*search[0]), search[1]
    with attnfast.use_backend("reference"):
        expected = case.as_written(inputs, **options)
    assert_same(case.generate(inputs, **options), expected)


def test_samples_differ_without_a_seed(case, model):
    inputs, options = model.inputs(3, 5), {"temperature": 2, "n_best": 20}
    assert case.generate(inputs, **options) != case.generate(inputs, **options)


def test_options_may_be_arrays(case, model):
    options = {"start": [1, 2], "max_length": [3, 5], "prefix": [[4, 5], [6, 7]], "end": [0, 9]}
    inputs, arrays = model.inputs(2, 5), {name: np.array(x) for name, x in options.items()}
    assert case.generate(inputs, **arrays) == case.check(inputs, **options)


def test_outputs_keep_their_nest(case, model):
    ((best, _),) = case.generate(model.inputs(1, 5))
    assert best.outputs["weights"].shape == (len(best.tokens) + 1, 5)
    assert best.outputs["fed"][0].tolist() == [1, *best.tokens] and best.outputs["fed"][1] is None


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"end": WORDS}, ValueError, "end must be among the output's 11 tokens, got 11"),
        ({"start": [1, WORDS]}, IndexError, "start must hold integers from 0 to 10, got 11"),
        ({"max_length": [3]}, ValueError, "max_length must be .* 2 sentences, got 1"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"seed": torch.Generator()}, TypeError, "seed must be an integer"),
    ],
)
def test_a_bad_option_is_named(case, model, options, kind, message):
    with pytest.raises(kind, match=message):
        case.generate(model.inputs(2, 5), **options)
