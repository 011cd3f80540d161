"""The captures of each step's code, and the one way to a new one.

A capture takes seconds, and never depends on the clock. What the engine cannot confirm about torch
turns it off: everything then runs as written, after one warning.
"""

import contextlib
import functools
import gc
import inspect
import os
import threading
import time
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from attnfast import heuristics
from attnfast.capture import signals
from attnfast.capture.work import StepWeight
from attnfast.core import torch_internals
from attnfast.core.routing import DIRECT, route_of
from attnfast.runtime.refusal import CompilerUnavailable, Refusal, log, refuse
from attnfast.runtime.state import Local, Trial, thread
from attnfast.support.collector import no_collection

if TYPE_CHECKING:
    from attnfast.capture.base import Capture

Kind = TypeVar("Kind", bound="Capture")
Resize = Callable[[Local, int, int], Local]  # a step's call with this many sentences and beams
_MODULES_CALL = nn.Module.__call__
_capturing = threading.RLock()


class Engine:
    is_checked = False
    failure: str | None = None  # why nothing is captured in this process

    @classmethod
    def load(cls) -> types.ModuleType:
        """Import the compiler and Dynamo, check them once, and return the compiler's module."""
        try:
            from attnfast.capture import compiler, self_check

            if not cls.is_checked:
                self_check.check_guards_fire()
        except CompilerUnavailable:
            raise
        except Exception as error:
            log.debug("the engine is off", exc_info=True)
            cls.failure = f"attnfast's engine does not work with torch {torch.__version__}"
            torch_internals.warn_once(f"{error!r:.200}", "steps run as written")
            raise Refusal(cls.failure) from None
        cls.is_checked = True
        return compiler


def _after_fork() -> None:
    if _capturing.acquire(blocking=False):
        _capturing.release()
    else:
        Engine.failure = "the process was forked in the middle of a capture"
        gc.enable()  # which that capture had paused


os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def capturing() -> Iterator[types.ModuleType]:
    """Yield the compiler's module to one thread at a time. What goes wrong is a `Refusal`."""
    if Engine.failure:
        raise Refusal(Engine.failure)
    # Dynamo makes objects by the million, and each collection would walk all of them.
    with _capturing, signals.raising_at_the_end(), no_collection():
        Captures.has_loaded_dynamo = True
        was_uncounted, thread.is_uncounted = thread.is_uncounted, True
        try:
            yield Engine.load()
        except Refusal:
            raise
        except Exception as error:
            log.debug("a capture failed", exc_info=True)
            raise Refusal(f"its capture failed ({error!r:.200})") from None
        finally:
            thread.is_uncounted = was_uncounted


@contextlib.contextmanager
def _counted_in(trial: Trial | None) -> Iterator[None]:
    trial, start = trial or Trial(True), time.perf_counter()
    trial.attempts += 1
    try:
        yield
        trial.captures += 1
    finally:
        trial.capture_seconds += time.perf_counter() - start


class Captures(Generic[Kind]):
    """The captures cached for one code object, whichever closure or model it comes with."""

    has_loaded_dynamo = False

    def __init__(self, place: str, name: str | None) -> None:
        self.place, self.name = place, name or f"the step at {place}"
        self.kept: list[Kind] = []  # the newest first
        # These are for `generate`, whose steps have no module to count on.
        self.steps = 0.0  # since the last attempt. A large one, as written, counts as several
        self.weight = StepWeight()
        self.attempts = self.refusals = 0
        self.has_missed = False  # whether the latest search had a later step that none served
        self.refusal: str | None = None  # the last one that was logged

    @property
    def is_due(self) -> bool:
        return self.steps_left <= 0

    @property
    def steps_left(self) -> float:
        trial = thread.trial
        if trial and trial.attempts < heuristics.USUAL_CAPTURES and not self.refusals:
            return 0
        first, later = heuristics.STEPS_BEFORE_FIRST_CAPTURE, heuristics.STEPS_BEFORE_CAPTURE
        doublings = max(self.refusals, self.attempts - heuristics.USUAL_CAPTURES + 1, 0)
        return ((later if Captures.has_loaded_dynamo else first) << doublings) - self.steps

    def find(self, local: Local) -> Kind | None:
        return next((x for x in self.kept if x.serves(local)), None)

    def capture(
        self,
        local: Local,
        again: Sequence[Tensor] = (),
        resize: Resize | None = None,
        floats: Collection[str] = (),
    ) -> Kind:
        """Return a capture that serves the call, or raise a `Refusal`."""
        if Engine.failure:  # perhaps after a fork, whose lock is never released
            raise Refusal(Engine.failure)
        with _capturing, signals.raising_at_the_end():
            if found := self.find(local):  # another thread or another module has made it
                return found
            self.steps, self.attempts, self.refusals = 0, self.attempts + 1, self.refusals + 1
            with _counted_in(thread.trial), capturing() as compiler:
                if resize is None:
                    found = compiler.compile_capture(local, again, floats)
                else:
                    found = compiler.compile_for_all_sizes(local, resize)
            self.refusals, self.refusal = self.refusals - 1, None
            self.kept = [found, *self.kept][: 2 * heuristics.MOST_CAPTURES]
        log.info("captured %s", self.name)
        return found

    def note(self, reason: str, place: str | None = None) -> None:
        refusal = f"{reason}, at {place or self.place}"
        if refusal != self.refusal:
            log.info("%s runs as written: %s", self.name, refusal)
        self.refusal = refusal


def describe_results(description: object) -> None:
    """Pass nested constants from the code being traced to its capture."""
    _check_is_constant(description)
    _keep_description(description)


def _check_is_constant(part: object) -> None:
    """Refuse other objects that the step made, which would arrive as empty stand-ins."""
    if type(part) is tuple:
        for each in part:
            _check_is_constant(each)
    elif part is not None and not isinstance(part, type) and type(part) not in (str, int, bool):
        refuse("its results have a key or an attribute that is no string or integer")


@torch_internals.constant_when_compiled
def _keep_description(description: object) -> None:
    thread.description = description


def watcher(*tensors: Tensor) -> str | None:
    """The reason, unknown to any guard, why no capture may serve a call now, or None."""
    if torch_internals.missing:
        torch_internals.warn_once(f"it lacks {torch_internals.missing[0]}", "steps run as written")
        return f"torch lacks {torch_internals.missing[0]}"
    if route_of(*tensors) is not DIRECT or nn.Module.__call__ is not _MODULES_CALL:
        return "a transform, a tracer, a tensor subclass or a dispatch mode watches its operators"
    if mode := torch_internals.function_mode_name():
        return f"{mode} may change what its operators do"
    return "a hook is registered for all modules" if torch_internals.has_global_hooks() else None


# By a code object, and then by whether `generate` calls it.
_of_code: weakref.WeakKeyDictionary[Any, dict[bool, Captures]] = weakref.WeakKeyDictionary()


def captures_of(step: Any, in_search: bool = True) -> Captures:
    """The cache for a step's code, which outlasts the closure or bound method of one search."""
    while isinstance(step, functools.partial):
        step = step.func
    if not isinstance(step, types.FunctionType | types.MethodType | types.BuiltinFunctionType):
        step = type(step).forward if isinstance(step, nn.Module) else type(step).__call__
    code = getattr(inspect.unwrap(step) if hasattr(step, "__wrapped__") else step, "__code__", None)
    known = _of_code.setdefault(code or type(step), {})
    if in_search not in known:
        place = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(step)
        known.setdefault(in_search, Captures(place, None if in_search else step.__qualname__))
    return known[in_search]
