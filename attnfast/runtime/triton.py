"""Runs a Program's products and cells of few rows on Triton's kernels, and the rest in torch."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from attnfast.backends.triton import TritonBackend
from attnfast.core import kernels
from attnfast.core.operands import DTYPES, Tensors
from attnfast.program.ir import Operation, View
from attnfast.program.kernel_calls import KernelCall, calls_for
from attnfast.runtime.gpu.stages import Stages
from attnfast.runtime.interpreter import Frame, Interpreter, table_of
from attnfast.triton_kernels.tiles import MOST_ROWS


def product_calls(operation: Operation) -> list[KernelCall] | None:
    """For a product or a cell in floating point, whatever its rows."""
    calls = calls_for(operation) if operation.name in ("linear", "cell") else None
    return calls if calls and all("weight" in call.operands for call in calls) else None


def operands_of(call: KernelCall, frame: Frame) -> Tensors:
    return {name: frame.tensor(x) for name, x in call.operands.items() if isinstance(x, View)}


class KernelInterpreter(Interpreter):
    def __init__(self, stages: Stages, backend: TritonBackend | None, tokens: int = 0) -> None:
        """Without a backend, torch does it all. A living beam's token is below `tokens`."""
        self.draws, program = stages
        super().__init__(program)
        self._table = table_of(program._replace(step=(*program.step, *self.draws)))
        self.backend, self._tokens = backend, tokens
        operations = (*program.once, *program.step) if backend else ()
        self._calls = {id(x): calls for x in operations if (calls := product_calls(x))}

    def evaluate(self, frame: Frame, operation: Operation) -> Sequence[Tensor]:
        if self.backend is not None and self._is_lookup_of_tokens(operation):
            given, picked = frame.arguments(operation), frame.new(operation.results[0])
            operands = {"table": given["weight"], "picks": given["indices"], "picked": picked}
            kernels.launch("embed", operands, backend=self.backend, factor=given["factor"])
            return [picked]
        if not self.has_kernels(frame, operation) or self.rows(frame, operation) > MOST_ROWS:
            return super().evaluate(frame, operation)
        results = list(map(frame.new, operation.results))
        self.launch(frame, operation, results, {})
        return results

    def has_kernels(self, frame: Frame, operation: Operation) -> bool:
        views = [x for call in self._calls.get(id(operation), ()) for x in call.operands.values()]
        return bool(views) and all(
            isinstance(x, View) and 0 not in frame.layout(x)[0] for x in views
        )

    def rows(self, frame: Frame, operation: Operation) -> int:
        return frame.size(operation.results[0].shape[0])

    def launch(
        self,
        frame: Frame,
        operation: Operation,
        results: Sequence[Tensor],
        more: Mapping[str, Tensor],
    ) -> None:
        assert self.backend is not None
        frame.buffers.update(zip([x.buffer for x in operation.results], results, strict=True))
        for call in self._calls[id(operation)]:
            operands = {**operands_of(call, frame), **more}
            kernels.launch(call.kernel, operands, backend=self.backend, function=call.function)

    def _is_lookup_of_tokens(self, operation: Operation) -> bool:
        """The kernel reports no bad index, so any other lookup is left to torch."""
        if operation.name != "scaled_embedding":
            return False
        table, indices = operation.arguments["weight"], operation.arguments["indices"]
        has_all = isinstance(table.shape[0], int) and 0 < self._tokens <= table.shape[0]
        return has_all and indices.buffer == 0 and table.strides[1] == 1 and table.dtype in DTYPES
