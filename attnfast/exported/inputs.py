"""Checks the arrays that a loaded decoder is given, and finds the value of each symbol in them."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from attnfast.exported import expressions, nesting
from attnfast.exported.storage import Exported
from attnfast.program import ir
from attnfast.program.ir import View
from attnfast.program.sizes import Size, value_of

_REMEMBERED_SHAPES = 256
_Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # of each array, with its name
Named = dict[int, tuple[str, np.ndarray]]  # arrays by buffer, each with its name
Values = dict[str, Any]  # of symbols, by name


class UnservedSizesError(ValueError):
    """The inputs' sizes break an assumption of the trace that was exported."""


def readings_of(views: Sequence[View], beams: str) -> Iterator[tuple[str, int, int]]:
    """Each symbol that a size of these views gives, with that view's place and the dimension."""
    known = {beams}
    for at, view in enumerate(views):
        for dim, size in enumerate(view.shape):
            if len(unknown := ir.symbols_in(size) - known) == 1:
                known |= unknown
                yield unknown.pop(), at, dim


class Inputs:
    """What one exported decoder accepts."""

    def __init__(self, exported: Exported) -> None:
        self._nest, self._views = exported.inputs, exported.arguments
        self.batch, self._beams = exported.row_symbols
        self._readings = list(readings_of(self._views, self._beams))
        self._definitions = {x: expressions.parsed(y) for x, y in exported.definitions.items()}
        self._conditions = {x: expressions.parsed(x) for x in exported.conditions}
        self._values_for = functools.lru_cache(_REMEMBERED_SHAPES)(self._solved)
        read = {self._beams, *[symbol for symbol, _, _ in self._readings]}
        used = ir.symbols_in([exported.program, exported.encoder])
        if self.batch not in read or not used - read <= self._definitions.keys() - read:
            raise ValueError("it has a size that does not follow from the shapes of its inputs")
        if not read.isdisjoint(self._definitions):
            raise ValueError("it defines a size of its inputs")

    def read(self, inputs: Any, width: int) -> tuple[Named, Values]:
        """The arrays and the symbols' values. A sentence has up to `width` beams."""
        pairs = zip(nesting.arrays_in(inputs, self._nest, "inputs"), self._views, strict=True)
        named = {view.buffer: (name, _array_of(name, x, view)) for (name, x), view in pairs}
        shapes = tuple([(name, x.shape) for name, x in named.values()])
        return named, self._values_for(shapes, width)

    def _solved(self, shapes: _Shapes, width: int) -> Values:
        values, origins = {self._beams: width}, {self._beams: "beam"}
        for symbol, at, dim in self._readings:
            (name, shape), size = shapes[at], self._views[at].shape[dim]
            at_0, at_1 = (value_of(size, values | {symbol: x}) for x in (0, 1))
            scale, origin = max(at_1 - at_0, 1), f"{name}.shape[{dim}]"
            values[symbol] = (shape[dim] - at_0) // scale
            origin = f"({origin} - {at_0})" if at_0 else origin
            origins[symbol] = f"{origin} // {scale}" if scale > 1 else origin
            if symbol == self.batch and shape[dim] == 0:
                return values
        for name, shape in shapes:
            if 0 in shape:
                raise ValueError(f"{name} must have no size of 0, got shape {shape}")
        sizes = _Sizes(values, origins)
        for symbol in origins:
            sizes.require(f"{symbol} >= 1", values[symbol] >= 1)
        for symbol, definition in self._definitions.items():
            values[symbol] = definition(values)
            sizes.require(f"sizes that give {symbol} a value", values[symbol] is not None)
        for (name, shape), view in zip(shapes, self._views, strict=True):
            for dim, size in enumerate(view.shape):
                sizes.check_dimension(name, shape, dim, size)
        for text, condition in self._conditions.items():
            # Sentences leave and beams narrow, so it must hold for fewer of both as well.
            rows = [x for x in (self.batch, self._beams) if x in sizes.symbols_in(text)]
            for fewer in itertools.product(*[range(values[x], 0, -1) for x in rows]):
                now = values | dict(zip(rows, fewer, strict=True))
                _Sizes(now, origins).require(text, condition(now))
        return values


class _Sizes:
    """Raises errors that spell each symbol as the size of an input from which it was read."""

    def __init__(self, values: Values, origins: dict[str, str]) -> None:
        self._values, self._origins = values, origins

    def symbols_in(self, text: str) -> list[str]:
        return sorted(self._values.keys() & re.findall(r"\w+", text))

    def _spelled(self, text: str) -> str:
        return re.sub(r"\w+", lambda x: self._origins.get(x[0], x[0]), text)

    def require(self, text: str, holds: object) -> None:
        if not holds:
            got = ", ".join([f"{x} = {self._values[x]}" for x in self.symbols_in(text)])
            raise UnservedSizesError(self._spelled(f"the decoder needs {text}, got {got}"))

    def check_dimension(self, name: str, shape: tuple[int, ...], dim: int, size: Size) -> None:
        if shape[dim] != (wanted := value_of(size, self._values)):
            is_fixed = isinstance(size, int)
            why = "as in the example" if is_fixed else f"which is {self._spelled(str(size))}"
            raise ValueError(f"{name}.shape[{dim}] must be {wanted}, {why}, got shape {shape}")


def _array_of(name: str, given: Any, view: View) -> np.ndarray:
    """The contiguous and aligned array of an input, which is a copy only if it must be."""
    is_plain = type(given) is np.ndarray and given.flags.c_contiguous and given.flags.aligned
    if is_plain and given.dtype == view.dtype and given.ndim == len(view.shape):
        return given
    is_tensor = hasattr(given, "detach") and hasattr(given, "cpu")
    if not (is_tensor or isinstance(given, np.ndarray | np.generic)):
        raise TypeError(f"{name} must be an array or a tensor, got {type(given).__name__}")
    if (dtype := str(given.dtype).removeprefix("torch.")) != view.dtype:
        raise TypeError(f"{name} must have the example's dtype, {view.dtype}, got {dtype}")
    if given.ndim != len(view.shape):
        wanted = f"{len(view.shape)} dimensions, as in the example"
        raise ValueError(f"{name} must have {wanted}, got shape {tuple(given.shape)}")
    return np.require(np.asarray(given.numpy(force=True) if is_tensor else given), None, ["C", "A"])
