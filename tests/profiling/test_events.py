"""What torch's own profiler shows of a compiled step, and a loaded decoder's time by operation."""

import collections
import contextlib
from unittest import mock

import pytest
import torch

import attnfast
from attnfast.core import events
from attnfast.program.observer import Observer
from tests.profiling import decoders
from tests.profiling.decoders import STEPS, Attention, Decoder, Heavy, Model, line_of, slowest

CELL = f"cell: cell ({line_of(Decoder.step, 'self.cell')})"
PROJECTION = f"attention.of_keys: linear ({line_of(Attention.forward, 'of_keys')})"


def events_of(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        run()
    return collections.Counter([x.name for x in profiler.events() if x.name.startswith("attnfast")])


@contextlib.contextmanager
def without_events():
    with mock.patch.object(events, "current", None), mock.patch.object(Observer, "__init__", None):
        yield


@pytest.mark.parametrize("extra", [None, Heavy()], ids=["on kernels", "partly in torch"])
@pytest.mark.parametrize("make_run", [decoders.decoding, decoders.training, decoders.generating])
def test_each_operation_is_an_event_and_only_under_a_profiler(make_run, extra, captures_at_once):
    model = Model(extra)
    plain = make_run(model)

    def run():
        with contextlib.nullcontext() if make_run is decoders.generating else attnfast.fused(model):
            return plain()

    with without_events():
        results = [run() for _ in range(7)]
    counts = events_of(lambda: results.append(run()))
    # A loop that torch helps with starts again after the first step, which has one beam.
    projections = 2 if extra and make_run is decoders.generating else 1
    assert (counts[f"attnfast {CELL}"], counts[f"attnfast {PROJECTION}"]) == (STEPS, projections)
    if extra:
        assert counts[f"attnfast extras.0: sin ({line_of(Heavy.forward, 'return')})"] == STEPS
    assert repr(results[-1]) == repr(results[-2])


def test_an_error_in_an_event_reaches_the_caller_and_the_next_call_works(captures_at_once):
    run = decoders.generating(Model())
    expected = [run() for _ in range(2)][-1]
    with (
        mock.patch.object(events.Events, "operation", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        events_of(run)
    assert repr(run()) == repr(expected)


def test_a_loaded_decoder_gives_its_time_by_operation(tmp_path):
    model = Model().eval()
    (step, output), (encoded, _) = decoders.search_of(model), decoders.inputs(model, 5000)
    attnfast.export(tmp_path / "decoder", step, (encoded[:, -1, :], encoded[:, :9]), output)
    decoder, state = attnfast.load(tmp_path / "decoder"), (encoded[:, -1], encoded)

    def run():
        return decoder.generate(state, **decoders.SEARCH)

    with without_events():
        run()
    times = decoder.time_by_operation(state, **decoders.SEARCH)
    assert {CELL, PROJECTION, "output: top_tokens", "Python"} <= times.keys()
    assert [*times.values()] == sorted(times.values(), reverse=True) and min(times.values()) > 0
    assert slowest(times) != CELL  # of six rows, beside 5,000 keys
    assert events_of(run)[f"attnfast {CELL}"] == STEPS

    profile = attnfast.profile(decoder, run)
    (result,) = profile.to_dict()["runs"]
    assert result["eager_ms"] is None and "Eager" not in str(profile)
    assert {CELL, PROJECTION, "output: top_tokens"} <= result["fused_parts"].keys()
    assert result["fused_peak_bytes"] > encoded.nbytes  # the projected keys
