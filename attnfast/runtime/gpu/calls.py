"""Runs one call of a method as a CUDA graph: its tensors are copied in, and its results out.

Nothing waits for the device. So `once` runs at every call, except for its large products. Those are
skipped while a flag on the device says that their inputs have kept their bytes.
"""

import math
import threading
from collections.abc import Collection, Hashable

import torch
from torch import Tensor

from attnfast import backends, heuristics
from attnfast.core import events, kernels
from attnfast.program.ir import Operation, read_by, views_in, written_by
from attnfast.program.passes.simplify import needed_by
from attnfast.runtime import definitions
from attnfast.runtime.calls import CallRunner, Computed, LoweredCall
from attnfast.runtime.gpu import buckets
from attnfast.runtime.gpu.buckets import memory_of
from attnfast.runtime.gpu.stages import GraphExecutable, check_can_be_recorded
from attnfast.runtime.interpreter import Frame
from attnfast.runtime.refusal import Refusal, StepFailed, log
from attnfast.runtime.state import CaptureState, Symbols, hoisted


class GraphRunner(CallRunner):
    def __init__(self, call: LoweredCall, weights: Collection[int], device: torch.device) -> None:
        """Raise a `Refusal` if there can be no graph. It reads the weights where they lie."""
        super().__init__(call)
        self._slow_call_cost = 0
        self.executable = GraphExecutable(call.program, device, backends.triton_for(device))
        operations = self.executable.program.operations
        check_can_be_recorded(call.program.once, device)
        used = sorted({x.buffer for x in views_in(operations)} & {*range(len(call.places))})
        self.weights = [at for at in used if at in weights]
        self.copied = [at for at in used if at not in weights]
        edits = [x for x in operations if not x.writes.isdisjoint(self.copied)]
        if not all(definitions.writes_every_element(x.name) for x in edits):
            raise Refusal("it edits scattered elements of an input")
        self.copied_back = [x.results[0] for x in edits]

    def compute(self, state: CaptureState, inputs: list[Tensor], symbols: Symbols) -> Computed:
        addresses = [inputs[at].data_ptr() for at in self.weights]
        setting = buckets.setting_of(self.executable.device)
        key = self, threading.get_ident(), setting, symbols, *addresses
        if state.prepared is None or state.prepared[0] != key:
            state.prepared = None  # which may free a large bucket
            state.prepared = key, self._bucket_for(key, inputs, symbols)
        bucket = state.prepared[1]
        if (graph := bucket.step.graph) is None:
            try:
                self._run_without_a_graph(bucket, inputs)
            finally:
                buckets.trim()
        else:
            self._slow_call_cost -= self._slow_call_cost > 0
            bucket.load(inputs)
            graph.replay(lambda: bucket.run({at: inputs[at].detach() for at in self.weights}))
        for at, part in bucket.edited_parts:
            offset = inputs[at].storage_offset() + part.storage_offset()
            inputs[at].as_strided(part.shape, part.stride(), offset).copy_(part)
        state.notes += bucket.notes
        return list(map(Tensor.clone, bucket.results)), bucket.returned

    def _bucket_for(self, key: Hashable, inputs: list[Tensor], symbols: Symbols) -> buckets.Bucket:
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
        weights = {at: inputs[at].detach() for at in self.weights}
        bucket.load(inputs)
        bucket.run(weights)
        if bucket.has_run:  # many shapes come only once
            try:
                bucket.step.record(lambda: bucket.run(weights))
            except Refusal as refusal:
                log.info("a call is no CUDA graph: %s", refusal)
        bucket.has_run = True


class _CallBucket(buckets.Bucket):
    def __init__(self, runner: GraphRunner, inputs: list[Tensor], symbols: Symbols) -> None:
        executable, program, self.has_run = runner.executable, runner.executable.program, False
        own, layouts, self.returned, frame = runner.call.checked_sizes(executable, symbols)
        used = [x for x in views_in(program.operations) if x.buffer in runner.copied]
        copied = sum([memory_of(inputs[at]).numel() for at in runner.copied])
        elements = sum([math.prod(frame.shape(x)) for x in used])
        if copied > 4 * elements + heuristics.MOST_UNUSED_COPIED:
            raise StepFailed("it uses a small part of a large tensor, which a graph would copy")
        skipped = [x for x in program.once if _is_worth_skipping(executable, frame, x)]
        kept = [*program.results, *written_by(skipped).values()]
        super().__init__(executable, own, {at: inputs[at] for at in runner.copied}, kept)
        self.step.scratch_bytes += self.once.scratch_bytes
        pairs = zip(program.results, layouts, strict=True)
        self.results = [self.buffers[view.buffer].as_strided(*layout) for view, layout in pairs]
        self.edited_parts = [(x.buffer, self.frame().tensor(x)) for x in runner.copied_back]

        self._skipped, self._stale = set(map(id, skipped)), self.new([1], torch.int32).fill_(1)
        self.notes = hoisted([x.module for x in skipped])
        needed_by(sources := read_by(skipped), program.once)
        self._loaded = [(at, self.buffers[at], at in sources) for at in runner.copied]
        self._copies = {at: self.new_for(inputs[at]) for at in runner.weights if at in sources}

    def load(self, inputs: list[Tensor]) -> None:
        for at, buffer, is_compared in self._loaded:
            (self._refresh if is_compared else Tensor.copy_)(buffer, memory_of(inputs[at]))
        self.draw()

    def run(self, weights: dict[int, Tensor]) -> None:
        executable, frame = self.executable, self.frame(weights)
        for at, copy in self._copies.items():
            self._refresh(copy, memory_of(weights[at]))
        for operation in executable.program.once:
            if id(operation) not in self._skipped:
                executable.run(frame, [operation])
            elif events.is_profiling():
                with events.current.operation(operation, frame.size):
                    executable.launch(frame, operation, stale=self._stale)
            else:
                executable.launch(frame, operation, stale=self._stale)
        if self._skipped:
            self._stale.zero_()
        executable.run_step(frame)

    def _refresh(self, copy: Tensor, source: Tensor) -> None:
        operands = {"source": source, "copy": copy, "stale": self._stale}
        kernels.launch("refresh", operands, backend=self.executable.backend)


def _is_worth_skipping(executable: GraphExecutable, frame: Frame, operation: Operation) -> bool:
    if operation.name != "linear" or not (rows := executable.rows_to_launch(frame, operation)):
        return False
    weight = operation.arguments["layers"][0]["weight"]
    return rows * math.prod(frame.shape(weight)) >= heuristics.SMALLEST_SKIPPED
