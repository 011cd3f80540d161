"""Linear layers and cells with int8 weights, and `quantize`, which puts them into a model."""

import copy
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from attnfast.core import parts
from attnfast.core.operands import Tensors
from attnfast.core.parts import weights_of
from attnfast.decoding import cells, kernels, products
from attnfast.decoding.cells import State

Model = TypeVar("Model", bound=nn.Module)

# A line of a stored weight, as csrc/cpu/decoding/call.h has it.
_LINE_OUTPUTS, _LINE_INPUTS = 16, 4


def round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers from -127 to 127, and a scale for each row: NaN unless the row is finite."""
    rows = rows.detach().float()
    largest = rows.abs().amax(-1, keepdim=True)
    whole = (rows / largest * 127).round().nan_to_num(0)
    return whole, torch.where(largest.isfinite(), largest / 127, torch.nan)


class _Weight:
    """Reads one int8 weight of a module, whose buffers and bias have this prefix."""

    def __init__(self, prefix: str) -> None:
        self.names = tuple([prefix + name for name in ("weight_int8", "scales", "bias")])

    def store(self, module: nn.Module, weight: Tensor, bias: Tensor | None) -> None:
        whole, scales = round_rows(weight.cpu())
        outputs, inputs = weight.shape
        whole = functional.pad(whole, (0, -inputs % _LINE_INPUTS, 0, -outputs % _LINE_OUTPUTS))
        lines = whole.unflatten(1, (-1, _LINE_INPUTS)).unflatten(0, (-1, _LINE_OUTPUTS))
        module.register_buffer(self.names[0], lines.transpose(1, 2).flatten(2).to(torch.int8))
        module.register_buffer(self.names[1], scales[:, 0])
        own = None if bias is None else nn.Parameter(bias.detach().to("cpu", copy=True), False)
        module.register_parameter(self.names[2], own)

    def operands(self, module: nn.Module, dtype: torch.dtype) -> Tensors:
        lines, scales, bias = weights_of(module, *self.names)
        operands = {self.names[0]: lines, self.names[1]: _as(scales, torch.float32)}
        if bias is not None:
            operands[self.names[2]] = _as(bias, dtype)
        return operands

    def whole(self, module: nn.Module, inputs: int) -> tuple[Tensor, Tensor, Tensor | None]:
        lines, scales, bias = weights_of(module, *self.names)
        matrix = lines.unflatten(2, (_LINE_OUTPUTS, _LINE_INPUTS)).transpose(1, 2)
        return matrix.flatten(2).flatten(0, 1)[: len(scales), :inputs], scales.float(), bias

    def multiply_in_torch(self, module: nn.Module, rows: Tensor) -> Tensor:
        """The definition. In float64 the sums are exact, as the kernels' are."""
        matrix, scales, bias = self.whole(module, rows.shape[-1])
        whole, row_scales = round_rows(rows)
        product = (whole.double() @ matrix.double().T).float() * (row_scales * scales)
        return product if bias is None else product + bias.float()


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


_OF_INPUT, _OF_HIDDEN = _Weight(""), _Weight("hidden_")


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


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape
        self.register_buffer("dtype_example", layer.weight.new_empty(0, device="cpu"), False)
        _OF_INPUT.store(self, layer.weight, layer.bias)

    @property
    def weight(self) -> Tensor:
        """Built on each use, for a parent that reads the weight and does not call the layer."""
        matrix, scales, _ = _OF_INPUT.whole(self, self.in_features)
        return untrainable((matrix * scales[:, None]).to(self.get_buffer("dtype_example").dtype))

    def operands(self, dtype: torch.dtype) -> Tensors:
        return _OF_INPUT.operands(self, dtype)

    def forward(self, input: Tensor) -> Tensor:
        _check("input", input, self.in_features)
        if not kernels.can_read(input):
            return untrainable(_OF_INPUT.multiply_in_torch(self, input).to(input.dtype))
        return untrainable(products.multiply(input, self.operands(input.dtype), self.out_features))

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

    def operands(self, dtype: torch.dtype) -> Tensors:
        return _OF_INPUT.operands(self, dtype) | _OF_HIDDEN.operands(self, dtype)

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
        if kernels.can_read(rows, *state):
            new = cells.step({"input": rows.contiguous(), **self.operands(rows.dtype)}, state)
        else:
            from_input = _OF_INPUT.multiply_in_torch(self, rows)
            new = cells.apply_gates(from_input, _OF_HIDDEN.multiply_in_torch(self, state[0]), state)
            new = tuple([x.to(state[0].dtype) for x in new])
        return tuple(map(untrainable, new))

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
