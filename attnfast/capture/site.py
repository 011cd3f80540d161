"""One method of one module: when it is captured, and which of its captures serves a call."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from attnfast import heuristics
from attnfast.capture.cache import captures_of
from attnfast.capture.changes import Changes, as_users_write, listed_floats
from attnfast.core.routing import DIRECT, route_of
from attnfast.program.ir import leaves
from attnfast.runtime.refusal import FloatsDecideSizes, NothingToGain, Refusal, StepFailed, log
from attnfast.runtime.state import PASSED_OVER, CaptureCount, CaptureState, Local, Note, Scope

if TYPE_CHECKING:
    from attnfast.capture.calls import CallCapture

AS_WRITTEN = object()
Blocks = Iterable[tuple[CaptureCount, str]]
_NO_CAPTURE_FITS = (
    Note(PASSED_OVER, "", "no capture fits the call, and a new one has not paid yet"),
)


class _KeepsChanging(Refusal):
    """A value that a capture would take for a constant has yet another value."""


class Site:
    def __init__(self, function: Callable[..., object], is_layer: bool) -> None:
        self._function, self._is_layer = function, is_layer
        self._kept: list[CallCapture] = []  # the latest to serve first
        self._captures_without_hit = 0  # since one served any call but its own
        self._is_refused = self._has_missed = self._has_waited_for_a_pair = False
        self._capturing = threading.Lock()
        self._failures, self._wait = 0, heuristics.CALLS_BEFORE_CAPTURE
        self._size_to_retry = 0  # of its arguments, if it was too small
        self._changes, self._captures_made = Changes(), 0
        self._small_steps = 0.0  # that the latest capture's call counts for, for each element
        self.has_captures = self.has_failed = False
        self.is_step = False  # whether its calls differ from each other, unlike those of a warm-up
        self.misses = 0  # repeated calls as written, since the last attempt
        self.tries_callees = False  # whether the methods that it calls should be tried in its place
        self.refusal: tuple[Note, ...] = ()
        # What its last call as written showed, for the calls that are then left uncounted.
        self.is_loop, self.uncounted_calls, self.uncounted_size = False, 0, 0
        self.uncounted_notes: Sequence[Note] = ()

    @property
    def is_too_small(self) -> bool:
        return self._size_to_retry > 0 and not self.has_captures

    def is_nearly_due(self, args: Sequence[object]) -> bool:
        if self._size_to_retry and size_of(args) >= self._size_to_retry:
            self._size_to_retry = self._failures = self.misses = 0
            self._wait, self.has_failed = heuristics.CALLS_BEFORE_CAPTURE, False
        return self.misses + 1 >= self._wait

    def run(
        self, scope: Scope, local: Local, in_loop: bool, blocks: Blocks
    ) -> tuple[object, Sequence[Note]]:
        """The call's result or `AS_WRITTEN`, and notes for the report."""
        for kept in (known := self._kept):
            if kept.guards.hold(local):
                self._captures_without_hit = 0
                if kept is not known[0]:
                    self._kept = [kept, *[x for x in known if x is not kept]]
                break
        else:
            if (new := self._after_a_miss(scope, local, in_loop, blocks)) is None:
                # One miss among hits is a first step, whose callees are not worth captures.
                self.tries_callees, self._has_missed = self._is_refused and self._has_missed, True
                waits = self._captures_made >= heuristics.USUAL_CAPTURES or self._failures
                return AS_WRITTEN, self.refusal or (_NO_CAPTURE_FITS if known and waits else ())
            kept = new
        if (state := scope.states.get(kept)) is None:
            state = scope.states[kept] = CaptureState(scope, self)
        self._has_missed = False
        try:
            return kept.call(state, local), state.notes
        except StepFailed as failure:
            # As written, it raises the error that its author would see, or catches it.
            log.info("a call of %s runs as written: %s", self._function.__qualname__, failure)
            return AS_WRITTEN, [Note(PASSED_OVER, "", str(failure))]

    def _after_a_miss(
        self, scope: Scope, local: Local, in_loop: bool, blocks: Blocks
    ) -> "CallCapture | None":
        if not self.is_nearly_due(local["args"]):
            return None
        tensors = [x for x in leaves([local["args"], local["kwargs"]]) if isinstance(x, Tensor)]
        if self.misses < self._wait:
            self._wait = max(self._wait, self._calls_to_repay(tensors))
            if self.misses + 1 >= self._wait:
                dense = [x for x in tensors if route_of(x) is DIRECT and x.layout == torch.strided]
                scope.earlier[self] = [x.detach().clone() for x in dense if x.dim() > 1]
            return None
        if self not in scope.earlier and not self._has_waited_for_a_pair:
            # The call before it was the last of another loop, and so shows nothing of the keys.
            self._has_waited_for_a_pair, self._wait = True, self.misses + 1
            return self._after_a_miss(scope, local, in_loop, blocks)
        if not self._capturing.acquire(blocking=False):
            return None  # other threads go on as written meanwhile
        start, made, self._has_waited_for_a_pair = time.perf_counter(), self._captures_made, False
        try:
            earlier = scope.earlier.pop(self, [])
            again = [x for x in tensors if any(is_start_of(y, x) for y in earlier)]
            # A call that is just like the last one is more likely a warm-up than a step.
            self.is_step = in_loop or len(again) < len(tensors)
            return self._attempt(local, tensors, again if self.is_step else [])
        finally:
            self.misses = 0
            self._capturing.release()
            for count, _ in blocks:
                count.captures += self._captures_made - made
                count.capture_seconds += time.perf_counter() - start

    def _calls_to_repay(self, tensors: list[Tensor]) -> int:
        """How many calls like this one must have missed before a further capture."""
        if (doublings := self._captures_made - heuristics.USUAL_CAPTURES) < 0:
            return 0
        steps = max(self._small_steps * size_of(tensors), 1)
        return math.ceil((heuristics.STEPS_TO_REPAY_A_CAPTURE << doublings) / steps)

    def _attempt(
        self, local: Local, tensors: list[Tensor], again: list[Tensor]
    ) -> "CallCapture | None":
        try:
            capture = self._capture(local, again)
        except Refusal as refusal:
            self._note_refusal(refusal, local)
            return None
        self._small_steps = capture.small_steps / max(size_of(tensors), 1)
        self._captures_without_hit, self._size_to_retry = self._captures_without_hit + 1, 0
        self._kept, self.has_captures = [capture, *self._kept][: heuristics.MOST_CAPTURES], True
        self._wait = heuristics.CALLS_BEFORE_ANOTHER * heuristics.GROWTH_FOR_ANOTHER**self._failures
        self.refusal = ()
        return capture

    def _capture(self, local: Local, again: list[Tensor]) -> "CallCapture":
        captures, changes = captures_of(self._function, in_search=False), self._changes
        if self._is_layer and _is_small(local["module"], local["args"]):
            raise NothingToGain("it is too small to gain")
        if found := captures.find(local):  # a copy of the module has made it
            return found
        listed = listed_floats(local)
        if changes.takes_floats and not self._kept:
            changes.floats.update(listed)
        values = self._kept[0].guards.read_constants(local) if self._kept else {}
        if source := changes.note(values | ({} if changes.takes_floats else listed)):
            raise _KeepsChanging(source)
        if self._captures_without_hit >= heuristics.MOST_CAPTURES_WITHOUT_HIT:
            raise Refusal("what it reads differs at every call, as a counter or a list may")
        try:
            capture = captures.capture(local, again, floats=changes.floats)
        except Refusal as refusal:
            if not changes.floats or isinstance(refusal, NothingToGain):
                raise
            changed = sorted(changes.floats.intersection(values))
            changes.takes_floats, changes.floats = False, set()
            changes.note(listed)
            if changed:  # it was captured while that was a constant
                raise _KeepsChanging(changed[0]) from refusal
            raise
        self._captures_made += 1
        changes.note(capture.guards.constants)
        return capture

    def _note_refusal(self, refusal: Refusal, local: Local) -> None:
        reason = f"{refusal}, at {refusal.place}" if refusal.place else str(refusal)
        if isinstance(refusal, _KeepsChanging | FloatsDecideSizes):
            why = "keeps changing" if type(refusal) is _KeepsChanging else "decides a size"
            name = as_users_write(reason, self._function)
            reason = f"`{name}` {why}, so a capture would not last"
        log.info("%s runs as written: %s", self._function.__qualname__, reason)
        self._failures, self.has_failed = self._failures + 1, True
        first = heuristics.CALLS_BEFORE_CAPTURE * heuristics.GROWTH_OF_THE_WAIT**self._failures
        later = heuristics.CALLS_BEFORE_ANOTHER * heuristics.GROWTH_FOR_ANOTHER**self._failures
        self._wait = later if self._kept else first
        if type(refusal) is _KeepsChanging:  # one batch must not pass for a value that has settled
            self._wait = max(self._wait, heuristics.CALLS_TO_SETTLE)
        if isinstance(refusal, NothingToGain):
            self._size_to_retry = 2 * size_of(local["args"])
        else:
            self._is_refused = True
        if self._is_refused or not self._is_layer:
            self.refusal = (Note(PASSED_OVER, "", reason),)


def size_of(args: Sequence[object]) -> int:
    """The number of elements in the tensors among a call's arguments."""
    return sum([x.numel() for x in args if type(x) is Tensor or type(x) is nn.Parameter])


def _is_small(layer: nn.Module, args: Sequence[object]) -> bool:
    work = sum(x.numel() for x in (*layer.parameters(), *layer.buffers()))
    if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
        width = getattr(layer, "in_channels", None) or math.prod(args[0].shape[-1:])
        work = work * args[0].numel() // max(width, 1)
    return work < heuristics.SMALLEST_LAYER


def is_start_of(whole: Tensor, part: Tensor) -> bool:
    """Whether the part equals the whole's first rows."""
    if route_of(part) is not DIRECT or part.dim() == 0 or part.shape[1:] != whole.shape[1:]:
        return False
    is_alike = (part.dtype, part.device, part.layout) == (whole.dtype, whole.device, whole.layout)
    return is_alike and part.equal(whole[: len(part)])
