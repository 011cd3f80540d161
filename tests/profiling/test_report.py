"""A profile's arguments, its clock, and the forms that its result takes."""

import base64
import io
import re
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast.profiling import comparison, contender, progress
from attnfast.profiling.contender import Contender, time_in_turns
from attnfast.profiling.machine import Rates
from attnfast.profiling.report import Profile
from attnfast.profiling.results import DeviceUse, Row, Timing, growth_of
from attnfast.profiling.work import Work
from attnfast.runtime.state import thread

CPU = torch.device("cpu")


def timing(parts, **more):
    return Timing(sum(parts.values()), 0.02, 5_000_000, parts=parts, **more)


def example():
    rows = []
    for n in (100, 400):
        work = {"_keys <$x$>": Work(10_000 * n, 500_000 * n)}
        eager = timing({"cell": 30.0, "_keys <$x$>": n / 20, "Python": 1.0, "tiny": 0.1}, work=work)
        fused = timing({"Python": 10.0}, captures=2, capture_seconds=1.5, unscaled_ms=n / 40)
        fused.device = DeviceUse(n / 50, 1200, 3)
        rows.append(Row(n, {"eager": eager, "fused": fused}))
    return Profile({"device": "a card"}, Rates(1e9, 2e10), rows, ["a.py:3: Do this."], True)


def test_the_table():
    text = re.sub(" +", " ", str(example()))
    for expected in [
        "400 51.1 2% 5.00 10.0 2% 5.00 5.1x 2 in 1.5 s",
        "100 2.00 (20%) 1,200 3 host\n 400 8.00 (80%) 1,200 3 device",
        "cell 30.0 30.0 59% n^0.0\n_keys <$x$> 5.00 20.0 39% n^1.0 4.00 ( 20%) 200 ( 50%)\n",
        "the rest 0.10 0.10 0%\n",
        "From 100 to 400, eager grows as n^0.3. At 1,600, _keys <$x$> would take 72%.",
        "The parts at 100 are rough: they were scaled from 2.50 ms.\nFrom",
        "- a.py:3: Do this.",
    ]:
        assert expected in text


def test_the_plot_and_the_notebook(tmp_path, monkeypatch):
    profile = example()
    profile.save_plot(tmp_path / "profile.svg")
    drawn = (tmp_path / "profile.svg").read_text()
    assert all(x in drawn for x in ("_keys &lt;", "cell", "Python", "the rest", "eager", "51.1"))
    with pytest.raises(ValueError, match=r"must end in \.png or \.svg"):
        profile.save_plot(tmp_path / "profile.txt")
    page = profile._repr_html_()
    assert "_keys &lt;$x$&gt;" in page
    assert base64.b64decode(re.search('base64,([^"]*)', page)[1]).startswith(b"\x89PNG")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert re.search("Eager ms.*matplotlib is not installed", profile._repr_html_(), re.DOTALL)


@pytest.mark.parametrize("lengths", [[None], [5], [5, 9]])
@pytest.mark.parametrize("eager", [Timing(error="out of memory"), timing({"Python": 1.0})])
def test_a_profile_with_gaps_prints_and_draws(tmp_path, lengths, eager):
    rows = [Row(x, {"eager": eager, "fused": Timing(error="it broke")}) for x in lengths]
    profile = Profile({}, None, rows, [], True)
    assert "fused: it broke" in str(profile) and "saw no launch" in str(profile)
    profile.save_plot(tmp_path / "profile.svg")
    assert "failed" in (tmp_path / "profile.svg").read_text()


@given(st.floats(0, 2), st.floats(1e-3, 1e3), st.sets(st.integers(1, 9999), min_size=2, max_size=4))
def test_growth_is_the_power_between_the_two_longest(power, factor, lengths):
    rows = [Row(n, {"eager": timing({"a": factor * n**power})}) for n in sorted(lengths)]
    growth = growth_of([*rows, Row(10**5, {"eager": Timing(error="out of memory")})], "eager")
    assert growth.lengths == tuple(sorted(lengths)[-2:])
    assert growth.power == growth.part_powers["a"] == pytest.approx(power, abs=1e-6)


@pytest.fixture
def clock(monkeypatch):
    """It stands still unless a run moves it. The thresholds are those that ship."""
    monkeypatch.undo()
    now = [0.0]
    monkeypatch.setattr(contender.time, "perf_counter", lambda: now[0])
    return now


@pytest.mark.parametrize(
    ("seconds", "runs"), [(1e-6, 505), (0.004, 95), (0.1, 10), (0.2, 6), (2, 3)]
)
def test_contenders_take_turns_until_each_has_enough_runs(clock, seconds, runs):
    order = []

    def run():
        order.append(thread.trial.compiles)
        is_cold = order[-2:-1] != order[-1:] and seconds < 0.5
        clock[0] += seconds * (1.25 if is_cold else 1)

    pair = [Contender(run, nn.Identity(), CPU, is_fused) for is_fused in (False, True)]
    time_in_turns(pair)
    assert order.count(True) == order.count(False) == pytest.approx(runs, rel=0.1)
    assert not order[0] and order[-1] and True in order[: len(order) // 2]
    for x in pair:
        assert (x.timing.ms, x.timing.spread) == pytest.approx((1000 * seconds, 0), abs=1e-6)


def test_a_late_capture_is_not_timed_nor_are_the_runs_before_it(clock):
    calls = []

    def run():
        calls.append(None)
        thread.trial.attempts += len(calls) == 3
        clock[0] += 0.6 if len(calls) > 3 else 1

    time_in_turns([own := Contender(run, nn.Identity(), CPU, True)])
    assert (len(calls), own.timing.ms, own.timing.spread) == pytest.approx((6, 600, 0), abs=1e-6)


@pytest.mark.parametrize(
    ("sums", "timed_again", "best"),
    [([1.09], 0, 1.09), ([1.2, 1], 0, 1), ([0.8, 1], 1, 1), ([1.5, 1.2, 1.3], 1, 1.2)],
)
def test_parts_that_miss_their_total_are_measured_again(
    clock, monkeypatch, sums, timed_again, best
):
    left, timings = iter(sums), []

    class Trace(comparison.Trace):
        sum_over_total = None

        def __init__(self, contender, *_):
            self.contender, self.sum_over_total = contender, next(left)

    monkeypatch.setattr(comparison, "Trace", Trace)
    monkeypatch.setattr(comparison, "time_in_turns", timings.append)
    (kept,) = comparison._matching_traces([Contender(int, nn.Identity(), CPU, False)], 0)
    assert (kept.sum_over_total, len(timings)) == (best, timed_again)


@pytest.mark.parametrize("where", ["terminal", "notebook", "log"])
def test_long_work_shows_its_progress(monkeypatch, where):
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    monkeypatch.setattr(shown, "isatty", lambda: where == "terminal")
    if where == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    now = [0.0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    attnfast.profile(nn.Identity(), int)
    assert not shown.getvalue()
    attnfast.profile(nn.Identity(), {5: int, 4000: lambda: now.insert(0, now[0] + 11)})
    assert "attnfast.profile [2/2], length 4,000: timing eager" in shown.getvalue()
    assert shown.getvalue().endswith("\n" if where == "log" else " \r")


def steps():
    yield


@pytest.mark.parametrize(
    ("model", "runs", "message"),
    [
        (
            print,
            int,
            "model must be a torch.nn.Module or a decoder from attnfast.load, got builtin",
        ),
        (nn.LazyLinear(1), int, "model must be initialised, got one with lazy modules"),
        (None, [int], "runs must be a function without arguments, or a dict .* got list"),
        (None, torch.ones(1), "runs must be a function .* got Tensor"),
        (None, {}, "runs must have at least one length"),
        (None, {"short": int}, "each length in runs must be an integer, got 'short'"),
        (None, {True: int}, "must be an integer, got True"),
        (None, {0: int}, "must be at least 1, got 0"),
        (None, {5: None}, r"runs\[5\] must be a function without arguments, got NoneType"),
        (None, lambda length: 0, r"runs must be .* got one that takes \(length\)"),
        (None, steps, "got a generator or a coroutine"),
    ],
)
def test_bad_arguments(model, runs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attnfast.profile(model or nn.Identity(), runs)


def test_it_refuses_to_share_torchs_profiler():
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="in use already"):
        attnfast.profile(nn.Identity(), int)
    nested = attnfast.profile(nn.Identity(), lambda: attnfast.profile(nn.Identity(), int))
    assert "in use already" in nested.to_dict()["runs"][0]["eager_error"]
