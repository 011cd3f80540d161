"""Python values that change from batch to batch cost few captures, and the report names them."""

import contextlib
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import attnfast
from attnfast import heuristics
from attnfast.capture.changes import Changes
from tests.fused.small import WIDTH, Decoder, new_keys

pytestmark = pytest.mark.usefixtures("small_problems_count")
MODES = pytest.mark.parametrize("trains", [False, True])


class Edited(Decoder):
    def __init__(self, edit):
        super().__init__()
        self.edit, self.value, self.bound = edit, 1.0, torch.tensor(3)

    def step(self, state, keys, given):
        scores = self.score(torch.tanh(self.of_query(state)[:, None] + self.of_keys(keys)))
        return self.cell((self.edit(self, scores, given).softmax(1) * keys).sum(1), state)

    def forward(self, keys, given=None):
        state = keys.mean(1)
        for _ in range(9):
            state = self.step(state, keys, given)
        return state


def run_job(model, values, trains=False, on_module=False):
    """Check a batch for each value against the code as written. Returns each block's report."""
    reports = []
    for value in values:
        keys, results = new_keys().requires_grad_(trains), []
        model.value = value if on_module else model.value
        for block in (contextlib.nullcontext, attnfast.fused):
            torch.manual_seed(0)
            with block(model) as report, torch.set_grad_enabled(trains):
                results.append([state := model(keys, None if on_module else value)])
            wanted = [keys, model.of_keys.weight, model.score.weight] if trains else []
            results[-1] += torch.autograd.grad(state.sum(), wanted) if trains else []
        torch.testing.assert_close(*results, atol=2e-5, rtol=2e-4, equal_nan=True)
        reports.append(report)
    return reports


def captures_in(reports):
    assert all(x.capture_seconds > 0 for x in reports if x.captures)
    return sum(x.captures for x in reports)


def floats(count):
    return [1 + at / 7 for at in range(count)]


@MODES
@pytest.mark.parametrize("on_module", [False, True])
def test_one_capture_serves_all_values_of_a_float(trains, on_module):
    def edit(own, x, given):
        value = own.value if on_module else given
        return x / value + (1 - value) * 0.1 * x.tanh()

    reports = run_job(Edited(edit), floats(5), trains, on_module)
    assert captures_in(reports) == 2 and reports[-1].capture_seconds == 0
    assert "tanh scores (9x)" in str(reports[-1]) and "passed over" not in str(reports[-1])


def test_listed_floats_are_inputs_from_the_first_capture():
    model = Edited(lambda _, x, given: x * given[0] + given[1]["shift"] * x.tanh())
    reports = run_job(model, [[x, {"shift": -x}] for x in floats(3)])
    assert captures_in(reports) == 1 and "tanh scores (9x)" in str(reports[-1])


def test_any_value_of_an_input_gives_what_python_gives():
    model = Edited(lambda _, x, given: x * (2 / given) if given > 0.5 else x.tanh() * given)
    run_job(model, floats(2))

    @settings(max_examples=12)
    @given(st.floats(-4, 4) | st.sampled_from([0.5, -0.0, math.nan, math.inf]))
    def check(value):
        run_job(model, [value])

    check()


def test_a_float_that_the_step_updates_keeps_pythons_bits():
    def anneal(own, x, _):
        own.value = own.value * 0.9 * 1.1 + 0.1 - 0.07
        return x / own.value

    last = []
    for block in (contextlib.nullcontext, attnfast.fused):
        with block(model := Edited(anneal)), torch.no_grad():
            for _ in range(3):
                model(new_keys())
        last.append(model.value)
    assert last[0] == last[1]


def mask_by_widths(_, scores, widths):
    padding = torch.zeros_like(scores)
    for row, width in enumerate(widths):
        padding[row, math.ceil(scores.size(1) * width) :] = 1
    return scores.masked_fill(padding.bool(), -math.inf)


UNSETTLED = {
    "widths": (mask_by_widths, lambda at: [1.0, 0.3 + at / 11, 0.9 - at / 11], "given[0]"),
    "a tuple": (mask_by_widths, lambda at: (1.0, 0.3 + at / 11, 0.9 - at / 11), "given"),
    "a text": (lambda _, x, given: x * len(given), lambda at: "a" * (at + 1), "given"),
    "a length": (lambda _, x, given: x * len(given), lambda at: [None] * (at + 1), "len(given)"),
    "a table": (lambda _, x, given: x * {given: 2}[given], lambda at: at / 9, "given"),
    "a tensor": (lambda _, x, given: x * torch.tensor([given]), lambda at: at / 9, "given"),
    "a rate": (lambda _, x, given: functional.dropout(x, given), lambda at: at / 9 + 0.1, "given"),
}


@pytest.mark.parametrize("name", UNSETTLED)
def test_a_step_that_cannot_settle_names_the_value_and_projects_its_keys_once(name):
    edit, value_at, source = UNSETTLED[name]
    reports = run_job(Edited(edit), map(value_at, range(6)))
    assert f"passed over: step: `{source}" in str(reports[-1])
    assert "hoisted: of_keys: projection of the keys (8x)" in str(reports[-1])
    assert captures_in(reports) <= 2 + 4 and captures_in(reports[-2:]) == 0  # it has four layers


def test_values_that_settle_are_captured_after_all(monkeypatch):
    monkeypatch.setattr(heuristics, "GROWTH_OF_THE_WAIT", 6)
    reports = run_job(Edited(mask_by_widths), [[1.0, 0.5, 0.7]] * 3)
    assert "decides a size" in str(reports[0]) and "tanh scores (9x)" in str(reports[-1])


READS = {
    "item": lambda _, x, __: x * x[0].argmax().item(),
    "a tensor as a bound": lambda _, x, __: x + x[:, : x[0].argmax() + 1].mean(),
    "an input's item": lambda own, x, _: x + x[:, : own.bound.item()].mean(),
    "an input as a bound": lambda own, x, _: x + x[:, : own.bound].mean(),
    "NumPy": lambda _, x, __: x / np.sqrt(WIDTH),
}


@pytest.mark.parametrize(("name", "trains"), [*[(x, False) for x in READS], ("item", True)])
def test_a_refused_step_projects_its_keys_once(name, trains):
    report = str(run_job(Edited(READS[name]), [None] * 2, trains)[-1])
    assert "hoisted: of_keys: projection of the keys (8x)" in report
    assert "on kernels: cell" in report and "passed over: step" in report


def test_further_captures_wait_until_the_misses_would_have_repaid_them(monkeypatch):
    monkeypatch.setattr(heuristics, "USUAL_CAPTURES", 1)
    model = Edited(lambda _, x, given: -x if given else x)
    reports = run_job(model, [False, True, True])
    assert [x.captures for x in reports] == [1, 0, 0]
    assert "passed over: step: no capture fits the call" in str(reports[-1])

    monkeypatch.setattr(heuristics, "STEPS_TO_REPAY_A_CAPTURE", 30)
    model = Edited(lambda _, x, given: x.tanh() if given else x)
    assert [x.captures for x in run_job(model, [False] + [True] * 4)] == [1, 0, 0, 0, 1]


@given(st.lists(st.booleans()))
def test_a_flag_never_counts_as_changing_and_a_counter_does(flags):
    changes = Changes()
    found = [changes.note({"flag": x, "counter": at}) for at, x in enumerate(flags)]
    assert found == [None, None, *["counter"] * len(flags)][: len(flags)]
