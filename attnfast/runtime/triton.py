"""Runs a Program's products and cells of few rows on Triton's kernels, and the rest in torch."""

from torch import Tensor

from attnfast.backends.base import Backend
from attnfast.core import kernels
from attnfast.core.operands import Tensors
from attnfast.program.ir import Operation, Program, views_in
from attnfast.program.kernel_calls import FLOATS, KernelCall, calls_for
from attnfast.runtime.interpreter import Executable, Frame
from attnfast.triton_kernels.tiles import MOST_ROWS


def operands_of(call: KernelCall, frame: Frame) -> Tensors:
    return {name: frame.tensor(x) for name, x in call.operands.items()}


class TritonExecutable(Executable):
    def __init__(self, program: Program, backend: Backend | None, tokens: int = 0) -> None:
        """Without a backend, torch does it all. A living beam's token is below `tokens`."""
        super().__init__(program)
        self.backend, self._tokens = backend, tokens
        products = [x for x in program.operations if backend and x.name in ("linear", "cell")]
        calls = {id(x): calls_for(x) or [] for x in products}
        self._calls = {at: x for at, x in calls.items() if all("weight" in y.operands for y in x)}

    def supports(self, operation: Operation) -> bool:
        return bool(self._calls.get(id(operation)))

    def execute(self, frame: Frame, operation: Operation) -> None:
        if self.backend is not None and self._is_lookup_of_tokens(operation):
            given, (picked,) = frame.arguments(operation), _rooms(frame, operation)
            operands = {"table": given["weight"], "picks": given["indices"], "picked": picked}
            kernels.launch("embed", operands, backend=self.backend, factor=given["factor"])
        elif 0 < self.rows_to_launch(frame, operation) <= MOST_ROWS:
            self.launch(frame, operation)
        else:
            super().execute(frame, operation)

    def rows_to_launch(self, frame: Frame, operation: Operation) -> int:
        """The rows of a product or a cell, or 0 if no kernel can take it."""
        can = self.supports(operation) and all(all(frame.shape(x)) for x in views_in(operation))
        return frame.shape(operation.results[0])[0] if can else 0

    def launch(self, frame: Frame, operation: Operation, **more: Tensor) -> None:
        _rooms(frame, operation)
        for call in self._calls[id(operation)]:
            operands = operands_of(call, frame) | more
            kernels.launch(call.kernel, operands, backend=self.backend, function=call.function)

    def _is_lookup_of_tokens(self, operation: Operation) -> bool:
        """Whether all indices are known to be in range, since the kernel reports no bad one."""
        if operation.name != "scaled_embedding":
            return False
        table, indices = operation.arguments["weight"], operation.arguments["indices"]
        has_all = isinstance(table.shape[0], int) and 0 < self._tokens <= table.shape[0]
        return has_all and indices.buffer == 0 and table.strides[1] == 1 and table.dtype in FLOATS


def _rooms(frame: Frame, operation: Operation) -> list[Tensor]:
    """Give each of the operation's results its buffer."""
    missing = [view for view in operation.results if view.buffer not in frame.fixed]
    frame.buffers |= {view.buffer: frame.new(view) for view in missing}
    return list(map(frame.tensor, operation.results))
