"""From the values of a Program's symbols to those of all its sizes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from attnfast.engine import dynamo
from attnfast.engine.program import Size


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
        names = ", ".join(map(str, self._symbols))
        sizes = ", ".join(map(dynamo.as_python, self.places))
        return eval(f"lambda {names}: [{sizes}]", {"math": math, "torch": torch})
