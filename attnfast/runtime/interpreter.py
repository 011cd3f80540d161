"""The interface of a compiled Program. It runs in torch, and backends must agree with that."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast.core import events
from attnfast.program import ir
from attnfast.program.ir import Operation, Program, View
from attnfast.program.sizes import Polynomial, SizeTable
from attnfast.runtime import definitions
from attnfast.runtime.refusal import failure_from


def dtype_of(view: View) -> torch.dtype:
    return getattr(torch, view.dtype)


class Frame:
    """A Program's buffers and sizes, for one set of inputs."""

    def __init__(self, table: SizeTable, symbols: Sequence[float]) -> None:
        self.sizes, self._places = table.evaluate(symbols), table.places
        self.buffers: dict[Any, Tensor] = {}  # by a number, a name or a `Scalar`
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
        return sum([ir.extent(*self.layout(x)) * dtype_of(x).itemsize for x in views])

    def tensor(self, view: View, buffer: Tensor | None = None) -> Tensor:
        buffer = self.buffers[view.buffer] if buffer is None else buffer
        offset = buffer.storage_offset() + self.size(view.offset)
        return buffer.as_strided(*self.layout(view), offset)

    def new(self, view: View) -> Tensor:
        shape, strides = self.layout(view)
        return torch.empty_strided(shape, strides, dtype=dtype_of(view), device=view.device)

    def arguments(self, operation: Operation) -> dict[str, Any]:
        given = operation.arguments
        return ir.mapped(given, lambda x: self.tensor(x) if isinstance(x, View) else self.size(x))

    def bound(self, operation: Operation) -> tuple[dict[str, Any], list[Tensor]]:
        """The arguments and the results of an operation whose buffers are all there."""
        return self.arguments(operation), list(map(self.tensor, operation.results))


class Executable:
    """A Program, compiled for one backend. Torch runs each operation that it does not support."""

    once: Sequence[Any]  # this and `step` are what `run` takes
    step: Sequence[Any]

    def __init__(self, program: Program, table: SizeTable | None = None) -> None:
        self.program, self.table = program, table or SizeTable(program.symbols)
        self.once, self.step = program.once, program.step
        for size in ir.sizes_in(program):
            self.table.place_of(size)
        shapes = [view.shape for view in ir.views_in(program)]
        self._lengths = set(map(self.table.place_of, ir.sizes_in(shapes)))
        self._unneeded = ir.written_by(program.once).keys() - {x.buffer for x in program.hoisted}
        self._device_type = torch.device(program.inputs[0].device).type
        self.constants: dict[Hashable, Tensor] = {
            view.buffer: torch.tensor(numbers, dtype=dtype_of(view), device=view.device)
            for view, numbers in program.constants.items()
        }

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
        self.run(frame, self.once)
        for buffer in self._unneeded:
            del frame.buffers[buffer]

    def run_step(self, frame: Frame) -> None:
        self.run(frame, self.step)

    def run(self, frame: Frame, operations: Sequence[Any]) -> None:
        """After a `StepFailed` nothing has changed, and the step can run as written."""
        if torch.is_autocast_enabled(self._device_type):  # a Program has its casts already
            with torch.autocast(self._device_type, enabled=False):
                Executable.run(self, frame, operations)
            return
        execute = self._execute_as_an_event if events.is_profiling() else self.execute
        for operation in operations:
            try:
                execute(frame, operation)
            except Exception as error:
                if operation.is_past_retry:
                    raise
                raise failure_from(error, operation.kind) from error

    def _execute_as_an_event(self, frame: Frame, operation: Operation) -> None:
        with events.current.operation(operation, frame.size):
            self.execute(frame, operation)

    def execute(self, frame: Frame, operation: Operation) -> None:
        def is_there(view: View) -> bool:
            return operation.is_in_place or view.buffer in frame.fixed

        views, function = operation.results, definitions.function_of(operation.name)
        room = frame.tensor if views and is_there(views[0]) else frame.new
        results = function(lambda: room(views[0]), frame.arguments(operation))
        for view, result in zip(views, results, strict=True):
            shape, strides = frame.layout(view)
            check_shape(result, shape)
            pairs = zip(shape, strides, result.stride(), strict=True)
            if is_there(view):
                frame.tensor(view).copy_(result)
            elif any(size > 1 and wanted != got for size, wanted, got in pairs):
                frame.buffers[view.buffer] = frame.new(view).copy_(result)
            else:
                frame.buffers[view.buffer] = result


def check_shape(result: Tensor, inferred: Sequence[int]) -> None:
    if result.shape != inferred:
        raise RuntimeError(f"a result has shape {result.shape}, but torch inferred {inferred}")
