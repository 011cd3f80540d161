"""A model folder's weights and checkpoint, as torch's tensors."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnfast.rnnsearch.config import ModelConfig
from attnfast.rnnsearch.folder import CONFIG, WEIGHTS, Blueprint, reading
from attnfast.rnnsearch.model import RNNsearch
from attnfast.support.extras import require


def pack(blueprint: Blueprint, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> bytes:
    """Serialise tensors and JSON notes, with checksums that tie them to the vocabularies."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"notes": notes, "checksums": _checksums(blueprint, tensors)}
    return bytes(require("safetensors.torch").save(tensors, {"attnfast": json.dumps(header)}))


def unpack(blueprint: Blueprint, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read and verify a file written by `pack`."""
    safetensors = require("safetensors")
    with reading(path, safetensors.SafetensorError):
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["attnfast"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        for part, checksum in _checksums(blueprint, tensors).items():
            if header["checksums"][part] != checksum:
                raise ValueError(f"it was saved with other {part}")
        return tensors, header["notes"]


def _checksums(blueprint: Blueprint, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    contents = hashlib.sha256()
    for name in sorted(tensors):
        contents.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    vocabularies = hashlib.sha256(blueprint.source.serialized + blueprint.target.serialized)
    return {"contents": contents.hexdigest(), "vocabularies": vocabularies.hexdigest()}


def load_model(folder: Path) -> tuple[RNNsearch, Blueprint]:
    blueprint = Blueprint.load(folder)
    weights, _ = unpack(blueprint, folder / WEIGHTS)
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
