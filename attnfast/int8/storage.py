"""How a module holds int8 weights: through casts, in stored files, and when they are read."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from attnfast.core import torch_internals
from attnfast.core.modules import weights_of
from attnfast.core.operands import INT8_WEIGHT
from attnfast.core.routing import DIRECT, route_of
from attnfast.int8 import floats, operators
from attnfast.int8.rounding import Rounded

# Gives what is stored for a float module's weight and bias of these names.
Rounder = Callable[[str, str], tuple[Rounded, nn.Parameter | None]]


class Weight:
    """One int8 weight of a module, whose buffers and bias have this prefix."""

    def __init__(self, prefix: str, float_name: str, bias_name: str, width: str = "") -> None:
        self.names = tuple([prefix + name for name in INT8_WEIGHT])
        self.float_name, self.bias_name = float_name, bias_name  # in torch's own module
        self.width = width  # the attribute with its number of columns, which old pickles need

    def tensors(self, module: nn.Module, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Any]:
        """The weight's lines, scales, balance and bias, for rows of this dtype."""
        if torch.compiler.is_compiling():
            if torch_internals.is_exporting():
                refuse_export()
            lines, scales, balance, bias = [getattr(module, name) for name in self.names]
        else:
            if torch_internals.is_tracing():
                refuse_export()
            # A module is slow to find its own tensors, and a small product takes less.
            buffers = torch_internals.own_buffers(module)
            own = torch_internals.own_parameters(module)
            first, second, third, last = self.names
            lines, scales, balance = buffers[first], buffers[second], buffers[third]
            if floats.read:
                floats.check_is_unedited(lines)
            bias = own[last] if last in own else getattr(module, last)
        if bias is not None and bias.dtype is not dtype:
            bias = bias.to(dtype)
        if scales.dtype is not torch.float32 or balance.dtype is not torch.float32:
            scales, balance = scales.float(), balance.float()
        return lines, scales, balance, bias

    def as_floats(self, module: "Int8Module") -> Tensor:
        dtype = module.float_dtype()
        lines, scales, balance, _ = self.tensors(module, dtype)
        is_kept = route_of(lines) is DIRECT and lines.is_cpu
        return (floats.floats_of if is_kept else operators.as_floats)(lines, scales, balance, dtype)


def refuse_export(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a quantized model cannot be exported, traced or scripted: other runtimes lack attnfast's "
        "int8 kernels, and would run it several times slower than floats. Export the original "
        "model, and quantize that with the runtime's own tool"
    )


class Int8Module(nn.Module):
    dtype_example: Tensor
    # Version 0.2.0 left modules of this kind as they were, and what it stored keeps its floats.
    float_kind: type[nn.Module] | None = None
    __prepare_scriptable__ = refuse_export

    def weights(self) -> Sequence[Weight]:
        raise NotImplementedError

    def store_weights(self, rounder: Rounder, dtype: torch.dtype) -> None:
        self.register_buffer("dtype_example", torch.empty(0, dtype=dtype, device="cpu"), False)
        for weight in self.weights():
            rounded, bias = rounder(weight.float_name, weight.bias_name)
            for name, tensor in zip(weight.names, rounded, strict=False):
                self.register_buffer(name, tensor)
            self.register_parameter(weight.names[-1], bias)
        if next(self.parameters(), None) is None:  # for `next(model.parameters()).device`
            self.unstored = nn.Parameter(self.dtype_example.clone(), False)

    def __setattr__(self, name: str, value: Any) -> None:
        for weight in self.weights() if name.startswith(("weight", "bias_")) else ():
            if name in (weight.float_name, weight.bias_name):
                remedy = "replace it in the original model, then call attnfast.quantize again"
                raise TypeError(f"a quantized layer's {name} cannot be replaced: {remedy}")
        nn.Module.__setattr__(self, name, value)

    def _is_current(self) -> bool:
        """Whether no weight was edited as floats. Guards ask, since compiled code cannot tell."""
        return not (floats.read and any(map(floats.is_edited, self.buffers(recurse=False))))

    def __getstate__(self) -> dict[str, Any]:
        for buffer in self.buffers(recurse=False):
            floats.check_is_unedited(buffer)
        return nn.Module.__getstate__(self)  # a recurrent layer's would build all weights as floats

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.__getstate__()
        nn.Module._save_to_state_dict(self, state, prefix, keep_vars)
        state.pop(prefix + "unstored", None)

    def float_dtype(self) -> torch.dtype:
        """The dtype of the original's weights, or of the last cast."""
        return torch_internals.own_buffers(self)["dtype_example"].dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        own = weights_of(self, *[name for weight in self.weights() for name in weight.names[:-1]])

        def without_rounding(x: Tensor) -> Tensor:
            new = fn(x)
            return x.to(new.device) if new.dtype != x.dtype and any(x is y for y in own) else new

        return nn.Module._apply(self, without_rounding, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle, and add the balance and the dtype that version 0.2.0 did not store."""
        nn.Module.__setstate__(self, state)
        for weight in self.weights():
            if not hasattr(self, weight.names[2]):
                ones = torch.ones(getattr(self, weight.width), dtype=torch.float32, device="cpu")
                self.register_buffer(weight.names[2], ones)
        if not hasattr(self, "dtype_example"):
            like = next(self.parameters(), torch.empty(0, dtype=torch.float32, device="cpu"))
            self.register_buffer("dtype_example", like.new_empty(0), False)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.float_kind and prefix + self.weights()[0].float_name in state:
            self._become_float(self.float_kind)
        else:
            for weight in self.weights():
                if prefix + weight.names[0] in state:
                    like = getattr(self, weight.names[2])
                    state.setdefault(prefix + weight.names[2], torch.ones_like(like, device="cpu"))
            # Earlier versions dropped the user's own parameters, buffers and submodules.
            stored = [name for weight in self.weights() for name in weight.names]
            for name, tensor in [*self.state_dict().items(), *self.named_parameters()]:
                if name not in stored:
                    state.setdefault(prefix + name, tensor)
        nn.Module._load_from_state_dict(self, state, prefix, *rest)

    def _become_float(self, kind: type[nn.Module]) -> None:
        parameters = {}
        for weight in self.weights():
            parameters[weight.float_name] = nn.Parameter(weight.as_floats(self).clone(), False)
            parameters[weight.bias_name] = getattr(self, weight.names[-1])
        for name in ["dtype_example", *[x for weight in self.weights() for x in weight.names]]:
            delattr(self, name)
        torch_internals.own_parameters(self).pop("unstored", None)  # type: ignore[attr-defined]
        self.__class__ = kind  # type: ignore[assignment]
        for name, parameter in parameters.items():
            if parameter is not None:
                setattr(self, name, parameter)
        self.__setstate__(dict(vars(self)))  # a recurrent layer then finds its weights
