"""Finds out what a node of an fx graph does besides giving its result, by running it on fakes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from attnfast.core import compiler_internals
from attnfast.core.compiler_internals import tree_leaves, tree_map_only
from attnfast.core.torch_internals import edited_arguments, storage_of
from attnfast.runtime import definitions, fx_graphs
from attnfast.runtime.fx_graphs import example, tensors_of


class Effects(NamedTuple):
    edited: list[fx.Node]  # its inputs that it writes to
    is_repeatable: bool  # whether equal inputs give equal results, and all it does is known


class _Watcher(compiler_internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.edited: list[Tensor] = []
        self.is_repeatable = True

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "prim":
            named = compiler_internals.named_arguments(op, args, kwargs)
            names = edited_arguments(op) + definitions.updated_statistics(named)
            self.edited += [x for x in tree_leaves([named[x] for x in names]) if x is not None]
            is_known = (
                op.namespace in ("aten", "attnfast") and torch.Tag.inplace_view not in op.tags
            )
            self.is_repeatable &= is_known and not definitions.draws(op, named)
        return op(*args, **kwargs)


def effects_of(node: fx.Node) -> Effects:
    """What the node's ATen operators do. If that cannot be told, it may have edited any input."""
    if "effects" not in node.meta:
        node.meta["effects"] = _watch(node)
    return node.meta["effects"]


def _watch(node: fx.Node) -> Effects:
    sources = [x for x in node.all_input_nodes if tensors_of(x)]
    unknown = Effects(sources, False)
    if not tensors_of(node):  # as in x[i] = y
        return unknown
    fakes = compiler_internals.with_fakes_like(tensors_of(node)[0])
    with torch.inference_mode(False), torch.no_grad(), fakes:
        own = {x: tree_map_only(Tensor, fx_graphs.fresh_like, example(x)) for x in sources}
        try:
            with _Watcher() as watcher:
                fx_graphs.evaluate(node, lambda x: own.get(x, example(x)))
        except RuntimeError:  # it ran under another autocast, or before a reshape in place
            return unknown
    written = set(map(storage_of, watcher.edited))
    edited = [x for x in sources if written.intersection(map(storage_of, tree_leaves(own[x])))]
    return Effects(edited, watcher.is_repeatable and not fx_graphs.drops_between_layers(node))
