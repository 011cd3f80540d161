"""Makes chosen Python floats inputs of a traced graph, so that one capture serves all values."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import config
from torch._dynamo.variables import SymNodeVariable
from torch._dynamo.variables.builder import VariableBuilder

from attnfast.runtime.fx_graphs import example, results
from attnfast.runtime.refusal import FloatsDecideSizes, Refusal

_wrap = VariableBuilder._wrap


class FloatInputs:
    def __init__(self, wanted: Collection[str] = ()) -> None:
        """`wanted` has the sources of the floats."""
        self._wanted, self._nodes = wanted, set[fx.Node]()
        self.sources: dict[str, str] = {}  # of those that were read, by their symbols

    @contextlib.contextmanager
    def traced(self) -> Iterator[None]:
        def wrap(builder: Any, value: Any) -> Any:
            if type(value) is not float or builder.source.name not in self._wanted:
                return _wrap(builder, value)
            with config.patch(specialize_float=False):
                variable = builder.wrap_symfloat(value)
            if isinstance(variable, SymNodeVariable):  # NaN and infinity stay constants
                self._nodes.add(node := variable.as_proxy().node)
                self.sources[str(example(node).node.expr)] = builder.source.name
                node.args[0].meta["grapharg"].pass_arg_as_tensor = False
            return variable

        with mock.patch.object(VariableBuilder, "_wrap", wrap):
            yield

    def check_is_no_size(self, value: object) -> None:
        """Refuse a size that comes from one of several floats, as in a mask of widths.

        Guards would ask of each whether it is 0, 1 or the whole length, and seldom hold again.
        """
        if not isinstance(value, torch.SymInt) or len(self._wanted) < 2:
            return
        if names := sorted(self.sources.keys() & map(str, value.node.expr.free_symbols)):
            raise FloatsDecideSizes(self.sources[names[0]])

    def unwrap(self, graph: fx.Graph) -> None:
        """Dynamo reads each float out of a tensor. Let the graph take the float itself."""
        for node in [x for x in graph.nodes if x in self._nodes]:
            (given,) = node.all_input_nodes
            given.meta["example_value"], given.type = example(node), None
            node.replace_all_uses_with(given)
            graph.erase_node(node)
        if self.sources and any(x.target is torch.scalar_tensor for x in results(graph)):
            raise Refusal("it keeps or returns a float, whose arithmetic must be Python's")
