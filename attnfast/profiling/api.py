"""`attnfast.profile`, and the checks of its arguments."""

import inspect
import itertools
import numbers
from collections.abc import Callable, Mapping

import torch
from torch import nn

from attnfast.exported.decoder import Decoder
from attnfast.profiling.comparison import Entry, compare
from attnfast.profiling.contender import Contender, Run
from attnfast.profiling.report import Profile
from attnfast.profiling.results import EAGER, FUSED


def profile(
    model: nn.Module | Decoder, runs: Callable[[], object] | Mapping[int, Callable[[], object]]
) -> Profile:
    """Time a model in eager PyTorch and inside `fused`, and show where its time goes.

    The result prints as a table, and has `save_plot(path)` and `to_dict()`. Afterwards the model
    and the random state are as they were.

    Args:
        model: the module whose parts are named, or a decoder from `attnfast.load`.
        runs: a function without arguments that decodes or trains once, or a dict from lengths to
            such functions. Each is called many times.
    """
    if not isinstance(model, nn.Module | Decoder):
        wanted = "a torch.nn.Module or a decoder from attnfast.load"
        raise TypeError(f"model must be {wanted}, got {type(model).__name__}")
    modes = [FUSED] if isinstance(model, Decoder) else [EAGER, FUSED]
    module = nn.Module() if isinstance(model, Decoder) else model
    if any(map(nn.parameter.is_lazy, itertools.chain(module.parameters(), module.buffers()))):
        raise ValueError("model must be initialised, got one with lazy modules: call it once first")
    device = _device_of(module)
    entries = [
        Entry(length, {x: Contender(run, module, device, x == FUSED) for x in modes})
        for length, run in _checked(runs)
    ]
    return compare(entries)


def _device_of(model: nn.Module) -> torch.device:
    """Where most of the work is: an accelerator, if it has any of the weights."""
    devices = [x.device for x in itertools.chain(model.parameters(), model.buffers())]
    return next((x for x in devices if x.type != "cpu"), torch.device("cpu"))


def _checked(runs: object) -> list[tuple[int | None, Run]]:
    if callable(runs):
        return [(None, _checked_run("runs", runs))]
    if not isinstance(runs, Mapping):
        wanted = "a function without arguments, or a dict from lengths to such functions"
        raise TypeError(f"runs must be {wanted}, got {type(runs).__name__}")
    if not runs:
        raise ValueError("runs must have at least one length, got an empty dict")
    for length in runs:
        if isinstance(length, bool) or not isinstance(length, numbers.Integral):
            raise TypeError(f"each length in runs must be an integer, got {length!r:.60}")
        if int(length) < 1:
            raise ValueError(f"each length in runs must be at least 1, got {length}")
    return [(int(x), _checked_run(f"runs[{x}]", runs[x])) for x in sorted(runs)]


def _checked_run(name: str, run: object) -> Run:
    wanted = f"{name} must be a function without arguments"
    if not callable(run):
        raise TypeError(f"{wanted}, got {type(run).__name__}")
    if inspect.isgeneratorfunction(run) or inspect.iscoroutinefunction(run):
        raise TypeError(f"{wanted} that does its work when called, got a generator or a coroutine")
    try:
        signature = inspect.signature(run)
    except ValueError:  # a built-in may have none
        return run
    try:
        signature.bind()
    except TypeError:
        raise TypeError(f"{wanted}, got one that takes {signature}") from None
    return run
