"""When steps are captured, and what a capture leaves alone."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo import config, utils
from torch._dynamo.testing import CompileCounter

import attnfast
from attnfast import heuristics
from attnfast.capture import cache, compiler, fake_shapes
from attnfast.core import torch_internals
from attnfast.profiling.plain_decoder import PlainDecoder
from attnfast.runtime import once_cache
from attnfast.runtime.refusal import Refusal
from tests.decoding import toy
from tests.engine.common import check_search, native_steps, search

ONE = {"beam": 1, "n_best": 1}


def steps(count):
    return ONE | {"min_length": count - 1, "max_length": count - 1}


def test_the_thresholds_that_ship(cpu):
    """A long search is taken over on its way."""
    table = torch.randn(5, 5)

    def step(tokens, bias):
        return nn.functional.embedding(tokens, table) + bias, bias

    captures, first = cache.captures_of(step), heuristics.STEPS_BEFORE_FIRST_CAPTURE
    search(step, table[:1], nn.Identity(), **steps(first - 100))
    assert captures.attempts == 0
    check_search(step, table[:1], nn.Identity(), **steps(300))
    assert captures.attempts == 1 and native_steps(cpu) == 200
    # Another dtype needs another capture, which the steps since the last must earn.
    search(step, table[:2].double(), nn.Identity(), **steps(heuristics.STEPS_BEFORE_CAPTURE - 200))
    assert captures.attempts == 1
    search(step, table[:2].double(), nn.Identity(), **steps(2))
    assert captures.attempts == 2


def test_later_steps_are_captured_before_a_first_that_differs(cpu, captures_at_once):
    def step(_, x):
        return x.float(), x.float().tanh()

    for _ in range(3):
        check_search(step, torch.randn(2, 5).double(), nn.Identity())
    kept = cache.captures_of(step).kept
    assert [x.program.given[1].dtype for x in kept] == ["float64", "float32"]


def test_the_collector_pauses_for_a_capture_even_if_that_fails():
    with pytest.raises(Refusal, match="collecting: False"), cache.capturing():
        raise Refusal(f"collecting: {gc.isenabled()}")
    assert gc.isenabled()


def test_a_capture_knows_the_shapes_of_cudas_gru():
    gates, hidden = torch.empty(3, 12, device="meta"), torch.empty(3, 4, device="meta")
    with fake_shapes.corrected():
        assert torch_internals.fused_gates(gates, gates, [hidden])[0].shape == (3, 4)


def test_a_short_job_loads_no_compiler():
    script = (
        "import sys, torch, attnfast\n"
        "call = lambda _, x: (x, x), torch.ones(1, 3), abs\n"
        "attnfast.generate(*call, start=0, end=1, max_length=9)\n"
        "print({'torch._dynamo', 'sympy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_step_that_is_refused_is_tried_ever_more_rarely(captures_at_once, monkeypatch, log):
    def refuse(*_):
        raise Refusal("it will not")

    def step(_, x):
        return x, x

    monkeypatch.setattr(compiler, "compile_capture", refuse)
    search(step, torch.randn(1, 3), nn.Identity(), **steps(1100))
    assert cache.captures_of(step).attempts == 10
    place = f"{__file__}:{step.__code__.co_firstlineno}"
    assert log.messages == [f"the step at {place} runs as written: it will not, at {place}"]


def test_new_lengths_batches_and_models_capture_nothing(cpu, captures_at_once):
    for seed, (count, keys, beam) in enumerate(
        [(3, 4, 2)] * 2 + [(2, 9, 4), (5, 30, 3), (2, 2, 2)]
    ):
        decoder = toy.Decoder(seed)
        first = decoder.first_state(toy.sources(count, keys))
        check_search(decoder.step, first, decoder.output, beam=beam)
    assert cache.captures_of(decoder.step).attempts == 1 and native_steps(cpu) == 10


def test_a_length_in_a_closure_is_a_run_time_size(cpu, captures_at_once):
    def step_for(length):
        return lambda _, x: (x.view(*x.shape[:2], length, 3).sum(2) / length, x * 0.9)

    for length in (4, 4, 7, 12):
        check_search(step_for(length), torch.randn(2, 3 * length), nn.Identity(), **ONE)
    assert cache.captures_of(step_for(0)).attempts == 1 and native_steps(cpu) == 10


def test_a_capture_keeps_neither_the_model_nor_its_inputs(cpu, captures_at_once):
    decoder, batch = toy.Decoder(), toy.sources(2)
    decoder.generate(batch, beam=2, min_length=5, max_length=5)
    assert native_steps(cpu) == 5
    alive = [weakref.ref(x) for x in (decoder, decoder.cell, decoder.cell.weight_hh, batch)]
    del decoder, batch
    gc.collect()
    assert [x() for x in alive] == [None] * 4


def test_the_users_own_compiler_is_left_as_it_was(cpu, captures_at_once, monkeypatch):
    monkeypatch.setenv("CXX", "/no/compiler")
    counter, embed = CompileCounter(), nn.Embedding(5, 5)

    def inner(x):
        return x.tanh()

    def step(tokens, x):
        return inner(embed(tokens) + x), x

    compiled = torch.compile(inner, backend=counter)
    compiled(torch.ones(3))
    own = {"recompile_limit": 1, "fail_on_recompile_limit_hit": True, "specialize_int": True}
    with config.patch(own), torch.compiler.set_stance("fail_on_recompile"):
        before = config.get_config_copy(), {k: dict(v) for k, v in utils.counters.items()}
        for count in (1, 2):
            check_search(step, torch.randn(count, 5), nn.Identity())
        assert (config.get_config_copy(), {k: dict(v) for k, v in utils.counters.items()}) == before
        compiled(torch.ones(3))
    assert counter.frame_count == 1 and native_steps(cpu) == 10
    # Nor does the user's reset reach ours.
    torch.compiler.reset()
    monkeypatch.setattr(cache.Captures, "is_due", False)
    check_search(step, torch.randn(2, 5), nn.Identity())
    assert native_steps(cpu) == 10


def test_another_thread_can_cancel_a_search(cpu, captures_at_once):
    cancelled = threading.Event()

    def step(_, x):
        if cancelled.is_set():
            raise TimeoutError
        return x, x.tanh()

    search(step, torch.randn(1, 3), nn.Identity(), **ONE)
    threading.Timer(0.05, cancelled.set).start()
    with pytest.raises(TimeoutError):
        search(step, torch.randn(1, 3), nn.Identity(), **steps(10**9))
    assert native_steps(cpu) > 100


def test_other_threads_run_and_ctrl_c_is_answered(cpu, captures_at_once):
    layer, first = nn.Linear(300, 300), torch.randn(1, 300)

    def step(_, x):
        return x, layer(x).tanh()

    search(step, first, layer, **ONE)
    native_steps(cpu)
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            search(step, first, layer, **steps(10**9))
    finally:
        signal.signal(signal.SIGINT, previous)
    check_search(step, first, layer, **ONE)
    assert native_steps(cpu) >= 10


@torch.no_grad()
def test_a_step_is_captured_under_a_default_device(cpu, captures_at_once, small_problems_count):
    decoder, model = toy.Decoder(), PlainDecoder(8, 9)
    given = torch.randn(2, 4, 8), torch.randint(9, (2, 6))
    expected = model(*given)
    with torch.device("cpu"):
        check_search(decoder.step, decoder.first_state(toy.sources(3)), decoder.output)
        assert native_steps(cpu) > 1
        with attnfast.fused(model) as report:
            torch.testing.assert_close(model(*given), expected)
    assert "tanh scores" in str(report)


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (2, 1, 0)], ids=str)
def test_a_kept_input_lies_in_memory_as_its_original_does(order):
    """Or the two would be compared one element at a time."""
    keys = torch.randn(2, 3, 4).permute(order)
    assert once_cache.Entry([keys], 1, []).copies[0].stride() == keys.stride()
