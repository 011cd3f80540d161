"""How attnfast's work shows in torch's profiler. Nothing here runs unless one is recording.

`attnfast.profile` replaces `current` for a while, to learn more than a trace holds.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from attnfast.core import torch_internals

Event = AbstractContextManager[object]
Sizes = Callable[[Any], int]  # gives the present value of one of a Program's sizes
SEARCH, STEP, GRAPH = "attnfast search", "attnfast step", "attnfast graph"

is_profiling = torch_internals.is_profiling


class Events:
    def stage(self, name: str) -> Event:
        return torch_internals.profiled_as_operator(name)

    def kernel(self, kernel: str, tensors: Mapping[str, Tensor]) -> Event:
        return self.stage(f"attnfast {kernel} kernel")

    def operation(self, operation: Any, sizes: Sizes) -> Event:
        """An operation of a Program, or one that stands for a node of an fx graph."""
        return self.stage(f"attnfast {operation.label()}")

    def replay(self, graph: Callable[[], object], recorded_work: Callable[[], object]) -> None:
        with self.stage(GRAPH):
            graph()

    def note_step(self, capture: Any, local: Mapping[str, Any]) -> None:
        """Say which call of a search's step the next operations serve."""

    def note_memory(self, nbytes: int) -> None:
        """Say that the running step holds memory whose allocation a profiler does not see."""


current = Events()
