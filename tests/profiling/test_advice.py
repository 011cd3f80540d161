import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import attnfast
from attnfast.profiling import advice
from attnfast.profiling.inspection import Inspection
from tests.profiling import decoders
from tests.profiling.decoders import STEPS, WIDTH, Attention, Model, Sleep, line_of

REPEATED = f"{line_of(Attention.forward, 'of_keys')}: decoder.attention.of_keys gets the same input"


@pytest.fixture(autouse=True)
def _any_stake_counts(monkeypatch):
    monkeypatch.setattr(advice, "_LEAST_SHARE", 1e-9)


def advice_for(model, run):
    return attnfast.profile(model, run).to_dict()["advice"]


@pytest.mark.parametrize("make_run", [decoders.decoding, decoders.training, decoders.generating])
def test_a_repeated_projection_that_fused_computes_once(make_run):
    model = Model()
    (line,) = advice_for(model, make_run(model))
    assert line.startswith(REPEATED)
    assert re.search(
        rf"of its {STEPS} calls.*as fused does. At stake: \S+ of \S+ ms in eager", line
    )


@pytest.mark.parametrize("make_run", [decoders.decoding, decoders.generating])
def test_what_was_passed_over_comes_first_and_once(make_run):
    model = Model(Sleep())
    first, *others = advice_for(model, make_run(model))
    assert (
        first.startswith(line_of(Sleep.forward, "sleep")) and "runs as written. The cause" in first
    )
    stake, total = map(float, re.search(r"At stake: (\S+) of (\S+) ms in fused", first).groups())
    assert total / 2 < stake <= total
    assert not any("runs as written" in x for x in others)


def test_there_are_at_most_three_lines_and_none_for_a_small_stake(monkeypatch):
    keys, layers = torch.randn(50, WIDTH), nn.ModuleList(nn.Linear(WIDTH, 9) for _ in range(2))
    a, b = layers

    def run():
        for _ in range(STEPS):
            a(keys)
            b(keys)
            keys @ a.weight.T
            keys @ keys.T

    monkeypatch.setattr(advice, "_passed_over", lambda *_: [])
    assert len(advice_for(layers, run)) == 3
    monkeypatch.setattr(advice, "_LEAST_SHARE", 1.01)
    assert not advice_for(layers, run)


@pytest.mark.parametrize(
    ("input_at", "repeats"),
    [
        (lambda keys, _: keys, 5),
        (lambda keys, _: keys.clone(), 5),
        (lambda keys, at: keys[: 8 - at], 5),
        (lambda keys, at: keys + at, 0),
        (lambda keys, _: keys.add_(1), 0),
        (lambda keys, at: keys + at // 3, 4),
    ],
    ids=["the same", "a copy", "a shrinking batch", "new", "edited in place", "two sentences"],
)
def test_a_repeat_is_told_by_its_values(input_at, repeats):
    layer, keys = nn.Linear(4, 4), torch.randn(8, 4)
    seen = Inspection(layer, keys.device)
    with seen.watching():
        for at in range(6):
            layer(input_at(keys, at))
    assert [(x.module, x.calls, x.repeats) for x in seen.products.values()] == [
        ("Linear", 6, repeats)
    ]


@pytest.mark.parametrize("through_data", [False, True])
def test_a_product_whose_weight_changes_is_no_repeat(through_data):
    layer, keys = nn.Linear(4, 4), torch.randn(8, 4)
    seen = Inspection(layer, keys.device)
    with seen.watching(), torch.no_grad():
        for _ in range(6):
            layer(keys)
            (layer.weight.data if through_data else layer.weight).add_(1)
    assert [x.repeats for x in seen.products.values()] == [0]


class TwoOnALine(nn.Module):
    def __init__(self):
        super().__init__()
        self.of_keys, self.of_state = (nn.Parameter(torch.randn(WIDTH, WIDTH)) for _ in range(2))

    def forward(self, state, keys):
        return (keys @ self.of_keys + state[:, None] @ self.of_state).tanh().mean(1), None


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (TwoOnALine(), "the product with attention.of_keys gets .* Compute it once"),
        (attnfast.AdditiveAttention(*[WIDTH] * 3), "key_proj gets .* Call attention.prepare once"),
    ],
    ids=["two on a line", "a layer of attnfast"],
)
def test_a_repeat_is_named_with_the_remedy_that_fits(layer, expected):
    model, keys = nn.ModuleDict({"attention": layer}), torch.randn(2, 9, WIDTH)

    @torch.no_grad()
    def run():
        state = keys[:, 0]
        for _ in range(STEPS):
            state, _ = layer(state, keys)

    assert [x for x in advice_for(model, run) if re.search(expected, x)]


def test_it_says_when_the_work_was_in_another_thread():
    layer = nn.Linear(2, 2)
    with ThreadPoolExecutor(1) as pool:
        (line,) = advice_for(layer, lambda: pool.submit(layer, torch.ones(2)).result())
    assert line.startswith("No module of the model ran in this thread")


@pytest.mark.parametrize("read", [bool, lambda x: x.item(), lambda x: x.item() > 0, float])
def test_a_branch_on_a_value_is_explained_in_plain_words(read):
    class Branching(nn.Module):
        def forward(self, x):
            return x if read(x.sum()) else -x

    model = Model(Branching())
    first = advice_for(model, decoders.decoding(model))[0]
    assert re.match(r"test_advice.py:\d+: .*(reads a tensor's value|depends on the data)", first)
