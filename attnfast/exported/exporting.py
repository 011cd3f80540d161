"""Writes a decoder, with its weights, to one file that runs without torch."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.capture import cache
from attnfast.decoding import nests
from attnfast.decoding.search import Step
from attnfast.decoding.state import sentences_in
from attnfast.exported import nesting, storage
from attnfast.exported.agreement import Comparison, Source
from attnfast.exported.decoder import cpu_kernels
from attnfast.exported.storage import Exported
from attnfast.program import ir
from attnfast.program.sizes import value_of
from attnfast.runtime.refusal import Refusal
from attnfast.support.extras import require
from attnfast.support.saving import FilePath, check_writable, write_file

_BEAMS = 3  # of the step that is traced


def export(
    path: FilePath,
    step: Step,
    example: Any,
    output: Callable[[Tensor], Tensor],
    *,
    encode: Callable[..., Any] | None = None,
) -> None:
    """Write a step and its output layer, compiled, with their weights as they are now.

    `attnfast.load` then searches with them, without torch. If they cannot be exported, or give
    other results than as written, this raises a ValueError that says why, and writes nothing.

    Args:
        step: as for `generate`, and so is output.
        example: a first state, of tensors. Its sizes of 1 stay fixed, but for the batch.
        encode: gives the first state, which may hold memories, and is exported too. The example is
            then a tuple of its arguments.
    """
    export_with_notes(path, step, example, output, encode, {})


def export_with_notes(
    path: FilePath, step: Step, example: Any, output: Any, encode: Any, notes: dict[str, str]
) -> None:
    """As `export`. The loaded decoder has these `notes`."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    source = Source(_as_it_is if encode is None else encode, step, output)
    for name, function in source._asdict().items():
        if not callable(function):
            raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    if encode is not None and not isinstance(example, tuple):
        raise TypeError(
            f"example must be a tuple of encode's arguments, got {type(example).__name__}"
        )
    if any(nests.is_memory(x) for _, x in nests.leaves(example, "example")):
        raise TypeError("example must hold no memory: give encode, which makes it from tensors")
    cpu_kernels()
    require("safetensors", "export")
    check_writable(Path(path))
    try:
        with torch.no_grad(), torch.random.fork_rng([]), backends.use_backend("cpu"):
            contents = _contents(source, _Example(example, source), notes)
    except Refusal as refusal:
        place = f", at {refusal.place}" if refusal.place else ""
        raise ValueError(f"the decoder cannot be exported: {refusal}{place}") from None
    write_file(path, contents)


def _as_it_is(state: Any) -> Any:
    return state


class _Example:
    """The user's example, as plain copies with at least two sentences."""

    def __init__(self, example: Any, source: Source) -> None:
        self.nest = nesting.described(example, "example", torch.is_tensor)
        self._is_a_state = source.encode is _as_it_is
        for name, x in nesting.arrays_in(example, self.nest, "example"):
            if not x.is_cpu or x.numel() == 0:
                got = f"shape {tuple(x.shape)} on {x.device}"
                raise ValueError(f"{name} must be on the CPU, and not empty, got {got}")
        self.inputs = _with_tensors(example, _plain)
        if self._encoded(source) == 1:
            self.inputs = _with_tensors(
                self.inputs, lambda x: torch.cat([x, x]) if x.shape[:1] == (1,) else x
            )
            with contextlib.suppress(Exception):
                self._encoded(source)
        if self.batch < 2:
            raise ValueError("example must have two sentences or more, got one")

    def _encoded(self, source: Source) -> int:
        self.state = source.encode(*self.arguments_for(_with_tensors(self.inputs, _plain)))
        self.batch = sentences_in(self.state)[0]
        return self.batch

    def arguments_for(self, inputs: Any) -> tuple[Any, ...]:
        return (inputs,) if self._is_a_state else inputs

    @property
    def tensors(self) -> list[Tensor]:
        return [x for _, x in nesting.arrays_in(self.inputs, self.nest, "example")]

    def given(self) -> list[Tensor]:
        """Tokens and the state's tensors, with beams."""
        rows = [torch.zeros(self.batch, dtype=torch.int64), *nests.tensors_in(self.state)]
        return [_plain(x.unsqueeze(1).expand(-1, _BEAMS, *x.shape[1:])) for x in rows]

    def cut(self, exported: Exported, values: dict[str, Any]) -> Any:
        """The inputs, cut to the sizes that these values of the symbols give them."""
        views = dict(zip(map(id, self.tensors), exported.arguments, strict=True))
        keys = min(
            [x for name, x in values.items() if name not in _rows_of(exported)], default=None
        )

        def cut(x: Tensor) -> Tensor:
            sizes = [
                value_of(y, values) if ir.symbols_in(y) <= values.keys() else None
                for y in views[id(x)].shape
            ]
            own = _plain(x[tuple(map(slice, sizes))])
            might_be_lengths = x.dim() == 1 and x.dtype == torch.int64 and keys == 1
            return own.clamp(max=1) if might_be_lengths else own

        return _with_tensors(self.inputs, cut)


def _with_tensors(nest: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return nests.mapped(nest, lambda x: change(x) if isinstance(x, Tensor) else x)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _rows_of(exported: Exported) -> list[str]:
    """The symbols of the sentences and of the beams."""
    return list(map(str, exported.program.given[0].shape))


def _contents(source: Source, example: _Example, notes: dict[str, str]) -> bytes:
    if watcher := cache.watcher(*example.tensors):
        raise Refusal(watcher)
    with cache.capturing():
        from attnfast.exported import snapshot, tracing

        traced = tracing.traced(example.given(), example.arguments_for(example.inputs), *source)
        exported = snapshot.snapshot(traced, example.tensors, example.nest)._replace(notes=notes)
    batch, beams = _rows_of(exported)
    for symbol, what in ((batch, "sentence"), (beams, "beam")):
        if symbol in traced.may_branch_at_one:
            raise Refusal(f"its Python may take another branch for a single {what}")
    free = sorted(ir.symbols_in(exported.arguments) & traced.values.keys() - {batch})
    sizes = {name: traced.values[name] for name in (batch, *free)}

    def check(**changed: int) -> None:
        values = sizes | changed
        inputs = example.cut(exported, values)
        comparison.check(inputs, example.arguments_for(inputs), values[batch])

    with _as_refusals("on the example"):
        comparison = Comparison(_reread(exported), source)
        check()
    with _as_refusals("on one sentence"):
        check(**{batch: 1})
    at_least_two = [x for x in exported.definitions if tracing.symbols_in(x) == {x}]
    for symbol in free:
        # Two sizes that are alike in the example may have to be so, as a source's and its mask's.
        alike = [x for x in free if sizes[x] == sizes[symbol]]
        for ones in ([symbol], alike):
            with contextlib.suppress(Refusal), _as_refusals("at a size of 1"):
                check(**dict.fromkeys(ones, 1))
                check(**dict.fromkeys([*ones, batch], 1))
                break
        else:
            at_least_two.append(symbol)
    at_least_two += traced.may_branch_at_one.intersection(free).difference(at_least_two)
    conditions = [*[f"{x} >= 2" for x in at_least_two], *exported.conditions]
    return storage.to_bytes(exported._replace(conditions=conditions))


def _reread(exported: Exported) -> Exported:
    """What `load` will find in the file."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "decoder.safetensors")).write_bytes(storage.to_bytes(exported))
        return storage.read(path)


@contextlib.contextmanager
def _as_refusals(where: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"{where}, {refusal}") from None
    except (
        ArithmeticError,
        AssertionError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise Refusal(f"{where}, it raised {error!r:.300}") from error
