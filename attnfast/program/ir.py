"""A Program: typed operations over numbered buffers. It is plain data, and prints.

No operation edits an argument, and none only makes a view: an argument is itself a `View`. Until
`passes.buffers` shares them, each buffer is written once.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

Size = Any  # an int, or a sympy expression in the Program's symbols
Sizes = tuple[Size, ...]


def simplified(size: Size) -> Size:
    """In a form in which equal sizes compare equal."""
    size = sympy.expand(size) if isinstance(size, sympy.Expr) else size
    return int(size) if isinstance(size, sympy.Integer) else size


def product(sizes: Iterable[Size]) -> Size:
    return simplified(math.prod(sizes))


def dense_strides(shape: Sizes) -> Sizes:
    return tuple([product(shape[dim + 1 :]) for dim in range(len(shape))])


class View(NamedTuple):
    """A tensor in a buffer. A buffer is a tensor's memory, from its first element to its last."""

    buffer: Any
    shape: Sizes
    strides: Sizes
    offset: Size
    dtype: torch.dtype
    device: torch.device

    @property
    def extent(self) -> Size:
        """The elements from its first to its last."""
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        return 0 if 0 in self.shape else simplified(sum(reaches) + 1)

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in pairs)

    def laid_out(self, shape: Sequence[Size], strides: Sequence[Size] | None = None) -> "View":
        shape = tuple(shape)
        own = dense_strides(shape) if strides is None else tuple(strides)
        return self._replace(shape=shape, strides=own)

    def as_rows(self) -> "View | None":
        """As a matrix, if its rows are dense and evenly spaced."""
        *leading, columns = self.shape
        if columns != 1 and self.strides[-1] != 1:
            return None
        spaced = [(size, step) for size, step in zip(leading, self.strides[:-1], strict=True)]
        spaced = [pair for pair in spaced if pair[0] != 1]
        if any(a[1] != product(b) for a, b in itertools.pairwise(spaced)):
            return None
        return self.laid_out((product(leading), columns), (spaced[-1][1] if spaced else columns, 1))

    def __repr__(self) -> str:
        text = f"%{self.buffer}{list(self.shape)}"
        if not self.is_contiguous:
            text += f" by {list(self.strides)}"
        return text if self.offset == 0 else f"{text} from {self.offset}"


def mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    """The same lists and dicts, with each view and constant in them changed."""
    if isinstance(nest, dict):
        return {key: mapped(part, change) for key, part in nest.items()}
    if isinstance(nest, list | tuple) and not isinstance(nest, View):
        return [mapped(part, change) for part in nest]
    return change(nest)


def views_in(nest: Any) -> Iterator[View]:
    found: list[Any] = []
    mapped(nest, found.append)
    return (x for x in found if isinstance(x, View))


class Operation(NamedTuple):
    name: str  # of a torch operator, as "aten.add.Tensor", or of a function in `definitions`
    arguments: dict[str, Any]
    results: tuple[View, ...]  # each fills a buffer of its own
    # It draws random numbers or only checks something, so it runs at every step, in its turn.
    has_effects: bool = False

    @property
    def kind(self) -> str:
        """Its name without a namespace, an overload, or the mark of an operator in place."""
        return self.name.split(".")[1].removesuffix("_") if "." in self.name else self.name

    @property
    def reads(self) -> set[int]:
        return {view.buffer for view in views_in(self.arguments)}

    @property
    def writes(self) -> set[int]:
        return {view.buffer for view in self.results}

    def __repr__(self) -> str:
        results = ", ".join(f"{x}: {str(x.dtype).removeprefix('torch.')}" for x in self.results)
        given = ", ".join(f"{name}={x}" for name, x in self.arguments.items() if x is not None)
        return f"{results or '_'} = {self.name}({given})"


class Program(NamedTuple):
    symbols: tuple[sympy.Symbol, ...]  # run-time sizes, such as the numbers of rows and of keys
    # Buffers 0, 1, ... are the inputs, read where they lie. The first few are the step's `given`.
    inputs: tuple[View, ...]
    constants: dict[int, Tensor]  # by buffer: tensors that the step spells out
    once: tuple[Operation, ...]  # what does not change from step to step
    step: tuple[Operation, ...]
    # One for each that is given and then, as `outputs`, those that no later step reads.
    results: tuple[View, ...]
    output_count: int = 0

    @property
    def given(self) -> tuple[View, ...]:
        return self.inputs[: len(self.results) - self.output_count]

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.results[len(self.given) :]

    @property
    def invariant(self) -> frozenset[int]:
        """The places of the state that a step returns as they came."""
        places = range(1, len(self.given))
        return frozenset([at for at in places if self.results[at] == self.inputs[at]])

    @property
    def may_draw(self) -> bool:
        """Whether its step may use torch's random generator."""
        return any(x.has_effects and x.results for x in self.step)

    @property
    def contents(self) -> list[Any]:
        """All its views and constants, as a nest."""
        operations = [[x.arguments, x.results] for x in (*self.once, *self.step)]
        return [self.inputs, self.results, operations]

    def sizes(self) -> list[sympy.Basic]:
        """All that depend on its symbols."""
        found: list[Any] = []
        mapped([self.contents, [view[1:4] for view in views_in(self.contents)]], found.append)
        return [size for size in found if isinstance(size, sympy.Basic)]

    def readers(self, buffer: int) -> int:
        """How many operations and results use it."""
        operations = sum([buffer in x.reads for x in (*self.once, *self.step)])
        return operations + sum([x.buffer == buffer for x in self.results])

    def new_buffer(self) -> int:
        written = [buffer for x in (*self.once, *self.step) for buffer in x.writes]
        return max([len(self.inputs) - 1, *self.constants, *written]) + 1

    def with_views(self, change: Callable[[View], View]) -> "Program":
        def changed(x: Operation) -> Operation:
            arguments = mapped(x.arguments, lambda y: change(y) if isinstance(y, View) else y)
            return x._replace(arguments=arguments, results=tuple(map(change, x.results)))

        once, step = (tuple(map(changed, part)) for part in (self.once, self.step))
        return self._replace(once=once, step=step, results=tuple(map(change, self.results)))

    def __repr__(self) -> str:
        parts = {"once": self.once, "each step": self.step}
        lines = [f"given {list(self.given)}"]
        for title, operations in parts.items():
            lines += [f"{title}:", *[f"  {operation}" for operation in operations]]
        return "\n".join([*lines, f"return {list(self.results)}"])
