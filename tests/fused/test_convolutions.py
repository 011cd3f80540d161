"""A location term from a convolution of few channels is a low-rank term, and computes the same."""

import contextlib
import math

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import attnfast
from tests.fused.small import check_same

pytestmark = pytest.mark.usefixtures("small_problems_count")

WIDTH, VALUES = 40, 22  # so that the keys' own projection is no low-rank term
FOLDED = "hoisted: filters"


class Reader(nn.Module):
    """`between` takes the filters' result to the attention's width, with the channels last."""

    def __init__(self, filters, after=None, between=None):
        super().__init__()
        self.filters, self.after, self.between = filters, after, between or Reader.plainly
        self.of_query, self.of_keys = nn.Linear(VALUES, WIDTH), nn.Linear(VALUES, WIDTH)
        self.score = nn.Linear(WIDTH, 1)

    def plainly(self, found):
        if isinstance(self.after, nn.Linear):
            return self.after(found.flatten(2).mT)
        return (found if self.after is None else self.after(found)).flatten(2).mT

    def step(self, state, history, keys):
        term = self.between(self, self.filters(history))
        # The view tells a capture for all sizes that the convolution gives a place for each key.
        summed = self.of_query(state)[:, None] + self.of_keys(keys).view(term.shape)
        scores = self.score(torch.tanh(summed + term))
        context = (scores.softmax(1) * keys).sum(1)
        return context, history.roll(1, -1) + context[:, 0].view(-1, *[1] * (history.dim() - 1))

    def forward(self, history, keys):
        state = keys.mean(1)
        for _ in range(5):
            state, history = self.step(state, history, keys)
        return state


def run(model, places=(9,), batch=3):
    trains = torch.is_grad_enabled()
    history = torch.randn(batch, model.filters.in_channels, *places)
    keys = torch.randn(batch, math.prod(model.filters(history).shape[2:]), VALUES)
    state = model(history.requires_grad_(trains), keys.requires_grad_(trains))
    if trains:
        state.sin().sum().backward()
    gradients = [x.grad for x in (history, keys, *model.parameters())]
    return state, [x.clone() for x in gradients if x is not None]


def mode_of(trains):
    return torch.enable_grad if trains else torch.no_grad


@st.composite
def filter_options(draw):
    dims = draw(st.sampled_from([2, 1]))
    ranges = {"kernel_size": (1, 3), "stride": (1, 2), "padding": (0, 2), "dilation": (1, 2)}
    options = {name: draw(st.tuples(*[st.integers(*x)] * dims)) for name, x in ranges.items()}
    mode = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    others = {"in_channels": draw(st.integers(1, 2)), "bias": draw(st.booleans())}
    return options | others | {"padding_mode": mode}


@settings(max_examples=6, phases=[Phase.generate])
@given(filter_options(), st.sampled_from(["linear", "1 x 1", ""]), st.booleans(), st.booleans())
def test_a_convolution_is_a_low_rank_term(cpu, options, after, has_bias, infers):
    dims, inner = len(options["stride"]), 36 if after else WIDTH

    def make():
        kind = (nn.Conv1d, nn.Conv2d)[dims - 1]
        linear, pointwise = nn.Linear(inner, WIDTH, has_bias), kind(inner, WIDTH, 1, bias=has_bias)
        layer = {"linear": linear, "1 x 1": pointwise}.get(after)
        return Reader(kind(out_channels=inner, **options), layer)

    report = check_same(make, lambda x: run(x, (9, 7)[:dims]), mode_of(not infers))
    assert "tanh scores and a low-rank term" in report, report
    assert (FOLDED in report) == bool(after), report


def folding(between=None, **options):
    filters = nn.Conv1d(2, 24, 3, **{"padding": "same"} | options)
    return Reader(filters, nn.Linear(24, WIDTH), between)


def test_other_sizes_are_served(cpu):
    def use(model):
        return [run(model, places, batch) for batch, *places in ((3, 9, 7), (2, 14, 8))]

    report = check_same(lambda: Reader(nn.Conv2d(1, 24, 3, 2), nn.Linear(24, WIDTH)), use)
    assert "low-rank term" in report and FOLDED in report and "passed over" not in report, report


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", ["filters", "after"])
def test_a_weight_that_is_edited_between_steps_is_folded_anew(cpu, name, trains):
    class Editing(Reader):
        def forward(self, history, keys):
            state, weight = keys.mean(1), getattr(self, name).weight.detach().numpy()
            for at in range(8):
                state, history = self.step(state, history, keys)
                weight[0] += at == 5  # which leaves no trace in its version
            return state

    def use(model):
        return model(torch.randn(3, 1, 9), torch.randn(3, 9, VALUES))

    def make():
        return Editing(nn.Conv1d(1, 24, 3, padding=1), nn.Linear(24, WIDTH))

    assert FOLDED in check_same(make, use, mode_of(trains))


def without_gradients(model, found):
    with torch.no_grad():
        found = found.mT.contiguous()
    return model.after(found)


NOT_FOLDED = {
    "an activation": lambda: folding(lambda m, x: m.after(x.relu().mT)),
    "a factor": lambda: folding(lambda m, x: m.after(x.mT * 2)),
    "an edit": lambda: folding(lambda m, x: m.after(x.clamp_(min=0).mT)),
    "no gradients": lambda: folding(without_gradients),
    "a view that mixes": lambda: folding(lambda m, x: m.after(x.view(3, 9, 24))),
    "a layer along the keys": lambda: Reader(
        nn.Conv1d(1, 9, 3, padding=1), nn.Linear(9, WIDTH), lambda m, x: m.after(x)
    ),
    "groups": lambda: folding(groups=2),
    "many taps": lambda: Reader(nn.Conv1d(2, 8, 5, padding=2), nn.Linear(8, WIDTH)),
    "many taps and 1 x 1": lambda: Reader(nn.Conv1d(2, 8, 5, padding=2), nn.Conv1d(8, WIDTH, 1)),
}


@pytest.mark.parametrize("name", NOT_FOLDED)
def test_what_is_not_one_linear_map_of_few_features_is_not_folded(cpu, name):
    report = check_same(NOT_FOLDED[name], run, torch.enable_grad)
    assert "tanh scores" in report and FOLDED not in report
    assert "low-rank" in report or not name.startswith(("many taps", "a layer"))


def test_an_int8_layer_is_folded_as_its_weight_in_floats(cpu):
    torch.manual_seed(0)
    model, given = folding(), (torch.randn(3, 2, 9), torch.randn(3, 9, VALUES))
    rounded = attnfast.quantize(nn.Sequential(model.after))[0]
    with torch.no_grad():
        model.after.weight.copy_(rounded.weight)
        expected = model.step(given[1][:, 0], *given)
        model.after = rounded
        with attnfast.fused(model) as report:
            model(*given)
            served = [model.step(given[1][:, 0], *given) for _ in range(5)][-1]
    assert "low-rank term" in str(report) and FOLDED in str(report)
    assert not isinstance(rounded.weight, nn.Parameter)
    torch.testing.assert_close(served, expected)


def test_autocast(cpu):
    def use(block):
        torch.manual_seed(0)
        model = folding()
        with block(model) as report, torch.autocast("cpu"):
            results = run(model)
        return results, str(report)

    (expected, _), (results, report) = use(contextlib.nullcontext), use(attnfast.fused)
    assert FOLDED in report
    torch.testing.assert_close(results, expected, atol=0.02, rtol=0.05)


SUMS = {
    "the last twice": lambda x: x.sum(-1).sum(-1),
    "kept": lambda x: torch.sum(x.sum(2, keepdim=True), dim=(3,), keepdim=True).flatten(1),
    "one kept": lambda x: x.sum(2, True).sum(3).flatten(1),
    "the first first": lambda x: x.sum(dim=2).sum(2),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_weighted_sum_may_take_two_sums(cpu, name):
    class Summing(Reader):
        def step(self, state, history, keys):
            summed = self.of_query(state)[:, None] + self.of_keys(keys)
            weights = self.score(summed.tanh()).softmax(1).view(3, 1, 3, 3)
            return SUMS[name](weights * keys.mT.unflatten(2, (3, 3))), history

    report = check_same(lambda: Summing(nn.Conv1d(1, 1, 1)), run, torch.enable_grad)
    assert "weighted sum" in report
