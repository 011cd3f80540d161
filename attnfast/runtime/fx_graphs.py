"""Reads an fx graph of Dynamo's, whose nodes have fake tensors and symbolic sizes as examples."""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from attnfast.core.compiler_internals import as_python, tree_leaves
from attnfast.core.torch_internals import storage_of, version
from attnfast.program.ir import View
from attnfast.program.sizes import Polynomial, Size, symbol
from attnfast.runtime.refusal import OUR_CODE, place_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
MATRIX_PRODUCTS = {"matmul", "mm", "bmm", "einsum"}
PRODUCTS = {"linear", "int8_linear", "conv1d", "conv2d", "project", *MATRIX_PRODUCTS}


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(example(node), Tensor)


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [x for x in tree_leaves(example(node)) if isinstance(x, Tensor)]


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def evaluate(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    arguments, options = fx.node.map_arg((node.args, node.kwargs), value_of)
    if isinstance(node.target, str):
        return getattr(arguments[0], node.target)(*arguments[1:], **options)
    return node.target(*arguments, **options)


def fresh_like(tensor: Tensor) -> Tensor:
    """A tensor with this one's sizes and strides, which shares nothing with it."""
    layout = tensor.shape, tensor.stride()
    return torch.empty_strided(*layout, dtype=tensor.dtype, device=tensor.device)


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def tensor_inputs(graph: fx.Graph) -> list[fx.Node]:
    return list(filter(is_tensor, placeholders(graph)))


def results(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def storages(nodes: Iterable[fx.Node]) -> set[int]:
    return {own for node in nodes for x in tensors_of(node) if (own := storage_of(x)) is not None}


def is_edited(tensor: Tensor) -> bool:
    """Whether the graph edits this example, whose version is 0 unless it does."""
    return not tensor.is_inference() and version(tensor) > 0


def edited_storages(graph: fx.Graph) -> set[int | None]:
    """The storages that the graph edits, also through an alias such as `.data`."""
    return {storage_of(x) for node in graph.nodes for x in tensors_of(node) if is_edited(x)}


def drops_between_layers(node: fx.Node) -> bool:
    """Whether the node is a recurrent network with dropout, which fake tensors do not show."""
    if node.target not in (torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu):
        return False
    is_packed = not isinstance(node.args[2], list | tuple) or not isinstance(node.args[3], bool)
    layers, dropout, train = node.args[4 + is_packed : 7 + is_packed]
    return bool(train and dropout and layers != 1)


def ancestors(nodes: Iterable[fx.Node], goes_into: Callable[..., bool] = bool) -> set[fx.Node]:
    """The nodes themselves, and the inputs of each found node that it goes into."""
    found, left = set(), list(nodes)
    while left:
        if (node := left.pop()) not in found:
            found.add(node)
            left += node.all_input_nodes if goes_into(node) else []
    return found


def seen_shape(tensor: Tensor) -> list[int]:
    """The shape that a fake tensor had in the call that was traced. Asking adds no guard."""
    return [x.node.hint if isinstance(x, torch.SymInt) else x for x in tensor.shape]


def seen(node: fx.Node) -> Tensor:
    return torch.empty(seen_shape(example(node)), device="meta")


def is_weight(node: fx.Node) -> bool:
    source = node.meta.get("source", "")
    return isinstance(example(node), torch.nn.Parameter) or "._buffers[" in source


def weight_of(product: fx.Node) -> fx.Node:
    return list(filter(is_tensor, product.all_input_nodes))[:2][-1]


def rows_of(product: fx.Node) -> int:
    shape = seen(product).shape
    return shape.numel() // max(shape[1 if "conv" in name_of(product) else -1] if shape else 1, 1)


def work_of(product: fx.Node) -> int:
    return rows_of(product) * seen(weight_of(product)).numel()


def module_in(source: str) -> str:
    """The path of the submodule that a source leads through, or ""."""
    return ".".join(re.findall(r"_modules\['([^']*)'\]", source)) if source.startswith("L[") else ""


def _first_source(node: fx.Node) -> str:
    while "source" not in node.meta and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node.meta.get("source", "")


def owner_of(node: fx.Node) -> str:
    """The path of the submodule whose weight the node is or is derived from, or ""."""
    return module_in(_first_source(node))


def _is_of_weights(node: fx.Node) -> bool:
    return all(is_weight(x) for x in ancestors([node]) if x.op == "placeholder" and is_tensor(x))


def origin_of(node: fx.Node) -> dict[str, Any]:
    """An `Operation`'s module, line and sources.

    The module is the one whose weight a product or a cell uses, or else the one that made the node.
    """
    name, stack = name_of(node), [("", object), *node.meta.get("nn_module_stack", {}).values()]
    source, kind = stack[-1]
    module = re.sub(r"^.*(\]|\.cell_contents|\.__self__)\.?", "", source)
    if name in PRODUCTS or name.endswith("_cell"):
        inputs = list(filter(is_tensor if name in PRODUCTS else is_weight, node.all_input_nodes))
        weight = "".join([_first_source(x) for x in inputs[:2][-1:] if _is_of_weights(x)])
        module = module_in(weight) or module
        owner = re.fullmatch(r"(.*)\._(parameters|buffers)\[[^]]*\]", weight)
        if owner and not issubclass(kind, torch.nn.Linear):  # whose weight may be a table's too
            source = owner[1]
    return {"module": module, "line": place_of(node), "sources": (source,) if source else ()}


# ---- Sizes ----


def expression(size: Any) -> sympy.Basic:
    if not isinstance(size, SYMBOLIC):
        return sympy.Integer(size)
    node: Any = size.node
    return node.shape_env.simplify(node.expr)


def size_of(size: Any) -> Any:
    """A symbolic number as a Program has it. Any other constant stays as it is."""
    if isinstance(size, torch.SymInt):
        return _polynomial(expression(size))
    if isinstance(size, SYMBOLIC):
        return symbol(as_python(expression(size)), isinstance(size, torch.SymBool))
    return size


def view_of(buffer: int, tensor: Tensor, offset: Size = 0) -> View:
    shape = tuple(map(size_of, tensor.shape))
    # The stride of a single element means nothing, and would keep equal views from being equal.
    strides = [1 if a == 1 else size_of(b) for a, b in zip(shape, tensor.stride(), strict=True)]
    dtype = str(tensor.dtype).removeprefix("torch.")
    return View(buffer, shape, tuple(strides), offset, dtype, str(tensor.device))


def _polynomial(x: Any) -> Size:
    """A sympy size as a polynomial. Any other function of symbols becomes a new symbol."""
    parts = [x.base] * int(x.exp) if x.is_Pow and x.exp.is_Integer else x.args
    if (x.is_Add or x.is_Mul or x.is_Pow) and parts and all(part.is_integer for part in parts):
        return functools.reduce(operator.add if x.is_Add else operator.mul, map(_polynomial, parts))
    return int(x) if x.is_Integer else symbol(as_python(x))


def function_of(symbols: Sequence[sympy.Symbol], nest: object) -> Callable[..., Any]:
    """A function from the symbols' values to the same lists, with values in place of sizes."""

    def spelled(x: object) -> str:
        if isinstance(x, list | tuple):
            return f"[{', '.join(map(spelled, x))}]"
        return x.spelled("({})".format) if isinstance(x, Polynomial) else repr(x)

    code = compile(f"lambda {', '.join(map(str, symbols))}: {spelled(nest)}", OUR_CODE, "eval")
    return eval(code, {"math": math, "torch": torch})


def symbol_reader(graph: fx.Graph) -> tuple[list[sympy.Symbol], Callable[..., tuple[int, ...]]]:
    """The graph's symbols, and a function from the graph's arguments to their values."""
    found: dict[sympy.Basic, str] = {}
    for at, node in enumerate(placeholders(graph)):
        if isinstance(value := example(node), SYMBOLIC):
            found[expression(value)] = f"x[{at}]"
            continue
        for method, sizes in (("size", value.shape), ("stride", value.stride())):
            for dim, size in enumerate(sizes):
                found.setdefault(expression(size), f"x[{at}].{method}({dim})")
    symbols = [x for x in found if x.is_Symbol]
    return symbols, eval(f"lambda x: ({''.join(found[x] + ', ' for x in symbols)})")
