"""Runs a Program on a backend's kernels, in buffers that last from step to step.

An operation that no kernel serves runs in torch, between two segments of native calls.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from attnfast.backends.base import NO_OPTIONS, Backend, Options
from attnfast.core import torch_internals
from attnfast.program import bytecode
from attnfast.program.bytecode import Segment
from attnfast.program.ir import Operation, Program, View, views_in
from attnfast.program.kernel_calls import KernelCall, Scalar, calls_for
from attnfast.program.sizes import SizeTable
from attnfast.runtime.interpreter import Frame, table_of, without_autocast
from attnfast.runtime.refusal import StepFailed


class NativeProgram:
    def __init__(
        self, program: Program, backend: Backend, after: Sequence[KernelCall] = ()
    ) -> None:
        """The calls in `after` end each step. They are the caller's own, such as a search's."""
        self.program, self.table = program, table_of(program)
        self.native_sizes = SizeTable(program.symbols)  # integers only
        self.once = self._parts(program.once, backend, ())
        self.step = self._parts(program.step, backend, after)
        results = [view for x in (*program.once, *program.step) for view in x.results]
        self.extents = {x.buffer: (self.native_sizes.place_of(x.extent), x) for x in results}

        self.touched = {id(x): x.reads | x.writes for x in (*program.once, *program.step)}

        segments = [x for x in (*self.once, *self.step) if isinstance(x, Segment)]
        scalars = {x for segment in segments for x in segment.buffers if isinstance(x, Scalar)}
        self.symbolic_scalars = [x for x in scalars if isinstance(x.value, sympy.Basic)]
        self.scalars = {x: scalar_tensor(*x) for x in scalars.difference(self.symbolic_scalars)}

    def _parts(
        self, operations: Sequence[Operation], backend: Backend, after: Sequence[KernelCall]
    ) -> list[Segment | Operation]:
        work: list[Any] = []
        for operation in operations:
            views = *views_in(operation.arguments), *operation.results
            calls = calls_for(operation) if all(x.device.type == "cpu" for x in views) else None
            is_served = calls and all(call.kernel in backend.operations for call in calls)
            work += calls if calls and is_served else [operation]
        parts: list[Segment | Operation] = []
        for kind, group in itertools.groupby([*work, *after], type):
            alike: list[Any] = list(group)
            parts += [bytecode.encode(alike, self.native_sizes)] if kind is KernelCall else alike
        return parts


def scalar_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


class NativeRunner:
    """It takes over the tensors that the step is given, and reads each step's from them."""

    def __init__(
        self,
        native: NativeProgram,
        backend: Backend,
        inputs: Sequence[Tensor],
        symbols: Sequence[int],
        named: Mapping[str, Tensor],
        external: Sequence[int] = (),
    ) -> None:
        """named has the tensors of the caller's own calls. It may change them in `buffers`.

        external numbers the buffers that the caller brings to each step.
        """
        self._external: dict[int, Any] = dict.fromkeys(external)
        self._native, self._backend = native, backend
        self.frame = frame = Frame(
            native.program, native.table, () if external else inputs, symbols
        )
        self._sizes = sizes = native.native_sizes.evaluate(*symbols)
        self.buffers = buffers = frame.buffers
        buffers |= named
        buffers.update(enumerate(inputs if external else ()))
        buffers |= native.scalars
        for scalar in native.symbolic_scalars:
            buffers[scalar] = scalar_tensor(frame.size(scalar.value), scalar.dtype)
        for number, (place, view) in native.extents.items():
            if number not in self._external:
                buffers[number] = torch.empty(sizes[place], dtype=view.dtype, device=view.device)
        # By the operation's id: its arguments and results, which are the same views at each step.
        self._in_torch: dict[int, tuple[dict[str, Any], list[Tensor]]] = {}
        self._run_each(native.once)

    def run(self, options: Options = NO_OPTIONS, steps: int = 1, least_width: int = 0) -> int:
        """Make up to this many steps, and return how many.

        A step that is one segment repeats natively: see `Backend.run_program`.
        """
        *parts, last = self._native.step
        if parts or not isinstance(last, Segment):
            self._run_each(parts)
            steps = 1
        return self._run(last, options, steps, least_width)

    def run_on(self, tensors: Sequence[Tensor]) -> None:
        """One step, with these as the buffers that are external. It keeps none of them."""
        self.buffers.update(zip(self._external, tensors, strict=True))
        try:
            for part in self._native.step:
                self._run(part, NO_OPTIONS, 1, 0)
        finally:
            self.buffers.update(self._external)

    def tensors(self, views: Sequence[View]) -> list[Tensor]:
        """The next step overwrites them."""
        return list(map(self.frame.tensor, views))

    def _run_each(self, parts: Sequence[Segment | Operation]) -> None:
        for part in parts:
            self._run(part, NO_OPTIONS, 1, 0)

    def _run(self, part: Segment | Operation, options: Options, steps: int, width: int) -> int:
        if isinstance(part, Operation):
            self._run_in_torch(part)
            return 1
        call = (
            part.code,
            self._sizes,
            [self.buffers[x] for x in part.buffers],
            options,
            steps,
            width,
        )
        if torch_internals.is_profiling():
            with torch_internals.profiled_as_operator("attnfast program"):
                made, met_bad_index = self._backend.run_program(*call)
        else:
            made, met_bad_index = self._backend.run_program(*call)
        if met_bad_index:
            raise StepFailed(
                "an index that it took from a tensor is negative or out of range", made
            )
        return made

    def _run_in_torch(self, operation: Operation) -> None:
        if (views := self._in_torch.get(id(operation))) is None:
            views = self.frame.arguments(operation), self.tensors(operation.results)
            if self._external.keys().isdisjoint(self._native.touched[id(operation)]):
                self._in_torch[id(operation)] = views
        arguments, targets = views
        with without_autocast(self._native.program):
            results = self.frame.evaluate(operation, arguments)
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)
