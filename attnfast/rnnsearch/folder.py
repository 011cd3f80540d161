"""The model folder: what it holds, and how it is checked on loading.

config.json              format version and ModelConfig
source.spm, target.spm   SentencePiece vocabularies
model.safetensors        the best weights
checkpoint.safetensors   the latest weights and the optimiser, needed only to resume
loss.png                 the loss of each epoch
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnfast.rnnsearch.config import ModelConfig
from attnfast.rnnsearch.model import RNNsearch
from attnfast.rnnsearch.vocabulary import Vocabulary
from attnfast.support.errors import InputError, argument, spelling_arguments
from attnfast.support.extras import require

FORMAT = 1
CONFIG, SOURCE, TARGET = "config.json", "source.spm", "target.spm"
WEIGHTS, CHECKPOINT, LOSS_PLOT = "model.safetensors", "checkpoint.safetensors", "loss.png"
MODEL_FILES = (CONFIG, SOURCE, TARGET, WEIGHTS, CHECKPOINT)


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

    def pack(self, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> bytes:
        """Serialise tensors and JSON notes, with checksums that tie them to the vocabularies."""
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        header = {"notes": notes, "checksums": self._checksums(tensors)}
        return bytes(require("safetensors.torch").save(tensors, {"attnfast": json.dumps(header)}))

    def unpack(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Read and verify a file written by `pack`."""
        safetensors = require("safetensors")
        with reading(path, safetensors.SafetensorError):
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["attnfast"])
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            for part, checksum in self._checksums(tensors).items():
                if header["checksums"][part] != checksum:
                    raise ValueError(f"it was saved with other {part}")
            return tensors, header["notes"]

    def _checksums(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        contents = hashlib.sha256()
        for name in sorted(tensors):
            contents.update(tensors[name].flatten().view(torch.uint8).numpy().data)
        vocabularies = hashlib.sha256(self.source.serialized + self.target.serialized)
        return {"contents": contents.hexdigest(), "vocabularies": vocabularies.hexdigest()}


def load_model(folder: Path) -> tuple[RNNsearch, Blueprint]:
    blueprint = Blueprint.load(folder)
    weights, _ = blueprint.unpack(folder / WEIGHTS)
    check_sizes(folder, blueprint.config, weights)
    # Building a model draws random numbers, which is no business of a caller that only loads one.
    with torch.random.fork_rng(devices=[]):
        model = RNNsearch(blueprint.config)
    set_weights(model, weights)
    return model, blueprint


class _WithoutNormalDraws(TorchFunctionMode):
    """The first such draw on the meta device would spend seconds importing torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func is nn.init.normal_ else func(*args, **(kwargs or {}))


def check_sizes(folder: Path, config: ModelConfig, tensors: Mapping[str, Tensor]) -> None:
    """Compare the saved weights with a model that has no memory: a wrong size could take it all."""
    saved = {name: tensor.shape for name, tensor in tensors.items() if "/" not in name}
    with reading(folder / CONFIG), torch.device("meta"), _WithoutNormalDraws():
        if {name: x.shape for name, x in RNNsearch(config).named_parameters()} != saved:
            raise ValueError("the model's sizes are not those of the saved weights")


def set_weights(model: RNNsearch, tensors: Mapping[str, Tensor]) -> None:
    """Copy in weights named as by `named_parameters`, which lists tied ones once."""
    for name, parameter in model.named_parameters():
        parameter.detach().copy_(tensors[name])


def check_vacant(folder: Path, expected: Mapping[str, bytes] | None = None) -> None:
    """Refuse a folder where saving would replace a model, or a file other than those `expected`."""
    remedy = f"set {argument('overwrite')} to replace it, or choose another {argument('out')}"
    if (folder / WEIGHTS).exists() or (folder / CHECKPOINT).exists():
        raise InputError(
            f"{folder} already holds a model: set {argument('resume')} to go on training it, "
            + remedy
        )
    for name in (CONFIG, SOURCE, TARGET, LOSS_PLOT):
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
