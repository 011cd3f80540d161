"""The weights of a loaded decoder, and those that are made of them when it is loaded."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from attnfast.program.ir import View
from attnfast.program.sizes import Size

_CACHE_LINE = 64
LINE_OUTPUTS = 16  # as in csrc/cpu/decoding/call.h
Multiply = Callable[[np.ndarray, np.ndarray, np.ndarray], None]  # rows, a packed weight, the result


class Weights:
    def __init__(
        self, arrays: Mapping[int, np.ndarray], taken: Iterable[int], multiply: Multiply
    ) -> None:
        """`taken` has the numbers of the other buffers."""
        self.arrays, self._multiply = dict(arrays), multiply
        self._numbers = itertools.count(max([*arrays, *taken]) + 1)
        self._packed: dict[View, View] = {}
        self._products: dict[tuple[View, View], View] = {}

    def new_buffer(self) -> int:
        return next(self._numbers)

    def new_view(self, shape: tuple[Size, ...]) -> View:
        return View(self.new_buffer(), (), (), 0, "float32", "cpu").laid_out(shape)

    def add(self, array: np.ndarray) -> View:
        view = self.new_view(array.shape)
        self.arrays[view.buffer] = np.ascontiguousarray(array)
        return view

    def matrix_of(self, view: Any) -> np.ndarray | None:
        """The numbers that a view stands for, if it is a float32 matrix among the weights."""
        if not isinstance(view, View) or view.buffer not in self.arrays or view.dtype != "float32":
            return None
        layout: Any = (*view.shape, *view.strides, view.offset)
        if len(view.shape) != 2 or any(type(x) is not int or x < 0 for x in layout):
            return None
        array, (*strides, offset) = self.arrays[view.buffer], [4 * x for x in layout[2:]]
        if not 0 < math.prod(layout[:2]) <= array.size:  # a stride of 0 could ask for any memory
            return None
        return np.ndarray(layout[:2], np.float32, array.data, offset, strides)  # which checks them

    def packed(self, view: Any) -> View | None:
        """A matrix as lines of 16 outputs for each input, with zeros after its last output."""
        if (matrix := self.matrix_of(view)) is not None and view not in self._packed:
            self._packed[view] = self.add(_packed(matrix))
        return None if matrix is None else self._packed[view]

    def product(self, rows: View, packed: View, outputs: Any) -> View:
        """`rows @ weight.T` on our kernels, for a weight that is packed."""
        if (rows, packed) not in self._products:
            matrix = np.ascontiguousarray(self.matrix_of(rows))
            result = _new_aligned((len(matrix), outputs), np.float32)
            self._multiply(matrix, self.arrays[packed.buffer], result)
            self._products[rows, packed] = self.add(result)
        return self._products[rows, packed]

    def keep_only(self, used: set[Any], aligned: set[Any]) -> None:
        """Free the others, and put those that are `aligned` at the start of a cache line."""
        arrays, self.arrays = self.arrays, {}
        for at in used & arrays.keys():
            self.arrays[at] = _aligned(arrays.pop(at)) if at in aligned else arrays[at]


def _packed(matrix: np.ndarray) -> np.ndarray:
    outputs, inputs = matrix.shape
    if missing := -outputs % LINE_OUTPUTS:
        matrix = np.concatenate([matrix, np.zeros((missing, inputs), np.float32)])
    packed = _new_aligned((len(matrix) // LINE_OUTPUTS, inputs, LINE_OUTPUTS), np.float32)
    packed[...] = matrix.reshape(-1, LINE_OUTPUTS, inputs).swapaxes(1, 2)
    return packed


def _new_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Or each of a kernel's vectors would lie in two cache lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + _CACHE_LINE, np.uint8)
    start = -room.__array_interface__["data"][0] % _CACHE_LINE
    return room[start : start + size].view(dtype).reshape(shape)


def _aligned(array: np.ndarray) -> np.ndarray:
    if array.__array_interface__["data"][0] % _CACHE_LINE == 0:
        return array
    copy = _new_aligned(array.shape, array.dtype)
    copy[...] = array
    return copy
