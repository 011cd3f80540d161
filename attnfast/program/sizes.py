"""From the values of a Program's symbols to those of all its sizes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from attnfast.capture import dynamo
from attnfast.program.ir import Size


def function_of(symbols: Sequence[sympy.Symbol], nest: Any) -> Callable[..., Any]:
    """From the symbols' values to the same lists, with the value of each size in its place."""

    def spelled(x: Any) -> str:
        if isinstance(x, list):
            return f"[{', '.join(map(spelled, x))}]"
        return "None" if x is None else dynamo.as_python(x)

    names = ", ".join(map(str, symbols))
    return eval(f"lambda {names}: {spelled(nest)}", {"math": math, "torch": torch})


class SizeTable:
    """Sizes are entered first, and then evaluated together, by one generated function."""

    def __init__(self, symbols: Sequence[sympy.Symbol]) -> None:
        self._symbols = symbols
        self.places: dict[Size, int] = {}

    def place_of(self, size: Size) -> int:
        return self.places.setdefault(size, len(self.places))

    @functools.cached_property
    def evaluate(self) -> Callable[..., list[Any]]:
        """evaluate(*the symbols' values) -> each size, at its place."""
        return function_of(self._symbols, list(self.places))
