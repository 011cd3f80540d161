"""From a step's Python to a Program, and to what tells whether that Program serves a call."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from attnfast.capture import dynamo
from attnfast.capture.attention.replay import example
from attnfast.capture.attention.step import fuse_step
from attnfast.capture.guards import Guards
from attnfast.capture.lowering import lower
from attnfast.capture.shared_beams import share_beams
from attnfast.program.ir import Program, views_in
from attnfast.program.passes.activations import join_activations
from attnfast.program.passes.buffers import plan_buffers
from attnfast.program.passes.concatenations import join_concatenations
from attnfast.program.passes.embeddings import join_scaled_embeddings
from attnfast.program.passes.invariants import hoist_invariants
from attnfast.program.passes.products import merge_products
from attnfast.program.passes.simplify import drop_unused, merge_duplicates
from attnfast.program.sizes import SizeTable
from attnfast.runtime.interpreter import Interpreter


def optimise(program: Program, changing: set[int]) -> Program:
    """changing has the inputs that may differ from step to step."""
    program = hoist_invariants(drop_unused(merge_duplicates(program)), changing)
    program = drop_unused(join_scaled_embeddings(join_concatenations(program)))
    return merge_products(join_activations(program))


@dataclass(eq=False)
class Capture:
    """It holds none of the user's tensors or modules: each call's are read afresh."""

    program: Program
    sources: list[str]  # of the Program's inputs
    guards: Guards
    read: Callable[[dict[str, Any]], list[Any]]  # its inputs, and then its symbols
    description: Any = None  # of its results: see `cache.describe_results`
    # What runners have derived from the Program, under keys of their own.
    derived: dict[Any, Any] = field(default_factory=dict)

    def serves(self, local: dict[str, Any]) -> bool:
        # What most often tells a step's captures apart, and much sooner than their guards do.
        for own, size in zip(self.program.inputs[0].shape, local["given"][0].shape, strict=True):
            if (isinstance(own, int) and own == 1) != (size == 1):
                return False
        return self.guards.hold(local)

    @functools.cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(self.program)

    @functools.cached_property
    def invariant(self) -> frozenset[int]:
        return self.program.invariant

    def inputs_in_context(self, place: int) -> list[int]:
        """Those that are reached through this part of the call's context."""
        root = dynamo.source_of_context(place)
        return [at for at, source in enumerate(self.sources) if source.startswith(root)]

    def shapes(self, symbols: Sequence[int]) -> tuple[list[tuple[int, ...]], bool]:
        """Those of the results, and whether any size that depends on the symbols is 0."""
        table, results, symbolic = self._dimensions
        sizes = table.evaluate(*symbols)
        shapes = [tuple([sizes[at] for at in places]) for places in results]
        return shapes, 0 in [sizes[at] for at in symbolic]

    @functools.cached_property
    def _dimensions(self) -> tuple[SizeTable, list[list[int]], set[int]]:
        table = SizeTable(self.program.symbols)
        results = [list(map(table.place_of, view.shape)) for view in self.program.results]
        every = {size for view in views_in(self.program.contents) for size in view.shape}
        return table, results, {table.place_of(x) for x in every if not isinstance(x, int)}


def compile_step(local: dict[str, Any]) -> Capture:
    """local has one call's function, given and context. Raises a `Refusal` that says why not."""
    given = len(local["given"])
    with dynamo.tracing(dynamo.step_frame, local) as trace:
        # No gradient is recorded in a Program, so these calls mean nothing there.
        dynamo.erase_calls(trace.graph, [dynamo.SET_GRAD_MODE, *dynamo.INFERENCE_MODE])
        graph, inputs = trace.graph, _inputs(trace, given)
        nodes = list(inputs.values())
        if local["given"][0].shape[1] > 1:
            share_beams(graph, {at: nodes[at] for at in lower(graph, nodes, given).invariant})
        fuse_step(graph)
        program = lower(graph, nodes, given)
        changing = set(range(given)) - program.invariant
        program = plan_buffers(optimise(program, changing))
        read = trace.reader([*inputs, *map(trace.source_of_symbol, program.symbols)])
        return Capture(program, list(inputs), Guards(trace, local), read)


def _inputs(trace: dynamo.Trace, given: int) -> dict[str, fx.Node]:
    """The graph's tensors by their sources, with the given ones first."""
    nodes = trace.graph.find_nodes(op="placeholder")
    tensors = {trace.source_of(x): x for x in nodes if isinstance(example(x), Tensor)}
    return {
        source: tensors[source] for source in map(dynamo.source_of_given, range(given))
    } | tensors
