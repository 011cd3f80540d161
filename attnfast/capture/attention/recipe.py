"""Computations that enter the graph only if a fusion needs them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from attnfast.core.torch_internals import storage_of
from attnfast.runtime.fx_graphs import PRODUCTS, SYMBOLIC, example, is_weight, name_of


class Miss(Exception):
    """Why a tensor cannot be followed further. Some reasons are worth logging for any tensor."""

    def __init__(self, reason: str, is_worth_logging: bool = False) -> None:
        super().__init__(reason)
        self.is_worth_logging = is_worth_logging


class Recipe:
    """function(*arguments), where arguments may be other recipes or symbolic sizes."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments
        parts = [x for x in arguments if isinstance(x, Recipe)]
        # The storages that it comes from, and those that it has yet to read, so no edit may touch.
        self.sources: frozenset[int | None] = frozenset().union(*(x.sources for x in parts))
        self.reads: frozenset[int | None] = frozenset().union(*(x.reads for x in parts))
        self.only_parameters: bool = all(x.only_parameters for x in parts)
        # The largest constant by which it has multiplied a term of a sum on its own.
        self.gain: float = max([x.gain for x in parts], default=1.0)
        # Describes the fused call within, if there is one.
        self.fusion: str | None = next((x.fusion for x in parts if x.fusion), None)


class Leaf(Recipe):
    """A copy of a tensor of the graph, taken before the node that edits it, if one is given.

    The fused call saves its inputs, as an addition does not. The copy keeps a later edit from
    failing autograd's check, and Inductor drops it.
    """

    def __init__(self, node: fx.Node, parameter: bool, edited_by: fx.Node | None) -> None:
        super().__init__(torch.clone)
        self.node, self.edited_by, self.only_parameters = node, edited_by, parameter
        self.sources = frozenset([storage_of(example(node))])
        if edited_by is None:
            self.reads = self.sources


class Writer:
    """Turns recipes into nodes."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        # A symbolic expression -> the node that has it as its value (None) or as this size.
        self.sizes: dict[Any, tuple[fx.Node, int | None]] = {}

    def note_sizes(self, node: fx.Node) -> None:
        value = example(node)
        if isinstance(value, SYMBOLIC):
            self.sizes.setdefault(value.node.expr, (node, None))
        elif isinstance(value, Tensor) and not value.is_nested:
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    self.sizes.setdefault(size.node.expr, (node, dim))

    def write(self, recipe: Recipe, before: fx.Node) -> fx.Node:
        @functools.cache
        def node_of(part: Recipe) -> fx.Node:
            if not isinstance(part, Leaf):
                return self._call(before, part.function, *map(argument, part.arguments))
            return self._call(part.edited_by or before, part.function, part.node)

        def argument(x: Any) -> Any:
            if isinstance(x, (list, tuple)):
                return tuple(map(argument, x))
            if isinstance(x, SYMBOLIC):
                return self._size(x.node.expr, before)
            return node_of(x) if isinstance(x, Recipe) else x

        return node_of(recipe)

    def _call(self, before: fx.Node, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(function, arguments)
        origin = _origin_of_a_product(node) or before
        for key in ("stack_trace", "nn_module_stack"):
            if key in origin.meta:
                node.meta[key] = origin.meta[key]
        return node

    def _size(self, expression: Any, before: fx.Node) -> Any:
        if expression.is_number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression in self.sizes:
            node, dim = self.sizes[expression]
            size = torch.ops.aten.sym_size.int
            return node if dim is None else self._call(before, size, node, dim)
        if type(expression).__name__ == "FloorDiv":  # as after a convolution with a stride
            parts = [self._size(part, before) for part in expression.args]
            return self._call(before, operator.floordiv, *parts)
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            parts = [expression.base] * int(expression.exp)
        elif expression.is_Mul or expression.is_Add:
            parts = expression.args
        else:
            raise Miss(f"the size {expression} cannot be computed from the graph's inputs")
        how = operator.add if expression.is_Add else operator.mul
        join = functools.partial(self._call, before, how)
        return functools.reduce(join, [self._size(part, before) for part in parts])


def _origin_of_a_product(node: fx.Node) -> fx.Node | None:
    """Where the user's code applies the layer that this node applies anew, if it is a product."""
    if name_of(node) not in PRODUCTS or len(node.all_input_nodes) < 2:
        return None
    weight = node.all_input_nodes[1]
    while weight.all_input_nodes:
        weight = weight.all_input_nodes[0]
    return next(iter(weight.users)) if is_weight(weight) else None
