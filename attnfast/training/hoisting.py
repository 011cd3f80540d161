"""Guesses which inputs of a call will come again, and splits its fx graph into `once` and the rest.

Only speed depends on the guess, because `OnceCache` compares those inputs.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from attnfast import backends, heuristics
from attnfast.runtime import fx_graphs
from attnfast.runtime.fused_operators import OPERATORS, fused_scores, weighted_sum
from attnfast.runtime.fx_graphs import MATRIX_PRODUCTS, PRODUCTS, example, is_tensor, name_of
from attnfast.runtime.once_cache import OnceCache
from attnfast.runtime.state import HOISTED, Note

_NARROWEST_KEYS = 4
# Given the first rows of their inputs, these give the first rows of their results.
_ROW_WISE = PRODUCTS - MATRIX_PRODUCTS | set(
    """
    add broadcast_to clone contiguous detach expand flatten float lay_out mT mul numpy_T permute
    relu reshape squeeze tanh to transpose truediv type_as unflatten unsqueeze view widen
    """.split()  # noqa: SIM905
)
_PURE = {*PRODUCTS, *_ROW_WISE} | set(
    """
    _weight_norm bfloat16 cat crop div expand_as getattr getitem half layer_norm narrow neg norm
    ones pad repeat sub t view_as
    """.split()  # noqa: SIM905
)


class Once(NamedTuple):
    function: Callable[..., Sequence[Any]]  # from its sizes and its inputs to its results
    inputs: list[int]  # their places among the call's arguments
    sizes: Callable[..., list[Any]]  # from the call's symbols
    has_rows: list[bool]  # for each result, whether its first rows serve a smaller batch
    cache: OnceCache


def split_once(
    graph: fx.Graph, symbols: list[sympy.Symbol], repeated: Collection[int], trains: bool
) -> Once | None:
    """The graph takes the results of `once` as further arguments."""
    keys = _keys_of_attention(graph, trains)
    invariant = _invariant_nodes(graph, invariant_inputs(graph, repeated, trains))
    behind_keys = fx_graphs.ancestors(keys, lambda _: True)
    products = [x for x in graph.nodes if x in invariant and name_of(x) in PRODUCTS and x.users]
    products = [
        x
        for x in products
        if x in behind_keys or fx_graphs.rows_of(x) >= heuristics.FEWEST_HOISTED_ROWS
    ]
    if trains and not keys:
        products = [
            x for x in products if fx_graphs.work_of(x) >= heuristics.SMALLEST_HOISTED_IN_TRAINING
        ]
    wanted = set(products)
    for key in [x for x in keys if x in invariant]:
        if trains or not fx_graphs.ancestors([key], is_tensor).isdisjoint(products):
            wanted.add(key)
    # A score vector's gradient is deferred along with its key's.
    scores = [x for x in graph.nodes if x.target is fused_scores and x.args[1] in wanted]
    wanted |= {x.args[2] for x in scores if trains and x.args[2] in invariant}
    moved = fx_graphs.ancestors(wanted, is_tensor)
    owners = [fx_graphs.owner_of(fx_graphs.weight_of(x)) for x in products]
    notes = [Note(HOISTED, owner, "projection of the keys") for owner in owners]
    return (
        _extract(graph, [x for x in graph.nodes if x in moved], symbols, notes) if moved else None
    )


def invariant_inputs(graph: fx.Graph, repeated: Collection[int], trains: bool) -> set[fx.Node]:
    """The inputs that are likely to come again. Those at the repeated places came last time too."""
    inputs, exposed = fx_graphs.placeholders(graph), _exposed(graph)
    invariant = {x for at, x in enumerate(inputs) if at in repeated or fx_graphs.is_weight(x)}
    invariant.update(*map(_sources_of, _keys_of_attention(graph, trains)))
    return {x for x in invariant if exposed.isdisjoint(fx_graphs.storages([x]))}


def _exposed(graph: fx.Graph) -> set[int | None]:
    """The storages that are edited or returned, and so must be the call's own."""
    return fx_graphs.edited_storages(graph) | fx_graphs.storages(fx_graphs.results(graph))


def _keys_of_attention(graph: fx.Graph, trains: bool) -> list[fx.Node]:
    """The keys that attention reads and, with gradients, the values."""
    functions = (fused_scores, *OPERATORS, *([weighted_sum] if trains else []))
    return [node.args[1] for node in graph.nodes if node.target in functions]


def _sources_of(key: fx.Node) -> list[fx.Node]:
    """The inputs that give each key a vector. Earlier weights, which change, give it a number."""
    least = _NARROWEST_KEYS * math.prod(fx_graphs.seen(key).shape[:-1])
    found = [x for x in fx_graphs.ancestors([key], is_tensor) if x.op == "placeholder"]
    return [x for x in found if is_tensor(x) and fx_graphs.seen(x).numel() >= least]


def _invariant_nodes(graph: fx.Graph, inputs: set[fx.Node]) -> set[fx.Node]:
    """The tensors that depend on those inputs and on sizes alone."""
    invariant, usable, modes, exposed = set(inputs), set(inputs), 0, _exposed(graph)
    for node in graph.nodes:
        modes += node.meta.get("nesting", 0)
        if not is_tensor(node) or name_of(node) not in _PURE or modes:
            continue
        sources = [x for x in node.all_input_nodes if not _sizes_in([x])]
        is_pure = "out" not in node.kwargs and not node.kwargs.get("inplace")
        if not (is_pure and sources and usable.issuperset(sources)):
            continue
        # Each call would compare the whole for the sake of a small part. Asking adds a guard.
        if (
            name_of(node) in ("getitem", "narrow")
            and example(sources[0]).numel() > 4 * example(node).numel()
        ):
            continue
        own = fx_graphs.storages([node])
        if exposed.isdisjoint(own):
            usable.add(node)
        if node in usable or own.isdisjoint(fx_graphs.storages(sources)):
            invariant.add(node)
    return invariant


def _extract(
    graph: fx.Graph, moved: list[fx.Node], symbols: list[sympy.Symbol], notes: list[Note]
) -> Once:
    arguments, tensors = fx_graphs.placeholders(graph), list(filter(is_tensor, moved))
    inputs = [x for x in tensors if x.op == "placeholder"]
    computed = [x for x in tensors if x.op != "placeholder"]
    sizes = list(dict.fromkeys(x for y in computed for x in y.all_input_nodes if not is_tensor(x)))
    results = [x for x in computed if not set(x.users) <= set(computed)]

    once, exposed = fx.Graph(), _exposed(graph)
    copies = {x: once.placeholder(f"size_{at}") for at, x in enumerate(sizes)}
    values = [
        [*map(fx_graphs.expression, x)] if isinstance(x, tuple) else fx_graphs.expression(x)
        for x in map(example, sizes)
    ]
    copies |= {x: once.placeholder(f"input_{at}") for at, x in enumerate(inputs)}
    for node in computed:
        copies[node] = once.node_copy(node, copies.__getitem__)
    once.output([copies[x] for x in results])

    layouts = [x for node in tensors for x in (*example(node).shape, *example(node).stride())]
    used = {y for x in (*layouts, *_sizes_in(sizes)) for y in fx_graphs.expression(x).free_symbols}
    rows = next((x for x in symbols if x in used and _is_row_count(x, tensors)), None)
    has_rows = [rows is not None and _has(example(x).shape, rows) for x in results]

    last = arguments[-1]
    for at, node in enumerate(results):
        with graph.inserting_after(last):
            own = last = graph.placeholder(f"cached_{at}")
        last.meta |= {"example_value": example(node), "cached": at}
        if not exposed.isdisjoint(fx_graphs.storages([node])):
            with graph.inserting_after(node):
                own = graph.call_function(torch.clone, (last,))
            own.meta["example_value"] = example(node)
        node.replace_all_uses_with(own)
    for node in reversed(computed):
        graph.erase_node(node)
    fixed = sorted(used - {rows}, key=str)
    order = list(once.nodes).index
    operations = [(x.target, fx.node.map_arg((x.args, x.kwargs), order)) for x in once.nodes]
    kinds = [
        (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
        for x in map(example, inputs + results)
    ]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), backends.forced.name
    identity = repr([operations, kinds, values, fixed, rows, modes])
    place = None if rows is None else symbols.index(rows)
    cache = OnceCache(identity, list(map(symbols.index, fixed)), place, notes)
    function, places = fx_graphs.as_function(once), list(map(arguments.index, inputs))
    return Once(function, places, fx_graphs.function_of(symbols, values), has_rows, cache)


def _sizes_in(nodes: Sequence[fx.Node]) -> list[Any]:
    """The sizes of the nodes that give a size or a whole shape."""
    kept = [x for x in map(example, nodes) if isinstance(x, torch.SymInt | torch.Size)]
    return [y for x in kept for y in (x if isinstance(x, tuple) else [x])]


def _has(sizes: Sequence[Any], symbol: sympy.Symbol) -> bool:
    return any(symbol in fx_graphs.expression(size).free_symbols for size in sizes)


def _is_row_count(symbol: sympy.Symbol, nodes: list[fx.Node]) -> bool:
    """Whether it only ever multiplies a first dimension, which no operation mixes or reorders."""
    for node in nodes:
        tensor = example(node)
        if _has([*tensor.shape[1:], *tensor.stride()], symbol):
            return False
        if _has(tensor.shape, symbol):
            multiple = fx_graphs.expression(tensor.shape[0]) / symbol
            is_row_wise = node.op == "placeholder" or name_of(node) in _ROW_WISE
            if symbol in multiple.free_symbols or not is_row_wise:
                return False
        numbers = _sizes_in(node.all_input_nodes)
        shapes = [example(x).shape for x in node.all_input_nodes if is_tensor(x)]
        if any(_has(shape, symbol) for shape in shapes) and not _has(tensor.shape, symbol):
            return False
        # As a factor, and not as a size.
        if _has(numbers, symbol) and name_of(node) in ("add", "mul", "truediv"):
            return False
        if _has(numbers, symbol) and not _has(tensor.shape, symbol):
            return False
    return True
