"""Linear layers and cells with int8 weights, and `quantize`, which puts them into a model."""

import copy
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from attnfast.core import parts
from attnfast.core.cells import State
from attnfast.core.operands import Tensors
from attnfast.core.parts import weights_of
from attnfast.core.routing import COMPILED, route_of
from attnfast.decoding import int8_operators as operators

Model = TypeVar("Model", bound=nn.Module)


class _Weight:
    """Reads one int8 weight of a module, whose buffers and bias have these names."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names

    def store(self, module: nn.Module, weight: Tensor, bias: Tensor | None) -> None:
        whole, scales = operators.round_rows(weight.cpu())
        module.register_buffer(self.names[0], operators.to_lines(whole))
        module.register_buffer(self.names[1], scales[:, 0])
        own = None if bias is None else nn.Parameter(bias.detach().to("cpu", copy=True), False)
        module.register_parameter(self.names[2], own)

    def tensors(self, module: nn.Module, dtype: torch.dtype) -> tuple[Tensor, Tensor, Any]:
        """For rows of this dtype."""
        lines, scales, bias = weights_of(module, *self.names)
        return lines, _as(scales, torch.float32), None if bias is None else _as(bias, dtype)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


_OF_INPUT, _OF_HIDDEN = _Weight(operators.WEIGHT), _Weight(operators.HIDDEN_WEIGHT)


def _check(name: str, rows: Tensor, width: int) -> None:
    if not isinstance(rows, Tensor) or not rows.is_floating_point():
        got = rows.dtype if isinstance(rows, Tensor) else type(rows).__name__
        raise TypeError(f"{name} must be a floating-point tensor, got {got}")
    if rows.dim() == 0 or rows.shape[-1] != width:
        raise ValueError(f"{name} must end in {width}, got shape {tuple(rows.shape)}")
    if not rows.is_cpu:
        raise ValueError(f"a quantized model runs on a CPU only, got {name} on {rows.device}")


class _Untrainable(torch.autograd.Function):
    """Passes a result on. The empty tensor needs a gradient, so a backward always gets here."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, _: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            "a quantized model is for inference, and has no gradients: "
            "train the original model, then call attnfast.quantize again"
        )


def untrainable(result: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return result
    return _Untrainable.apply(result.detach(), torch.empty(0, requires_grad=True))


def _score(rows: Tensor, lines: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """One output, from rows that are not rounded: attention can then be fused through it."""
    vector = (operators.first_row(lines, rows.shape[-1]) * scales).to(rows.dtype)
    rows = rows.detach() if torch.is_grad_enabled() else rows
    return nn.functional.linear(rows, vector, bias).to(rows.dtype)


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape
        self.register_buffer("dtype_example", layer.weight.new_empty(0, device="cpu"), False)
        _OF_INPUT.store(self, layer.weight, layer.bias)

    @property
    def weight(self) -> Tensor:
        """Built on each use, for a parent that reads the weight and does not call the layer."""
        lines, scales, _ = _OF_INPUT.tensors(self, torch.float32)
        matrix = operators.from_lines(lines, self.out_features, self.in_features)
        return untrainable((matrix * scales[:, None]).to(self.get_buffer("dtype_example").dtype))

    def operands(self, dtype: torch.dtype) -> Tensors:
        return operators.by_name(operators.WEIGHT, _OF_INPUT.tensors(self, dtype))

    def forward(self, input: Tensor) -> Tensor:
        _check("input", input, self.in_features)
        weight = _OF_INPUT.tensors(self, input.dtype)
        if self.out_features == 1:
            return untrainable(_score(input, *weight))
        if route_of(input) is not COMPILED:
            return untrainable(operators.linear(input, *weight))
        rows = input.detach().reshape(-1, self.in_features).contiguous()
        return operators.linear_operator(rows, *weight).view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class Int8Cell(nn.Module):
    """Called like the `nn.GRUCell` or `nn.LSTMCell` that it is made from."""

    def __init__(self, cell: nn.GRUCell | nn.LSTMCell) -> None:
        super().__init__()
        self.input_size, self.hidden_size = cell.input_size, cell.hidden_size
        self.is_lstm = isinstance(cell, nn.LSTMCell)
        _OF_INPUT.store(self, cell.weight_ih, cell.bias_ih)
        _OF_HIDDEN.store(self, cell.weight_hh, cell.bias_hh)

    def forward(self, input: Tensor, hx: Any = None) -> Tensor | State:
        _check("input", input, self.input_size)
        if hx is None:
            state = (input.new_zeros(*input.shape[:-1], self.hidden_size),) * (1 + self.is_lstm)
        else:
            state = tuple(hx) if isinstance(hx, tuple | list) else (hx,)
        new = self.step_any_rows(input, state)
        return new if self.is_lstm else new[0]

    def step_any_rows(self, rows: Tensor, state: State) -> State:
        _check("input", rows, self.input_size)
        if len(state) != 1 + self.is_lstm:
            wanted = "a pair of tensors" if self.is_lstm else "one tensor"
            raise TypeError(f"hx must be {wanted}, got {len(state)}")
        for part in state:
            _check("hx", part, self.hidden_size)
            if part.shape[:-1] != rows.shape[:-1]:
                raise ValueError(
                    f"hx must have the input's rows, {tuple(rows.shape[:-1])}, "
                    f"got shape {tuple(part.shape)}"
                )
        weights = *_OF_INPUT.tensors(self, rows.dtype), *_OF_HIDDEN.tensors(self, rows.dtype)
        if route_of(rows, *state) is not COMPILED:
            return tuple(map(untrainable, operators.cell(rows, state, *weights)))
        rows, *flat = (x.detach().reshape(-1, x.shape[-1]).contiguous() for x in (rows, *state))
        return tuple(
            [x.view(state[0].shape) for x in operators.cell_operator(rows, flat, *weights)]
        )

    def extra_repr(self) -> str:
        return f"{'LSTM' if self.is_lstm else 'GRU'}, {self.input_size}, {self.hidden_size}"


_INT8_FORMS: dict[type, Any] = {nn.Linear: Int8Linear, nn.GRUCell: Int8Cell, nn.LSTMCell: Int8Cell}


def quantize(model: Model) -> Model:
    """A copy of the model with int8 weights in its `Linear`s and cells, for inference on a CPU.

    The model itself is left alone. A layer that is a subclass, or has hooks other than those of
    pruning and weight norms, is copied as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    # deepcopy takes these in place of copies of its own.
    stand_ins: dict[int, Any] = {}
    with torch.no_grad():
        for module in model.modules():
            form = _INT8_FORMS.get(parametrize.type_before_parametrizations(module))
            if form and parts.only_recomputes_weights(module) and _has_weights(module):
                stand_ins[id(module)] = form(_with_current_weights(module))
            stand_ins |= _derived_tensors(module)
    return copy.deepcopy(model, stand_ins).cpu().eval().requires_grad_(False)


def _has_weights(module: nn.Module) -> bool:
    weights = list(module.parameters())
    if any(weight.is_meta for weight in weights):
        raise ValueError("model must have its weights, got some on the meta device")
    return all(weight.numel() > 0 and weight.is_floating_point() for weight in weights)


def _derived_tensors(module: nn.Module) -> dict[int, Tensor]:
    """Pruning leaves results of autograd on a module, and deepcopy refuses those."""
    derived = [x for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf]
    return {id(x): x.detach().clone() for x in derived}


def _with_current_weights(module: nn.Module) -> nn.Module:
    """A copy, because spectral norm would move on in the original."""
    own = copy.deepcopy(module, _derived_tensors(module)).eval()
    parts.recompute_weights(own)
    return own
