"""Takes each call of a wrapped method, and finds the outermost one that a loop repeats."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from attnfast import backends, heuristics
from attnfast.capture import cache
from attnfast.capture.site import AS_WRITTEN, Site, size_of
from attnfast.core import torch_internals
from attnfast.int8 import Int8Cell, Int8Linear
from attnfast.integrations.report import FusionReport
from attnfast.runtime.state import PASSED_OVER, Note, Scope, thread

_RECURRENT = (nn.GRUCell, nn.LSTMCell, nn.GRU, nn.LSTM)
# The modules of torch and attnfast that are served on their own, where nothing around them is.
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding, *_RECURRENT, Int8Linear, Int8Cell)
# The attribute that a patched module has.
PATCH = "_attnfast_patch"

_NO_STEP = Note(PASSED_OVER, "", "its loop calls layers one by one: move the step into a method")
_OLDER_HOOK = Note(PASSED_OVER, "", "it has a hook from register_backward_hook")


class Served:
    """What is known of one module, for as long as it lives."""

    def __init__(self, module: nn.Module) -> None:
        self.is_layer = isinstance(module, LAYERS) and not torch_internals.submodules(module)
        self.sites: dict[object, Site] = {}
        # The open blocks of each thread: the report, and the module's name there.
        self.blocks: dict[int, tuple[tuple[FusionReport, str], ...]] = {}
        self.outermost = _Outermost()
        self.wrappers: list[object] = []  # its last block's, which the next need not make again

    def forget_tensors(self) -> None:
        self.outermost = _Outermost()


class _Outermost(Scope, threading.local):
    """The scope, in each thread, of a loop outside the model, whose end does not show."""


_served: dict[int, Served] = {}  # by id, since a module may define equality


def served(module: nn.Module) -> Served:
    if (found := _served.get(id(module))) is None:
        found = _served.setdefault(id(module), Served(module))
        weakref.finalize(module, _served.pop, id(module), None)
    return found


class _RunningCall:
    """A wrapped call that is running as written."""

    def __init__(self, scope: Scope, tries_callees: bool, is_step: bool) -> None:
        self.scope, self.is_step = scope, is_step  # a step's callees are in its loop too
        self.tries_callees = tries_callees  # it is a step that cannot itself be captured
        self.counts: dict[Site, int] = {}
        self.is_loop, self.repeated_layers = False, 0
        self.is_idle = True  # nothing in it is served, is soon to be tried, or has to be reported
        self.passed_over: dict[Note, None] = {}  # its callees' notes, for when it is uncounted


def serve(function: Any, name: str, module: Any, args: Any, kwargs: Any) -> Any:
    outer, key = thread.call, id(module)
    if outer is not None and (left := outer.scope.idle.get(key)):
        outer.scope.idle[key] = left - 1
        return function(module, *args, **kwargs)
    known = _served.get(key)
    reports = known.blocks.get(threading.get_ident(), ()) if known else ()
    if not reports and PATCH not in getattr(module, "__dict__", ()):
        return function(module, *args, **kwargs)
    if torch_internals.has_older_backward_hook(module):
        # It gets the gradients of the last autograd node, which must be the one that torch makes.
        _report(reports, name, (_OLDER_HOOK,))
        return _uncounted(function, module, args, kwargs)
    known = known or served(module)
    # One method may train and search, or encode and decode. A refusal holds for one such use.
    use = function, torch.is_grad_enabled(), len(args), *kwargs
    if (site := known.sites.get(use)) is None:
        site = known.sites.setdefault(use, Site(function, known.is_layer))

    count, repeats, in_loop = 0, True, known.is_layer
    if outer is not None:
        count = outer.counts[site] = outer.counts.get(site, 0) + 1
        in_loop = count > 1 or outer.is_step
        repeats = in_loop or outer.tries_callees or site.has_captures
        if count == heuristics.CALLS_OF_A_LOOP:
            outer.is_loop = True
            outer.repeated_layers += known.is_layer
    scope = known.outermost if outer is None else outer.scope
    notes: Sequence[Note] = site.refusal if repeats else ()
    if repeats and (site.has_captures or site.is_nearly_due(args)):
        if outer is not None:
            outer.is_idle = False
        if watcher := _watcher():
            notes, repeats = (Note(PASSED_OVER, "", watcher),), False
        else:
            local = {"function": function, "module": module, "args": args, "kwargs": kwargs}
            result, notes = site.run(scope, local, in_loop, reports)
            if result is not AS_WRITTEN:
                _report(reports, name, notes)
                return result
    elif outer and repeats and not site.has_failed:
        outer.is_idle = False

    if known.is_layer:
        site.misses += repeats
        if notes:
            _report(reports, name, notes)
        elif site.is_too_small and outer and (outer.is_step or count >= heuristics.CALLS_OF_A_LOOP):
            scope.idle[key] = heuristics.UNCOUNTED_CALLS
        return function(module, *args, **kwargs)
    if site.uncounted_calls > 0 and size_of(args) <= site.uncounted_size:
        site.uncounted_calls -= 1
        site.misses += repeats and not site.is_loop
        if outer is not None:
            outer.is_loop |= site.is_loop
            if count <= 2:
                outer.passed_over |= _within(function, site.uncounted_notes)
        _report(reports, name, site.uncounted_notes)
        return _uncounted(function, module, args, kwargs)

    tries_callees = repeats and site.tries_callees
    scope, is_step = scope if outer or tries_callees else Scope(), in_loop or site.is_step
    call = thread.call = _RunningCall(scope, tries_callees, tries_callees and is_step)
    try:
        return function(module, *args, **kwargs)
    finally:
        thread.call = outer
        site.is_loop, site.misses = call.is_loop, 0 if call.is_loop else site.misses + repeats
        if call.is_loop:
            notes = (_NO_STEP,) if call.repeated_layers >= heuristics.LAYERS_OF_A_STEP else ()
        if call.is_idle and (call.is_loop or (repeats and site.has_failed)):
            site.uncounted_calls, site.uncounted_size = (
                heuristics.UNCOUNTED_CALLS,
                2 * size_of(args),
            )
            site.uncounted_notes = (*notes, *call.passed_over) if call.is_loop else notes
        if outer is not None:
            outer.is_loop |= call.is_loop
            outer.is_idle &= call.is_idle
            outer.passed_over |= call.passed_over
            if notes:
                outer.passed_over |= _within(function, notes)
        _report(reports, name, notes)


def _within(function: Any, notes: Sequence[Note]) -> dict[Note, None]:
    """A callee's notes, as its caller reports them."""
    return {x._replace(what=f"in {function.__qualname__}, {x.what}"): None for x in notes}


def _uncounted(function: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    thread.is_uncounted = True
    try:
        return function(module, *args, **kwargs)
    finally:
        thread.is_uncounted = False


def _report(
    reports: Iterable[tuple[FusionReport, str]], method: str, notes: Sequence[Note]
) -> None:
    for report, module in reports if notes else ():
        report._calls[module, method, tuple(notes)] += 1


def _watcher() -> str | None:
    """Why no call may be served just now."""
    if reason := cache.watcher():
        return reason
    # A checkpoint must save the same tensors when it runs again.
    if torch_internals.has_saved_tensor_hooks() or torch_internals.current_backward_pass() >= 0:
        return "it runs under a checkpoint, or with hooks on saved tensors"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    return "the reference is forced" if backends.forced.name == "reference" else None
