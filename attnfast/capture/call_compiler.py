"""From one call of a method to what serves such calls, and to the guards that tell which are."""

import dis
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

from attnfast import backends, heuristics
from attnfast.capture import costs, dynamo
from attnfast.capture.attention.call import OPERATORS, drop_needless_copies, fuse_call
from attnfast.capture.attention.replay import example, name_of, tensors_of
from attnfast.capture.guards import Guards
from attnfast.capture.lowering import check_is_plain
from attnfast.runtime import fx_graphs
from attnfast.runtime.calls import ProgramRunner
from attnfast.runtime.gpu.calls import GraphRunner
from attnfast.runtime.once_cache import cached_results
from attnfast.runtime.refusal import NothingToGain, Refusal, StepFailed, is_users, log
from attnfast.runtime.state import FUSED, ON_KERNELS, PASSED_OVER, CaptureState, Note
from attnfast.training.hoisting import Once, invariant_inputs, split_once
from attnfast.training.runner import TorchRunner


@dataclass(eq=False)
class CallCapture:
    """It holds none of the user's tensors or modules: each call's are read afresh."""

    guards: Guards
    replay: dynamo.RewrittenFrame
    setting: tuple[Any, ...]
    read_symbols: Callable[[Sequence[Any]], tuple[int, ...]]
    once: Once | None
    runner: ProgramRunner | GraphRunner | TorchRunner
    trains: bool
    edited: list[int]  # the arguments of the graph that it edits in place
    notes: list[Note]
    may_draw: bool  # from the CPU's generator; on a GPU, nothing fails after the draws

    def serves(self, local: dict[str, Any]) -> bool:
        return self.setting == _setting() and self.guards.hold(local)

    def run(self, state: CaptureState, *arguments: Any) -> Sequence[Any]:
        """In the graph's place. After a `StepFailed`, the call can still run as written."""
        if self.edited and _overlap(arguments, self.edited):
            raise StepFailed("it edits a tensor whose memory another of its tensors shares")
        state.notes, symbols = self.notes.copy(), self.read_symbols(arguments)
        generator_state = torch.get_rng_state() if self.may_draw else None
        try:
            if self.once is not None:
                arguments += tuple(
                    cached_results(self.once, state, arguments, symbols, self.trains).results
                )
            return self.runner.run(state, arguments, symbols)
        except (IndexError, RuntimeError, StepFailed, ValueError) as error:
            is_refused = isinstance(error, StepFailed)
            if self.edited and isinstance(self.runner, TorchRunner) and not is_refused:
                raise
            if generator_state is not None:
                torch.set_rng_state(generator_state)  # as written, it draws the same numbers
            if is_refused:
                raise
            raise StepFailed(f"it raised {error!r:.200}") from error


def _setting() -> tuple[Any, ...]:
    """What a capture depends on, and Dynamo does not know of."""
    return backends.forced.name, torch.is_inference_mode_enabled()


def _overlap(arguments: Sequence[Any], edited: list[int]) -> bool:
    storages = {at: x.untyped_storage() for at, x in enumerate(arguments) if isinstance(x, Tensor)}
    spans = {at: (x.data_ptr(), x.data_ptr() + x.nbytes()) for at, x in storages.items()}
    return any(
        at != own and start < spans[own][1] and spans[own][0] < end
        for own in edited
        for at, (start, end) in spans.items()
    )


def compile_call(local: dict[str, Any], again: Sequence[Tensor]) -> CallCapture:
    """local has the arguments of `dynamo.call_frame`. Raises a `Refusal` that says why not.

    again has those of its tensors whose contents the last call had too.
    """
    with dynamo.tracing(dynamo.call_frame, local) as trace:
        graph, inputs = trace.graph, fx_graphs.placeholders(trace.graph)
        for node in inputs:
            node.meta["source"] = trace.source_of(node)
        _check_catches_nothing(trace.codes)
        trace.fix_bound_sizes()
        trains = _settle_modes(graph)
        for node in [x for x in graph.nodes if name_of(x) == "int8_as_floats" and not x.users]:
            graph.erase_node(node)  # it was read for its dtype or its device
        _check(graph, trace.arguments, trains)
        if costs.is_small(graph):
            raise NothingToGain("it is too small to gain")
        device = _gpu_of(graph)
        if device and trains:
            costs.check_keeps_a_gpu_busy(graph, "it records gradients")
        symbols, read_symbols = fx_graphs.symbol_reader(graph)
        edited = fx_graphs.edited_storages(graph)

        is_short = costs.is_short(graph)
        notes = fuse_call(graph, trains)
        pairs = zip(inputs, trace.arguments, strict=True)
        repeated = [node for node, x in pairs if any(x is y for y in again)]
        reachable = edited | fx_graphs.storages([*inputs, *fx_graphs.results(graph)])
        drop_needless_copies(graph, reachable if trains else edited)
        once, runner = None, None
        if device and not trains:
            runner = _graph_runner(graph, symbols, repeated, device, is_short)
            notes += [Note(ON_KERNELS, "", "one graph")] if runner else []
        if runner is None:
            once = split_once(graph, symbols, repeated, trains)
            runner = _runner_with(once, graph, symbols, trains, notes)
        places = [
            at for at, x in enumerate(inputs) if not edited.isdisjoint(fx_graphs.storages([x]))
        ]
        if not any("stride" in x.co_names and is_users(x.co_filename) for x in trace.codes):
            trace.free_unused_strides()
        common = Guards(trace, local), trace.replay, _setting(), read_symbols
        may_draw = runner.program.may_draw if isinstance(runner, ProgramRunner) else not device
        return CallCapture(*common, once, runner, trains, places, notes, may_draw)


def _runner_with(
    once: Once | None, graph: fx.Graph, symbols: Sequence[Any], trains: bool, notes: list[Note]
) -> Any:
    gains = once is not None or any(note.kind == FUSED for note in notes)
    on_kernels = [] if trains else costs.products_of_few_rows(graph)
    runner: Any = _program_runner(graph, symbols) if not trains and (gains or on_kernels) else None
    if runner is None:
        runner = TorchRunner(graph, trains)
        gains |= runner.gains
    else:
        notes += [Note(ON_KERNELS, submodule, what) for submodule, what, _ in on_kernels]
        is_large = sum(size for _, _, size in on_kernels) >= heuristics.SMALLEST_WORK // 2
        gains |= is_large or len(on_kernels) > 2 or "cell" in [x[1] for x in on_kernels]
    if not gains:
        misses = [note.what for note in notes if note.kind == PASSED_OVER]
        raise NothingToGain(misses[0] if misses else "nothing in it would gain")
    return runner


def _graph_runner(
    graph: fx.Graph, symbols: Sequence[Any], repeated: list[fx.Node], device: Any, is_short: bool
) -> Any:
    try:
        runner = GraphRunner(graph, symbols, invariant_inputs(graph, repeated, False), device)
    except Refusal as refusal:
        costs.check_keeps_a_gpu_busy(graph, str(refusal))
        return None
    if is_short:
        costs.check_short_graph_pays(graph, runner.call.program)
    return runner


def _gpu_of(graph: fx.Graph) -> torch.device | None:
    return next((x.device for y in graph.nodes for x in tensors_of(y) if x.is_cuda), None)


def _settle_modes(graph: fx.Graph) -> bool:
    """Whether it records gradients. A node that changes a mode learns if it enters or leaves it."""
    outside = records = torch.is_grad_enabled()
    trains = False
    for node in list(graph.nodes):
        if node.target is dynamo.SET_GRAD_MODE:
            if node.args[0] == records:
                graph.erase_node(node)
            records = node.args[0]
            node.meta["nesting"] = 1 if records != outside else -1
        elif node.target in dynamo.AUTOCAST:
            node.meta["nesting"] = 1 if node.target is dynamo.AUTOCAST[0] else -1
        elif records and node.op != "placeholder":
            trains |= any(x.requires_grad for x in tensors_of(node))
    if records != outside or (trains and not outside):
        raise Refusal("it switches gradients on, or leaves them off")
    if not trains and not outside:
        dynamo.erase_calls(graph, [dynamo.SET_GRAD_MODE])
    return trains


def _check(graph: fx.Graph, arguments: Sequence[Any], trains: bool) -> None:
    for node, x in zip(fx_graphs.placeholders(graph), arguments, strict=True):
        is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        if not (isinstance(example(node), torch.SymInt) or (is_plain and not x.is_meta)):
            raise Refusal(f"it hands torch a {type(x).__name__} that is no plain, dense tensor")
    for node in graph.nodes:
        if node.op not in ("placeholder", "output") and "nesting" not in node.meta:
            check_is_plain(node)
        if trains and node.target in OPERATORS:
            raise Refusal("its attention is a layer of attnfast, which defers its own gradients")
        if name_of(node) == "int8_as_floats":
            raise Refusal(
                "it reads a quantized layer's weight, which it would rebuild at each call"
            )
        if name_of(node) in ("requires_grad_", "detach_", "set_", "retain_grad"):
            raise Refusal(f"it calls {name_of(node)}")


def _check_catches_nothing(codes: Sequence[CodeType]) -> None:
    """A graph has no handlers, and a call that has edited or drawn numbers cannot start again."""
    for code in {x for x in codes if is_users(x.co_filename)}:
        names = [x.opname for x in dis.get_instructions(code)]
        if "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names):
            raise Refusal("it catches exceptions", f"{code.co_filename}:{code.co_firstlineno}")


def _program_runner(graph: fx.Graph, symbols: Sequence[Any]) -> ProgramRunner | None:
    backend = backends.for_decoding("cpu")
    devices = {x.device.type for node in graph.nodes for x in tensors_of(node)}
    # A Program would cast the weights at every step, where autocast casts them once.
    if backend is None or devices != {"cpu"} or torch.is_autocast_enabled("cpu"):
        return None
    try:
        return ProgramRunner(graph, symbols, backend)
    except Refusal as refusal:
        log.info("a call runs in torch, and not as a Program: %s", refusal)
        return None
