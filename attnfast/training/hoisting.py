"""Splits a call's graph into `once` and the rest.

Which inputs will come again is a guess, and only speed depends on it: `once_cache` compares them.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from attnfast import backends, heuristics
from attnfast.capture import dynamo
from attnfast.capture.attention.call import OPERATORS
from attnfast.capture.attention.replay import example, name_of
from attnfast.capture.attention.scores import fused_scores
from attnfast.capture.attention.sums import weighted_sum
from attnfast.program.sizes import SizeTable
from attnfast.runtime import fx_graphs
from attnfast.runtime.fx_graphs import is_tensor
from attnfast.runtime.state import HOISTED, Note

_NARROWEST_KEYS = 4

_MATRIX_PRODUCTS = {"matmul", "mm", "bmm", "einsum"}
PRODUCTS = {"linear", "int8_linear", "conv1d", "conv2d", "project", *_MATRIX_PRODUCTS}
# Given the first rows of their inputs, these give the first rows of their results.
_ROW_WISE = PRODUCTS - _MATRIX_PRODUCTS | set(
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
    sizes: Callable[..., list[int]]  # from the call's symbols
    fixed: list[int]  # the places of the symbols that it depends on, other than `rows`
    rows: int | None  # the place of a symbol for whose smaller values the first rows will do
    has_rows: list[bool]  # for each result
    notes: list[Note]
    identity: str  # the same for two that give the same results, in the same layout


def split_once(
    graph: fx.Graph, symbols: list[sympy.Symbol], repeated: Collection[fx.Node], trains: bool
) -> Once | None:
    """The graph takes the results of `once` as further arguments. repeated came last time too."""
    exposed = fx_graphs.edited_storages(graph) | fx_graphs.storages(fx_graphs.results(graph))
    keys = _keys_of_attention(graph, trains)
    invariant = _invariant_nodes(graph, invariant_inputs(graph, repeated, trains), exposed)

    behind_keys = fx_graphs.ancestors(keys, lambda _: True)
    products = [x for x in graph.nodes if x in invariant and name_of(x) in PRODUCTS and x.users]
    products = [
        x for x in products if x in behind_keys or _rows_of(x) >= heuristics.FEWEST_HOISTED_ROWS
    ]
    if trains and not keys:
        products = [x for x in products if work_of(x) >= heuristics.SMALLEST_HOISTED_IN_TRAINING]
    wanted = set(products)
    for key in [x for x in keys if x in invariant]:
        if trains or not fx_graphs.ancestors([key], is_tensor).isdisjoint(products):
            wanted.add(key)
    # A score vector's gradient is deferred along with its key's. An int8 one has to be unpacked.
    scores = [x for x in graph.nodes if x.target is fused_scores and x.args[1] in wanted]
    vectors = [x.args[2] for x in scores if x.args[2] in invariant]
    wanted |= {x for x in vectors if trains or _comes_from_int8(x)}
    if not wanted:
        return None
    moved = fx_graphs.ancestors(wanted, is_tensor)
    notes = [
        Note(HOISTED, fx_graphs.submodule_of(_weight_of(x)), "projection of the keys")
        for x in products
    ]
    return _extract(graph, [x for x in graph.nodes if x in moved], symbols, exposed, notes, trains)


def invariant_inputs(graph: fx.Graph, repeated: Collection[fx.Node], trains: bool) -> set[fx.Node]:
    """Those that are likely to come again. One that is edited or returned is the call's own."""
    exposed = fx_graphs.edited_storages(graph) | fx_graphs.storages(fx_graphs.results(graph))
    invariant = {
        *repeated,
        *[x for key in _keys_of_attention(graph, trains) for x in _sources_of(key)],
    }
    invariant |= {x for x in fx_graphs.placeholders(graph) if is_weight(x)}
    return {x for x in invariant if exposed.isdisjoint(fx_graphs.storages([x]))}


def _keys_of_attention(graph: fx.Graph, trains: bool) -> list[fx.Node]:
    """With gradients the values too."""
    functions = (fused_scores, *OPERATORS, *([weighted_sum] if trains else []))
    return [node.args[1] for node in graph.nodes if node.target in functions]


def _sources_of(key: fx.Node) -> list[fx.Node]:
    """The inputs that give each key a vector. Earlier weights, which change, give it a number."""
    least = _NARROWEST_KEYS * math.prod(fx_graphs.seen(key).shape[:-1])
    found = [x for x in fx_graphs.ancestors([key], is_tensor) if x.op == "placeholder"]
    return [x for x in found if is_tensor(x) and fx_graphs.seen(x).numel() >= least]


def _comes_from_int8(node: fx.Node) -> bool:
    sources = filter(is_tensor, fx_graphs.ancestors([node], is_tensor))
    return any(example(x).dtype == torch.int8 for x in sources)


def is_weight(node: fx.Node) -> bool:
    return isinstance(example(node), torch.nn.Parameter) or "._buffers[" in node.meta["source"]


def _weight_of(product: fx.Node) -> fx.Node:
    return list(filter(is_tensor, product.all_input_nodes))[:2][-1]


def _rows_of(product: fx.Node) -> int:
    shape = fx_graphs.seen(product).shape
    return shape.numel() // max(shape[1 if "conv" in name_of(product) else -1] if shape else 1, 1)


def work_of(product: fx.Node) -> int:
    return _rows_of(product) * fx_graphs.seen(_weight_of(product)).numel()


def _invariant_nodes(
    graph: fx.Graph, inputs: set[fx.Node], exposed: set[int | None]
) -> set[fx.Node]:
    """The tensors that depend on those inputs and on sizes alone.

    One that is edited or returned must be the call's own, so nothing is derived from it earlier.
    """
    invariant, usable, modes = set(inputs), set(inputs), 0
    for node in graph.nodes:
        if node.target in (dynamo.SET_GRAD_MODE, *dynamo.AUTOCAST):
            modes += node.meta["nesting"]
        elif is_tensor(node) and name_of(node) in _PURE and not modes and node.all_input_nodes:
            sources = [x for x in node.all_input_nodes if not _sizes_in([x])]
            is_pure = "out" not in node.kwargs and not node.kwargs.get("inplace")
            if is_pure and sources and usable.issuperset(sources):
                invariant.add(node)
                if exposed.isdisjoint(fx_graphs.storages([node])):
                    usable.add(node)
                elif not fx_graphs.storages([node]).isdisjoint(fx_graphs.storages(sources)):
                    invariant.remove(node)
    return invariant


def _extract(
    graph: fx.Graph,
    moved: list[fx.Node],
    symbols: list[sympy.Symbol],
    exposed: set[int | None],
    notes: list[Note],
    trains: bool,
) -> Once:
    arguments, tensors = fx_graphs.placeholders(graph), list(filter(is_tensor, moved))
    inputs = [x for x in tensors if x.op == "placeholder"]
    computed = [x for x in tensors if x.op != "placeholder"]
    sizes = list(dict.fromkeys(x for y in computed for x in y.all_input_nodes if not is_tensor(x)))
    results = [x for x in computed if not set(x.users) <= set(computed)]

    once, table = fx.Graph(), SizeTable(symbols)
    places = [[table.place_of(fx_graphs.expression(y)) for y in _sizes_in([x])] for x in sizes]
    given = [once.placeholder(f"size_{at}") for at in range(len(table.places))]
    copies: dict[fx.Node, Any] = {
        x: tuple([given[at] for at in own]) if isinstance(example(x), tuple) else given[own[0]]
        for x, own in zip(sizes, places, strict=True)
    }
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
    described = [
        *[
            (x.target, fx.node.map_arg((x.args, x.kwargs), list(once.nodes).index))
            for x in once.nodes
        ],
        *[(x.dtype, x.device, x.requires_grad) for x in map(example, inputs)],
        *[(x.shape, x.stride(), x.dtype) for x in map(example, (*inputs, *results))],
        (list(table.places), fixed, rows, torch.is_grad_enabled(), trains, backends.forced.name),
        torch.is_inference_mode_enabled(),
    ]
    return Once(
        fx_graphs.as_function(once),
        [arguments.index(x) for x in inputs],
        table.evaluate,
        list(map(symbols.index, fixed)),
        None if rows is None else symbols.index(rows),
        has_rows,
        notes,
        repr(described),
    )


def _sizes_in(nodes: Sequence[fx.Node]) -> list[Any]:
    """Of those that are a size or a whole shape."""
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
