"""What the calls of one loop share, and what each of them has to report."""

from typing import Any, NamedTuple

HOISTED, FUSED, DEFERRED, ON_KERNELS, PASSED_OVER = KINDS = (
    "hoisted",
    "fused",
    "deferred",
    "on kernels",
    "passed over",
)


class Note(NamedTuple):
    kind: str
    submodule: str  # its name in the module that was called, or ""
    what: str


class Scope:
    """It belongs to one thread, and lasts as long as the outermost call that holds the loop."""

    def __init__(self) -> None:
        self.tokens: dict[Any, Any] = {}  # of the weights whose gradients are deferred
        self.states: dict[Any, CaptureState] = {}
        self.cached: dict[Any, dict[Any, Any]] = {}  # by site, and then by what was computed
        self.earlier: dict[Any, Any] = {}  # the tensors of the call before a capture


class CaptureState:
    """Of one capture, for one module, in one scope."""

    def __init__(self, scope: Scope, site: object) -> None:
        self.tokens = scope.tokens
        # A first step often has a capture of its own, but the same keys as the later ones.
        self.shared = scope.cached.setdefault(site, {})
        self.notes: list[Note] = []  # of the latest call
        self.cached: Any = None
        self.runner: Any = None
