"""Guesses which inputs of a call will come again, and splits its fx graph into `once` and the rest.

Only speed depends on the guess, because `OnceCache` compares those inputs.
"""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from attnfast import heuristics
from attnfast.program.ir import Operation, Program, mapped, symbols_in, views_in
from attnfast.program.sizes import symbol
from attnfast.runtime import fx_graphs
from attnfast.runtime.fused_operators import OPERATORS, fused_scores, weighted_sum
from attnfast.runtime.fx_graphs import (
    PRODUCTS,
    example,
    is_tensor,
    name_of,
    rows_of,
    size_of,
    tensors_of,
)
from attnfast.runtime.once_cache import OnceCache
from attnfast.training.effects import effects_of
from attnfast.training.graph_function import GraphFunction

_NARROWEST_KEYS = 4
_SIZES = (torch.SymInt, torch.Size)
# The sizes that these are given show in their results' shapes, and nowhere else.
_SHAPING = {"broadcast_to", "expand", "lay_out", "reshape", "unflatten", "view"}
# Given the first rows of their inputs, these give the first rows of their results.
_ROW_WISE = (PRODUCTS - fx_graphs.MATRIX_PRODUCTS | _SHAPING).union(
    """add clone contiguous detach dropout flatten float gelu mT mul numpy_T permute relu sigmoid
    squeeze tanh to transpose truediv type_as unsqueeze widen""".split()  # noqa: SIM905
)
# These read a part of their largest input.
_SELECTING = {"embedding", "gather", "getitem", "index_select", "narrow", "select"}


class Once(NamedTuple):
    function: Callable[..., Sequence[Tensor]]  # from its sizes and its inputs to its results
    inputs: list[int]  # their places among the call's arguments
    sizes: Callable[..., list[Any]]  # from the call's symbols to the cache's, and to those sizes
    has_rows: list[bool]  # for each result, whether its first rows serve a smaller batch
    cache: OnceCache


def split_once(
    graph: fx.Graph, symbols: list[sympy.Symbol], repeated: Collection[int], trains: bool
) -> Once | None:
    """Move invariant nodes into a `Once`, whose results become further inputs of the graph."""
    keys = _keys_of_attention(graph, trains)
    invariant, copied = _invariant_nodes(graph, invariant_inputs(graph, repeated, trains))
    behind_keys = fx_graphs.ancestors(keys)
    least = heuristics.SMALLEST_HOISTED_IN_TRAINING if trains and not keys else 0
    products = {x for x in invariant if name_of(x) in PRODUCTS and x.users}
    products -= {x for x in products - behind_keys if rows_of(x) < heuristics.FEWEST_HOISTED_ROWS}
    products -= {x for x in products if fx_graphs.work_of(x) < least}
    wanted = products.copy()
    for key in [x for x in keys if x in invariant]:
        if trains or not _behind([key]).isdisjoint(products):
            wanted.add(key)
    # A score vector's gradient is deferred along with its key's.
    scores = [x for x in graph.nodes if x.target is fused_scores and x.args[1] in wanted]
    wanted |= {x.args[2] for x in scores if trains and x.args[2] in invariant}
    moved = _behind(wanted)
    # Of a node with several results, such as `chunk`, all move.
    moved |= {y for x in moved if tensors_of(x) and not is_tensor(x) for y in x.users}
    if not any(x.op == "placeholder" and is_tensor(x) for x in moved):
        return None
    return _extract(graph, [x for x in graph.nodes if x in moved], copied, symbols)


def invariant_inputs(graph: fx.Graph, repeated: Collection[int], trains: bool) -> set[fx.Node]:
    """The inputs that are likely to come again. Those at the repeated places came last time too."""
    inputs, exposed = fx_graphs.placeholders(graph), _exposed(graph)
    invariant = {x for at, x in enumerate(inputs) if at in repeated or fx_graphs.is_weight(x)}
    invariant.update(*map(_sources_of, _keys_of_attention(graph, trains)))
    return {x for x in invariant if exposed.isdisjoint(fx_graphs.storages([x]))}


def _behind(nodes: Collection[fx.Node]) -> set[fx.Node]:
    """The nodes and their ancestors, but not what a size was read from."""
    return fx_graphs.ancestors(nodes, lambda x: bool(tensors_of(x)))


def _exposed(graph: fx.Graph) -> set[int | None]:
    """The storages that are edited or returned, and so must be the call's own."""
    # No version shows that a norm has updated its statistics.
    norms = [x for x in graph.nodes if name_of(x).endswith(("batch_norm", "instance_norm"))]
    updated = [y for x in norms if x.op != "placeholder" for y in effects_of(x).edited]
    others = fx_graphs.storages([*updated, *fx_graphs.results(graph)])
    return fx_graphs.edited_storages(graph) | others


def _keys_of_attention(graph: fx.Graph, trains: bool) -> list[fx.Node]:
    """The keys that attention reads and, with gradients, the values."""
    functions = (fused_scores, *OPERATORS, *([weighted_sum] if trains else []))
    return [node.args[1] for node in graph.nodes if node.target in functions]


def _sources_of(key: fx.Node) -> list[fx.Node]:
    """The inputs with a vector for each key, unlike earlier weights, which change."""
    least = _NARROWEST_KEYS * math.prod(fx_graphs.seen(key).shape[:-1])
    found = [x for x in _behind([key]) if x.op == "placeholder"]
    return [x for x in found if is_tensor(x) and fx_graphs.seen(x).numel() >= least]


def _invariant_nodes(graph: fx.Graph, inputs: set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
    """The nodes that depend on those inputs and on sizes alone.

    The second set has those that the call goes on to edit or returns, and so must get as copies.
    """
    invariant, usable, modes, exposed = set(inputs), set(inputs), 0, _exposed(graph)
    for node in graph.nodes:
        modes += node.meta.get("nesting", 0)
        if node.op == "placeholder" or not _gives_tensors(node) or modes:
            continue
        sources = [x for x in node.all_input_nodes if not isinstance(example(x), _SIZES)]
        if not invariant.issuperset(sources) or _reads_a_small_part(node, sources):
            continue
        # It may edit a result that nothing else sees, as `ReLU(inplace=True)` does.
        effects, own = effects_of(node), fx_graphs.storages([node])
        edited = [x for x in effects.edited if _is_only_seen_by(node, x)]
        if not (effects.is_repeatable and edited == effects.edited):
            continue
        if not usable.issuperset({*sources} - {*edited}):
            continue
        if exposed.isdisjoint(own) or _stays_as_it_is(node):
            usable.add(node)
        elif own & fx_graphs.storages({*sources} - {*edited}):
            continue
        if node in usable or is_tensor(node):
            invariant.add(node)
    return invariant, invariant - usable


def _gives_tensors(node: fx.Node) -> bool:
    """Whether the node gives a tensor, or several that are then taken apart."""
    is_unpacked = all(x.target is operator.getitem and is_tensor(x) for x in node.users)
    return is_tensor(node) or (bool(tensors_of(node)) and is_unpacked)


def _reads_a_small_part(node: fx.Node, sources: list[fx.Node]) -> bool:
    """Whether each call would compare a large tensor for the sake of a small part of it."""
    if name_of(node) not in _SELECTING or not all(map(is_tensor, [node, *sources])):
        return False
    whole = max(sources, key=lambda x: fx_graphs.seen(x).numel())
    if fx_graphs.is_weight(whole):  # such as a table of positions
        later = [x for x in node.graph.nodes if name_of(x) in PRODUCTS and is_tensor(x)]
        saved = [fx_graphs.work_of(x) for x in later if node in fx_graphs.ancestors([x])]
        if (
            max(saved, default=0)
            >= heuristics.WORK_FOR_A_COMPARED_ELEMENT * fx_graphs.seen(whole).numel()
        ):
            return False
    return bool(example(whole).numel() > 4 * example(node).numel())  # asking adds a guard


def _is_only_seen_by(reader: fx.Node, node: fx.Node) -> bool:
    """Whether a computed tensor has memory of its own, which no other node reads."""
    if node.op == "placeholder" or list(node.users) != [reader] or not is_tensor(node):
        return False
    own = fx_graphs.storages([node])
    shared = [x for x in node.all_input_nodes if own & fx_graphs.storages([x])]
    return all(_is_only_seen_by(node, x) for x in shared)


def _stays_as_it_is(node: fx.Node) -> bool:
    """Whether no later node edits this one's memory, or returns it."""
    own = fx_graphs.storages([node])
    while (node := node.next).op != "output":
        reads = own & fx_graphs.storages(node.all_input_nodes)
        if reads and own & fx_graphs.storages(effects_of(node).edited):
            return False
    return own.isdisjoint(fx_graphs.storages(node.all_input_nodes))


def _extract(
    graph: fx.Graph, moved: list[fx.Node], copied: set[fx.Node], symbols: list[sympy.Symbol]
) -> Once:
    arguments = fx_graphs.placeholders(graph)
    inputs = [x for x in moved if is_tensor(x) and x.op == "placeholder"]
    computed = [x for x in moved if tensors_of(x) and x.op != "placeholder"]
    sizes = list(dict.fromkeys(x for y in computed for x in y.all_input_nodes if not tensors_of(x)))
    results = [x for x in computed if not set(x.users) <= set(computed)]

    once = fx.Graph()
    copies = {x: once.placeholder(f"input_{at}") for at, x in enumerate([*sizes, *inputs])}
    for node in computed:
        copies[node] = once.node_copy(node, copies.__getitem__)
    once.output([copies[x] for x in results])
    program = _outline(inputs, computed, results)
    cache = OnceCache(program, list(program.inputs), _ROW_WISE)
    needs = [example(x).requires_grad for x in inputs + results]
    cache.identity += repr([needs, torch.is_grad_enabled()])
    has_rows = [cache.row_symbol in symbols_in(view) for view in program.results]
    values = [*map(symbol, program.symbols)], mapped(list(map(example, sizes)), size_of)

    last = arguments[-1]
    for at, node in enumerate(results):
        with graph.inserting_after(last):
            own = last = graph.placeholder(f"cached_{at}")
        last.meta |= {"example_value": example(node), "cached": at}
        if node in copied:
            with graph.inserting_after(node):
                own = graph.call_function(torch.clone, (last,))
            own.meta["example_value"] = example(node)
        node.replace_all_uses_with(own)
    for node in reversed(computed):
        graph.erase_node(node)
    function, places = GraphFunction(once), list(map(arguments.index, inputs))
    return Once(function, places, fx_graphs.function_of(symbols, values), has_rows, cache)


def _outline(inputs: list[fx.Node], computed: list[fx.Node], results: list[fx.Node]) -> Program:
    """The nodes as the `once` of a Program, which is never run but tells what they depend on."""
    numbers = itertools.count()
    views = {
        x: tuple([fx_graphs.view_of(next(numbers), y) for y in tensors_of(x)])
        for x in inputs + computed
    }

    def operation(node: fx.Node) -> Operation:
        given: list[Any] = [
            views.get(x) or mapped(example(x), size_of) for x in node.all_input_nodes
        ]
        given = views_in(given) if name_of(node) in _SHAPING else given
        places = {x: f"#{at}" for at, x in enumerate(node.all_input_nodes)}
        spelling = node.target, fx.node.map_arg((node.args, node.kwargs), places.get)
        arguments = {"given": given, "spelling": repr(spelling)}
        return Operation(name_of(node), arguments, views[node], **fx_graphs.origin_of(node))

    once = tuple(map(operation, computed))
    given, returned = (tuple([views[x][0] for x in nodes]) for nodes in (inputs, results))
    names = tuple([x.meta.get("source", "") for x in inputs])
    return Program(tuple(sorted(symbols_in(once))), given, names, {}, once, (), returned)
