"""Adds to a model folder the file with which it translates without torch."""

from pathlib import Path

import torch

from attnfast.exported.exporting import export_with_notes
from attnfast.int8 import quantize
from attnfast.rnnsearch.config import END, ModelConfig
from attnfast.rnnsearch.exported import export_path, origin
from attnfast.rnnsearch.folder import Blueprint
from attnfast.rnnsearch.model import pad
from attnfast.rnnsearch.search import first_state, step_of
from attnfast.rnnsearch.weights import load_model
from attnfast.support.errors import InputError
from attnfast.support.native import import_cpu_kernels
from attnfast.support.saving import check_writable

_EXAMPLE_LENGTHS = (7, 4, 6)


def export_folder(folder: Path, int8: bool = False) -> Path:
    """Export the folder's saved weights on the CPU, and return the file's path."""
    notes, path = origin(folder, Blueprint.load(folder), int8), export_path(folder, int8)
    check_writable(path)
    if isinstance(reason := import_cpu_kernels(), str):
        raise InputError(f"an export needs the CPU kernels, but {reason}")
    model, blueprint = load_model(folder)
    if origin(folder, blueprint, int8) != notes:
        raise InputError(f"{folder} changed while it was read: export it once training has ended")
    model = quantize(model.eval()) if int8 else model.eval()
    try:
        export_with_notes(
            path,
            step_of(model),
            (_example(model.config),),
            model.output,
            lambda source: first_state(model, source),
            notes,
        )
    except ValueError as error:
        raise InputError(f"{folder}: {error}") from None
    return path


def _example(config: ModelConfig) -> torch.Tensor:
    """A padded batch of sources that this model can read."""
    most = config.locations if config.attention == "location" else max(_EXAMPLE_LENGTHS)
    words = range(END + 1, config.source_vocabulary)
    sources = [
        [*(words[(length + at) % len(words)] for at in range(length - 1)), END][-most:]
        for length in _EXAMPLE_LENGTHS
    ]
    return pad(sources, torch.device("cpu"))
