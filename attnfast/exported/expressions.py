"""Evaluates the arithmetic on sizes that an exported file spells out, without `eval`."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Values = Mapping[str, Any]  # of symbols, by name
Expression = Callable[[Values], Any]
_LONGEST = 2000


def _power(base: float, exponent: float) -> float:
    if abs(exponent) > 8 or abs(base) > 2**64:
        raise OverflowError("a power is too large")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: _power,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Not: operator.not_,
    ast.And: lambda *x: all(x),
    ast.Or: lambda *x: any(x),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"min": min, "max": max, "abs": abs, "float": float, "int": int},
    **{f"math.{x}": getattr(math, x) for x in ("sqrt", "floor", "ceil", "trunc", "log2")},
    **{"torch.sym_float": float, "torch._sym_sqrt": math.sqrt},
}


def parsed(text: str) -> Expression:
    """The function that arithmetic on sizes stands for. Any other text raises a ValueError.

    The function gives None where the arithmetic has no value, as for a division by zero.
    """
    if len(text) > _LONGEST:
        raise ValueError(f"its arithmetic on sizes has {len(text):,} characters")
    try:
        function = _function_of(ast.parse(text, mode="eval").body)
    except (KeyError, SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text!r:.100} is no arithmetic on sizes") from None

    def value_or_none(values: Values) -> Any:
        try:
            return value if -(2**63) < (value := function(values)) < 2**63 else None
        except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError):
            return None

    return value_or_none


def _function_of(node: ast.expr) -> Expression:
    function: Callable[..., Any]
    match node:
        case ast.Constant(int() | float() as number):
            return lambda _: number
        case ast.Name(name):
            return operator.itemgetter(name)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            function, arguments = _OPERATORS[type(sign)], [left, right]
        case ast.UnaryOp(unary, operand):
            function, arguments = _OPERATORS[type(unary)], [operand]
        case ast.BoolOp(connective, arguments):
            function = _OPERATORS[type(connective)]
        case ast.Call(callee, arguments, []):
            function = _FUNCTIONS[ast.unparse(callee)]
        case _:
            raise KeyError(node)
    parts = list(map(_function_of, arguments))
    return lambda values: function(*[part(values) for part in parts])
