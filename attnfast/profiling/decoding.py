"""Measure the beam decoding of one batch on one backend."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from attnfast.backends import use_backend
from attnfast.profiling.instruments import (
    Moment,
    Ranges,
    is_out_of_memory,
    milliseconds,
    no_collection,
    now,
    peak_bytes,
)
from attnfast.profiling.workloads import Batch
from attnfast.rnnsearch import RNNsearch
from attnfast.rnnsearch.model import pad
from attnfast.rnnsearch.search import search
from attnfast.rnnsearch.steps import StaticStepper, Stepper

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
    ranges: Ranges

    def advance(self, choices: Tensor) -> tuple[Tensor, Tensor | None]:
        with self.ranges("decoder cell"):
            return super().advance(choices)

    def score(self, features: Tensor) -> Tensor:
        with self.ranges("output layer"):
            return super().score(features)


@dataclass(frozen=True)
class Decoding:
    """`model` must attend, and be in evaluation mode."""

    model: RNNsearch
    sources: Batch
    backend: str
    beam: int = 5
    steps: int = 20
    static: bool = False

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

    @torch.no_grad()
    def split(self, steps: int = _BRIEF) -> dict[str, float]:
        """Milliseconds per token in each part. A graph hides its parts, so none is used here."""
        ranges, source = Ranges(self.model.device), pad(self.sources, self.model.device)
        with use_backend(self.backend), self._attention_in(ranges):
            with ranges("encoder"):
                stepper = _TimedStepper(self.model, source)
            stepper.ranges = ranges
            with ranges("search"):
                self._search(stepper, steps)
        totals = ranges.totals()
        return {p: totals[p] / (self.length if p == "encoder" else steps + 1) for p in PARTS}

    @torch.no_grad()
    def _step_times(self, steps: int) -> list[float]:
        """Time whole steps, with no ranges to slow them."""
        model, device = self.model, self.model.device
        source = pad(self.sources, device)
        moments: list[Moment] = []
        with use_backend(self.backend):
            start = now(device)
            stepper = Stepper(model, source)
            encoder = milliseconds(start, now(device)) / self.length
            if self.static:
                del stepper  # capturing a graph is a one-off cost, and not the encoder's
                stepper = StaticStepper(model, source, self.beam)
            self._search(stepper, steps, moments)
        return [encoder + milliseconds(*step) for step in pairwise(moments)]

    def _search(self, stepper: Stepper, steps: int, moments: list[Moment] | None = None) -> None:
        """Run a first step, which has one beam, and then `steps` more."""
        lengths = [(len(tokens), steps) for tokens in self.sources]
        after_step = None if moments is None else lambda: moments.append(now(self.model.device))
        search(stepper, lengths, self.beam, 1.0, min_length=steps, after_step=after_step)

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
