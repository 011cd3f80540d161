"""A call of a kernel, and how a rule says that it has none for an operation."""

from collections.abc import Callable
from typing import NamedTuple

from attnfast.program.ir import View
from attnfast.program.sizes import Polynomial

FLOATS = ("float32", "float16", "bfloat16")


class Scalar(NamedTuple):
    """A constant operand. It takes the place of a buffer's number in a view."""

    value: float | Polynomial | tuple[int, ...]
    dtype: str


class KernelCall(NamedTuple):
    kernel: str
    operands: dict[str, View]
    function: str = ""  # an activation, or what the kernel "strided" computes
    slope: float = 0.0


Calls = list[KernelCall]
# By an operation's kind. Each gets the operation and its arguments, in their order.
Rules = dict[str, Callable[..., Calls]]


class Unserved(Exception):
    pass


def require(holds: object) -> None:
    if not holds:
        raise Unserved
