"""Measure the beam decoding of one batch on one backend."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from attnfast.backends import use_backend
from attnfast.decoding.generation import run_search, start_search
from attnfast.decoding.stepper import Stepper
from attnfast.profiling.instruments import (
    Moment,
    Ranges,
    busy_totals,
    milliseconds,
    now,
    peak_bytes,
    profiler,
)
from attnfast.profiling.workloads import Batch
from attnfast.rnnsearch import RNNsearch
from attnfast.rnnsearch.search import decoder_of
from attnfast.rnnsearch.search_options import TOKENS
from attnfast.support.collector import no_collection
from attnfast.support.errors import is_out_of_memory

EAGER = "reference"
PARTS = ("encoder", "attention", "decoder cell", "output layer", "search")
_BRIEF = 2  # steps that reach the full beam, and so the peak of memory


@dataclass(frozen=True)
class Measurement:
    """A token is one step of the whole batch, in a translation as long as its source.

    The times per token include the encoder's share.
    """

    median_ms: float
    quartiles_ms: tuple[float, float]
    tokens_per_second: float
    peak_bytes: int
    split_ms: dict[str, float]
    attention_gb_per_second: float


class _TimedStepper(Stepper):
    moments: list[Moment]  # at which each token was made

    def advance(self, most: int) -> None:
        super().advance(1)
        self.moments.append(now(self._search.device))


@dataclass(frozen=True)
class Decoding:
    """`model` must attend, and be in evaluation mode."""

    model: RNNsearch
    sources: Batch
    backend: str
    beam: int = 5
    steps: int = 20
    cuda_graph: bool = False

    @property
    def length(self) -> int:
        return round(statistics.mean(map(len, self.sources)))

    def measure(self, free_bytes: float) -> Measurement | None:
        """Return None if the decoding does not fit in memory."""
        if self._bytes_needed() > free_bytes:
            return None
        try:
            # This goes first, so that the kernels are loaded before anything is timed.
            peak = peak_bytes(lambda: self._step_times(_BRIEF), self.model.device)
            with no_collection():
                times, split = self._step_times(self.steps), self.split(self.steps)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                return None
            raise
        low, median, high = statistics.quantiles(times, method="inclusive")
        rate = 1000 * len(self.sources) / median
        # Each step must read a key of `hidden` numbers and a value of twice that for each token.
        read = sum(map(len, self.sources)) * 3 * self._state_bytes
        return Measurement(median, (low, high), rate, peak, split, read / split["attention"] / 1e6)

    def split(self, steps: int) -> dict[str, float]:
        """Milliseconds per token in each part: on a GPU, those of its kernels."""
        if self.model.device.type == "cuda":
            with profiler(self.model.device) as recording:
                ranges = self.run_in_ranges(steps)
            totals = busy_totals(recording.events() or (), PARTS, "device")
            if not any(totals.values()):  # torch's profiler sees no kernel without CUPTI
                totals = ranges.totals()
        else:
            totals = self.run_in_ranges(steps).totals()
        return {p: totals[p] / (self.length if p == "encoder" else steps + 1) for p in PARTS}

    @torch.inference_mode()
    def run_in_ranges(self, steps: int = _BRIEF) -> Ranges:
        """A graph hides its parts, so none is used here."""
        ranges = Ranges(self.model.device)
        with use_backend(self.backend), self._attention_in(ranges):
            with ranges("encoder"):
                step, state, output = decoder_of(self.model, self.sources)
            timed_step = ranges("decoder cell")(step)
            search = start_search(timed_step, state, output, **self._options(steps))
            search.choose = ranges("output layer")(search.choose)  # type: ignore[method-assign]
            with ranges("search"):
                run_search(search, Stepper(search, compile=False, cuda_graph=False))
        return ranges

    @torch.inference_mode()
    def _step_times(self, steps: int) -> list[float]:
        """Time whole steps, with no ranges to slow them."""
        device = self.model.device
        # The first step has one beam, or else is a graph. At the latest the next records one.
        untimed = 2 if self.cuda_graph else 1
        moments: list[Moment] = []
        with use_backend(self.backend):
            start = now(device)
            decoder = decoder_of(self.model, self.sources)
            encoder = milliseconds(start, now(device)) / self.length
            length = untimed + steps - 1
            search = start_search(*decoder, **self._options(length))
            stepper = _TimedStepper(search, None if self.cuda_graph else False, self.cuda_graph)
            stepper.moments = moments
            run_search(search, stepper)
        return [encoder + milliseconds(*step) for step in pairwise(moments[untimed - 1 :])]

    def _options(self, length: int) -> dict[str, Any]:
        """No translation ends before this length."""
        return {"beam": self.beam, "min_length": length, "max_length": length, **TOKENS}

    @contextmanager
    def _attention_in(self, ranges: Ranges) -> Iterator[None]:
        layer = self.model.attention
        assert layer is not None
        with (
            ExitStack() as call,
            layer.register_forward_pre_hook(lambda *_: call.enter_context(ranges("attention"))),
            layer.register_forward_hook(lambda *_: call.close()),
        ):
            yield

    @property
    def _state_bytes(self) -> int:
        return self.model.config.hidden * next(self.model.parameters()).element_size()

    def _bytes_needed(self) -> int:
        """A generous estimate of the peak."""
        # In states per source token: eager attention holds a sum and its tanh for every beam.
        additive = self.model.config.attention in ("additive", "concat")
        states = 16 + (3 * self.beam if self.backend == EAGER and additive else 0)
        return len(self.sources) * max(map(len, self.sources)) * states * self._state_bytes
