"""The capture of a method that the user's own loop calls. Its loop invariants are a guess."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.capture import checks, costs, dynamo
from attnfast.capture.base import Capture, Lowered
from attnfast.capture.dynamo import Local, Trace
from attnfast.capture.results import CallLowering
from attnfast.program.ir import Program
from attnfast.runtime import fx_graphs, gpu
from attnfast.runtime.calls import LoweredCall, ProgramRunner
from attnfast.runtime.fused_operators import OPERATORS
from attnfast.runtime.gpu.calls import GraphRunner
from attnfast.runtime.refusal import NothingToGain, Refusal, StepFailed, is_users, log
from attnfast.runtime.state import FUSED, ON_KERNELS, PASSED_OVER, CaptureState, Note, Scope, thread
from attnfast.training.hoisting import invariant_inputs, split_once
from attnfast.training.runner import TorchRunner


class CallCapture(Capture):
    frame = staticmethod(dynamo.call_frame)

    def __init__(self, trace: Trace, again: Sequence[Tensor]) -> None:
        # A call that has edited a tensor or drawn numbers cannot start again, to reach the handler.
        if handler := checks.handler_in(trace):
            raise Refusal("it catches exceptions", handler)
        trace.fix_bound_sizes()
        super().__init__(trace, again)
        graph, inputs = trace.graph, fx_graphs.placeholders(trace.graph)
        for node in list(graph.nodes):
            if (name := fx_graphs.name_of(node)) == "int8_as_floats":
                if node.users:
                    raise Refusal(
                        "it reads a quantized layer's weight, which it would rebuild at each call"
                    )
                graph.erase_node(node)  # it was read for its dtype or its device
            if self.trains and node.target in OPERATORS:
                raise Refusal(
                    "its attention is a layer of attnfast, which defers its own gradients"
                )
            if name in ("requires_grad_", "detach_", "set_", "retain_grad"):
                raise Refusal(f"it calls {name}")
        if costs.is_small(graph):
            raise NothingToGain("it is too small to gain")
        if self.gpu and self.trains:
            costs.check_keeps_a_gpu_busy(graph, "it records gradients")
        self._is_short, edited = costs.is_short(graph), fx_graphs.edited_storages(graph)
        self._symbols, self._read_symbols = fx_graphs.symbol_reader(graph)
        self._edited = [at for at, x in enumerate(inputs) if edited & fx_graphs.storages([x])]
        self._repeated = [at for at, x in enumerate(trace.arguments) if any(x is y for y in again)]
        self._can_retry = not (self._edited or trace.has_effects)
        self.can_run_twice = self._can_retry and not trace.edits_objects

    def lower(self, trace: Trace) -> Lowered | None:
        devices = {x.device.type for node in trace.graph.nodes for x in fx_graphs.tensors_of(node)}
        # A Program would cast the weights at every step, where autocast casts them once.
        is_native = (
            devices == {"cpu"}
            and backends.for_decoding("cpu")
            and not torch.is_autocast_enabled("cpu")
        )
        self._obstacle = "graphs need an NVIDIA GPU"
        if self.trains or not (gpu.has_graphs(self.gpu) if self.gpu else is_native):
            return None
        try:
            lowering = CallLowering(trace.graph)
        except Refusal as refusal:
            self._is_no_program(refusal)
            return None
        invariant, symbols = (
            invariant_inputs(trace.graph, self._repeated, False),
            lowering.program.symbols,
        )
        sizes = dict(
            zip(symbols, trace.reader(map(trace.source_of_size, symbols))(trace.local), strict=True)
        )
        self._sizes, self._finish = sizes, lowering.finish
        return Lowered(
            lowering.program,
            {at for at, x in enumerate(lowering.inputs) if x not in invariant},
            sizes,
        )

    def finish(self, trace: Trace, program: Program | None) -> None:
        runner: Any = None
        if program is not None:
            try:
                runner, gains = self._runner_of(
                    trace, vars(self).pop("_finish")(program, self._symbols)
                )
            except NothingToGain:
                raise
            except Refusal as refusal:
                self._is_no_program(refusal)
        if runner is None:
            if self.gpu and not self.trains:
                costs.check_keeps_a_gpu_busy(trace.graph, self._obstacle)
            once = split_once(trace.graph, self._symbols, self._repeated, self.trains)
            runner = TorchRunner(trace.graph, once, self.trains, self._can_retry)
            gains = runner.gains
        if not (gains or any(note.kind == FUSED for note in self.notes)):
            misses = [note.what for note in self.notes if note.kind == PASSED_OVER]
            raise NothingToGain(misses[0] if misses else "nothing in it would gain")
        if not any("stride" in x.co_names and is_users(x.co_filename) for x in trace.codes):
            trace.free_unused_strides()
        self.runner, self._frame = runner, trace.frame_around(_run_graph)

    def _is_no_program(self, refusal: Refusal) -> None:
        log.info("a call runs in torch, and not as a Program: %s", refusal)
        self._obstacle = str(refusal)

    def _runner_of(
        self, trace: Trace, call: LoweredCall
    ) -> tuple[ProgramRunner | GraphRunner, bool]:
        """With whether it gains."""
        log.debug("its program:\n%r", call.program)
        if self.gpu is None:
            notes, gains = costs.on_kernels(call.program, self._sizes)
            self.notes += notes
            return ProgramRunner(call), gains or bool(call.program.once)
        inputs = filter(fx_graphs.is_tensor, fx_graphs.placeholders(trace.graph))
        runner = GraphRunner(
            call, [at for at, x in enumerate(inputs) if fx_graphs.is_weight(x)], self.gpu
        )
        if self._is_short:
            costs.check_short_graph_pays(trace.graph, call.program)
        self.notes.append(Note(ON_KERNELS, "", "one graph"))
        return runner, True

    def call(self, state: CaptureState, local: Local) -> Any:
        """After a `StepFailed`, the call can still run as written."""
        thread.running = self, state
        try:
            return self._frame(*local.values())
        finally:
            thread.running = None

    def run_both(self, local: Local) -> tuple[object, object]:
        written = local["function"](local["module"], *local["args"], **local["kwargs"])
        return self.call(CaptureState(Scope(), self), local), written


def _run_graph(*arguments: Any) -> Sequence[Any]:
    """Dynamo's rewrite of the frame calls this in the place of its fx graph."""
    capture, state = thread.running
    if capture._edited and _overlap(arguments, capture._edited):
        raise StepFailed("it edits a tensor whose memory another of its tensors shares")
    state.notes = capture.notes.copy()
    return capture.runner.run(state, arguments, capture._read_symbols(arguments))


def _overlap(arguments: Sequence[Any], edited: list[int]) -> bool:
    storages = {at: x.untyped_storage() for at, x in enumerate(arguments) if isinstance(x, Tensor)}
    spans = {at: (x.data_ptr(), x.data_ptr() + x.nbytes()) for at, x in storages.items()}
    pairs = [(spans[own], span) for own in edited for at, span in spans.items() if at != own]
    return any(a[0] < b[1] and b[0] < a[1] for a, b in pairs)
