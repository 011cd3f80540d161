"""Puts back what a profile's runs have changed: models, optimisers, schedulers and generators."""

import collections
import contextlib
import dataclasses
import functools
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from attnfast.core.torch_internals import version
from attnfast.profiling.reachable import reachable_from
from attnfast.runtime.gpu.buckets import memory_of
from attnfast.runtime.refusal import is_users

Undo = Callable[[], object]
_CONTAINERS = dict, list, set, collections.deque
_SCHEDULES = LRScheduler, torch.amp.GradScaler
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


class Snapshot:
    """Tensors are copied to the CPU, so that a device has as much room as without a profile."""

    def __init__(self, roots: Iterable[object], device: torch.device) -> None:
        """It keeps whatever of those kinds the roots lead to, which are models and their runs."""
        self._undos: list[Undo] = []
        self._seen: dict[int, object] = {}
        self._rewinds: list[Undo] = [
            functools.partial(torch.set_rng_state, torch.get_rng_state()),
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
        ]
        if device.type == "cuda" or torch.cuda.is_initialized():
            states = torch.cuda.get_rng_state_all()
            self._rewinds.append(functools.partial(torch.cuda.set_rng_state_all, states))
        if device.type not in ("cpu", "cuda", "meta"):
            own = torch.get_device_module(device)
            self._rewinds.append(functools.partial(own.set_rng_state, own.get_rng_state()))
        for x in reachable_from(roots, (nn.Module, Optimizer, *_SCHEDULES, *_GENERATORS, Tensor)):
            if not isinstance(x, Tensor) or (x.is_leaf and x.requires_grad):
                self._keep(x)

    def rewind(self) -> None:
        """Put back the generators and the schedules, so that the next run is like the last."""
        for rewind in self._rewinds:
            rewind()

    def restore(self) -> None:
        failures = []
        with torch.no_grad():
            for undo in (*self._undos, *self._rewinds):
                try:
                    undo()
                except Exception as error:  # the others must still be done
                    failures.append(error)
        if failures:
            message = f"attnfast.profile could not undo all that its runs changed: {failures[0]!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    @contextlib.contextmanager
    def restored_at_the_end(self) -> Iterator[None]:
        """An optimiser that the roots do not lead to is kept as it is before its first step."""
        with register_optimizer_step_pre_hook(lambda optimiser, *_: self._keep(optimiser)):
            try:
                yield
            finally:
                self.restore()

    def _keep(self, root: object) -> None:
        left: list[tuple[Any, list[Any]]] = [(root, self._undos)]
        while left:
            x, undos = left.pop()
            if isinstance(x, str | int | float | None) or id(x) in self._seen:
                continue
            self._seen[id(x)] = x
            if isinstance(x, _CONTAINERS):
                undos.append(_refiller(x))
            if isinstance(x, (*_CONTAINERS, tuple)):
                left += [(y, undos) for y in (x.values() if isinstance(x, dict) else x)]
            elif isinstance(x, _GENERATORS) and not isinstance(x, random.SystemRandom):
                self._rewinds.append(_reseeder(x))
            elif isinstance(x, Tensor) and not (nn.parameter.is_lazy(x) or x.is_meta):
                self._undos += _undos_for(x)
                left.append((x.grad if x.is_leaf else None, self._undos))
            elif isinstance(x, np.ndarray) and x.flags.writeable and not isinstance(x, np.memmap):
                self._undos.append(functools.partial(np.copyto, x, x.copy()))
            elif isinstance(x, nn.Module):  # a scripted one has its tensors elsewhere
                own = [vars(x), *x.parameters(False), *x.buffers(False), *x.children()]
                left += [(y, self._undos) for y in own]
            elif isinstance(x, Optimizer):
                left += [(x.state, self._undos), (x.param_groups, self._rewinds)]
            elif isinstance(x, _SCHEDULES):
                left.append((vars(x), self._rewinds))
            elif _is_plain_object(x):
                left.append((vars(x), self._undos))


def _is_plain_object(x: object) -> bool:
    """One that only holds data, or is the user's own. A library's may belong with a thread."""
    if (
        isinstance(x, type)
        or not hasattr(x, "__dict__")
        or type(x).__module__.startswith("attnfast")
    ):
        return False
    file = getattr(sys.modules.get(type(x).__module__), "__file__", None)
    is_own = type(x).__module__ == "__main__" or (
        file and is_users(file) and "-packages" not in file
    )
    return bool(is_own) or isinstance(x, types.SimpleNamespace) or dataclasses.is_dataclass(x)


def _reseeder(generator: Any) -> Undo:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())


def _undos_for(tensor: Tensor) -> list[Undo]:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not (tensor.is_conj() or tensor.is_neg())
    undos = [(_by_its_bytes if is_dense and is_plain else _by_its_version)(tensor)]
    if tensor.is_leaf:
        undos.append(functools.partial(_give_back, tensor, tensor.grad, tensor.requires_grad))
    return undos


def _give_back(tensor: Tensor, gradient: Tensor | None, needs_gradient: bool) -> None:
    if tensor.grad is not gradient:
        tensor.grad = gradient
    if tensor.requires_grad != needs_gradient:
        tensor.requires_grad_(needs_gradient)


def _by_its_bytes(tensor: Tensor) -> Undo:
    """An unchanged tensor is not written, since it may be mapped from a file."""
    alias = tensor.data
    span = memory_of(alias).reshape(-1)
    data = span.as_strided(span.shape, [1]).view(torch.uint8)
    kept = data.to("cpu", copy=True)

    def undo() -> None:
        if tensor.data_ptr() != alias.data_ptr() or tensor.shape != alias.shape:
            tensor.data = alias
        if not data.cpu().equal(kept):
            with torch.inference_mode(data.is_inference()):
                data.copy_(kept)

    return undo


def _by_its_version(tensor: Tensor) -> Undo:
    if tensor.is_inference():
        return int
    kept, unchanged = tensor.detach().clone(), version(tensor)

    def undo() -> None:
        nonlocal unchanged
        if version(tensor) != unchanged:
            unchanged = version(tensor.copy_(kept))

    return undo


def _refiller(container: Any) -> Undo:
    """A function that gives a dict, a list, a set or a deque its present items again."""
    is_dict = isinstance(container, dict)

    def items() -> list[Any]:
        return [y for x in container.items() for y in x] if is_dict else [*container]

    before = items()

    def refill() -> None:
        if list(map(id, items())) == list(map(id, before)):
            return
        container.clear()
        if is_dict:  # a subclass may forbid `update`
            for key, value in zip(before[::2], before[1::2], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(before)

    return refill
