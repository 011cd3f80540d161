"""One run in one mode, eager or fused, and the clock that times several of them in turns."""

import contextlib
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from attnfast.backends import use_backend
from attnfast.int8.layers import Int8Module
from attnfast.integrations import fused
from attnfast.integrations.report import FusionReport
from attnfast.profiling.machine import wait_for
from attnfast.profiling.results import Timing
from attnfast.runtime.refusal import place_in
from attnfast.runtime.state import Trial, thread
from attnfast.support.errors import is_out_of_memory

Run = Callable[[], object]

# A first step gets its own capture after a few runs, so fewer turns would miss that.
_TURNS, _TURNS_OF_A_LONG_RUN, _SECONDS_OF_LONG_RUNS = 5, 3, 0.5
_SECONDS, _ENOUGH_RUNS = 0.3, 500  # for each contender, over all turns
_TURN_SECONDS = 0.02
# A turn's first run finds the heap and the caches as another contender has left them. It counts
# only if it is this long. Such a run is also traced once, and not several times.
_LONG_SECONDS = 0.5


class Contender:
    def __init__(
        self, run: Run, model: nn.Module, device: torch.device, is_fused: bool, backend: str = ""
    ) -> None:
        """Eager is plain PyTorch. Only a quantized model keeps its kernels, as torch has none."""
        self.model, self.device, self.is_fused, self.run = model, device, is_fused, run
        is_quantized = any(isinstance(x, Int8Module) for x in model.modules())
        self._backend = backend if is_fused or is_quantized else "reference"
        self.trial, self.report, self.timing = Trial(is_fused), FusionReport(), Timing()
        self.before_each_run: Callable[[], object] = int

    @property
    def is_long(self) -> bool:
        return (self.timing.ms or 0) > 1000 * _LONG_SECONDS

    def result(self) -> object:
        """Run once, and return what the run does."""
        with self._mode():
            return self._run_in_a_block()

    def seconds(self, around: AbstractContextManager[object] | None = None) -> float | None:
        """Run once. None means that it made or tried a capture, which is no part of its time."""
        attempts = self.trial.attempts
        self.before_each_run()
        with self._mode():
            wait_for(self.device)
            start = time.perf_counter()
            with around or contextlib.nullcontext():
                self._run_in_a_block()
                wait_for(self.device)
            elapsed = time.perf_counter() - start
        return elapsed if self.trial.attempts == attempts else None

    def _run_in_a_block(self) -> object:
        """Each run has a block of its own, so that nothing hoisted is left for the next."""
        if not self.is_fused:
            return self.run()
        with fused(self.model) as self.report:
            return self.run()

    @contextlib.contextmanager
    def _mode(self) -> Iterator[None]:
        before = thread.trial, thread.is_uncounted
        thread.trial, thread.is_uncounted = self.trial, not self.is_fused
        try:
            with use_backend(self._backend) if self._backend else contextlib.nullcontext():
                yield
        finally:
            thread.trial, thread.is_uncounted = before
            self.timing.captures = self.trial.captures
            self.timing.capture_seconds = self.trial.capture_seconds

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            place = place_in(traceback.extract_tb(error.__traceback__))
            first_line = next(iter(str(error).splitlines()), "")
            what = (
                type(error).__name__
                + f": {first_line:.200}" * bool(first_line)
                + f", at {place}" * bool(place)
            )
            self.timing.error = "out of memory" if is_out_of_memory(error) else what


def time_in_turns(contenders: Sequence[Contender], show: Callable[[str], object] = str) -> None:
    """Fill in each one's time and spread, or its error."""
    turns: dict[Contender, list[list[float]]] = {x: [] for x in contenders}
    while left := [x for x in contenders if not (x.timing.error or _has_enough(turns[x]))]:
        for contender in left:
            show(f"timing {'fused' if contender.is_fused else 'eager'}")
            with contender.noting_errors():
                turn = _turn_of(contender)
                turns[contender] = [*turns[contender], turn] if turn else []
    for contender in [x for x in contenders if not x.timing.error]:
        seconds = [x for turn in turns[contender] for x in turn]
        low, median, high = statistics.quantiles(seconds, method="inclusive")
        contender.timing.ms, contender.timing.spread = 1000 * median, (high - low) / median


def _turn_of(contender: Contender) -> list[float]:
    """The seconds of each run, or nothing after a capture, which outdates the earlier ones too."""
    seconds: list[float] = []
    while sum(seconds) < (_TURN_SECONDS if len(seconds) > 1 else _LONG_SECONDS):
        if (elapsed := contender.seconds()) is None:
            return []
        seconds.append(elapsed)
        if len(seconds) > _ENOUGH_RUNS // _TURNS:
            break
    return seconds[1:] or seconds


def _has_enough(turns: list[list[float]]) -> bool:
    is_long = len(turns) >= _TURNS_OF_A_LONG_RUN and sum(map(sum, turns)) > _SECONDS_OF_LONG_RUNS
    are_many = sum(map(sum, turns)) >= _SECONDS or sum(map(len, turns)) >= _ENOUGH_RUNS
    return is_long or (len(turns) >= _TURNS and are_many)
