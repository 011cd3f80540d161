"""Runs a call as a Program on the CPU's kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from attnfast.backends.base import Backend
from attnfast.capture.lowered import LoweredCall
from attnfast.runtime import fx_graphs
from attnfast.runtime.native import NativeProgram, NativeRunner
from attnfast.runtime.refusal import StepFailed
from attnfast.runtime.state import CaptureState

_CPU = torch.device("cpu")


class ProgramRunner:
    def __init__(self, graph: fx.Graph, symbols: Sequence[Any], backend: Backend) -> None:
        """Raises a `Refusal` if no Program can say what the graph does."""
        own = {x for x in fx_graphs.placeholders(graph) if "cached" not in x.meta}
        self._call = LoweredCall(graph, symbols, own)
        self.program = program = self._call.program
        self._native, self._backend = NativeProgram(program, backend), backend
        self._buffers = [*range(len(program.inputs)), *[x.buffer for x in program.results]]
        self._dtypes = [x.dtype for x in program.results]

    def run(
        self, state: CaptureState, arguments: Sequence[Any], symbols: Sequence[int]
    ) -> list[Tensor]:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.run(state, arguments, symbols)
        bases = [arguments[at] for at in self._call.places]
        if state.runner is None or state.runner[0] != symbols:
            state.runner = symbols, *self._prepare(bases, symbols)
        _, runner, layouts, results = state.runner
        for (shape, strides), dtype in layouts:
            bases.append(torch.empty_strided(shape, strides, dtype=dtype, device=_CPU))
        runner.run_on(bases)
        return self._call.finish(bases, results)

    def _prepare(self, inputs: list[Tensor], symbols: Sequence[int]) -> tuple[Any, ...]:
        """All that stays the same while the sizes and the results of `once` do."""
        own, layouts, results = self._call.sizes(*symbols)
        if 0 in self._native.table.evaluate(*own):
            raise StepFailed("one of its tensors is empty")
        runner = NativeRunner(self._native, self._backend, inputs, own, {}, self._buffers)
        return runner, list(zip(layouts, self._dtypes, strict=True)), results
