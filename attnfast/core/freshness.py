"""Whether the tensors and parameters that a memory was made from are still as they were."""

import functools
import hashlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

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
_PLAIN = (Tensor, nn.Parameter)
# A layer's parameter or submodule: the start of its name, its table, its key there, and itself.
_Place = tuple[str, Mapping[str, Any], str, Any]


class Watch:
    """It notices edits in place, optimiser steps, new data, and new parameters or submodules.

    Making and asking it is a large part of a small job's time, so it keeps bare tuples.
    """

    def __init__(self, inputs: Mapping[str, object], layer: nn.Module | None = None) -> None:
        self._inputs, self._layer = inputs, layer
        self._places = [] if layer is None else _places_in(layer, "the layer's ", [], {id(layer)})
        has_data, trains = not torch_internals.is_transformed(), torch.is_grad_enabled()
        self._versions: list[tuple[Tensor, int]] = []  # an inference tensor has none
        # An alias stays with its storage, so it tells new data from data that has only moved.
        self._addresses: list[tuple[Tensor, int, Tensor]] = []
        # Those that could have been given a gradient, but needed none.
        self.frozen: list[Tensor] = []
        for x in (*inputs.values(), *[place[3] for place in self._places]):
            if x is None or not isinstance(x, Tensor):
                continue
            if not x.is_inference():
                self._versions.append((x, version(x)))
            if has_data and type(x) in _PLAIN and x.layout is torch.strided:
                self._addresses.append((x, x.data_ptr(), x.detach()))
            if trains and not x.requires_grad and x.is_floating_point():
                self.frozen.append(x)
        self._of_copies: Watch | None = None
        self._is_of_copies = False
        self.stepped: str | None = None  # the name of a tensor that an optimiser has updated
        _listen_to_optimisers()
        _watches.add(weakref.ref(self, _watches.discard))

    def for_copy(self) -> "Watch":
        """A copy of a memory has inputs of its own, but still stands for the parameters.

        Nothing has changed so far.
        """
        if self._is_of_copies:
            return self
        if self._of_copies is None:
            tensors = {name: x for name, x in self._inputs.items() if isinstance(x, Tensor)}
            kept = {name: x for name, x in tensors.items() if _is_parameter(x)}
            self._of_copies = Watch(kept, self._layer)
            self._of_copies._is_of_copies = True
            # No gradient could reach these through the copy.
            self._of_copies.frozen = self.frozen
            frozen = set(map(id, self.frozen))
            self._of_copies._inputs = kept | {x: y for x, y in tensors.items() if id(y) in frozen}
        return self._of_copies

    def change(self) -> str | None:
        """What has changed, and how."""
        if self.stepped is not None:
            return f"{self.stepped} {EDITED}"
        if torch.compiler.is_compiling():  # compiled code can read neither versions nor addresses
            return None
        for prefix, table, key, occupant in self._places:
            if key not in table or table[key] is not occupant:
                return f"{prefix}{key} {REPLACED}"
        for tensor, seen in self._versions:
            if version(tensor) != seen:
                return f"{self._name_of(tensor)} {EDITED}"
        for tensor, address, alias in self._addresses:
            if tensor.data_ptr() != address and tensor.data_ptr() != alias.data_ptr():
                return f"{self._name_of(tensor)} {REPLACED}"
        return None

    def unfrozen(self) -> str | None:
        """The name of a tensor that has come to need a gradient, if one can flow now."""
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            for tensor in self.frozen:
                if tensor.requires_grad:
                    return self._name_of(tensor)
        return None

    def _name_of(self, tensor: Tensor) -> str:
        in_layer = [(prefix + key, x) for prefix, _, key, x in self._places]
        return next(name for name, x in (*self._inputs.items(), *in_layer) if x is tensor)

    def note_step(self, storages: set[int | None]) -> None:
        for tensor, _, alias in self._addresses:
            if self.stepped is None and storage_of(alias) in storages:
                self.stepped = self._name_of(tensor)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(torch_internals.viewed_tensor(tensor), nn.Parameter)


def _places_in(
    module: nn.Module, prefix: str, places: list[_Place], seen: set[int]
) -> list[_Place]:
    """Add those of the module, and of its submodules whose ids have not been seen."""
    parameters, buffers = (
        torch_internals.own_parameters(module),
        torch_internals.own_buffers(module),
    )
    parts = torch_internals.submodules(module)
    for table in (parameters, parts):
        for key, x in table.items():
            places.append((prefix, table, key, x))
    for key, x in buffers.items():
        # Pruning masks and int8 weights only: other buffers, as of spectral norm, change in use.
        if key.endswith(("_mask", "_int8")):
            places.append((prefix, buffers, key, x))
    for key, part in parts.items():
        if part is not None and id(part) not in seen:
            seen.add(id(part))
            _places_in(part, f"{prefix}{key}.", places, seen)
    return places


def fingerprint(layer: nn.Module) -> str:
    """A digest of the parameters, for a memory that was copied without its layer."""
    digest = hashlib.sha256()
    for parameter in layer.parameters():
        if route_of(parameter) is DIRECT and not parameter.is_meta:
            digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


# Fused optimisers update parameters without a new version, so the watches are told instead.
_watches: set[weakref.ref[Watch]] = set()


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
    for reference in _watches.copy():
        if (watch := reference()) is not None:
            watch.note_step(updated)
