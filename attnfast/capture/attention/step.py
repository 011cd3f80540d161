"""The attention pass for a decoder's step. It also takes on low-rank terms and weighted sums."""

import math
from typing import cast

import torch
from torch import Tensor, fx

from attnfast import heuristics
from attnfast.capture.attention import convolutions
from attnfast.capture.attention.recipe import Leaf, Miss, Recipe
from attnfast.capture.attention.replay import NodeTrace
from attnfast.capture.attention.rewrite import Nodes, Rewriter
from attnfast.capture.attention.scores import low_rank, low_rank_value, unshaped
from attnfast.capture.attention.sums import WEIGHTS, merge_sums
from attnfast.capture.attention.values import Sizes, Value, finish, same
from attnfast.core.compiler_internals import with_fakes_like
from attnfast.core.routing import is_traced_for_search
from attnfast.runtime import fx_graphs
from attnfast.runtime.fused_operators import fused_scores
from attnfast.runtime.fx_graphs import example, name_of
from attnfast.runtime.state import FUSED, PASSED_OVER, Note

_CONVOLUTIONS = (torch.conv1d, torch.conv2d)


def fuse_attention(graph: fx.Graph, trains: bool) -> list[Note]:
    """Fuse the graph's attention, and return notes on what was fused or passed over."""
    before = set(graph.nodes)
    # These may be edited while a fused call still needs them.
    reachable = fx_graphs.edited_storages(graph)
    if is_traced_for_search():
        rewriter = StepRewriter(graph)
    else:
        merge_sums(graph)
        rewriter = _TrainingRewriter(graph) if trains else _CallRewriter(graph)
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
    is_narrow = _is_narrow(sizes, heuristics.WIDEST_LOW_RANK)
    return is_plain and is_narrow and all(x.shape == sizes[:1] for x in bias)


def _is_narrow(weight: Sizes, most_features: int) -> bool:
    """Whether a kernel would sooner form the product with this weight than read it."""
    return math.prod(weight[1:]) <= min(most_features, weight[0] // 2)


def _is_of_few_channels(node: fx.Node) -> bool:
    if node.target not in _CONVOLUTIONS or len(node.args) < 2:
        return False
    channels = example(cast(fx.Node, node.args[1])).shape[1]
    return isinstance(channels, int) and channels <= heuristics.MOST_CHANNELS_OF_A_LOCATION


class _CallRewriter(StepRewriter):
    """In `fused`, also takes on convolutions of few channels, and the layer after them.

    A search keeps them as written: it repeats int8's rounding exactly, and may be exported.
    """

    def _visit(self, node: fx.Node) -> fx.Node:
        if name_of(node) != "int8_linear" or not (value := self._after_int8_layer(node)):
            return super()._visit(node)
        self.pure.append(node)
        self._follow(example(node), value, (), set())
        return node

    def _after_int8_layer(self, node: fx.Node) -> Value | None:
        rows, lines, scales, balance, *bias = node.all_input_nodes
        if (value := self._value(id(example(rows)))) is None:
            return None
        dtype, shape = example(node).dtype, tuple(example(node).shape)
        rounded = [Leaf(x, True, None) for x in (lines, scales, balance)]
        layer = [Recipe(torch.ops.attnfast.int8_as_floats.default, *rounded, dtype)]
        layer += [finish(self._as_written(x), dtype, [0]) for x in bias]
        return convolutions.folded(value, -1, layer, shape, dtype)

    def _apply(self, node: fx.Node, run: NodeTrace, known: dict[int, Value]) -> list[Value]:
        is_convolution = node.target in _CONVOLUTIONS
        if not (is_convolution or node.target is torch.nn.functional.linear):
            return super()._apply(node, run, known)
        given = [x for x in node.args[:3] if isinstance(x, fx.Node)]
        if given != list(run.inputs) or len(given) < 2:
            return super()._apply(node, run, known)
        first = known[id(run.inputs[given[0]])]
        rule = self._after_convolution if is_convolution else self._after_linear_layer
        if value := rule(node, run, first):
            return [value]
        if not first.activation and any(map(convolutions.is_convolved, first.terms)):
            # Its result may still be the features of a low-rank term.
            known = known | {id(run.inputs[given[0]]): self._as_written(given[0])}
        return super()._apply(node, run, known)

    def _after_linear_layer(
        self, node: fx.Node, run: NodeTrace, rows: Value, dim: int = -1
    ) -> Value | None:
        dtype, shape = example(node).dtype, tuple(example(node).shape)
        weight, *bias = map(self._as_written, list(run.inputs)[1:])
        if len(weight.shape) < 2 or not all(x.shape == weight.shape[:1] for x in bias):
            return None
        layer = [finish(weight._replace(shape=weight.shape[:2]), dtype, [0, 1])]
        layer += [finish(x, dtype, [0]) for x in bias]
        return convolutions.folded(rows, dim, layer, shape, dtype)

    def _after_convolution(self, node: fx.Node, run: NodeTrace, rows: Value) -> Value | None:
        result, operands = example(node), list(map(self._as_written, run.inputs))
        weight, is_one_call = operands[1].shape, [x.rule for x in run.steps] == ["convolution"]
        if not (is_one_call and result.is_cpu and all(isinstance(x, int) for x in weight)):
            return None
        *settings, _, _, groups = run.steps[0].arguments[3:]
        if groups != 1 or not all(isinstance(x, int) for each in settings for x in each):
            return None
        # What the step returns is built anyway.
        if fx_graphs.storages([node]) & fx_graphs.storages(fx_graphs.results(self.graph)):
            return None
        is_pointwise = {*weight[2:], *settings[0]} == {1} and not any(settings[1])
        if is_pointwise and (value := self._after_linear_layer(node, run, rows, 1)):
            return value
        if _is_of_few_channels(node):
            most_features = heuristics.MOST_TAPS_OF_A_LOW_RANK_TERM
        elif is_pointwise and _is_of_few_channels(node.all_input_nodes[0]):
            most_features = heuristics.WIDEST_LOW_RANK
        else:
            return None
        if not _is_narrow(weight, most_features):
            return None
        return convolutions.convolved(operands, settings, tuple(result.shape), result.dtype)


class _TrainingRewriter(_CallRewriter):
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
