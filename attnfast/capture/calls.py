"""The capture of a method that the user's own loop calls. Its loop invariants are a guess."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from attnfast import backends
from attnfast.capture import checks, costs, dynamo
from attnfast.capture.base import Capture, Lowered
from attnfast.capture.dynamo import Local, Trace
from attnfast.capture.results import lower_call, with_results_in_place
from attnfast.program.ir import Program
from attnfast.runtime import fx_graphs
from attnfast.runtime.calls import CallRunner, NativeRunner
from attnfast.runtime.fused_operators import OPERATORS
from attnfast.runtime.gpu import has_graphs
from attnfast.runtime.gpu.calls import GraphRunner
from attnfast.runtime.refusal import NothingToGain, Refusal, StepFailed, is_users, log, place_of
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
        _check_operators(graph, self.trains)
        if costs.is_small(graph):
            raise NothingToGain("it is too small to gain")
        if self.gpu and self.trains:
            costs.check_keeps_a_gpu_busy(graph, "it records gradients")
        self.small_steps = costs.small_steps_in(graph, self.trains)
        self._is_short, edited = costs.is_short(graph), fx_graphs.edited_storages(graph)
        self._symbols, self._read_symbols = fx_graphs.symbol_reader(graph)
        self._edited = [at for at, x in enumerate(inputs) if edited & fx_graphs.storages([x])]
        self._repeated = [at for at, x in enumerate(trace.arguments) if any(x is y for y in again)]
        self._can_retry = not (self._edited or trace.has_effects)
        self.can_run_twice = self._can_retry and not trace.edits_objects

    def lower(self, trace: Trace) -> Lowered:
        # A Program would cast the weights at every step, where autocast casts them once.
        is_native = self.devices == {"cpu"} and not torch.is_autocast_enabled("cpu")
        if self.trains:
            raise Refusal("it records gradients")
        if not (has_graphs(self.gpu) if self.gpu else is_native and backends.for_decoding("cpu")):
            raise Refusal("graphs need an NVIDIA GPU" if self.gpu else "no kernels serve it")
        self._call = lower_call(trace.graph, self._symbols)
        program, inputs = self._call.program, fx_graphs.tensor_inputs(trace.graph)
        values = trace.reader(map(trace.source_of_size, program.symbols))(trace.local)
        self._sizes = dict(zip(program.symbols, values, strict=True))
        kept = invariant_inputs(trace.graph, self._repeated, trains=False)
        return Lowered(program, {at for at, x in enumerate(inputs) if x not in kept}, self._sizes)

    def take_program(self, trace: Trace, program: Program) -> None:
        call = with_results_in_place(self._call._replace(program=program))
        log.debug("its program:\n%r", call.program)
        if self.gpu is None:
            native, sizes = NativeRunner(call), [self._sizes[x] for x in call.program.symbols]
            if native.executable.has_empty_tensors(native.executable.frame(sizes)):
                raise Refusal("one of its tensors is empty")
            notes, gains = costs.on_kernels(call.program, self._sizes)
            self.notes += notes
            return self._take(trace, native, gains or bool(call.program.once))
        inputs = enumerate(fx_graphs.tensor_inputs(trace.graph))
        runner = GraphRunner(call, [at for at, x in inputs if fx_graphs.is_weight(x)], self.gpu)
        if self._is_short:
            costs.check_short_graph_pays(trace.graph, call.program)
        self.notes.append(Note(ON_KERNELS, "", "one graph"))
        self._take(trace, runner, gains=True)

    def take_graph(self, trace: Trace, why_no_program: Refusal) -> None:
        if isinstance(why_no_program, NothingToGain):
            raise why_no_program
        log.info("a call runs in torch, and not as a Program: %s", why_no_program)
        if self.gpu and not self.trains:
            costs.check_keeps_a_gpu_busy(trace.graph, str(why_no_program))
        once = split_once(trace.graph, self._symbols, self._repeated, self.trains)
        runner = TorchRunner(trace.graph, once, self.trains, self._can_retry)
        self._take(trace, runner, runner.gains)

    def _take(self, trace: Trace, runner: CallRunner | TorchRunner, gains: bool) -> None:
        if not (gains or any(note.kind == FUSED for note in self.notes)):
            misses = [note.what for note in self.notes if note.kind == PASSED_OVER]
            raise NothingToGain(misses[0] if misses else "nothing in it would gain")
        if not any("stride" in x.co_names and is_users(x.co_filename) for x in trace.codes):
            trace.free_unused_strides()
        self.runner, self._frame = runner, trace.frame_around(_run_graph)

    def call(self, state: CaptureState, local: Local) -> object:
        """Serve one call. After a `StepFailed`, the call can still run as written."""
        thread.running = self, state
        try:
            return self._frame(*local.values())
        finally:
            thread.running = None

    def run_both(self, local: Local) -> tuple[object, object]:
        written = local["function"](local["module"], *local["args"], **local["kwargs"])
        return self.call(CaptureState(Scope(), self), local), written


def _check_operators(graph: fx.Graph, trains: bool) -> None:
    for node in list(graph.nodes):
        if (name := fx_graphs.name_of(node)) == "int8_as_floats":
            if node.users:
                raise Refusal("it reads a quantized layer's weight, which each call would rebuild")
            graph.erase_node(node)  # it was read for its dtype or its device
        if trains and node.target in OPERATORS:
            raise Refusal("its attention is a layer of attnfast, which defers its own gradients")
        if name == "item":  # Dynamo allows it on an input, and then guards on the value
            raise Refusal("it reads a tensor's value into Python", place_of(node))
        if name in ("requires_grad_", "detach_", "set_", "retain_grad"):
            raise Refusal(f"it calls {name}")


def _run_graph(*arguments: Any) -> Sequence[Any]:
    """Dynamo's rewrite of the frame calls this in the place of its fx graph."""
    capture, state = thread.running
    if capture._edited and _overlap(arguments, capture._edited):
        raise StepFailed("it edits a tensor whose memory another of its tensors shares")
    state.notes = capture.notes.copy()
    return capture.runner.run(state, arguments, capture._read_symbols(arguments))


def _overlap(arguments: Sequence[object], edited: list[int]) -> bool:
    storages = {at: x.untyped_storage() for at, x in enumerate(arguments) if isinstance(x, Tensor)}
    spans = {at: (x.data_ptr(), x.data_ptr() + x.nbytes()) for at, x in storages.items()}
    pairs = [(spans[own], span) for own in edited for at, span in spans.items() if at != own]
    return any(a[0] < b[1] and b[0] < a[1] for a, b in pairs)
