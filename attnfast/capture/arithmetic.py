"""Guards that Python's arithmetic gives what sympy made of it.

Dynamo hands sizes and counters to sympy, which regroups floats and takes int(a / b) for a // b.
"""

import torch
from torch import fx

from attnfast.capture.dynamo import Trace
from attnfast.core.compiler_internals import as_python, tree_leaves
from attnfast.runtime.fx_graphs import SYMBOLIC, expression

_FLOATS = (float, torch.SymFloat)
_EXACT = "add sub mul prod neg eq ne lt le gt ge and_ or_ not_"  # unless an argument is a float


def conditions(trace: Trace) -> list[str]:
    """A source that must be true for each operation on numbers that sympy may get wrong."""
    found: list[str] = []
    floats: dict[fx.Node, str] = {}  # the source of each, as Python computes it

    def in_sympy(value: object) -> str:
        if isinstance(value, SYMBOLIC):
            return f"({trace.source_of_size(as_python(expression(value)))})"
        return trace.name_for(value)

    for node, (function, arguments, value) in trace.numbers.items():
        leaves = tree_leaves(arguments)  # `math.prod` takes a list
        sources = {x for x in leaves if isinstance(x, fx.Node)}
        if not (callable(function) and sources <= trace.numbers.keys()):
            continue  # an input, or the size of a tensor
        values = [trace.numbers[x][2] if isinstance(x, fx.Node) else x for x in arguments]
        numbers = [trace.numbers[x][2] if isinstance(x, fx.Node) else x for x in leaves]
        has_floats = any(isinstance(x, _FLOATS) for x in numbers)
        if getattr(function, "__name__", "") in _EXACT.split() and not has_floats:
            continue
        given = [floats.get(x) if isinstance(x, fx.Node) else None for x in arguments]
        given = [x or in_sympy(y) for x, y in zip(given, values, strict=True)]
        in_python = f"{in_sympy(function)}({', '.join(map(str, given))})"
        if isinstance(value, _FLOATS):
            floats[node] = in_python
            found.append(f"math.isclose({in_python}, {in_sympy(value)}, rel_tol=1e-12)")
        else:  # Dynamo's guard on a comparison of floats may have been rearranged once more
            is_comparison = has_floats and isinstance(value, torch.SymBool)
            found.append(f"{in_python} == {bool(value) if is_comparison else in_sympy(value)}")
    return [x for x in found if "[" in x or not trace.reader([x])(trace.local)[0]]
