"""Suits a loaded decoder to this build's kernels. The file holds none of this, so it may change."""

from typing import Any

import numpy as np

from attnfast.exported.storage import Exported
from attnfast.program import ir
from attnfast.program.ir import Operations, Program
from attnfast.program.passes.invariants import key_cache

_CACHE_LINE = 64


def prepared(exported: Exported, module: Any) -> tuple[Program, Operations, dict[int, np.ndarray]]:
    """The Program, its encoder and the weights by buffer."""
    used = [x.buffer for x in ir.views_in([exported.program, exported.encoder])]
    program = _with_key_caches(exported.program, max([*used, *exported.weights]) + 1, module)
    weights = {buffer: _aligned(x) for buffer, (_, x) in exported.weights.items()}
    return program, exported.encoder, weights


def _with_key_caches(program: Program, buffer: int, module: Any) -> Program:
    def width_of(_: str, width: int, activation: str) -> int:
        return module.cache_width(width) if activation == "tanh" else 0

    changing = {*range(len(program.given)), *ir.written_by(program.step)} - program.invariant
    once, step = list(program.once), list(program.step)
    for at, operation in enumerate(step):
        cached = key_cache(operation, buffer + at, width_of)
        if cached and not cached.reads & changing:
            once.append(cached)
            step[at] = operation._replace(
                arguments=operation.arguments | {"key_cache": cached.results[0]}
            )
    return program._replace(once=tuple(once), step=tuple(step))


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts a cache line, or each of a kernel's vectors would lie in two."""
    room = np.empty(array.nbytes + _CACHE_LINE, np.uint8)
    start = -room.ctypes.data % _CACHE_LINE
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
