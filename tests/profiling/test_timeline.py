"""The sharing out of a trace's time, on made-up events."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnfast.core import events
from attnfast.profiling import parts
from attnfast.profiling.recorder import Kind, Label
from attnfast.profiling.timeline import RUN, Timeline

LABELS = {x: Label(Kind.MODULE) for x in ("outer", "inner")} | {"op": Label(Kind.OPERATION)}
NODE = "autograd::engine::evaluate_function: MmBackward0"


def event(name, start, end, number=-1, correlation=0):
    """Times are in microseconds."""
    fields = {"name": name, "start_ns": 1000 * start, "end_ns": 1000 * end, "sequence_nr": number}
    fields |= {"duration_ns": 1000 * (end - start), "correlation_id": correlation}
    fields["fwd_thread_id"] = name == NODE
    fields["is_user_annotation"] = name == "mine"
    return SimpleNamespace(**{key: lambda x=x: x for key, x in fields.items()})


def timeline(end, *host, device=()):
    return Timeline(event(RUN, 0, end), host, device, LABELS)


def microseconds(times):
    return {name: x / 1000 for name, x in times.items() if x}


def test_a_module_has_its_operators_and_a_long_stay_in_python_but_not_its_callees():
    run = timeline(
        1000,
        event("outer", 10, 900),
        event("aten::linear", 20, 120),
        event("aten::mm", 30, 110, number=7),
        event("inner", 130, 890),
        event("aten::add", 800, 880),
        event(NODE, 910, 990, number=7),
    )
    expected = {"outer": 100, "inner": 80 + 580, "outer, backward": 80, "Python": 160}
    assert microseconds(run.host) == expected
    assert microseconds(run.as_written) == {"outer": 890, "inner": 760}


def test_the_pauses_of_a_served_call_are_pythons():
    run = timeline(
        500, event("outer", 0, 500), event("aten::empty", 200, 210), event("op", 400, 500)
    )
    assert microseconds(run.host) == {"outer": 10, "op": 100, "Python": 390}
    assert microseconds(run.as_written) == {"outer": 400}


def test_a_busy_devices_time_goes_to_the_part_that_launched_the_work():
    run = timeline(
        400,
        event("outer", 0, 10),
        event("cudaLaunchKernel", 0, 10, correlation=1),
        event("inner", 10, 340, correlation=1),  # an operator's number is no call's
        event("cudaLaunchKernel", 10, 20, correlation=2),
        event("cudaStreamSynchronize", 20, 300),
        event("cudaGraphLaunch", 330, 340, correlation=3),
        event("cudaDeviceSynchronize", 340, 400),
        device=[
            event("first", 10, 250, correlation=1),
            event("on another stream", 200, 300, correlation=2),
            event("last", 340, 400, correlation=3),
        ],
    )
    assert microseconds(run.device) == {"outer": 240, "inner": 50 + 60}
    assert microseconds(run.host) == {"outer": 10, "inner": 10, "Python": 30}
    assert (run.launches, run.waits, run.idle_after_waits) == (3, 1, 40_000)


NAMES = [*LABELS, "aten::mm", "mine", NODE, events.SEARCH, events.STEP, events.GRAPH, "[memory]"]
SPANS = st.tuples(st.integers(0, 999), st.integers(0, 400))


@given(st.lists(st.tuples(SPANS, st.sampled_from(NAMES))), st.lists(SPANS, max_size=5))
def test_the_parts_add_up_however_events_overlap(host, launches):
    host = [(start, event(name, start, start + length)) for (start, length), name in host]
    device = []
    for at, (start, length) in enumerate(sorted(launches)):
        host.append((start, event("cudaLaunchKernel", start, start + 1, correlation=at)))
        device.append(event("kernel", start, start + length, correlation=at))
    run = timeline(1400, *[x for _, x in sorted(host, key=lambda x: x[0])], device=device)
    assert run.host.total() + run.device.total() == run.duration
    assert min([*run.host.values(), *run.device.values()]) >= 0


def test_what_tracing_adds_comes_off_the_parts_with_many_events_and_noise_off_none():
    many = [event("aten::add", 2 * at, 2 * at + 2) for at in range(1000)]
    run = timeline(4000, event("aten::cat", 0, 2000), *many, event("aten::mm", 2000, 4000))
    small, large = "cat (outside any module)", "mm (outside any module)"
    assert parts._without_recording(run, 3.5e6)[small] == pytest.approx(1.5e6, rel=0.01)
    assert parts._without_recording(run, 1e6)[small] == 1e6
    assert parts._without_recording(run, 5e6)[small] == 2e6
    assert {parts._without_recording(run, x)[large] for x in (1e6, 3.5e6, 5e6)} == {2e6}
