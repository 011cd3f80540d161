"""The attention pass for a call, whose caller may ask for the gradient of any of its results."""

from typing import Any

import torch
from torch import Tensor, fx

from attnfast import heuristics
from attnfast.capture.attention.recipe import Miss
from attnfast.capture.attention.replay import example
from attnfast.capture.attention.scores import fused_scores
from attnfast.capture.attention.step import StepRewriter
from attnfast.capture.attention.values import Value
from attnfast.capture.lowering import evaluate
from attnfast.core import operators, torch_internals
from attnfast.runtime import fx_graphs
from attnfast.runtime.state import FUSED, PASSED_OVER, Note

# What attnfast's own layers call. Like `fused_scores`, each takes the query and then the key.
OPERATORS = (operators.scores, operators.attend)


def fuse_call(graph: fx.Graph, trains: bool) -> list[Note]:
    """Every node has an example afterwards. The copies that the pass made are marked."""
    before = set(graph.nodes)
    rewriter = _TrainingRewriter(graph) if trains else StepRewriter(graph)
    rewriter.run()
    for node in [node for node in graph.nodes if node not in before]:
        node.meta["is_protective_copy"] = node.target is torch.clone
        if example(node) is None:
            like = next(filter(fx_graphs.is_tensor, graph.nodes))
            with torch.no_grad(), torch_internals.with_fakes_like(example(like)):
                node.meta["example_value"] = evaluate(node, example)
    done = [Note(FUSED, "", x.partition(" with ")[0]) for x in rewriter.fusions]
    return done + [Note(PASSED_OVER, "", x) for x in rewriter.near_misses]


def drop_needless_copies(graph: fx.Graph, reachable: set[int | None]) -> None:
    """reachable has the storages that may be edited while a fused call still needs them."""
    for node in [node for node in graph.nodes if node.meta.get("is_protective_copy")]:
        if fx_graphs.storages(node.all_input_nodes).isdisjoint(reachable):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


class _TrainingRewriter(StepRewriter):
    def _replace(
        self, node: fx.Node, value: Value, stand_in: Tensor, activated: tuple[fx.Node, ...]
    ) -> fx.Node:
        def is_bypassed(x: fx.Node) -> bool:
            return id(example(x)) in self.followed

        returned = {id(example(x)) for x in fx_graphs.results(self.graph)}
        steps = fx_graphs.ancestors(node.all_input_nodes, is_bypassed)
        if any(is_bypassed(x) and id(example(x)) in returned for x in steps):
            raise Miss("a part of it is kept or returned, and so may be asked for its gradient")
        # Comparing symbolic sizes adds a guard, so a problem that grows is captured anew.
        sizes: list[Any] = [
            example(x).numel() for x in node.all_input_nodes if fx_graphs.is_tensor(x)
        ]
        if not any(size >= heuristics.SMALLEST_FUSED_IN_TRAINING for size in sizes):
            raise Miss("it is too small to gain in training")
        return super()._replace(node, value, stand_in, activated)

    def _rewrites_product(self, weights: fx.Node, summed: fx.Node, value: Value) -> bool:
        """Also any that follows fused scores, so that the values' gradient can be deferred."""
        has_scores = [
            any(x.target is fused_scores for x in fx_graphs.ancestors([side], lambda _: True))
            for side in (weights, summed)
        ]
        is_weighed = has_scores == [True, False] and example(summed).dim() > 2
        return is_weighed or super()._rewrites_product(weights, summed, value)
