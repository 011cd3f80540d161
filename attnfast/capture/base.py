"""What the captures of `fused` and of `generate` have in common."""

import contextlib
import functools
import re
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from attnfast.capture import checks
from attnfast.capture.dynamo import Local, Trace
from attnfast.capture.guards import Guards
from attnfast.program.ir import Program
from attnfast.runtime.fx_graphs import tensors_of
from attnfast.runtime.refusal import OUR_CODE, Refusal
from attnfast.runtime.state import Note


class Lowered(NamedTuple):
    program: Program
    changing: set[int]  # the inputs that may differ from step to step
    # The symbols' values, if each call has to prove that the other inputs have not changed.
    sizes: dict[str, int] | None = None


class Capture(ABC):
    """Compiled code with its guards. It holds none of the user's tensors or modules."""

    frame: ClassVar[Callable[..., Any]]
    guards: Guards
    notes: list[Note]
    may_be_one: tuple[str, ...] = ()  # the symbols whose guards let 1 pass
    can_run_twice: bool  # whether a call leaves nothing behind but its results

    def __init__(self, trace: Trace, again: Sequence[Tensor]) -> None:
        """Refuse what cannot be served, and make the fx graph ready for the attention pass."""
        self._names = trace.names
        self.trains = checks.settle_modes(trace.graph)
        checks.check_is_plain(trace)
        tensors = [x for node in trace.graph.nodes for x in tensors_of(node)]
        self.dtypes, self.devices = {x.dtype for x in tensors}, {x.device.type for x in tensors}
        self.gpu = next((x.device for x in tensors if x.is_cuda), None)

    @abstractmethod
    def lower(self, trace: Trace) -> Lowered:
        """Turn the fx graph into a Program, or raise a `Refusal`."""

    @abstractmethod
    def take_program(self, trace: Trace, program: Program) -> None:
        """Decide where the optimised Program's results lie, and what runs it."""

    def take_graph(self, trace: Trace, why_no_program: Refusal) -> None:
        """Run the fx graph in torch, where that can gain."""
        raise why_no_program

    @abstractmethod
    def run_both(self, local: Local) -> tuple[object, object]:
        """The call's results when it is compiled, and as written."""

    def module_at(self, source: str, local: Local) -> object:
        """What one of an operation's `sources` leads to in this call, or None."""
        with contextlib.suppress(Exception):  # Dynamo's names for modules are not all Python
            return eval(_code_of(source), self._names, {"L": local})
        return None

    def serves(self, local: Local) -> bool:
        return self.guards.hold(local)


@functools.lru_cache(1024)
def _code_of(source: str) -> types.CodeType:
    spelled = re.sub(r"\.(\d\w*)", r"._modules['\1']", source)  # as in a Sequential
    return compile(spelled, OUR_CODE, "eval")
