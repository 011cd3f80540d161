"""What a captured graph holds, and the way from one to a plain function."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from attnfast.capture.attention.replay import example, is_edited, tensors_of
from attnfast.core.torch_internals import storage_of


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def results(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def storages(nodes: Iterable[fx.Node]) -> set[int | None]:
    return {storage_of(x) for node in nodes for x in tensors_of(node)}


def edited_storages(graph: fx.Graph) -> set[int | None]:
    """An edit through `.data` bumps the version of that alias's example."""
    return {storage_of(x) for node in graph.nodes for x in tensors_of(node) if is_edited(x)}


def ancestors(nodes: Iterable[fx.Node], goes_into: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The nodes themselves, and the inputs of each found node that it goes into."""
    found, left = set(), list(nodes)
    while left:
        if (node := left.pop()) not in found:
            found.add(node)
            left += node.all_input_nodes if goes_into(node) else []
    return found


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(example(node), Tensor)


def seen_shape(tensor: Tensor) -> list[int]:
    """In the call that was captured. Asking adds no guard."""
    return [x.node.hint if isinstance(x, torch.SymInt) else x for x in tensor.shape]


def seen(node: fx.Node) -> Tensor:
    """A tensor without data, with the shape that the node had in the call that was captured."""
    return torch.empty(seen_shape(example(node)), device="meta")


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def submodule_of(node: Any) -> str:
    """The name of the submodule whose weight the node is or is derived from, or ""."""
    while isinstance(node, fx.Node) and "source" not in node.meta and node.all_input_nodes:
        node = node.all_input_nodes[0]
    source = node.meta.get("source", "") if isinstance(node, fx.Node) else ""
    names = re.findall(r"_modules\['([^']*)'\]", source)
    return ".".join(names) if source.startswith("L['module']") else ""


def symbol_reader(graph: fx.Graph) -> tuple[list[sympy.Symbol], Callable[..., tuple[int, ...]]]:
    """The graph's symbols, and a function from the graph's arguments to their values."""
    found: dict[Any, str] = {}
    for at, node in enumerate(placeholders(graph)):
        if isinstance(value := example(node), torch.SymInt):
            found[expression(value)] = f"x[{at}]"
            continue
        for method, sizes in (("size", value.shape), ("stride", value.stride())):
            for dim, size in enumerate(sizes):
                found.setdefault(expression(size), f"x[{at}].{method}({dim})")
    symbols = [x for x in found if x.is_Symbol]
    return symbols, eval(f"lambda x: ({''.join(found[x] + ', ' for x in symbols)})")


def as_function(graph: fx.Graph) -> Callable[..., Sequence[Any]]:
    """It holds none of the graph's examples."""
    code = graph.python_code("self")
    exec(compile(code.src, "<attnfast graph>", "exec"), code.globals)
    return code.globals["forward"].__get__(object())
