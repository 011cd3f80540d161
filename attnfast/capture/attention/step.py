"""In a decoder's step, the rewriter also takes on a low-rank term and the weighted sum."""

import torch
from torch import fx

from attnfast.capture.attention import sums
from attnfast.capture.attention.replay import NodeTrace, example, name_of
from attnfast.capture.attention.rewrite import Rewriter
from attnfast.capture.attention.scores import is_low_rank, low_rank, low_rank_value, unshaped
from attnfast.capture.attention.values import Value, finish, same


def fuse_step(graph: fx.Graph) -> None:
    StepRewriter(graph).run()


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
            known = known | {stand_ins[weights]: sums.as_weights(values[weights])}
        return super()._apply(node, run, known)

    def _weights_among(self, node: fx.Node, values: dict[fx.Node, Value]) -> fx.Node | None:
        """Of two factors, the one that weighs the other's rows, if the node begins such a sum."""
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
        """A product is best left as it is, unless beams would each read their own copy."""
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
    return is_plain and is_low_rank(sizes[1], sizes[0]) and all(x.shape == sizes[:1] for x in bias)
