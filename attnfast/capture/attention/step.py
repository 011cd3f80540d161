"""The attention pass for a decoder's step. It also takes on low-rank terms and weighted sums."""

import torch
from torch import Tensor, fx

from attnfast import heuristics
from attnfast.capture.attention.recipe import Miss
from attnfast.capture.attention.replay import NodeTrace
from attnfast.capture.attention.rewrite import Nodes, Rewriter
from attnfast.capture.attention.scores import low_rank, low_rank_value, unshaped
from attnfast.capture.attention.sums import WEIGHTS
from attnfast.capture.attention.values import Value, finish, same
from attnfast.core.compiler_internals import with_fakes_like
from attnfast.runtime import fx_graphs
from attnfast.runtime.fused_operators import fused_scores
from attnfast.runtime.fx_graphs import example, name_of
from attnfast.runtime.state import FUSED, PASSED_OVER, Note


def fuse_attention(graph: fx.Graph, trains: bool) -> list[Note]:
    """Fuse the graph's attention, and return notes on what was fused or passed over."""
    before = set(graph.nodes)
    # These may be edited while a fused call still needs them.
    reachable = fx_graphs.edited_storages(graph)
    rewriter = _TrainingRewriter(graph) if trains else StepRewriter(graph)
    rewriter.run()
    new = [node for node in graph.nodes if node not in before]
    for node in [x for x in new if example(x) is None]:
        with torch.no_grad(), with_fakes_like(example(next(filter(fx_graphs.is_tensor, before)))):
            node.meta["example_value"] = fx_graphs.evaluate(node, example)
    if trains:
        reachable |= fx_graphs.storages([*fx_graphs.placeholders(graph), *fx_graphs.results(graph)])
    for copy in [x for x in new if x.target is torch.clone]:
        if fx_graphs.storages(copy.all_input_nodes).isdisjoint(reachable):
            copy.replace_all_uses_with(copy.all_input_nodes[0])
            graph.erase_node(copy)
    done = [Note(FUSED, "", x.partition(" with ")[0]) for x in rewriter.fusions]
    return done + [Note(PASSED_OVER, "", x) for x in rewriter.near_misses]


class StepRewriter(Rewriter):
    def _is_promising(self, value: Value) -> bool:
        has_low_rank_term = any(unshaped(x).function is low_rank for x in value.recipes)
        return super()._is_promising(value) or has_low_rank_term

    def _apply(self, node: fx.Node, run: NodeTrace, known: dict[int, Value]) -> list[Value]:
        stand_ins = {source: id(stand_in) for source, stand_in in run.inputs.items()}
        values = {source: known[stand_in] for source, stand_in in stand_ins.items()}
        if _is_narrow_projection(node, values):
            dtype, sources = example(node).dtype, list(values)
            recipes = [finish(x, dtype, range(len(x.shape))) for x in values.values()]
            return [low_rank_value(recipes, values[sources[0]].shape, tuple(example(node).shape))]
        if weights := self._weights_among(node, values):
            known = known | {stand_ins[weights]: values[weights]._replace(activation=WEIGHTS)}
        return super()._apply(node, run, known)

    def _weights_among(self, node: fx.Node, values: dict[fx.Node, Value]) -> fx.Node | None:
        """The factor that weighs the other's rows, if the node begins a weighted sum."""
        if len(values) != 2 or any(x.activation or x.is_broadcast_sum for x in values.values()):
            return None
        first, second = values
        if name_of(node) == "mul" and [name_of(user) for user in node.users] == ["sum"]:
            whole = example(node).numel()
            smaller = [x for x in values if not same(example(x).numel(), whole)]
            return smaller[0] if len(smaller) == 1 else None
        if name_of(node) in ("bmm", "matmul", "einsum"):
            for weights, summed in ((first, second), (second, first)):
                is_parameter = all(x.only_parameters for x in values[weights].recipes)
                if not is_parameter and self._rewrites_product(weights, summed, values[summed]):
                    return weights
        return None

    def _rewrites_product(self, weights: fx.Node, summed: fx.Node, value: Value) -> bool:
        """Whether to rewrite a matrix product: only if each beam would read its own copy."""
        return value.outgrows_its_terms


def _is_narrow_projection(node: fx.Node, values: dict[fx.Node, Value]) -> bool:
    given = [x for x in node.args if x is not None]
    if node.target is not torch.nn.functional.linear or given != list(values):
        return False
    features, weight, *bias = values.values()
    sizes = weight.shape
    if len(sizes) != 2 or not all(isinstance(size, int) for size in sizes):
        return False
    is_plain = not features.activation and not features.broadcasts
    # A kernel would sooner form such a projection than read it.
    is_narrow = sizes[1] <= min(heuristics.WIDEST_LOW_RANK, sizes[0] // 2)
    return is_plain and is_narrow and all(x.shape == sizes[:1] for x in bias)


class _TrainingRewriter(StepRewriter):
    """Never bypasses a tensor that the step returns, since its gradient may be asked for."""

    def _replace(self, node: fx.Node, value: Value, stand_in: Tensor, activated: Nodes) -> fx.Node:
        def is_bypassed(x: fx.Node) -> bool:
            return id(example(x)) in self.followed

        returned = {id(example(x)) for x in fx_graphs.results(self.graph)}
        steps = fx_graphs.ancestors(node.all_input_nodes, is_bypassed)
        if any(is_bypassed(x) and id(example(x)) in returned for x in steps):
            raise Miss("a part of it is kept or returned, and so may be asked for its gradient")
        # Comparing symbolic sizes adds a guard, so a problem that grows is captured anew.
        sizes = [example(x).numel() for x in node.all_input_nodes if fx_graphs.is_tensor(x)]
        if not any(size >= heuristics.SMALLEST_FUSED_IN_TRAINING for size in sizes):
            raise Miss("it is too small to gain in training")
        return super()._replace(node, value, stand_in, activated)

    def _rewrites_product(self, weights: fx.Node, summed: fx.Node, value: Value) -> bool:
        """Also rewrite a product that follows fused scores, to defer the values' gradient."""
        behind = [fx_graphs.ancestors([side]) for side in (weights, summed)]
        has_scores = [any(x.target is fused_scores for x in nodes) for nodes in behind]
        is_weighed = has_scores == [True, False] and example(summed).dim() > 2
        return is_weighed or super()._rewrites_product(weights, summed, value)
