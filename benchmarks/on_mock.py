"""Launches and host time of decoding on a GPU, on the mock of its runtime: `make bench-mock`.

A real driver adds some microseconds to each launch, which counts against whoever launches more.
"""

import contextlib
import functools
import statistics
import sys
import time
from unittest import mock

import torch

import attnfast
from attnfast import heuristics
from attnfast.decoding.beams import SLOTS
from attnfast.decoding.torch_search import TorchSearch
from attnfast.profiling.machine import device_name
from attnfast.runtime.gpu import buckets, recording
from attnfast.support.tables import table
from benchmarks import plain_steps
from benchmarks.sweep import plain
from tests.cuda_mock import decoders, machine
from tests.cuda_mock.decoders import TOKEN_COUNT, log_of, token_replays

TURNS, STEPS = 40, 30


def microseconds(runs, repeats):
    """The median of each, taken in turns. Each is (a setting, a function)."""
    times = [[] for _ in runs]
    with machine.unlogged():
        for _ in range(TURNS):
            for own, (setting, run) in zip(times, runs, strict=True):
                with setting():
                    run()
                    start = time.perf_counter()
                    for _ in range(repeats):
                        run()
                    own.append((time.perf_counter() - start) / repeats * 1e6)
    return list(map(statistics.median, times))


def with_results(first_beams):
    """The mock finds no hypothesis, so each sentence starts with one that takes every step."""

    def planted(*given, **options):
        beams = first_beams(*given, **options)
        beams.best_scores[:], beams.best_places[:] = 0, (TOKEN_COUNT - 1) * SLOTS
        return beams

    return planted


@torch.no_grad()
def searches():
    translator = decoders.Translator()
    workloads = {
        "translator, 1 sentence": translator.searcher(1),
        "translator, 64 sentences": translator.searcher(64),
        "tutorial, greedy": decoders.tutorial(beam=1),
        "tutorial, beam 5": decoders.tutorial(beam=5),
    }
    rows = [("Search", "Launches a token", "Host, us a search")]
    for name, search in workloads.items():
        search()
        launches = token_replays(log_of(search))[0]
        for bucket in buckets._kept.values():
            bucket.trail.copy_(torch.zeros_like(bucket.trail, device="cpu"))
        with mock.patch.object(TorchSearch, "first_beams", with_results(TorchSearch.first_beams)):
            assert len(search()[0][0].tokens) == TOKEN_COUNT - 1
            (taken,) = microseconds([(without_replays, search)], 10)
        rows.append((name, launches, round(taken)))
    return rows


def without_replays():
    return mock.patch.object(recording.Graph, "replay", lambda *_: None)


def steps():
    rows = [("Step in fused", "Host, us", "Eager", "Share of eager's")]
    for name, kind, batch in [
        ("tutorial", plain_steps.Tutorial, 1),
        ("SLANeXt", plain_steps.Slanext, 8),
        ("SLANeXt", plain_steps.Slanext, 64),
        ("SLANeXt", plain_steps.Slanext, 256),
    ]:
        for trains in (False, True):
            model = decoders.Loop(kind()).cuda()
            inputs = decoders.inputs_of(model, batch, STEPS)

            def run(model=model, inputs=inputs, trains=trains):
                with torch.set_grad_enabled(trains):
                    logits = model(*inputs)
                return logits.sum().backward() if trains else None

            settings = lambda model=model: attnfast.fused(model), contextlib.nullcontext
            fused, eager = (x / STEPS for x in microseconds([(x, run) for x in settings], 2))
            title = f"{name}, batch {batch}, {'training' if trains else 'inference'}"
            rows.append((title, round(fused), round(eager), round(fused / eager, 2)))
    return rows


def layers():
    rows = [("The layer with prepare and a mask", "Host, us a step", "Eager", "Gain")]
    for batch, keys, width in [(1, 20, 128), (32, 50, 512)]:
        layer = attnfast.AdditiveAttention(width, width, width, device="cuda")
        peer = plain.Additive(layer)
        encoded = torch.randn(batch, keys, width, device="cuda", requires_grad=True)
        mask = torch.ones(batch, keys, dtype=torch.bool, device="cuda")

        def ours(layer=layer, encoded=encoded, mask=mask):
            memory = layer.prepare(encoded, mask=mask)
            return lambda query: layer(query, memory)

        def eager(peer=peer, encoded=encoded, mask=mask):
            memory, hidden = peer.prepare(encoded, encoded), ~mask
            return lambda query: peer(query, memory, hidden)

        def run(prepare, encoded=encoded):
            step, state = prepare(), encoded[:, 0]
            for _ in range(STEPS):
                state, _ = step(state)
            return state.sum().backward() if torch.is_grad_enabled() else None

        for mode in (torch.no_grad, torch.enable_grad):
            runs = [(mode, functools.partial(run, x)) for x in (ours, eager)]
            own, plain_time = (x / STEPS for x in microseconds(runs, 2))
            title = f"batch {batch}, {'inference' if mode is torch.no_grad else 'training'}"
            rows.append((title, round(own), round(plain_time), round(plain_time / own, 2)))
    return rows


def main():
    if not machine.IS_LOADED:
        sys.exit("this needs the mock of the CUDA runtime: run `make bench-mock`")
    heuristics.STEPS_BEFORE_FIRST_CAPTURE = heuristics.STEPS_BEFORE_CAPTURE = 1
    print(f"{device_name(torch.device('cpu'))}, torch {torch.__version__}; no GPU was timed\n")
    for measure in (searches, steps, layers):
        print(table(measure(), left=1), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
