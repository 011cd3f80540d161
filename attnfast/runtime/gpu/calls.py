"""Runs a call as a CUDA graph: its tensors are copied in, and its results are copied out.

Nothing waits for the device. So `once` runs at every call, except for its large products. Those are
skipped while a flag on the device says that their inputs have kept their bytes.
"""

import threading
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from attnfast import backends, heuristics
from attnfast.capture.lowered import LoweredCall
from attnfast.core import kernels
from attnfast.program.ir import Operation
from attnfast.program.passes.simplify import needed_by
from attnfast.runtime import fx_graphs, gpu
from attnfast.runtime.gpu import buckets
from attnfast.runtime.gpu.stages import Draws, obstacle_in, staged
from attnfast.runtime.interpreter import Frame, span_of
from attnfast.runtime.refusal import Refusal, StepFailed, log
from attnfast.runtime.state import HOISTED, CaptureState, Note
from attnfast.runtime.triton import KernelInterpreter
from attnfast.training.hoisting import is_weight

_SKIPPED = Note(HOISTED, "", "projection of the keys")


class GraphRunner:
    def __init__(
        self, graph: fx.Graph, symbols: Sequence[Any], invariant: Collection[fx.Node], device: Any
    ) -> None:
        """invariant has the inputs that are likely to come again. It may raise a `Refusal`."""
        if not gpu.has_graphs(device):
            raise Refusal("graphs need an NVIDIA GPU")
        inputs = list(filter(fx_graphs.is_tensor, fx_graphs.placeholders(graph)))
        self.call = LoweredCall(graph, symbols, {x for x in inputs if x not in invariant})
        stages = staged(self.call.program, device)
        self.device, program = device, stages.program
        if reason := obstacle_in(program.once, device):
            raise Refusal(reason)
        self.interpreter = KernelInterpreter(stages, backends.triton_for(device))
        read = set[int]().union(*[x.reads for x in (*program.once, *program.step)])
        self.weights = [at for at, x in enumerate(inputs) if at in read and is_weight(x)]
        self.copied = [at for at, x in enumerate(inputs) if at in read and not is_weight(x)]
        self._slow_call_cost = 0

    def run(
        self, state: CaptureState, arguments: Sequence[Any], symbols: Sequence[int]
    ) -> list[Tensor]:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.run(state, arguments, symbols)
        bases = [arguments[at] for at in self.call.places]
        addresses = [bases[at].data_ptr() for at in self.weights]
        key = self, threading.get_ident(), buckets.setting_of(self.device), symbols, addresses
        if state.runner is None or state.runner[0] != key:
            state.runner = None  # which may free a large one
            state.runner = key, self._bucket_for((*key[:-1], *addresses), bases, symbols)
        bucket = state.runner[1]
        if (graph := bucket.step.graph) is None:
            try:
                self._run_without_a_graph(bucket, bases)
            finally:
                buckets.trim()
        else:
            self._slow_call_cost -= self._slow_call_cost > 0
            bucket.load(bases)
            graph.replay()
        state.notes += bucket.notes
        return self.call.finish([*bases, *map(Tensor.clone, bucket.results)], bucket.layouts)

    def _bucket_for(self, key: Any, inputs: list[Tensor], symbols: Sequence[int]) -> Any:
        if (bucket := buckets.find(key)) is None:
            self._check_may_be_slow()
            try:
                bucket = buckets.made(lambda: _CallBucket(self, inputs, symbols))
            except Refusal as refusal:
                raise StepFailed(str(refusal)) from None
            bucket.keep(key, [inputs[at] for at in self.weights])
        return bucket

    def _check_may_be_slow(self) -> None:
        if self._slow_call_cost >= heuristics.FIRST_SLOW_CALLS * heuristics.CALLS_FOR_A_SLOW_ONE:
            self._slow_call_cost -= 1
            raise StepFailed("its shapes or its weights seldom repeat, so a graph would not pay")

    def _run_without_a_graph(self, bucket: "_CallBucket", inputs: list[Tensor]) -> None:
        if bucket.step.is_out_of_attempts:
            raise StepFailed(bucket.step.failure)
        self._check_may_be_slow()
        self._slow_call_cost += heuristics.CALLS_FOR_A_SLOW_ONE
        bucket.load(inputs)
        bucket.run(self, inputs)
        if bucket.has_run:  # many shapes come only once
            try:
                bucket.step.record(lambda: bucket.run(self, inputs))
            except Refusal as refusal:
                log.info("a call is no CUDA graph: %s", refusal)
        bucket.has_run = True


class _CallBucket(buckets.Bucket):
    def __init__(self, runner: GraphRunner, inputs: list[Tensor], symbols: Sequence[int]) -> None:
        super().__init__(runner.device)
        interpreter, self.has_run = runner.interpreter, False
        program, self._backend = interpreter.program, interpreter.backend
        self._symbols, results, self.layouts = runner.call.sizes(*symbols)
        frame = interpreter.frame((), self._symbols)
        if 0 in frame.sizes:
            raise StepFailed("one of its tensors is empty")
        self.step.scratch_bytes = frame.bytes_written_by((*program.once, *program.step))
        self._buffers = {at: self.new_for(inputs[at]) for at in runner.copied}
        self._draws = Draws(interpreter.draws, frame, self)
        self._buffers |= self._draws.buffers
        self.results = [
            self.new([frame.extent(view)], view.dtype).as_strided(*layout)
            for view, layout in zip(program.results, results, strict=True)
        ]

        # By the operation's id: the results of a product that may be skipped.
        self._kept: dict[int, list[Tensor]] = {}
        sources: set[int] = set()
        for operation in program.once:
            if _is_worth_skipping(interpreter, frame, operation):
                shapes = [(frame.layout(x)[0], x.dtype) for x in operation.results]
                self._kept[id(operation)] = [self.new(*x) for x in shapes]
                sources |= operation.reads
        needed_by(sources, program.once)
        self.notes = [_SKIPPED] * len(self._kept)
        self._stale = self.new([1], torch.int32).fill_(1)
        self._compared = [(at, self._buffers[at]) for at in runner.copied if at in sources]
        self._plain = [(at, self._buffers[at]) for at in runner.copied if at not in sources]
        self._copies = {at: self.new_for(inputs[at]) for at in runner.weights if at in sources}

    def load(self, inputs: list[Tensor]) -> None:
        for at, buffer in self._plain:
            buffer.copy_(buckets.memory_of(inputs[at]))
        for at, buffer in self._compared:
            self._refresh(buffer, inputs[at])
        self._draws.run()

    def run(self, runner: GraphRunner, inputs: list[Tensor]) -> None:
        interpreter, program = runner.interpreter, runner.interpreter.program
        frame = interpreter.frame((), self._symbols)
        frame.buffers |= {at: inputs[at].detach() for at in runner.weights} | self._buffers
        for at, copy in self._copies.items():
            self._refresh(copy, inputs[at])
        for operation in program.once:
            if (kept := self._kept.get(id(operation))) is None:
                interpreter.run(frame, [operation])
            else:
                interpreter.launch(frame, operation, kept, {"stale": self._stale})
        if self._kept:
            self._stale.zero_()
        interpreter.run(frame, program.step)
        for fixed, view in zip(self.results, program.results, strict=True):
            span_of(fixed).copy_(span_of(frame.tensor(view)))

    def _refresh(self, copy: Tensor, tensor: Tensor) -> None:
        assert self._backend is not None
        operands = {"source": buckets.memory_of(tensor), "copy": copy, "stale": self._stale}
        kernels.launch("refresh", operands, backend=self._backend)


def _is_worth_skipping(interpreter: KernelInterpreter, frame: Frame, operation: Operation) -> bool:
    if operation.name != "linear" or not interpreter.has_kernels(frame, operation):
        return False
    outputs, inputs = frame.layout(operation.arguments["layers"][0]["weight"])[0]
    return interpreter.rows(frame, operation) * outputs * inputs >= heuristics.SMALLEST_SKIPPED
