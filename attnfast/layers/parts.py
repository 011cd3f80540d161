"""The submodules of a layer, which users prune, normalise, wrap in adapters and quantise."""

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from attnfast.core import torch_internals


def is_plain(part: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling part does what kind does and nothing else, so the call may be left out."""
    return (
        type(part).forward is kind.forward
        and "forward" not in part.__dict__
        and not torch_internals.has_hooks(part)
    )


def recompute_weights(module: nn.Module) -> None:
    """For a module whose weights are read without a call: pruning and norms wait for one."""
    for hook in torch_internals.forward_pre_hooks(module):
        if isinstance(hook, (BasePruningMethod, SpectralNorm, WeightNorm)):
            hook(module, ())


def any_parameter(layer: nn.Module) -> Tensor | None:
    """The one whose device and dtype the inputs must have. A `weight` may be stale, or a method."""
    for parameter in torch_internals.own_parameters(layer).values():
        if parameter is not None:
            return parameter
    return next(layer.parameters(), None)
