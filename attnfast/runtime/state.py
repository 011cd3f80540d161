"""What the calls of one loop share, and what each of them has to report."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attnfast.core.deferred.weights import Tokens

Local = dict[str, Any]  # the arguments of `dynamo.step_frame` or `dynamo.call_frame`, by name
Symbols = Sequence[int]  # the values of the symbols in one call
KINDS = ("hoisted", "fused", "deferred", "on kernels", "passed over")
HOISTED, FUSED, DEFERRED, ON_KERNELS, PASSED_OVER = KINDS


class Note(NamedTuple):
    kind: str
    submodule: str  # its name in the module that was called, or ""
    what: str


def hoisted(submodules: Iterable[str]) -> list[Note]:
    return [Note(HOISTED, name, "projection of the keys") for name in submodules]


class CaptureCount:
    captures = 0
    capture_seconds = 0.0  # with the attempts that were refused


class Trial(CaptureCount):
    """How a profile wants one run's searches to go, and what the run has captured.

    If it compiles, a search's step does so without the usual wait. Otherwise none does.
    """

    def __init__(self, compiles: bool) -> None:
        self.compiles, self.attempts = compiles, 0
        self.refusals: dict[str, str] = {}  # why a search's step ran as written, by its place


class Scope:
    """One thread's loop. It lasts as long as the outermost call that holds the loop."""

    def __init__(self) -> None:
        self.tokens: Tokens = {}  # of the weights whose gradients are deferred
        self.states: dict[object, CaptureState] = {}
        self.cached: dict[object, dict[str, Any]] = {}  # of `once`: by site, then by identity
        self.earlier: dict[object, list[Tensor]] = {}  # the tensors of the call before a capture
        self.idle: dict[int, int] = {}  # by a small layer's id, how many calls are left uncounted


class CaptureState:
    """What one capture keeps between its calls, for one module in one scope."""

    def __init__(self, scope: Scope, site: object) -> None:
        self.tokens = scope.tokens
        # A first step often has a capture of its own, but the same keys as the later ones.
        self.shared = scope.cached.setdefault(site, {})
        self.notes: list[Note] = []  # of the latest call
        self.prepared: Any = None  # the runner's own, such as its buffers for the latest sizes


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Any = None  # the innermost wrapped call that is running as written
        self.is_uncounted = False  # then wrappers pass their calls straight on
        self.running: Any = None  # the capture that serves a call, and its state
        self.description: object = None  # of the results of the step that is being traced
        self.trial: Trial | None = None


thread = _Thread()
