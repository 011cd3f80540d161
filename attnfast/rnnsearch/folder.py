"""The model folder: what it holds, and how it is checked on loading.

config.json                 format version and ModelConfig
source.spm, target.spm      SentencePiece vocabularies
model.safetensors           the best weights
checkpoint.safetensors      the latest weights and the optimiser, needed only to resume
exported.safetensors        the model compiled to run without torch; optional
exported-int8.safetensors   the same with int8 weights
loss.png                    the loss of each epoch
.attnfast-lock              held by the run that is training
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from attnfast.rnnsearch.config import ModelConfig
from attnfast.rnnsearch.vocabulary import Vocabulary
from attnfast.support import lfs
from attnfast.support.errors import InputError, argument, spelling_arguments

FORMAT = 1
CONFIG, SOURCE, TARGET = "config.json", "source.spm", "target.spm"
WEIGHTS, CHECKPOINT, LOSS_PLOT = "model.safetensors", "checkpoint.safetensors", "loss.png"
EXPORTS = EXPORTED, EXPORTED_INT8 = "exported.safetensors", "exported-int8.safetensors"
MODEL_FILES = (CONFIG, SOURCE, TARGET, WEIGHTS, CHECKPOINT, *EXPORTS)


@dataclass(frozen=True)
class Blueprint:
    """What stays the same throughout training, and gives the weights their meaning."""

    config: ModelConfig
    source: Vocabulary
    target: Vocabulary

    @classmethod
    def load(cls, folder: Path) -> "Blueprint":
        if not (folder / CONFIG).is_file():
            why = f"it has no {CONFIG}" if folder.is_dir() else "there is no such folder"
            raise InputError(f"{folder} is not a model folder: {why}")
        with reading(folder / CONFIG):
            saved = json.loads((folder / CONFIG).read_bytes())
            if saved["format"] > FORMAT:
                raise InputError(
                    f"{folder} has format {saved['format']}, but this attnfast reads up to "
                    f"format {FORMAT}: upgrade attnfast"
                )
            config = _model_config(saved["model"])
        return cls(config, _load_vocabulary(folder / SOURCE), _load_vocabulary(folder / TARGET))

    def files(self) -> dict[str, bytes]:
        config = json.dumps({"format": FORMAT, "model": asdict(self.config)}, indent=2) + "\n"
        return {
            CONFIG: config.encode(),
            SOURCE: self.source.serialized,
            TARGET: self.target.serialized,
        }


def holds_model(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / CHECKPOINT).exists()


def check_vacant(folder: Path, expected: Mapping[str, bytes] | None = None) -> None:
    """Refuse a folder where saving would replace a model, or a file other than those `expected`."""
    remedy = f"set {argument('overwrite')} to replace it, or choose another {argument('out')}"
    if holds_model(folder):
        raise InputError(
            f"{folder} already holds a model: set {argument('resume')} to go on training it, "
            + remedy
        )
    for name in (CONFIG, SOURCE, TARGET, LOSS_PLOT, *EXPORTS):
        path = folder / name
        if path.exists() and path.read_bytes() != (expected or {}).get(name):
            raise InputError(f"{path} exists: {remedy}")


@contextmanager
def reading(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turn what goes wrong in making sense of `path` into a message that names it."""
    damage: tuple[type[Exception], ...] = (OSError, ValueError, TypeError, RuntimeError, *errors)
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} is missing, so the model cannot be loaded") from None
    except PermissionError:
        raise
    except KeyError as error:
        raise InputError(f"{path} is damaged: it has no entry {error}") from None
    except damage as error:
        lfs.check_file(path)
        raise InputError(f"{path} is damaged: {error}") from None


def _model_config(fields: dict[str, Any]) -> ModelConfig:
    try:
        with spelling_arguments(str):  # these are the file's entries
            return ModelConfig(**fields)
    except InputError as error:
        raise ValueError(error) from None  # `reading` adds the file's name


def _load_vocabulary(path: Path) -> Vocabulary:
    with reading(path):
        if serialized := path.read_bytes():
            return Vocabulary(serialized)
        raise ValueError("it is empty")
