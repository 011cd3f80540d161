"""Writes a decoder, with its weights, to one file that runs without torch."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.capture import cache
from attnfast.decoding import nests
from attnfast.decoding.search import Step
from attnfast.exported import storage
from attnfast.exported.decoder import cpu_kernels
from attnfast.exported.example import Example, first_state_itself
from attnfast.runtime.refusal import Refusal
from attnfast.support.extras import require
from attnfast.support.saving import FilePath, check_writable, write_file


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
    functions = first_state_itself if encode is None else encode, step, output
    for name, function in zip(("encode", "step", "output"), functions, strict=True):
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
        if watcher := cache.watcher(*nests.tensors_in(example)):
            raise Refusal(watcher)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng([]),
            backends.use_backend("cpu"),
        ):
            exported = _checked_snapshot(Example(example, functions[0]), *functions)
    except Refusal as refusal:
        place = f", at {refusal.place}" if refusal.place else ""
        raise ValueError(f"the decoder cannot be exported: {refusal}{place}") from None
    write_file(path, storage.to_bytes(exported._replace(notes=notes)))


def _checked_snapshot(example: Example, *functions: Callable[..., Any]) -> storage.Exported:
    try:
        with cache.capturing():
            from attnfast.exported import agreement, snapshot, tracing  # these import Dynamo

            source, arguments = tracing.Source(*functions), example.arguments_for(example.inputs)
            traced = tracing.traced(example.given(), arguments, source)
            exported = snapshot.snapshot(traced, example.tensors, example.nest)
    except Refusal as refusal:
        if str(refusal).startswith("Dynamo"):  # the code may not run at all
            example.try_as_written(*functions[1:])
        raise
    at_one = agreement.check_and_find_conditions(_reread(exported), traced, source, example)
    return exported._replace(conditions=exported.conditions + at_one)


def _reread(exported: storage.Exported) -> storage.Exported:
    """What `load` will find in the file."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "decoder.safetensors")).write_bytes(storage.to_bytes(exported))
        return storage.read(path)
