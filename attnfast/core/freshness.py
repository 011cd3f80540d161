"""Whether the tensors and parameters that a memory was made from are still as they were."""

import functools
import hashlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from attnfast.core import torch_internals
from attnfast.core.routing import DIRECT, route_of
from attnfast.core.torch_internals import storage_of, version

EDITED, REPLACED = "was edited in place", "was replaced"


class _Seen(NamedTuple):
    name: str
    tensor: Tensor
    version: int | None  # an inference tensor has none
    # It stays with the storage, so it tells new data from data that has only moved in memory.
    alias: Tensor | None
    frozen: bool  # it could have been given a gradient, but needed none


class _Place(NamedTuple):
    """Where a layer keeps a parameter or a submodule."""

    name: str
    table: Mapping[str, Any]
    key: str
    occupant: Any


class Watch:
    """It notices edits in place, optimiser steps, new data, and new parameters or submodules."""

    def __init__(self, seen: Sequence[_Seen], places: Sequence[_Place]) -> None:
        self._seen, self._places = seen, places
        # What a step compares, as bare tuples: it is a large part of a small step's time.
        self._versions = [(x.tensor, x.version) for x in seen if x.version is not None]
        self._addresses = [(x.tensor, x.alias.data_ptr()) for x in seen if x.alias is not None]
        self._occupants = [place[1:] for place in places]
        self.frozen = [x for x in seen if x.frozen]
        self._of_copies: Watch | None = None
        self.stepped: str | None = None  # the name of a tensor that an optimiser has updated
        _listen_to_optimisers()
        _watches[id(self)] = self

    @classmethod
    def over(cls, inputs: Mapping[str, object], layer: nn.Module | None = None) -> "Watch":
        places = [] if layer is None else _places_in(layer)
        named = {**inputs, **{place.name: place.occupant for place in places}}
        has_data = not torch_internals.is_transformed()
        seen = [_see(name, x, has_data) for name, x in named.items() if isinstance(x, Tensor)]
        return cls(seen, places)

    def for_copy(self) -> "Watch":
        """A copy of a memory has inputs of its own, but still stands for the parameters."""
        if self._of_copies is None:
            in_layer = {place.name for place in self._places}
            kept = [x for x in self._seen if x.name in in_layer or _is_parameter(x.tensor)]
            if len(kept) == len(self._seen):
                return self
            self._of_copies = Watch(kept, self._places)
            self._of_copies.frozen = self.frozen  # no gradient could reach these through the copy
        return self._of_copies

    def change(self) -> str | None:
        """What has changed, and how."""
        if self.stepped is not None:
            return f"{self.stepped} {EDITED}"
        if torch.compiler.is_compiling():  # compiled code can read neither versions nor addresses
            return None
        for table, key, occupant in self._occupants:
            if key not in table or table[key] is not occupant:
                name = next(x.name for x in self._places if x.table is table and x.key == key)
                return f"{name} {REPLACED}"
        for tensor, seen_version in self._versions:
            if version(tensor) != seen_version:
                return f"{self._seen_as(tensor).name} {EDITED}"
        for tensor, address in self._addresses:
            if tensor.data_ptr() != address:
                name, _, _, alias, _ = self._seen_as(tensor)
                if alias is None or tensor.data_ptr() != alias.data_ptr():
                    return f"{name} {REPLACED}"
        return None

    def unfrozen(self) -> str | None:
        """The name of a tensor that has come to need a gradient, if one can flow now."""
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            for seen in self.frozen:
                if seen.tensor.requires_grad:
                    return seen.name
        return None

    def _seen_as(self, tensor: Tensor) -> _Seen:
        return next(seen for seen in self._seen if seen.tensor is tensor)

    def note_step(self, storages: set[int | None]) -> None:
        for seen in self._seen:
            if (
                self.stepped is None
                and seen.alias is not None
                and storage_of(seen.alias) in storages
            ):
                self.stepped = seen.name


def _see(name: str, tensor: Tensor, has_data: bool) -> _Seen:
    plain = has_data and type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return _Seen(
        name,
        tensor,
        None if tensor.is_inference() else version(tensor),
        tensor.detach() if plain else None,
        not tensor.requires_grad and torch.is_grad_enabled() and tensor.is_floating_point(),
    )


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(torch_internals.viewed_tensor(tensor), nn.Parameter)


def _places_in(layer: nn.Module) -> list[_Place]:
    places = []
    for path, module in layer.named_modules():
        prefix = f"the layer's {path}." if path else "the layer's "
        for table in (torch_internals.own_parameters(module), torch_internals.submodules(module)):
            places += [_Place(prefix + key, table, key, x) for key, x in table.items()]
        # Pruning masks and int8 weights only: other buffers, as of spectral norm, change in use.
        buffers = torch_internals.own_buffers(module)
        weights = [(key, x) for key, x in buffers.items() if key.endswith(("_mask", "_int8"))]
        places += [_Place(prefix + key, buffers, key, x) for key, x in weights]
    return places


def fingerprint(layer: nn.Module) -> str:
    """A digest of the parameters, for a memory that was copied without its layer."""
    digest = hashlib.sha256()
    for parameter in layer.parameters():
        if route_of(parameter) is DIRECT and not parameter.is_meta:
            digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


# Fused optimisers update parameters without a new version, so the watches are told instead.
_watches: weakref.WeakValueDictionary[int, Watch] = weakref.WeakValueDictionary()


@functools.cache
def _listen_to_optimisers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_tell_watches)


def _before_step(
    optimiser: Optimizer, arguments: Sequence[Any], options: Mapping[str, Any]
) -> None:
    # Another hook may drop the gradients before ours runs. But a closure may still use a memory.
    if not any(map(callable, (*arguments, *options.values()))):
        _tell_watches(optimiser)


def _tell_watches(optimiser: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _note_step(optimiser)
    # A compiled step bumps versions, but the compiler leaves a fused one as it is.
    elif any([group.get("fused") for group in optimiser.param_groups]):  # noqa: C419
        torch.compiler.disable(_note_step)(optimiser)


def _note_step(optimiser: Optimizer) -> None:
    if not _watches:
        return
    groups = optimiser.param_groups
    updated = {storage_of(x) for group in groups for x in group["params"] if x.grad is not None}
    for reference in _watches.valuerefs():
        if (watch := reference()) is not None:
            watch.note_step(updated)
