"""The submodules of a layer, which users prune, normalise, wrap in adapters and quantise."""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from attnfast.core import torch_internals

_RECOMPUTING_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
_MODULES_CALL = nn.Module.__call__
_OF_LINEARS_CLASSES = vars(nn.Linear), vars(nn.Module)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling it does what kind does and nothing else, so the call may be left out."""
    return (
        getattr(type(module), "forward", None) is kind.forward
        and type(module).__call__ is _MODULES_CALL
        and _has_own_forward(kind)
        and "forward" not in module.__dict__
        and not torch_internals.has_hooks(module)
    )


@torch_internals.constant_when_compiled
def _has_own_forward(kind: type[nn.Module]) -> bool:
    """Not if it was replaced on the class. `functools.wraps` copies names, but not globals."""
    written_in = getattr(kind.forward, "__globals__", {}).get("__name__")
    return written_in == kind.__module__ and torch_internals.has_torchs_linear()


def has_no_hooks_or_overrides(module: nn.Module, kind: type[nn.Module]) -> bool:
    """As `is_plain`, and there is no global hook that would miss the call."""
    return is_plain(module, kind) and not torch_internals.has_global_hooks()


def recompute_weights(module: nn.Module) -> None:
    """For a module whose weights are read without a call: pruning and norms wait for one."""
    for hook in torch_internals.forward_pre_hooks(module):
        if isinstance(hook, _RECOMPUTING_HOOKS):
            hook(module, ())


def only_recomputes_weights(module: nn.Module) -> bool:
    """Whether a call adds nothing to its class's `forward` but `recompute_weights`."""
    hooks = torch_internals.forward_hooks(module) + torch_internals.forward_pre_hooks(module)
    return "forward" not in vars(module) and all(isinstance(x, _RECOMPUTING_HOOKS) for x in hooks)


def weights_of(module: nn.Module, *names: str) -> list[Any]:
    """These attributes. A module is slow to find its parameters, and a step asks for a dozen."""
    if torch.compiler.is_compiling():
        return [getattr(module, name) for name in names]
    own, attributes, found = torch_internals.own_parameters(module), module.__dict__, []
    for name in names:
        # A property or a plain attribute may stand before a parameter of its name.
        is_own = name in own and name not in attributes and not hasattr(type(module), name)
        found.append(own[name] if is_own else getattr(module, name))
    return found


def weights_of_linear(layer: nn.Module) -> Sequence[Any] | None:
    """The weight and the bias, if calling the layer would do no more than `nn.Linear` does."""
    if not is_plain(layer, nn.Linear) or torch_internals.has_global_hooks():
        return None
    if type(layer) is nn.Linear and not torch.compiler.is_compiling():
        # As `weights_of`, in a third of its time.
        own = torch_internals.own_parameters(layer)
        for names in (layer.__dict__, *_OF_LINEARS_CLASSES):
            if "weight" in names or "bias" in names:
                break
        else:
            if "weight" in own and "bias" in own:
                return own["weight"], own["bias"]
    return weights_of(layer, "weight", "bias")


def names_in(code: types.CodeType) -> set[str]:
    """The names that code and the functions in it use, and its strings, as for `getattr`."""
    inner = [names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return {*code.co_names, *[x for x in code.co_consts if type(x) is str]}.union(*inner)


def any_parameter(layer: nn.Module) -> Tensor | None:
    """The one whose device and dtype the inputs must have. A `weight` may be stale, or a method."""
    for parameter in torch_internals.own_parameters(layer).values():
        if parameter is not None:
            return parameter
    for module in torch_internals.submodules(layer).values():
        if module is not None and (parameter := any_parameter(module)) is not None:
            return parameter
    return None
