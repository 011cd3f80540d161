"""The loop that makes a search's tokens on a CPU: the step, the ranking and the moves of states."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnfast.core import events
from attnfast.decoding import nests
from attnfast.decoding.loops import Loop, Match
from attnfast.decoding.native_search import NativeSearch
from attnfast.decoding.state import with_memories_of
from attnfast.memory import Memory
from attnfast.program import ir, loop_plan
from attnfast.program.kernel_calls import FLOATS
from attnfast.program.loop_plan import LoopPlan
from attnfast.program.observer import Observer
from attnfast.program.passes.sentences import with_one_beam
from attnfast.runtime.interpreter import dtype_of
from attnfast.runtime.native import BAD_INDEX, NativeExecutable, is_supported
from attnfast.runtime.refusal import StepFailed, failure_from


class _Compiled(NamedTuple):
    plan: LoopPlan
    native: Any  # the same, in C++
    # The parts with an operation that torch must run, and what runs them in the loop's place.
    left_out: tuple[str, ...]
    executable: NativeExecutable | None
    has_one_beam: bool  # of the state that it never changes


def can_serve(match: Match) -> bool:
    results = match.capture.program.results
    are_known = all(x.device == "cpu" and x.dtype in loop_plan.DTYPES for x in results)
    return are_known and results[0].dtype in FLOATS and not match.has_empty_tensors


def _compiled(match: Match, module: Any, may_follow: bool) -> _Compiled:
    narrow = with_one_beam(match.capture.program)
    program = narrow or match.capture.program
    shorter, ranking = loop_plan.without_ranking(program)
    left_out: tuple[str, ...] = ("once", "step")
    if _has_kernels(shorter.step):
        left_out = () if _has_kernels(shorter.once) else ("once",)
    may_follow &= narrow is not None and "step" not in left_out
    plan = LoopPlan(program, may_follow, left_out=left_out)
    executable = NativeExecutable(shorter, kept=ir.views_in(ranking)) if left_out else None
    return _Compiled(plan, module.Plan(plan.native), left_out, executable, narrow is not None)


def _has_kernels(operations: ir.Operations) -> bool:
    are_known = all(x.dtype in loop_plan.DTYPES for x in ir.views_in(operations))
    return are_known and all(map(is_supported, operations))


class NativeLoop(Loop):
    search: NativeSearch

    def __init__(self, search: NativeSearch, match: Match) -> None:
        super().__init__(search, match)
        capture, backend = match.capture, search.backend
        # Only of a `Memory` is it known what `select` does.
        memories = {type(x) for x in nests.memories_in(self.structure)}
        may_follow = capture.serves_fewer_rows and memories <= {Memory}
        if (key := ("native", may_follow, backend.operations)) not in capture.derived:
            capture.derived[key] = _compiled(match, backend.module, may_follow)
        self._plan, native, left_out, executable, has_one_beam = capture.derived[key]
        # An alias keeps its memory, even if another thread gives a weight new data meanwhile.
        inputs = list(map(Tensor.detach, match.inputs))
        if has_one_beam and search.stepped[1] > 1:
            for at in capture.invariant:
                inputs[at] = inputs[at][:, :1].contiguous()
        buffers = capture.executable.constants | dict(enumerate(inputs))
        self._run_step = None
        if executable is not None:
            executable.run_once(frame := executable.frame(match.symbols, inputs))
            buffers |= {x.buffer: frame.buffers[x.buffer] for x in executable.hoisted}
            if "step" in left_out:
                buffers, self._run_step = frame.buffers, lambda: executable.run_step(frame)
        self._values = values = dict(zip(self.program.symbols, match.symbols, strict=True))
        arguments = *self._plan.arguments(values, buffers), match.keeps_its_state
        try:
            self._loop = backend.module.Loop(native, search.beams, *arguments)
        except ValueError as error:  # as for a weight whose storage has been freed
            raise failure_from(error, "a kernel") from error
        self._first_step, self._is_over = search.steps, False
        self._sentences = search.beams.sentences()

    def goes_on(self) -> bool:
        return not self._is_over and self.guards_hold()

    def advance(self, most: int) -> None:
        search, steps = self.search, min(most, self.steps_before_guards)
        if self._run_step is not None:
            self._run_step()
            steps = 1
        try:
            if events.is_profiling():
                sizes = self._plan.sizes_in(search.beams, self._values)
                new_event = functools.partial(events.current.operation, sizes=sizes)
                with Observer(self._plan.stages, new_event) as observer:
                    status = search.backend.run_loop(self._loop, steps, observer)
                events.current.note_memory(self._loop.own_bytes())
            else:
                status = search.backend.run_loop(self._loop, steps)
        except ValueError as error:  # calls are checked before any of a step's runs
            raise failure_from(error, "a kernel") from error
        finally:
            self._shape = search.catch_up()
        self._is_over = status != loop_plan.GOES_ON
        if status == loop_plan.MET_BAD_INDEX:
            raise StepFailed(BAD_INDEX)

    def close(self, is_last: bool) -> None:
        if self.search.steps == self._first_step:
            return
        if self.structure_of_outputs is not None or self.search.outputs.structure is not None:
            self._note_outputs()
        if not is_last:
            self._hand_back_the_state()

    def _note_outputs(self) -> None:
        rows, kinds = self._loop.rows(), self._match.outputs
        recorded = dict(zip(self._plan.recorded, self._loop.take_outputs(), strict=True))
        tensors = [
            _tensor_of(recorded.get(at), (rows, *shape[2:]), dtype)
            for at, (shape, dtype) in enumerate(kinds)
        ]
        self.search.outputs.note_rows(nests.filled(self.structure_of_outputs, tensors), rows)

    def _hand_back_the_state(self) -> None:
        search, shape, match = self.search, self._shape, self._match
        places = {sentence: at for at, sentence in enumerate(self._sentences)}
        rows = [places[sentence] for sentence in search.beams.sentences()]
        moved = {buffer: self._loop.state(at) for at, buffer in enumerate(self._plan.moved)}
        tensors = []
        for at, old in enumerate(match.inputs[1 : len(self.program.given)], 1):
            if at not in match.capture.invariant:
                size = *shape, *match.shapes[at][2:]
                tensors.append(_tensor_of(moved.get(at), size, dtype_of(self.program.results[at])))
            elif old.shape[:2] == shape:
                tensors.append(old)
            else:
                tensors.append(old[rows, :1].expand(*shape, *old.shape[2:]).contiguous())
        state = nests.filled(self.structure, tensors)
        search.state = state if len(rows) == len(places) else with_memories_of(state, rows)
        search.stepped, search.shared, search.given = shape, self.shared, tensors


def _tensor_of(data: np.ndarray | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if data is None or math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(data).view(dtype).view(shape)
