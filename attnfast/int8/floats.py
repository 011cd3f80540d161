"""An int8 weight as floats, for code that reads `.weight`. An edit of those floats raises."""

import weakref

import torch
from torch import Tensor

from attnfast.core import torch_internals
from attnfast.int8 import rounding

# By the id of the lines, so that tied layers share one: the floats, their original, and marks.
read: dict[int, tuple[Tensor, Tensor, object]] = {}


def floats_of(lines: Tensor, scales: Tensor, balance: Tensor, dtype: torch.dtype) -> Tensor:
    """An int8 weight as floats, which are built at the first read and then kept."""
    # Comparing the lines would take as long as a product, and new ones come with new factors.
    of_lines = lines.is_inference() or torch_internals.version(lines)
    marks = dtype, of_lines, scales.numpy().tobytes(), balance.numpy().tobytes()
    if id(lines) not in read:
        weakref.finalize(lines, read.pop, id(lines), None)
    if id(lines) not in read or read[id(lines)][2] != marks:
        with torch.inference_mode(False):
            original = rounding.as_floats(lines, scales, balance, dtype).contiguous()
            read[id(lines)] = torch_internals.copy_on_write(original), original, marks
    return read[id(lines)][0]


def is_edited(lines: object) -> bool:
    if id(lines) not in read or torch_internals.is_unwritten(floats := read[id(lines)][0]):
        return False
    original = read[id(lines)][1]
    is_alike = (floats.shape, floats.dtype) == (original.shape, original.dtype)
    return not (is_alike and torch.allclose(floats, original, 0, 0, equal_nan=True))


def check_is_unedited(lines: object) -> None:
    if is_edited(lines):
        del read[id(lines)]
        raise RuntimeError(
            "a quantized layer's weight was edited, which cannot reach its int8 numbers: "
            "edit the original model, then call attnfast.quantize again"
        )
