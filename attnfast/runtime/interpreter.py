"""Runs a Program in torch, on any device. Every other runner must agree with this one."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from attnfast.program.ir import Operation, Program, View, mapped
from attnfast.program.sizes import SizeTable
from attnfast.runtime import definitions
from attnfast.runtime.refusal import StepFailed


def span_of(tensor: Tensor) -> Tensor:
    """Its memory from its first element to its last, which is what a Program's buffer is."""
    return tensor.as_strided([_extent(tensor.shape, tensor.stride())], [1])


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    return 0 if 0 in shape else sum(reaches) + 1


class Frame:
    """A Program's buffers and sizes, for one set of inputs."""

    def __init__(
        self, program: Program, table: SizeTable, inputs: Sequence[Tensor], symbols: Sequence[int]
    ) -> None:
        # An alias keeps its memory, even if another thread gives a weight new data meanwhile.
        aliases = map(Tensor.detach, inputs)
        self.buffers: dict[Any, Tensor] = dict(enumerate(aliases)) | program.constants
        self.sizes, self._places = table.evaluate(*symbols), table.places

    def size(self, size: Any) -> Any:
        return self.sizes[self._places[size]] if isinstance(size, sympy.Basic) else size

    def layout(self, view: View) -> tuple[list[int], list[int]]:
        return list(map(self.size, view.shape)), list(map(self.size, view.strides))

    def extent(self, view: View) -> int:
        return _extent(*self.layout(view))

    def tensor(self, view: View) -> Tensor:
        buffer = self.buffers[view.buffer]
        return buffer.as_strided(
            *self.layout(view), buffer.storage_offset() + self.size(view.offset)
        )

    def new(self, view: View) -> Tensor:
        return torch.empty_strided(*self.layout(view), dtype=view.dtype, device=view.device)

    def arguments(self, operation: Operation) -> dict[str, Any]:
        return mapped(
            operation.arguments, lambda x: self.tensor(x) if isinstance(x, View) else self.size(x)
        )

    def bytes_written_by(self, operations: Sequence[Operation]) -> int:
        views = {view.buffer: view for x in operations for view in x.results}
        return sum([self.extent(x) * x.dtype.itemsize for x in views.values()])

    def evaluate(self, operation: Operation, arguments: dict[str, Any]) -> list[Tensor]:
        run = definitions.function_of(operation.name)
        try:
            return run(lambda: self.new(operation.results[0]), arguments)
        except (IndexError, RuntimeError) as error:
            raise StepFailed(f"{operation.kind} raised {error!r}") from error


def table_of(program: Program) -> SizeTable:
    """With every symbolic size that the Program has."""
    table = SizeTable(program.symbols)
    for size in program.sizes():
        table.place_of(size)
    return table


def without_autocast(program: Program) -> contextlib.AbstractContextManager[Any]:
    """A Program has its casts already."""
    device = program.inputs[0].device.type
    is_on = torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else contextlib.nullcontext()


class Interpreter:
    def __init__(self, program: Program) -> None:
        self.program, self._table = program, table_of(program)

    def frame(self, inputs: Sequence[Tensor], symbols: Sequence[int]) -> Frame:
        return Frame(self.program, self._table, inputs, symbols)

    def start(self, inputs: Sequence[Tensor], symbols: Sequence[int]) -> Frame:
        """Do what is done once."""
        frame = self.frame(inputs, symbols)
        self.run(frame, self.program.once)
        frame.buffers = {x: frame.buffers[x] for x in self.invariant_buffers}
        return frame

    @functools.cached_property
    def invariant_buffers(self) -> list[int]:
        """The buffers that a step reads and does not write, other than its `given`."""
        step, results = self.program.step, self.program.results
        read = {x.buffer for x in results}.union(*[x.reads for x in step])
        return sorted(read.difference(range(len(self.program.given)), *[x.writes for x in step]))

    def step(self, frame: Frame, given: Sequence[Tensor]) -> list[Tensor]:
        """The results are plain tensors that no later step touches."""
        frame.buffers.update(enumerate(given))
        self.run(frame, self.program.step)
        return [frame.tensor(view) for view in self.program.results]

    def evaluate(self, frame: Frame, operation: Operation) -> Sequence[Tensor]:
        return frame.evaluate(operation, frame.arguments(operation))

    def run(self, frame: Frame, operations: Sequence[Operation]) -> None:
        with without_autocast(self.program):
            for operation in operations:
                results = self.evaluate(frame, operation)
                for view, result in zip(operation.results, results, strict=True):
                    shape, strides = frame.layout(view)
                    if list(result.shape) != shape:
                        raise StepFailed(f"{operation.kind} gave another shape than torch inferred")
                    pairs = zip(shape, strides, result.stride(), strict=True)
                    if any(size > 1 and wanted != got for size, wanted, got in pairs):
                        result = frame.new(view).copy_(result)
                    frame.buffers[view.buffer] = result
