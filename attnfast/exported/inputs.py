"""Checks the arrays that a loaded decoder is given, and finds the value of each symbol in them."""

import functools
import itertools
import re
from typing import Any

import numpy as np

from attnfast.exported import expressions, nesting
from attnfast.exported.storage import Exported
from attnfast.program import ir
from attnfast.program.ir import View
from attnfast.program.passes.sentences import name_of
from attnfast.program.sizes import Size, value_of

_REMEMBERED_SHAPES = 256
_Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # of each array, with its name


class Inputs:
    def __init__(self, exported: Exported) -> None:
        self._nest, self._views = exported.inputs, exported.arguments
        self.batch, self._beams = (str(name_of(x)) for x in exported.program.given[0].shape)
        self._definitions = {x: expressions.parsed(y) for x, y in exported.definitions.items()}
        self._conditions = {x: expressions.parsed(x) for x in exported.conditions}
        self._values_for = functools.lru_cache(_REMEMBERED_SHAPES)(self._solved)
        free = itertools.count()
        nesting.filled(self._nest, free)
        if next(free) != len(self._views):
            raise ValueError("its inputs are not those of its nest")

    def read(self, inputs: Any, width: int) -> tuple[dict[int, np.ndarray], dict[str, Any]]:
        """The arrays by buffer, and the symbols' values. A sentence has up to `width` beams."""
        named = zip(nesting.arrays_in(inputs, self._nest, "inputs"), self._views, strict=True)
        arrays = [(name, view.buffer, _array_of(name, x, view)) for (name, x), view in named]
        values = self._values_for(tuple([(name, x.shape) for name, _, x in arrays]), width)
        return {buffer: x for _, buffer, x in arrays}, values

    def _solved(self, shapes: _Shapes, width: int) -> dict[str, Any]:
        values: dict[str, Any] = {self._beams: width}
        origins = {self._beams: "beam"}  # where each symbol was read
        for (name, shape), view in zip(shapes, self._views, strict=True):
            for dim, (size, got) in enumerate(zip(view.shape, shape, strict=False)):
                if len(unknown := [*ir.symbols_in(size) - values.keys()]) == 1:
                    at_0, at_1 = (value_of(size, values | {unknown[0]: x}) for x in (0, 1))
                    values[unknown[0]] = (got - at_0) // max(at_1 - at_0, 1)
                    origins[unknown[0]] = f"{name}.shape[{dim}]"
        for (name, shape), view in zip(shapes, self._views, strict=True):
            if len(shape) != len(view.shape):
                raise ValueError(
                    f"{name} must have {len(view.shape)} dimensions, got shape {shape}"
                )
        if values[self.batch] == 0:
            return values
        for name, shape in shapes:
            if 0 in shape:
                raise ValueError(f"{name} must have no size of 0, got shape {shape}")
        for symbol, definition in self._definitions.items():
            values[symbol] = definition(values)
        for (name, shape), view in zip(shapes, self._views, strict=True):
            _check_shape(name, shape, view, values, origins)
        for text, holds in self._conditions.items():
            self._check_condition(text, holds, values, origins)
        return values

    def _check_condition(
        self, text: str, holds: Any, values: dict[str, Any], origins: dict[str, str]
    ) -> None:
        """Sentences leave and beams narrow, so it must hold for fewer of both as well."""
        names = set(re.findall(r"\w+", text)) & values.keys()
        rows = [x for x in (self.batch, self._beams) if x in names]
        for fewer in itertools.product(*[range(values[x], 0, -1) for x in rows]):
            if not holds(now := values | dict(zip(rows, fewer, strict=True))):
                spelled = re.sub(r"\w+", lambda x: origins.get(x[0], x[0]), text)
                got = ", ".join([f"{origins.get(x, x)} = {now[x]}" for x in sorted(names)])
                raise ValueError(f"this decoder was exported for {spelled}, got {got}")


def _array_of(name: str, given: Any, view: View) -> np.ndarray:
    is_tensor = hasattr(given, "detach") and hasattr(given, "cpu")
    if not (is_tensor or isinstance(given, np.ndarray)):
        raise TypeError(f"{name} must be an array or a tensor, got {type(given).__name__}")
    if (dtype := str(given.dtype).removeprefix("torch.")) != view.dtype:
        raise TypeError(f"{name} must have the example's dtype, {view.dtype}, got {dtype}")
    return np.require(np.asarray(given.numpy(force=True) if is_tensor else given), None, ["C", "A"])


def _check_shape(
    name: str, shape: tuple[int, ...], view: View, values: dict[str, Any], origins: dict[str, str]
) -> None:
    def spelled(size: Size) -> str:
        return re.sub(r"[a-z]\w*", lambda x: origins.get(x[0], x[0]), str(size))

    for dim, (size, got) in enumerate(zip(view.shape, shape, strict=True)):
        if got != (wanted := value_of(size, values)):
            why = "as in the example" if isinstance(size, int) else f"which is {spelled(size)}"
            raise ValueError(f"{name}.shape[{dim}] must be {wanted}, {why}, got shape {shape}")
