"""Translates with a model folder's export, if that is up to date. It needs no torch."""

import contextlib
import functools
import hashlib
import threading
from pathlib import Path
from typing import Any

import numpy as np

from attnfast.decoding.hypothesis import Hypothesis
from attnfast.exported.decoder import Decoder, load
from attnfast.rnnsearch.batching import padded
from attnfast.rnnsearch.config import ModelConfig
from attnfast.rnnsearch.folder import EXPORTED, EXPORTED_INT8, WEIGHTS, Blueprint, reading
from attnfast.rnnsearch.search_options import search_with
from attnfast.rnnsearch.translation import TextTranslator
from attnfast.support import lfs
from attnfast.support.errors import InputError
from attnfast.support.native import import_cpu_kernels


class UnusableExportError(InputError):
    """An export is stale or cannot be read. The folder's model may still be sound."""


def export_path(folder: Path, int8: bool) -> Path:
    return folder / (EXPORTED_INT8 if int8 else EXPORTED)


def has_export(folder: Path, int8: bool) -> bool:
    """Whether the folder has this export, and this machine the kernels to run it."""
    return export_path(folder, int8).exists() and not isinstance(import_cpu_kernels(), str)


def origin(folder: Path, blueprint: Blueprint, int8: bool) -> dict[str, str]:
    """The notes of an export made from this folder now: its precision, and each file's digest."""
    notes = {name: hashlib.sha256(x).hexdigest() for name, x in blueprint.files().items()}
    lfs.check_file(folder / WEIGHTS)
    # All of it, since neither its date nor the checksum in its header would show an edit.
    with reading(folder / WEIGHTS), open(folder / WEIGHTS, "rb") as weights:
        notes[WEIGHTS] = hashlib.file_digest(weights, "sha256").hexdigest()
    return notes | {"precision": "int8" if int8 else "float32"}


def _note_origin(
    found: list[dict[str, str]], folder: Path, blueprint: Blueprint, int8: bool
) -> None:
    with contextlib.suppress(InputError, OSError):
        found.append(origin(folder, blueprint, int8))


class ExportedTranslator(TextTranslator):
    def __init__(self, folder: Path, int8: bool) -> None:
        """Load the folder's export, or raise `UnusableExportError`."""
        blueprint, path = Blueprint.load(folder), export_path(folder, int8)
        self.source, self.target, self._config = (
            blueprint.source,
            blueprint.target,
            blueprint.config,
        )
        # Hashing the weights takes half as long as loading does, and needs no GIL.
        found: list[dict[str, str]] = []
        hashing = threading.Thread(target=_note_origin, args=(found, folder, blueprint, int8))
        hashing.start()
        try:
            self._decoder: Decoder = load(path)
        except ValueError as error:
            raise UnusableExportError(str(error)) from None
        except OSError as error:
            raise UnusableExportError(f"cannot read {path}: {error.strerror or error}") from None
        finally:
            hashing.join()
        expected = found[0] if found else origin(folder, blueprint, int8)  # which raises again
        for name, value in expected.items():
            if self._decoder.notes.get(name) != value:
                raise UnusableExportError(f"{path} is stale: it was not made with this {name}")

    @property
    def config(self) -> ModelConfig:
        return self._config

    def _generate(
        self, sources: list[list[int]], seeds: np.ndarray | None, **options: Any
    ) -> list[list[Hypothesis]]:
        inputs = (np.array(padded(sources), np.int64),)
        search = functools.partial(self._decoder.search, inputs, seeds)
        return search_with(search, sources, **options)
