"""Runs a Program on the CPU's kernels, in buffers that last from step to step."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.core import events
from attnfast.program.bytecode import Segment, encode
from attnfast.program.ir import Operation, Operations, Program, View, views_in, written_by
from attnfast.program.kernel_calls import Scalar, calls_for, torch_is_faster
from attnfast.program.observer import Observer, behind_each_call
from attnfast.program.sizes import Polynomial, SizeTable
from attnfast.runtime import definitions
from attnfast.runtime.interpreter import Executable, Frame, check_shape, dtype_of
from attnfast.runtime.refusal import StepFailed, failure_from

_Parts = list[Segment | list[Operation]]
BAD_INDEX = "an index in one of its tensors is negative or out of range"
_CPU = torch.device("cpu")


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], list[Any]]:
    """A function that lists the items at these places, in a third of a comprehension's time."""
    return eval(f"lambda x: [{', '.join([f'x[{at}]' for at in places])}]")


def is_supported(operation: Operation) -> bool:
    kernels = {call.kernel for call in calls_for(operation) or ()}
    is_on_cpu = {view.device for view in views_in(operation)} == {"cpu"}
    is_served = is_on_cpu and bool(kernels) and kernels <= backends.load("cpu").operations
    return is_served and not torch_is_faster(operation)


class NativeExecutable(Executable):
    """Consecutive kernel calls run as one segment. Torch runs the operations between segments."""

    def __init__(self, program: Program, kept: Sequence[View] = ()) -> None:
        """The caller reads the views in `kept` after each step, besides the results."""
        self.table = table = SizeTable(program.symbols)
        inputs = len(program.inputs)
        self._behind: dict[int, list[Operation]] = {}  # each segment's calls, by its id
        once, step = self._parts(program.once), self._parts(program.step)
        self._integers = len(table.places)  # the sizes that follow may be floats
        self._of_once, self._of_step = (
            [(at, table.place_of(x.extent), dtype_of(x)) for at, x in own.items() if at >= inputs]
            for own in map(written_by, (program.once, program.step))
        )
        super().__init__(program, table)
        self.once, self.step = once, step
        self._buffers_among: Callable[[Sequence[Any]], list[Any]] | None = None
        self._unneeded -= {view.buffer for view in kept}
        self.hoisted = [x for at, x in written_by(program.once).items() if at not in self._unneeded]
        used = {x for part in once + step if type(part) is Segment for x in part.buffers}
        scalars = [x for x in used if isinstance(x, Scalar)]
        self._symbolic = [x for x in scalars if isinstance(x.value, Polynomial)]
        self._touched = {id(x): x.reads | x.writes for x in program.step}
        self.constants |= {x: _scalar(*x) for x in scalars if x not in self._symbolic}

    def supports(self, operation: Operation) -> bool:
        return is_supported(operation)

    def _parts(self, operations: Operations) -> _Parts:
        parts: _Parts = []
        for is_native, group in itertools.groupby(operations, self.supports):
            own = list(group)
            if is_native:
                parts.append(encode([y for x in own for y in calls_for(x) or ()], self.table))
                self._behind[id(parts[-1])] = behind_each_call(own)
            else:
                parts.append(own)
        return parts

    def frame(self, symbols: Sequence[float], inputs: Sequence[Tensor] = ()) -> Frame:
        frame = super().frame(symbols, inputs)
        frame.buffers |= {x: _scalar(frame.size(x.value), x.dtype) for x in self._symbolic}
        _allocate(frame, self._of_step)
        return frame

    def run_once(self, frame: Frame) -> None:
        _allocate(frame, self._of_once)
        super().run_once(frame)

    def step_on(self, frame: Frame, brought: Sequence[int]) -> Callable[[list[Tensor]], None]:
        """`run_step`, as a function of the tensors for these buffers. It keeps none of them."""

        def in_parts(tensors: list[Tensor]) -> None:
            frame.buffers.update(zip(brought, tensors, strict=True))
            try:
                self.run_step(frame)
            finally:
                frame.buffers.update(dict.fromkeys(brought))  # type: ignore[arg-type]

        if len(self.step) != 1 or type(only := self.step[0]) is not Segment:
            return in_parts
        others = [x for x in only.buffers if x not in brought]
        if self._buffers_among is None:
            self._buffers_among = picker(list(map([*brought, *others].index, only.buffers)))
        among, own = self._buffers_among, [frame.buffers[x] for x in others]
        sizes = frame.sizes[: self._integers]
        return lambda tensors: self._run_segment(only, frame, sizes, among(tensors + own), True)

    def run(self, frame: Frame, parts: Sequence[Any]) -> None:
        sizes = frame.sizes[: self._integers]
        for part in parts:
            if isinstance(part, list):
                super().run(frame, part)
            else:
                can_retry = part is parts[0] or not self.program.step[-1].is_past_retry
                self._run_segment(
                    part, frame, sizes, [frame.buffers[x] for x in part.buffers], can_retry
                )

    def _run_segment(
        self,
        segment: Segment,
        frame: Frame,
        sizes: list[int],
        buffers: list[Tensor],
        can_retry: bool,
    ) -> None:
        run = backends.loaded["cpu"].run_program
        try:
            if events.is_profiling():
                new_event = functools.partial(events.current.operation, sizes=frame.size)
                with Observer([self._behind[id(segment)]], new_event) as observer:
                    is_complete = run(segment.code, sizes, buffers, observer)
            else:
                is_complete = run(segment.code, sizes, buffers)
        except ValueError as error:  # a segment is checked before any of it runs
            if not can_retry:
                raise
            raise failure_from(error, "a kernel") from error
        if not is_complete:
            raise StepFailed(BAD_INDEX)

    def execute(self, frame: Frame, operation: Operation) -> None:
        """Run an operation in torch. Its views are kept, as they cost more than small operators."""
        key, known = id(operation), frame.operands.get(id(operation))
        if known is None:
            known = frame.bound(operation)
            if key in self._touched and frame.replaced.isdisjoint(self._touched[key]):
                frame.operands[key] = known
        arguments, targets = known
        results = definitions.function_of(operation.name)(lambda: targets[0], arguments)
        for target, result in zip(targets, results, strict=True):
            check_shape(result, target.shape)
            target.copy_(result)


def _allocate(frame: Frame, buffers: Sequence[tuple[int, int, torch.dtype]]) -> None:
    for buffer, place, dtype in buffers:
        frame.buffers[buffer] = torch.empty(frame.sizes[place], dtype=dtype, device=_CPU)


def _scalar(value: Any, dtype: str) -> Tensor:
    return torch.tensor(value, dtype=getattr(torch, dtype), device=_CPU)
