"""A Program: typed operations over numbered buffers. It is plain data, and prints.

No operation only makes a view: an argument is itself a `View`. Until `passes.buffers` has run, no
operation edits an argument, and each buffer is written once.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from attnfast.program.sizes import Polynomial, Size

Sizes = tuple[Size, ...]


def product(sizes: Sequence[Size]) -> Size:
    return math.prod(sizes)  # type: ignore[return-value]


def dense_strides(shape: Sizes) -> Sizes:
    return tuple([product(shape[dim + 1 :]) for dim in range(len(shape))])


def extent(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """The number of elements from a tensor's first to its last, gaps included."""
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    return 0 if 0 in shape else sum(reaches) + 1


class View(NamedTuple):
    """A tensor in a buffer. A buffer is a tensor's memory, from its first element to its last."""

    buffer: Any
    shape: Sizes
    strides: Sizes
    offset: Size
    dtype: str  # as torch names it, such as "float32"
    device: str

    @property
    def extent(self) -> Size:
        return extent(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in pairs)

    def laid_out(self, shape: Sequence[Size], strides: Sequence[Size] | None = None) -> "View":
        own = dense_strides(tuple(shape)) if strides is None else tuple(strides)
        return self._replace(shape=tuple(shape), strides=own)

    def as_rows(self) -> "View | None":
        """The same elements as a matrix, if its rows are dense and evenly spaced."""
        *leading, columns = self.shape
        spaced = [pair for pair in zip(leading, self.strides, strict=False) if pair[0] != 1]
        is_even = all(a[1] == product(b) for a, b in itertools.pairwise(spaced))
        if not is_even or (columns != 1 and self.strides[-1] != 1):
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


def leaves(nest: object) -> Iterator[object]:
    """The views and constants in nested lists, tuples and dicts, or in a whole operation."""
    if isinstance(nest, (dict, list, tuple)) and not isinstance(nest, View):
        for part in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(part)
    else:
        yield nest


def views_in(nest: object) -> list[View]:
    return [x for x in leaves(nest) if isinstance(x, View)]


def sizes_in(nest: object) -> list[Polynomial]:
    """The symbolic numbers in a nest, and the symbolic sizes, strides and offsets of its views."""
    layouts = [view[1:4] for view in views_in(nest)]
    return [size for size in leaves([nest, layouts]) if isinstance(size, Polynomial)]


def symbols_in(nest: object) -> set[str]:
    return {name for size in sizes_in(nest) for name in size.symbols}


class Operation(NamedTuple):
    """One call. An edit's result is a copy of its argument `whole`, with `self` changed."""

    name: str  # of a torch operator, as "aten.add.Tensor", or of a function in `definitions`
    arguments: dict[str, Any]
    results: tuple[View, ...]  # each fills a buffer of its own, unless it is in place
    # It draws random numbers or only checks something, so it runs at every step, in its turn.
    has_effects: bool = False
    module: str = ""  # the path of the submodule that it comes from
    line: str | None = None  # of the user's code
    is_in_place: bool = False
    # The step may have drawn numbers or edited an input by now, so it cannot start again.
    is_past_retry: bool = False
    sources: tuple[str, ...] = ()  # how Python reaches its modules from the call's arguments

    @property
    def kind(self) -> str:
        """The operator's name without its namespace, its overload or a trailing underscore."""
        return self.name.split(".")[1].removesuffix("_") if "." in self.name else self.name

    def label(self) -> str:
        """Its name in a profile, such as "attention.score: scores (decoder.py:31)"."""
        kind = self.kind.strip("_")
        name = f"{self.module}: {kind}" if self.module else kind
        return f"{name} ({os.path.basename(self.line)})" if self.line else name

    def with_origin_of(self, other: "Operation") -> "Operation":
        return self._replace(module=other.module, line=other.line, sources=other.sources)

    @property
    def draws(self) -> bool:
        return self.has_effects and bool(self.results)

    @property
    def reads(self) -> set[int]:
        return {view.buffer for view in views_in(self.arguments)}

    @property
    def writes(self) -> set[int]:
        return {view.buffer for view in self.results}

    def with_views(self, change: Callable[[View], View]) -> "Operation":
        arguments = mapped(self.arguments, lambda x: change(x) if isinstance(x, View) else x)
        return self._replace(arguments=arguments, results=tuple(map(change, self.results)))

    def __repr__(self) -> str:
        results = ", ".join(f"{x}: {x.dtype}" for x in self.results)
        given = ", ".join(f"{name}={x}" for name, x in self.arguments.items() if x is not None)
        return f"{results or '_'} = {self.name}({given})"


Operations = tuple[Operation, ...]


def copy_of(source: View, result: View) -> Operation:
    return Operation("copy", {"source": source}, (result,))


def read_by(operations: Sequence[Operation]) -> set[int]:
    return {buffer for operation in operations for buffer in operation.reads}


def written_by(operations: Sequence[Operation]) -> dict[int, View]:
    """Map each buffer that the operations write to its first result, which spans it."""
    return {view.buffer: view for x in reversed(operations) for view in x.results}


class Program(NamedTuple):
    symbols: tuple[str, ...]  # run-time sizes, such as the numbers of rows and of keys
    # Buffers 0, 1, ... are the inputs, read where they lie. The first few are the step's `given`.
    inputs: tuple[View, ...]
    names: tuple[str, ...]  # of the inputs: how Python reaches each from the call's arguments
    constants: dict[View, Any]  # tensors that the step spells out, as nested lists
    once: Operations  # what does not change from step to step
    step: Operations
    # One for each that is given and then, as `outputs`, those that no later step reads.
    results: tuple[View, ...]
    output_count: int = 0

    @property
    def operations(self) -> Operations:
        return self.once + self.step

    @property
    def given(self) -> tuple[View, ...]:
        return self.inputs[: len(self.results) - self.output_count]

    @property
    def outputs(self) -> tuple[View, ...]:
        return self.results[len(self.given) :]

    @property
    def invariant(self) -> frozenset[int]:
        """The positions of the state's tensors that a step returns unchanged."""
        places = set(range(1, len(self.given))).difference(written_by(self.step))
        return frozenset([at for at in places if self.results[at] == self.inputs[at]])

    @property
    def changing(self) -> set[int]:
        """The buffers whose contents may differ from step to step."""
        return {*range(len(self.given)), *written_by(self.step)} - self.invariant

    @property
    def hoisted(self) -> list[View]:
        """The results of `once` that the step uses."""
        used = read_by(self.step) | {view.buffer for view in self.results}
        return [view for buffer, view in written_by(self.once).items() if buffer in used]

    def new_buffer(self) -> int:
        known = [len(self.inputs) - 1, *[x.buffer for x in self.constants]]
        return max([*known, *written_by(self.operations)]) + 1

    def renumbered(self, numbers: dict[int, int]) -> "Program":
        def change(view: View) -> View:
            return view._replace(buffer=numbers.get(view.buffer, view.buffer))

        once, step = (tuple([x.with_views(change) for x in y]) for y in (self.once, self.step))
        return self._replace(once=once, step=step, results=tuple(map(change, self.results)))

    def __repr__(self) -> str:
        lines = [f"given {list(self.given)}"]
        for title, operations in (("once", self.once), ("each step", self.step)):
            lines += [f"{title}:", *[f"  {operation}" for operation in operations]]
        return "\n".join([*lines, f"return {list(self.results)}"])
