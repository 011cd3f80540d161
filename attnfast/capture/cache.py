"""When a step is captured, and which of its captures serves a call.

A capture takes seconds and saves a fraction of a millisecond a step. So a step must have run often
before it is captured, and again before each further capture. The clock plays no part.
"""

import functools
import inspect
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from attnfast import heuristics
from attnfast.core import torch_internals
from attnfast.core.routing import DIRECT, route_of
from attnfast.runtime.refusal import Refusal, log, refuse

if TYPE_CHECKING:
    from attnfast.capture.compiler import Capture


class Match(NamedTuple):
    """A capture whose guards hold for a call, and what its Program reads in that call."""

    capture: "Capture"
    inputs: list[Tensor]
    symbols: list[int]
    call: dict[str, Any]
    result_shapes: list[tuple[int, ...]]
    has_empty_tensors: bool  # beyond those that are empty at any size, which the Program shows

    def still_holds(self) -> bool:
        return not torch_internals.has_global_hooks() and self.capture.serves(self.call)

    def keeps_its_state(self) -> bool:
        """Whether the new state has the shapes and dtypes of the old."""
        program = self.capture.program
        state = self.inputs[1 : len(program.given)]
        triples = zip(self.result_shapes[1:], program.results[1:], state, strict=False)
        return all(shape == x.shape and view.dtype == x.dtype for shape, view, x in triples)


class Captures:
    """Those of one step's code, whichever closure or model it comes with."""

    has_loaded_dynamo = False

    def __init__(self, place: str) -> None:
        self.place = place
        self.kept: list[Capture] = []  # the newest first
        self.steps = 0  # since the last attempt, however they ran
        self.attempts = self.refusals = 0
        self.has_missed = False  # whether the latest search had a later step that none served
        self.refusal: str | None = None  # the last one that was logged
        self._capturing = threading.Lock()

    @property
    def is_due(self) -> bool:
        wait = (
            heuristics.STEPS_BEFORE_CAPTURE
            if Captures.has_loaded_dynamo
            else heuristics.STEPS_BEFORE_FIRST_CAPTURE
        )
        return self.steps >= wait << max(
            self.refusals, self.attempts - heuristics.USUAL_CAPTURES + 1, 0
        )

    def match(
        self, function: Any, given: list[Tensor], context: Any, capture: bool
    ) -> Match | None:
        """For function(given, *context). `capture` says whether to make one if none serves."""
        given = [x.detach() for x in given]  # or Dynamo would guard on which of them are views
        local = {"function": function, "given": given, "context": context}
        try:
            _check_nothing_watches(given)
            found = next((x for x in self.kept if x.serves(local)), None)
            if found is None and capture:
                found = self._capture(local)
        except Refusal as refusal:
            self.note(str(refusal), refusal.place)
            return None
        if found is None:
            return None
        read, count = found.read(local), len(found.sources)
        return Match(found, read[:count], read[count:], local, *found.shapes(read[count:]))

    def note(self, reason: str, place: str | None = None) -> None:
        refusal = f"{reason}, at {place or self.place}"
        if refusal != self.refusal:
            log.info("the step at %s runs as written: %s", self.place, refusal)
        self.refusal = refusal

    def _capture(self, local: dict[str, Any]) -> "Capture | None":
        from attnfast.capture.compiler import compile_step

        with self._capturing:
            # Another thread may have made it meanwhile.
            if found := next((x for x in self.kept if x.serves(local)), None):
                return found
            Captures.has_loaded_dynamo, self.steps = True, 0
            self.attempts += 1
            try:
                found = compile_step(local)
                found.description = vars(_traced).pop("description", None)
                if not found.serves(local):
                    raise Refusal("what it reads changes whenever it is read")
            except Exception as error:
                self.refusals += 1
                if isinstance(error, Refusal):
                    raise
                log.debug("the capture of the step at %s failed", self.place, exc_info=True)
                raise Refusal(f"its capture failed ({error!r:.200})") from None
            self.kept, self.refusal = [found, *self.kept][: heuristics.MOST_CAPTURES], None
        log.info("captured the step at %s", self.place)
        log.debug("its program:\n%r", found.program)
        return found


_traced = threading.local()


def describe_results(description: Any) -> None:
    """Leaves nested tuples of constants with the capture that is being made, under its guards."""
    _check_is_constant(description)
    _keep_description(description)


def _check_is_constant(part: Any) -> None:
    """Dynamo would hand over an empty stand-in for any other object that the step has made."""
    if type(part) is tuple:
        for each in part:
            _check_is_constant(each)
    elif part is not None and not isinstance(part, type) and type(part) not in (str, int, bool):
        refuse("its results have a key or an attribute that is no string or integer")


@torch_internals.constant_when_compiled
def _keep_description(description: Any) -> None:
    _traced.description = description


def _check_nothing_watches(given: list[Tensor]) -> None:
    if torch_internals.has_global_hooks():
        raise Refusal("a hook is registered for all modules")
    if route_of(*given) is not DIRECT or torch_internals.function_mode_name():
        raise Refusal("a tensor subclass, a mode or a transform watches its operators")


_of_code: weakref.WeakKeyDictionary[Any, Captures] = weakref.WeakKeyDictionary()


def captures_of(step: Any) -> Captures:
    """A closure or a bound method is new for each search, but its code is not."""
    while isinstance(step, functools.partial):
        step = step.func
    if not isinstance(step, types.FunctionType | types.MethodType | types.BuiltinFunctionType):
        step = type(step).forward if isinstance(step, nn.Module) else type(step).__call__
    code = getattr(inspect.unwrap(step) if hasattr(step, "__wrapped__") else step, "__code__", None)
    key = code or type(step)
    if (captures := _of_code.get(key)) is None:
        place = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(step)
        captures = _of_code.setdefault(key, Captures(place))
    return captures
