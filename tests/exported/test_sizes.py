"""What a step assumes about sizes is carried as a condition, or refused."""

import re

import pytest
import torch
from torch import nn

from tests.exported.common import WIDTH, Case, Model

MODEL, PLACES, LIMIT = Model(), nn.Embedding(12, WIDTH), 5
KEYS = 1, 2, 5, 6, 7, 12, 13
slow = pytest.mark.slow


def state_of(batch, *keys):
    return torch.randn(batch, WIDTH), torch.randn(batch, *keys, WIDTH)


def case_of(path, context_of, keys=(7,)):
    """context_of maps frames (B, beams, *keys, WIDTH) to a context (B, beams, WIDTH)."""

    def step(tokens, state):
        hidden = MODEL.advance(tokens, context_of(state[1]), state[0])
        return hidden, (hidden, state[1])

    return Case(path, step, state_of(3, *keys), MODEL.output)


def signed(is_positive):
    return lambda x: x.sum(2) if is_positive(x) else -x.sum(2)


# Each with the numbers of keys that it serves.
ASSUMPTIONS = {
    "more than": (signed(lambda x: x.shape[2] > LIMIT), {6, 7, 12, 13}),
    "one": (signed(lambda x: x.shape[2] == 1), {*KEYS} - {1}),
    "first two": (lambda x: x[:, :, :2].sum(2), {*KEYS} - {1}),
    "odd": (signed(lambda x: x.shape[2] % 2), {5, 7, 13}),
    "layout": (signed(lambda x: x.mT.is_contiguous()), {*KEYS} - {1}),
    "squeeze": (lambda x: x.squeeze(2).sum(2, keepdim=True).flatten(2), {*KEYS} - {1}),
    "max": (lambda x: x.sum(2) / max(1, x.shape[2] - 3), {*KEYS} - {1}),
    "table": (lambda x: (x * PLACES.weight[: x.shape[2]]).sum(2), {*KEYS} - {13}),
    "loop": (lambda x: sum(x[:, :, at] for at in range(x.shape[2])), {7}),
    "every other": (lambda x: x[:, :, ::2].sum(2), {*KEYS}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=slow if at > 2 else ()) for at, x in enumerate(ASSUMPTIONS)]
)
def test_a_length_is_served_rightly_or_named(path, name):
    context_of, served = ASSUMPTIONS[name]
    case = case_of(path, context_of)
    for batch, keys in [(batch, keys) for batch in (1, 3) for keys in KEYS]:
        if keys in served:
            case.check(state_of(batch, keys))
        else:
            with pytest.raises(ValueError, match=rf"inputs\[1\].shape\[1\].* got .*\b{keys}\b"):
                case.generate(state_of(batch, keys))


def test_positions_beyond_an_embedding_name_their_line(path):
    case = case_of(path, lambda x: (x * PLACES(torch.arange(x.shape[2]))).sum(2))
    case.check(state_of(2, 12))
    with pytest.raises(IndexError, match=r"arange at test_sizes.py:\d+ .* 0 to 11, got 12"):
        case.generate(state_of(2, 13))


def test_a_size_of_one_in_the_example_stays_fixed(path):
    case = case_of(path, signed(lambda x: x.shape[2] == 1), keys=(1,))
    case.check(state_of(2, 1))
    with pytest.raises(ValueError, match=re.escape("inputs[1].shape[1] must be 1, as in the")):
        case.generate(state_of(2, 2))


@pytest.mark.parametrize(
    ("context_of", "barred"),
    [
        (lambda x: x.flatten(2, 3)[:, :, :2].sum(2), [(1, 1)]),
        pytest.param(lambda x: x[:, :, :2].sum((2, 3)), [(1, 1), (1, 3)], marks=slow),
    ],
)
def test_each_combination_of_sizes_of_one_is_checked(path, context_of, barred):
    case = case_of(path, context_of, keys=(4, 4))
    for keys in [(1, 1), (1, 3), (3, 1), (2, 3)]:
        if keys in barred:
            with pytest.raises(ValueError, match=r"needs .* >= 2.*, got .* = 1"):
                case.generate(state_of(2, *keys))
        else:
            case.check(state_of(2, *keys))


@pytest.mark.parametrize(
    ("context_of", "reason"),
    [
        (signed(lambda x: len(x) == 1), "another branch for a single sentence"),
        (lambda x: x.sum(2) * len(x) ** -0.5, "depends on how many sentences or beams"),
        (signed(lambda x: x.transpose(0, 1).is_contiguous()), "it gave other results"),
        *[
            pytest.param(*x, marks=slow)
            for x in [
                (signed(lambda x: x.shape[1] > 1), "another branch for a single beam"),
                (signed(lambda x: len(x) < 100), "another branch for a single sentence"),
                (lambda x: x.sum(2) / len(x), "depends on how many sentences or beams"),
                (lambda x: x.sum(2) + torch.ones(3, 1, 1), "a fixed number of sentences"),
                (lambda x: x.squeeze().sum(2), "on the example, it raised"),
            ]
        ],
    ],
)
def test_a_step_that_depends_on_its_rows_is_refused(path, context_of, reason):
    with pytest.raises(ValueError, match=reason):
        case_of(path, context_of)
