"""The interface of a compiled Program. It runs in torch, and backends must agree with that."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast.program import ir
from attnfast.program.ir import Operation, Program, View
from attnfast.program.sizes import Polynomial, SizeTable
from attnfast.runtime import definitions
from attnfast.runtime.refusal import failure_from

_device = functools.cache(torch.device)


def dtype_of(view: View) -> torch.dtype:
    return getattr(torch, view.dtype)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    return 0 if 0 in shape else sum(reaches) + 1


class Frame:
    """A Program's buffers and sizes, for one set of inputs."""

    def __init__(self, table: SizeTable, symbols: Sequence[float]) -> None:
        self.sizes, self._places = table.evaluate(symbols), table.places
        self.buffers: dict[Any, Tensor] = {}
        self.fixed: set[int] = set()  # buffers that results are written into, and do not replace
        self.replaced: set[int] = set()  # buffers that the caller brings to each step
        self.operands: dict[int, Any] = {}  # a backend's, by the id of their operation

    def size(self, size: Any) -> Any:
        return self.sizes[self._places[size]] if type(size) is Polynomial else size

    def shape(self, view: View) -> tuple[int, ...]:
        return tuple(map(self.size, view.shape))

    def layout(self, view: View) -> tuple[tuple[int, ...], list[int]]:
        return self.shape(view), list(map(self.size, view.strides))

    def bytes_in(self, views: Iterable[View]) -> int:
        return sum([extent(*self.layout(x)) * dtype_of(x).itemsize for x in views])

    def tensor(self, view: View) -> Tensor:
        buffer = self.buffers[view.buffer]
        offset = buffer.storage_offset() + self.size(view.offset)
        return buffer.as_strided(*self.layout(view), offset)

    def new(self, view: View) -> Tensor:
        kind = {"dtype": dtype_of(view), "device": _device(view.device)}
        return torch.empty_strided(*self.layout(view), **kind)  # type: ignore[arg-type]

    def room_for(self, operation: Operation, view: View) -> Tensor:
        """The tensor into which a result is written."""
        is_there = operation.is_in_place or view.buffer in self.fixed
        return self.tensor(view) if is_there else self.new(view)

    def arguments(self, operation: Operation) -> dict[str, Any]:
        return ir.mapped(
            operation.arguments, lambda x: self.tensor(x) if isinstance(x, View) else self.size(x)
        )


class Executable:
    """A Program, compiled for one backend. Torch runs each operation that it does not support."""

    def __init__(self, program: Program, table: SizeTable | None = None) -> None:
        self.program, self.table = program, table or SizeTable(program.symbols)
        for size in ir.sizes_in(program.contents):
            self.table.place_of(size)
        shapes = [view.shape for view in ir.views_in(program.contents)]
        self._lengths = set(map(self.table.place_of, ir.sizes_in(shapes)))
        self._unneeded = ir.written_by(program.once).keys() - {x.buffer for x in program.hoisted}
        self._device_type = _device(program.inputs[0].device).type
        self.constants: dict[Any, Tensor] = {}
        for view, numbers in program.constants.items():
            self.constants[view.buffer] = torch.tensor(
                numbers, dtype=dtype_of(view), device=view.device
            )

    def supports(self, operation: Operation) -> bool:
        """Whether the backend's own kernels run it."""
        return False

    def frame(self, symbols: Sequence[float], inputs: Sequence[Tensor] = ()) -> Frame:
        frame = Frame(self.table, symbols)
        # An alias keeps its memory, even if another thread gives a weight new data meanwhile.
        frame.buffers = self.constants | dict(enumerate(map(Tensor.detach, inputs)))
        return frame

    def has_empty_tensors(self, frame: Frame) -> bool:
        """Whether a symbolic length is 0, which kernels do not take."""
        return 0 in [frame.sizes[at] for at in self._lengths]

    def run_once(self, frame: Frame) -> None:
        self.run(frame, self.program.once)
        self.free_temporaries_of_once(frame)

    def free_temporaries_of_once(self, frame: Frame) -> None:
        for buffer in self._unneeded:
            del frame.buffers[buffer]

    def run_step(self, frame: Frame) -> None:
        self.run(frame, self.program.step)

    def run(self, frame: Frame, operations: Iterable[Operation]) -> None:
        """After a `StepFailed` nothing has changed, and the step can run as written."""
        is_on = torch.is_autocast_enabled(self._device_type)  # a Program has its casts already
        with (
            torch.autocast(self._device_type, enabled=False) if is_on else contextlib.nullcontext()
        ):
            for operation in operations:
                try:
                    self.execute(frame, operation)
                except Exception as error:
                    if operation.is_past_retry:
                        raise
                    raise failure_from(error, operation.kind) from error

    def execute(self, frame: Frame, operation: Operation) -> None:
        def room() -> Tensor:
            return frame.room_for(operation, operation.results[0])

        results = definitions.function_of(operation.name)(room, frame.arguments(operation))
        for view, result in zip(operation.results, results, strict=True):
            shape, strides = frame.layout(view)
            check_shape(result, shape)
            pairs = zip(shape, strides, result.stride(), strict=True)
            if operation.is_in_place or view.buffer in frame.fixed:
                frame.tensor(view).copy_(result)
            elif any(size > 1 and wanted != got for size, wanted, got in pairs):
                frame.buffers[view.buffer] = frame.new(view).copy_(result)
            else:
                frame.buffers[view.buffer] = result


def check_shape(result: Tensor, inferred: Sequence[int]) -> None:
    if result.shape != inferred:
        raise RuntimeError(f"a result has shape {result.shape}, but torch inferred {inferred}")
