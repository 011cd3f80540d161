"""An fx graph as a plain function. Under a profiler, each of its nodes is an event."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from attnfast.core import events
from attnfast.program.ir import Operation
from attnfast.program.observer import Observer
from attnfast.runtime import fx_graphs
from attnfast.runtime.refusal import OUR_CODE

_ASSIGNMENT = re.compile(r"^    (\w+) = ", re.MULTILINE)


class GraphFunction:
    """It holds none of the graph's examples."""

    def __init__(self, graph: fx.Graph) -> None:
        code = graph.python_code("self")  # its first argument, which is the observer or None
        self._source, self._names = code.src, code.globals
        self._plain = self._compiled(code.src)
        nodes = [x for x in graph.nodes if x.op != "placeholder" and fx_graphs.tensors_of(x)]
        nodes = [x for x in nodes if fx_graphs.name_of(x) != "getitem"]
        self._places = {node.name: at for at, node in enumerate(nodes)}
        self._operations = [Operation(_kind_of(x), {}, (), **fx_graphs.origin_of(x)) for x in nodes]

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if not events.is_profiling():
            return self._plain(None, *arguments)
        with Observer([self._operations], lambda x: events.current.operation(x, int)) as observer:
            return self._observed(observer, *arguments)

    @functools.cached_property
    def _observed(self) -> Callable[..., Sequence[Any]]:
        def announced(line: re.Match[str]) -> str:
            place = self._places.get(line[1])
            return line[0] if place is None else f"    self(0, {place})\n{line[0]}"

        return self._compiled(_ASSIGNMENT.sub(announced, self._source))

    def _compiled(self, source: str) -> Callable[..., Sequence[Any]]:
        exec(compile(source, OUR_CODE, "exec"), self._names)
        return self._names["forward"]


def _kind_of(node: fx.Node) -> str:
    """As a Program would call it."""
    name = fx_graphs.name_of(node).strip("_")
    return "cell" if name.endswith("_cell") else name.removeprefix("fused_")
