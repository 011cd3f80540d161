"""Says where an operation has a kernel, but is so large that torch's operator is faster."""

from collections.abc import Mapping, Sequence

from attnfast import heuristics
from attnfast.program.ir import Operation, product, symbols_in
from attnfast.program.sizes import Size, value_of

_SPECIAL_EXPONENTS = (1, 2, 3, -1, 0.5, -0.5)
# How many elements one counts as, where a kernel takes them one at a time.
_WITHOUT_VECTORS = 8


def torch_is_faster(operation: Operation, sizes: Mapping[str, int] | None = None) -> bool:
    """Whether to leave an operation to torch if it is there. `sizes` has the known symbols."""
    values = {**dict.fromkeys(symbols_in(operation), heuristics.USUAL_SIZE), **(sizes or {})}

    def count(shape: Sequence[Size]) -> int:
        return value_of(product(shape), values)

    kind, given = operation.kind, operation.arguments
    if kind in ("conv1d", "conv2d", "convolution"):
        filters, results = given["weight"].shape[1:], count(operation.results[0].shape)
        if given["groups"] != 1:  # few filters share each patch
            return results * _WITHOUT_VECTORS >= heuristics.FEWEST_ELEMENTS_IN_TORCH
        # The kernel stays ahead for 1x1 filters, and for a location term's one or two channels.
        is_deep = count(filters[:1]) > 2 and count(filters[1:]) > 1
        return is_deep and results * count(filters) >= heuristics.SMALLEST_CONVOLUTION_IN_TORCH
    if kind == "index_select":  # the kernel keeps up where it copies whole rows
        is_last = given["dim"] in (-1, len(given["self"].shape) - 1)
        elements = count(operation.results[0].shape) * is_last
    elif kind in ("gather", "scatter", "scatter_add"):
        elements = count(given["index"].shape)
    elif kind == "pow" and given["exponent"] not in _SPECIAL_EXPONENTS:
        elements = count(operation.results[0].shape) * _WITHOUT_VECTORS
    elif kind == "sum" and operation.results[0].dtype == "int64":
        elements = count(given["self"].shape) * _WITHOUT_VECTORS
    elif kind in ("sum", "mean", "amax", "amin", "any", "all") and _has_many_dims(operation):
        elements = count(given["self"].shape)
    else:
        return False
    return elements >= heuristics.FEWEST_ELEMENTS_IN_TORCH


def _has_many_dims(reduction: Operation) -> bool:
    dims = reduction.arguments.get("dim")
    return not isinstance(dims, int) and len(dims or ()) != 1
