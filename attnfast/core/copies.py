"""The copies that a memory keeps of its inputs, so that no later edit reaches it."""

from typing import Any

import torch
from torch import Tensor

from attnfast.core import arguments, layout, masking, torch_internals
from attnfast.core.arguments import UNCHECKED, Keys
from attnfast.core.batch_dimensions import Shape
from attnfast.core.routing import DIRECT, needs_gradient, route_of


def _clone(tensor: Tensor, order: torch.memory_format) -> Tensor:
    """No inference tensor unless this is one, or a captured step would not serve the copy."""
    is_plain = torch.compiler.is_compiling() or not torch.is_inference_mode_enabled()
    if is_plain or tensor.is_inference():
        return tensor.clone(memory_format=order)
    with torch.inference_mode(False):
        return tensor.detach().clone(memory_format=order)


def snapshot(tensor: Tensor, order: torch.memory_format = torch.preserve_format) -> Tensor:
    """A copy. What is expanded stays so, unless each of its elements needs its own gradient."""
    is_whole = torch.compiler.is_compiling() or tensor.is_contiguous()
    if (
        is_whole
        or route_of(tensor) is not DIRECT
        or 0 not in tensor.stride()
        or needs_gradient(tensor)
    ):
        return _clone(tensor, order)
    stored = tuple([slice(None if step else 1) for step in tensor.stride()])
    return _clone(tensor[stored], order).expand(tensor.shape)


class Copies(dict[str, Tensor]):
    """What a memory has copied from its inputs, by their names."""

    def of(self, name: str, tensor: Tensor, used: Tensor | None = None) -> Tensor:
        """With `used` (..., r), the copy of rows (..., r, D) has zeros where that is False."""
        if used is None:
            self[name] = snapshot(tensor, torch.contiguous_format)  # as kernels read it
        else:
            self[name] = masking.hide_unused(tensor, used)
        return self[name]

    def of_padding(self, key: Tensor, batch: Shape, mask: Any, lengths: Any) -> Tensor | None:
        """A mask and lengths, checked and combined."""
        if mask is None and lengths is None:
            return None
        padding = arguments.check_padding(key, batch, mask, lengths)
        assert padding is not None
        return self.of("key_lengths" if mask is None else "mask", padding)


def keys_to_keep(
    key: Tensor,
    value: Tensor | None,
    weight: Tensor | None,
    activation: str,
    slope: float,
    padding: Tensor | None = None,
) -> Keys:
    """For a memory's plan, which checks them: in the dtype that its steps will have."""
    is_value = value is key
    if torch_internals.autocast_state() is not None and arguments.autocasts(key):
        dtype = arguments.dtype_of_call(key)
        key = layout.in_dtype("key", key, dtype)
        if value is not None and not is_value and arguments.autocasts(value):
            value = layout.in_dtype("value", value, dtype)
    return Keys(key, key if is_value else value, weight, padding, UNCHECKED, activation, slope)
