"""All that differs between Triton's interpreter and a GPU, and how kernels are declared."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.target_info import is_hip

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


def _interpreted_range(*bounds: Any, num_stages: Any = None) -> range:
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else int(x) for x in bounds))


# Triton 3.6 cannot interpret a `range` whose bound is a run-time value.
span = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """One special-function instruction, where a division takes several."""
    if INTERPRETED:
        y = 1.0 / x
    elif is_hip():
        y = libdevice.fast_dividef(1.0, x)
    else:
        y = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    return y


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The default, TF32, would keep only 11 bits of a float32."""
    return tl.dot(a, b, input_precision="ieee" if INTERPRETED or is_hip() else "tf32x3")


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """The interpreter spreads a scalar comparison as integers, which Triton 3.9's loads refuse."""
    return tl.where(condition, True, False) if INTERPRETED else condition


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, except that no size, stride or mask address causes another compilation."""
    unspecialised = [
        name
        for name, annotation in inspect.get_annotations(function).items()
        if annotation is tl.int32 or annotation is tl.int64 or name in ("live", "mask")
    ]
    return triton.jit(function, do_not_specialize=unspecialised)
