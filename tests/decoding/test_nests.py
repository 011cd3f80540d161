"""States and outputs keep their types."""

import collections
import dataclasses
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn

import attnfast
from attnfast.capture import cache
from tests.decoding.toy import assert_same
from tests.engine.common import native_steps


class WithMethod(dict):
    def doubled(self):
        return self["a"] * 2


class WithConstructor(dict):
    """It holds a constant, and a tensor that is no item."""

    def __init__(self, a, b, *, name):
        super().__init__(a=a)
        self.b, self.name = b, name


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


class Named(NamedTuple):
    a: Any
    b: Any


@dataclasses.dataclass
class Plain:
    a: Any
    b: Any
    unused: Any = None


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Frozen:
    a: Any
    b: Any


@dataclasses.dataclass
class Derived:
    a: Any
    start: dataclasses.InitVar[Any]

    def __post_init__(self, start):
        self.b = start + 0


def by_items(x):
    return x["a"], x["b"]


def by_attributes(x):
    return x.a, x.b


# How each is made and read, and whether the engine must capture a step that does so.
KINDS = {
    "dict subclass": (lambda a, b: WithMethod(a=a, b=b), lambda x: (x.doubled() / 2, x["b"]), True),
    "constructor": (
        lambda a, b: WithConstructor(a, b, name="x"),
        lambda x: (x["a"], x.b * len(x.name)),
        False,
    ),
    "own attributes": (lambda a, b: OwnAttributes(a=a, b=b), by_attributes, False),
    "mirrored": (lambda a, b: Mirrored(a=a, b=b), by_attributes, False),
    "OrderedDict": (lambda a, b: collections.OrderedDict(b=b, a=a), by_items, True),
    "defaultdict": (
        lambda a, b: collections.defaultdict(int, a=a, b=b),
        lambda x: (x["a"] + x.default_factory(), x["b"]),
        False,
    ),
    "named tuple": (Named, by_attributes, True),
    "dataclass": (Plain, by_attributes, True),
    "frozen dataclass": (lambda a, b: Frozen(a=a, b=b), by_attributes, True),
    "derived dataclass": (Derived, by_attributes, False),
}


def search(make, read, has_outputs=True):
    torch.manual_seed(0)
    embed, first = nn.Embedding(9, 9), make(torch.randn(3, 9), torch.randn(3, 9))

    def step(tokens, state):
        a, b = read(state)
        a, b = (a + embed(tokens)).tanh(), b * 0.5 + a
        return a + b, make(a, b), make(b, a) if has_outputs else None

    options = {"beam": 3, "n_best": 2, "min_length": 5, "max_length": [9, 5, 7]}
    return attnfast.generate(step, first, nn.Identity(), start=1, end=0, **options), type(first)


@pytest.mark.parametrize("captured", [False, True], ids=["as written", "captured"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_nest_keeps_its_type_and_all_its_tensors_move(cpu, request, kind, captured):
    make, read, is_capturable = KINDS[kind]
    expected, _ = search(lambda *pair: pair, lambda pair: pair)
    if captured:
        request.getfixturevalue("captures_at_once")
    actual, own_type = search(make, read)
    assert_same(actual, expected)
    for one, other in zip(actual[0], expected[0], strict=True):
        assert type(one.outputs) is own_type
        torch.testing.assert_close(read(one.outputs), other.outputs)
    # Torch 2.11's tracer cannot list an object's attributes.
    if (
        captured
        and is_capturable
        and (torch.__version__ >= "2.14" or kind in ("OrderedDict", "named tuple"))
    ):
        if kind == "dict subclass":  # as a state
            cache._of_code.clear()
            assert_same(search(make, read, has_outputs=False)[0], expected)
        assert native_steps(cpu) > 1


def test_a_dicts_attribute_that_changes_is_never_frozen(captures_at_once):
    def step(tokens, state):
        new = WithMethod(state)
        new.count = state.count + 1
        return state["a"] * state.count, new

    first = WithMethod(a=torch.tensor([[0.0, 1.0]]))
    first.count = 0
    options = {"start": 1, "end": 0, "min_length": 6, "max_length": 6, "log_softmax": False}
    ((best,),) = attnfast.generate(step, first, nn.Identity(), **options)
    assert best.token_scores == [0, 1, 2, 3, 4, 5, 0]


def test_a_dataclass_with_select_is_a_memory():
    @dataclasses.dataclass
    class Source:
        rows: torch.Tensor

        def select(self, index):
            return Source(self.rows[index])

    def step(tokens, state):
        return state[1].rows[:, None] + state[0], state

    state = torch.zeros(2, 4), Source(torch.eye(4)[2:])
    ranked = attnfast.generate(step, state, nn.Identity(), start=1, end=0, max_length=[2, 4])
    assert [best.tokens for (best,) in ranked] == [[2] * 2, [3] * 4]


def test_a_field_that_is_no_tensor_is_named():
    with pytest.raises(TypeError, match=r"state\[0\]\.b must be a tensor.*dataclass.*got int"):
        attnfast.generate(print, [Plain(torch.ones(2), 3)], print, start=1, end=0, max_length=3)


@pytest.mark.parametrize(
    "makers",
    [
        [lambda x, key=key: {key: x} for key in ("a", "b", 7)],
        [
            lambda x, kind=kind: kind(x, None)
            for kind in (Named, collections.namedtuple("Other", "c d"))
        ],
        [lambda x, key=key: {Named(key, key): x} for key in (1, 2)],
    ],
    ids=["a key", "a class", "a key that the step makes"],
)
def test_a_capture_never_gives_another_search_its_nest_of_outputs(captures_at_once, makers):
    for make in [x for x in makers for _ in range(2)]:  # the second search captures its first step

        def step(tokens, x, make=make):
            return x, x, make(x)

        options = {"start": 1, "end": 0, "min_length": 3, "max_length": 3}
        ((best,),) = attnfast.generate(step, torch.ones(1, 2), nn.Identity(), **options)
        assert repr(best.outputs) == repr(make(torch.ones(4, 2)))
