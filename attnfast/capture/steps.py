"""The capture of a step that `generate` repeats. Its state and its loop invariants are known."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from attnfast.capture import checks, dynamo, sizes
from attnfast.capture.attention.replay import reads_no_elements
from attnfast.capture.base import Capture, Lowered
from attnfast.capture.dynamo import STEP_RESULTS, Local, Trace
from attnfast.capture.lowering import recorded
from attnfast.core.compiler_internals import with_fakes_like
from attnfast.program.ir import Program
from attnfast.program.passes.buffers import edit_in_place, share_buffers
from attnfast.program.passes.sentences import name_of
from attnfast.runtime import fx_graphs
from attnfast.runtime.interpreter import Executable
from attnfast.runtime.refusal import Refusal, log
from attnfast.runtime.state import thread

_OF_SENTENCES = "L['given']", "L['context'][0]"  # the sources of the state and of its memories


class StepCapture(Capture):
    frame = staticmethod(dynamo.step_frame)
    serves_one = False  # sentence or beam, though it was traced with more. That takes a check
    _holds_for_fewer = False

    def __init__(self, trace: Trace, again: Sequence[Tensor]) -> None:
        # No gradient is recorded in a search, so these calls mean nothing there.
        dynamo.erase_calls(trace.graph, [dynamo.SET_GRAD_MODE, *dynamo.INFERENCE_MODE])
        super().__init__(trace, again)
        self.description, thread.description = thread.description, None  # of the step's outputs
        self.derived: dict[object, Any] = {}  # what loops make of the Program, by their own keys
        if trace.local["given"][0].shape[1] > 1:
            _share_beams(trace, self.lower(trace).program.invariant)

    def lower(self, trace: Trace) -> Lowered:
        given = len(trace.local["given"])
        with recorded(trace.graph, _inputs(trace), given) as (recorder, results):
            views = list(map(recorder.view, results))
            for at, view in enumerate(views):
                # The next step's state is gathered from these, into the buffers of this step's.
                is_in_the_way = view.buffer < len(recorder.inputs) or not view.is_contiguous
                if is_in_the_way and (not 0 < at < given or view != recorder.inputs[at]):
                    views[at] = recorder.copy(view, view.laid_out(view.shape))
        program = recorder.program(views)._replace(output_count=max(len(views) - given, 0))
        self._edited = recorder.edited_inputs().keys()
        return Lowered(program, set(range(given)) - program.invariant)

    def take_program(self, trace: Trace, program: Program) -> None:
        self.draws = any(operation.draws for operation in program.step)
        # The user's handler runs only if a failed step can start again, as written.
        if (handler := checks.handler_in(trace)) and self.draws:
            raise Refusal("it draws random numbers and catches exceptions", handler)
        homes = {} if handler or self.gpu else {at: at for at in self._edited if at}
        self.program: Program = share_buffers(edit_in_place(program, homes))
        log.debug("its program:\n%r", self.program)
        self.invariant, self.executable = self.program.invariant, Executable(self.program)
        self.read_inputs = trace.reader(program.names)
        self.read_symbols = trace.reader(map(trace.source_of_size, program.symbols))
        self.can_run_twice = not self.draws
        rows = tuple(filter(None, map(name_of, program.inputs[0].shape)))
        if len(rows) == 2 and not sizes.symbols_that_may_branch_at_one(trace).intersection(rows):
            self.may_be_one = rows
            trace.forget_guards(sizes.holds_from_two_on)  # a check stands for them at 1
            others = [x for x in program.symbols if x not in rows]  # such as `rows // 2`
            self._holds_for_fewer = not any(re.search(rf"\b{x}\b", y) for x in rows for y in others)
            self._holds_for_fewer &= sizes.holds_for_fewer(trace, rows, _OF_SENTENCES)

    @property
    def serves_fewer_rows(self) -> bool:
        """Whether it goes on serving a search whose sentences leave, and whose beams narrow."""
        return self.serves_one and self._holds_for_fewer

    def serves(self, local: Local) -> bool:
        # What most often tells a step's captures apart, and much sooner than their guards do.
        (rows, beams), (own_rows, own_beams) = local["given"][0].shape, self.program.inputs[0].shape
        is_alike = (rows == 1, beams == 1) == (own_rows == 1, own_beams == 1)
        return (is_alike or self.serves_one) and self.guards.hold(local)

    def run_both(self, local: Local) -> tuple[object, object]:
        def given() -> list[Tensor]:
            own = [x.clone() if at in self._edited else x for at, x in enumerate(local["given"])]
            for at in self.invariant:  # of which the Program reads one beam
                own[at] = own[at][:, :1].expand_as(own[at]).contiguous()
            return own

        inputs = self.read_inputs(local | {"given": given()})
        self.executable.run_once(frame := self.executable.frame(self.read_symbols(local), inputs))
        self.executable.run_step(frame)
        written = local["function"](given(), *local["context"])
        return list(map(frame.tensor, self.program.results)), written


def _inputs(trace: Trace) -> list[fx.Node]:
    """The graph's tensors, with the given ones first."""
    tensors = {node.meta["source"]: node for node in fx_graphs.tensor_inputs(trace.graph)}
    given = [tensors.pop(f"L['given'][{at}]") for at in range(len(trace.local["given"]))]
    return [*given, *tensors.values()]


def _share_beams(trace: Trace, invariant: frozenset[int]) -> None:
    """Replace what the step never changes, such as its keys, by its first beam, expanded.

    The attention pass sees through that: it projects one beam's keys, and makes the beams queries.
    """
    graph, inputs, example = trace.graph, _inputs(trace), fx_graphs.example
    start = next(node for node in graph.nodes if node.op != "placeholder")
    (end,) = graph.find_nodes(op="call_function", target=STEP_RESULTS)

    def call(function: Any, *arguments: Any, **options: Any) -> fx.Node:
        with graph.inserting_before(start), with_fakes_like(example(arguments[0])):
            node = graph.call_function(function, arguments, options)
            node.meta["example_value"] = fx_graphs.evaluate(node, example)
        return node

    results = list(end.args[0])  # type: ignore[arg-type]
    for place in sorted(invariant):
        results[place] = node = inputs[place]
        users = [user for user in node.users if user is not end and not reads_no_elements(user)]
        sizes = [call(torch.ops.aten.sym_size.int, node, dim) for dim in range(example(node).dim())]
        expanded = call(torch.broadcast_to, call(torch.narrow, node, 1, 0, 1), sizes)
        copy = call(torch.clone, expanded, memory_format=torch.contiguous_format)
        for user in users:
            user.replace_input_with(node, copy)
    end.update_arg(0, results)
