import types

import torch

from attnfast.profiling import instruments, workloads
from attnfast.rnnsearch.vocabulary import Vocabulary

CPU = torch.device("cpu")


def test_a_range_does_not_count_the_ranges_inside_it(monkeypatch):
    seconds = iter([0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0])
    monkeypatch.setattr(instruments, "now", lambda _: next(seconds))
    ranges = instruments.Ranges(CPU)
    with ranges("outer"):
        with ranges("middle"), ranges("inner"):
            pass
        with ranges("middle"):
            pass
    assert ranges.totals() == {"outer": 41_000, "middle": 21_000, "inner": 2000}


def test_the_peak_is_the_most_held_at_once():
    def work():
        held = torch.empty(1000)
        torch.empty(3000)
        return held, torch.empty(2000)

    assert instruments.peak_bytes(work, CPU) == 4 * 4000


def test_text_batches_reach_from_the_shortest_line_to_the_longest():
    vocabulary = Vocabulary.learn(["a"], 10, words=True)
    lines = ["a " * count for count in range(50, -1, -1)]
    batches = workloads.text_batches(lines, 2, vocabulary)
    lengths = [[len(tokens) - 1 for tokens in batch] for batch in batches]
    assert (len(lengths), lengths[0], lengths[-1]) == (6, [1, 2], [49, 50])
    assert [len(batch) for batch in workloads.text_batches(lines[:3], 8, vocabulary)] == [3]


def test_busy_time_leaves_out_the_ranges_inside():
    def event(name, microseconds, parent=None, device=torch.autograd.DeviceType.CPU):
        return types.SimpleNamespace(
            name=name, device_time_total=microseconds, cpu_parent=parent, device_type=device
        )

    outer = event("outer", 5000)
    inner = event("inner", 2000, event("an operator", 2000, outer))
    span_on_the_gpu = event("outer", 90_000, device=torch.autograd.DeviceType.CUDA)
    totals = instruments.busy_totals([outer, inner, span_on_the_gpu], ["outer", "inner"], "device")
    assert totals == {"outer": 3, "inner": 2}

    with (
        instruments.profiler(cpu := torch.device("cpu")) as recording,
        instruments.Ranges(cpu)("a"),
    ):
        torch.ones(9).sum()
    assert instruments.busy_totals(recording.events(), ["a"], "cpu")["a"] > 0
