"""A capture leaves the process alone: its other threads, its signals and its children."""

import os
import random
import signal
import threading

import pytest
import torch
from torch import nn
from torch._dynamo.convert_frame import compile_lock

import attnfast
from attnfast.capture import cache, dynamo
from attnfast.runtime import definitions
from tests.engine.common import search
from tests.fused.small import Decoder, check_same, new_keys

pytestmark = pytest.mark.usefixtures("small_problems_count", "captures_at_once")


def in_a_block(kind=Decoder):
    with attnfast.fused(model := kind()) as report, torch.no_grad():
        model(torch.ones(3, 7, 12))
    return str(report)


def in_a_search():
    return search(lambda _, x: (x, x * 0.5), torch.ones(2, 6), nn.Identity())


@pytest.fixture
def during_a_trace(monkeypatch):
    """Has a function called in the middle of each trace, before its end."""
    cache.Engine.load()

    def install(function):
        begin = dynamo._NoRandomCalls.__init__
        monkeypatch.setattr(dynamo._NoRandomCalls, "__init__", lambda x: (function(), begin(x))[1])

    return install


def in_another_thread(function):
    def run():
        (thread := threading.Thread(target=function)).start()
        thread.join()

    return run


class Random(Decoder):
    def step(self, state, keys):
        return super().step(state, keys) * random.random()


@pytest.mark.parametrize("capture", [in_a_block, in_a_search, lambda: in_a_block(Random)])
def test_another_thread_never_draws_a_number_twice(during_a_trace, capture):
    states, answers = [], []

    def draw():
        states.append((torch.get_rng_state().tolist(), random.getstate()))
        torch.rand(()), random.random(), answers.append(torch.compiler.is_compiling())

    during_a_trace(in_another_thread(draw))
    capture()
    draw()
    for generator in zip(*states, strict=True):
        assert len(set(map(str, generator))) == len(states) > 1
    assert not any(answers)


def test_pythons_numbers_are_drawn_as_written():
    def use(model):
        random.seed(0)
        return model(new_keys()), random.random()

    assert "passed over: step" in check_same(Random, use)


@pytest.fixture
def alarm():
    """Sends a signal whose handler raises."""

    def expire(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, expire)
    yield lambda: signal.raise_signal(signal.SIGUSR1)
    assert signal.signal(signal.SIGUSR1, before) is expire


@pytest.mark.parametrize("signals", [1, 2])
@pytest.mark.parametrize("capture", [in_a_block, in_a_search])
def test_a_handlers_exception_in_a_capture_arrives(during_a_trace, alarm, capture, signals):
    during_a_trace(lambda: [alarm() for _ in range(signals)])
    with pytest.raises(TimeoutError):
        capture()


@pytest.mark.parametrize("place", ["guards", "operator"])
@torch.no_grad()
def test_a_handlers_exception_in_a_compiled_step_arrives(monkeypatch, alarm, place):
    class Normed(Decoder):
        def step(self, state, keys):
            return super().step(state, keys).roll(1, 1)  # which has no kernel

    assert "tanh scores" in in_a_block(Normed)
    (capture,) = cache.captures_of(Normed.step, in_search=False).kept
    if place == "guards":
        capture.guards._dynamos.in_python.append(lambda _: alarm())
    else:
        monkeypatch.setattr(definitions, "function_of", lambda _: alarm())
    with pytest.raises(TimeoutError):
        in_a_block(Normed)


@pytest.mark.parametrize("lock", [cache._capturing, compile_lock], ids=["ours", "torch's"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_capture_runs(lock):
    inside, forked = threading.Event(), threading.Event()

    def hold():
        with lock:
            inside.set(), forked.wait()

    (thread := threading.Thread(target=hold)).start()
    inside.wait()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30), torch.set_num_threads(1)
            os._exit(not (in_a_search() and "passed over" in in_a_block()))
        finally:
            os._exit(2)
    forked.set(), thread.join()
    assert os.waitpid(child, 0)[1] == 0
