"""What a trace assumed about its sizes, beyond that each is at least 2."""

import operator
import re
from collections.abc import Collection
from typing import Any

import sympy
import torch

from attnfast.capture.dynamo import Trace
from attnfast.core.compiler_internals import tree_leaves
from attnfast.runtime.fx_graphs import SYMBOLIC, expression
from attnfast.runtime.refusal import is_users

# Sympy keeps these as they are, whatever it knows about their arguments.
_PLAIN = {"size", "numel", "getitem", "sym_size", "sym_numel", "add", "mul", "prod", "truediv"}
_COMPARISONS = {
    operator.eq: sympy.Eq,
    operator.ne: sympy.Ne,
    operator.lt: sympy.Lt,
    operator.le: sympy.Le,
    operator.gt: sympy.Gt,
    operator.ge: sympy.Ge,
}


def symbols_that_may_branch_at_one(trace: Trace) -> set[str]:
    """Those of which the user's Python asks something that 1 might answer otherwise.

    Dynamo takes a symbol for 2 or more, and so settles `if size == 1` without a guard.
    """
    found: set[str] = set()
    for node, (function, arguments, _) in trace.numbers.items():
        files = re.findall(r'File "(.*)", line', node.meta.get("stack_trace") or "")
        if (files and not is_users(files[-1])) or getattr(function, "__name__", function) in _PLAIN:
            continue
        given = [trace.numbers[x][2] if x in trace.numbers else x for x in tree_leaves(arguments)]
        sizes = [expression(x) if isinstance(x, SYMBOLIC) else x for x in given]
        symbols = {y for x in sizes if isinstance(x, sympy.Basic) for y in x.free_symbols}
        # Dynamo's symbols are positive integers to sympy, which knows no more of them.
        relation = _COMPARISONS.get(function) if symbols and len(sizes) == 2 else None
        if relation is None or relation(*sizes) not in (sympy.true, sympy.false):
            found |= set(map(str, symbols))
    return found


def assumptions(trace: Trace) -> list[Any]:
    """Sympy's relations between the symbols, but for those that hold of all sizes from 2 on."""
    return [x for x in trace.guarded_relations() if not holds_from_two_on(x)]


def holds_from_two_on(relation: Any) -> bool:
    """Torch's rule for `view` asks such things, as whether rows * keys differs from rows."""

    def is_less(a: Any, b: Any) -> bool:
        shifted = {x: sympy.Dummy(nonnegative=True) + 2 for x in relation.free_symbols}
        return (b - a).is_polynomial() and bool((b - a).xreplace(shifted).expand().is_positive)

    if isinstance(relation, sympy.Ge | sympy.Gt | sympy.Le | sympy.Lt):
        return is_less(relation.lts, relation.gts)
    if not isinstance(relation, sympy.Ne):
        return False
    left, right = relation.args
    if right == 0 and type(left).__name__ in ("Mod", "PythonMod"):
        return is_less(0, left.args[0]) and is_less(*left.args)
    return is_less(left, right) or is_less(right, left)


def decides_by_floats(trace: Trace) -> bool:
    """Whether an integer or a branch follows from a symbolic float, which sympy may regroup."""
    floats = {x for x, (_, _, value) in trace.numbers.items() if isinstance(value, torch.SymFloat)}
    floats = {x for x in floats if expression(trace.numbers[x][2]).free_symbols}
    return any(
        not isinstance(value, float | torch.SymFloat) and floats.intersection(tree_leaves(given))
        for _, given, value in trace.numbers.values()
    )


def holds_for_fewer(trace: Trace, symbols: Collection[str], sources: tuple[str, ...]) -> bool:
    """Whether no guard asks about these symbols, and only inputs of these sources have them."""
    if any(str(x) in symbols for guard in assumptions(trace) for x in guard.free_symbols):
        return False
    return all(x.startswith(sources) for x in trace.sources_with(symbols))
