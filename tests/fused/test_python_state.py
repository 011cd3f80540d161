"""A step may keep state in any Python object. Dynamo imitates some of them inexactly."""

import collections
import contextlib
import itertools

import pytest
import torch
from torch import nn

import attnfast
from tests.fused.test_results import Step

pytestmark = pytest.mark.usefixtures("small_problems_count")


def window(held, x):
    held.append(x)
    return sum(held)


def shift(held, x):
    held[:] = [x, *held[:-1]]
    return held[0] - held[1] / 2


def rotate(held, x):
    key = [*held][0]  # noqa: RUF015
    value = held[key]
    del held[key]
    return held.setdefault(key, value + x)


def move_to_end(held, x):
    held.move_to_end(next(iter(held)))
    return x + next(iter(held.values()))


def add_to_a_set(held, x):
    held.add(3)
    return x * next(iter(held))


def weigh_by_order(held, x):
    return x * sum(at * item for at, item in enumerate(held | {3}))


def catch(held, x):
    held.calls += 1
    try:
        return x + held(held.calls)
    except IndexError:
        return -x


def catch_all(held, x):
    held.calls += 1
    try:
        return x + held(held.calls)
    except:  # noqa: E722
        return -x


def pair():
    return {"a": torch.zeros(3, 8), "b": torch.ones(3, 8)}


def table():
    embed = nn.Embedding(8, 8)
    embed.calls = torch.tensor(0)
    return embed


# What is held, what a step does with it, and whether that is served.
STATES = {
    "deque": (lambda: collections.deque(maxlen=2), window, False),
    "list": (lambda: list(pair().values()), shift, True),
    "dict": (pair, rotate, True),
    "ordered dict": (lambda: collections.OrderedDict(pair()), move_to_end, False),
    "edited set": (lambda: {8}, add_to_a_set, False),
    "set": (lambda: {8, 1, 17}, weigh_by_order, False),
    "iterator": (lambda: itertools.cycle([1, 2, 3]), lambda held, x: x * next(held), False),
    "except": (table, catch, False),
    "bare except": (table, catch_all, False),
}


@pytest.mark.parametrize("name", STATES)
def test_it_goes_on_as_in_eager(name):
    make, use, is_served = STATES[name]

    def run(block):
        torch.manual_seed(0)
        step, keys = Step(lambda own, _, x, __: use(own.held, x)), torch.randn(3, 5, 8)
        step.held = make()
        with block(step) as report:
            return [step(torch.randn(3, 8), keys) for _ in range(10)], str(report)

    (expected, _), (actual, report) = run(contextlib.nullcontext), run(attnfast.fused)
    torch.testing.assert_close(actual, expected)
    assert ("tanh scores" in report) == is_served and "capture failed" not in report
