"""Linear layers, cells and embeddings with int8 weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnfast.core import kernels, torch_internals
from attnfast.core.cells import State
from attnfast.core.operands import Tensors
from attnfast.core.routing import needs_gradient
from attnfast.int8 import operators, rounding
from attnfast.int8.storage import Int8Module, Rounder, Weight

_LINEAR = Weight("", "weight", "bias", "in_features")
_EMBEDDING = Weight("", "weight", "bias")
_OF_INPUT = Weight("", "weight_ih", "bias_ih", "input_size")
_OF_HIDDEN = Weight("hidden_", "weight_hh", "bias_hh", "hidden_size")


def check_rows(name: str, rows: Tensor, width: int) -> None:
    if not isinstance(rows, Tensor) or not rows.is_floating_point():
        got = rows.dtype if isinstance(rows, Tensor) else type(rows).__name__
        raise TypeError(f"{name} must be a floating-point tensor, got {got}")
    if rows.dim() == 0 or rows.shape[-1] != width:
        raise ValueError(f"{name} must end in {width}, got shape {tuple(rows.shape)}")
    _check_device(name, rows)


def _check_device(name: str, x: Tensor) -> None:
    if not x.is_cpu:
        raise ValueError(f"a quantized model runs on a CPU only, got {name} on {x.device}")


def checked_state(hx: Any, is_lstm: bool, rows: Tensor, shape: Sequence[int]) -> State:
    """hx as a tuple of tensors that have this shape. None stands for zeros."""
    if hx is None:
        return (rows.new_zeros(shape),) * (1 + is_lstm)
    state = tuple(hx) if isinstance(hx, tuple | list) else (hx,)
    if len(state) != 1 + is_lstm:
        wanted = "a pair of tensors" if is_lstm else "one tensor"
        raise TypeError(f"hx must be {wanted}, got {len(state)}")
    for part in state:
        check_rows("hx", part, shape[-1])
        if part.shape != shape:
            got = tuple(part.shape)
            raise ValueError(f"hx must have the input's rows, {tuple(shape)}, got shape {got}")
    return state


class _NoGradient(torch.autograd.Function):
    """Passes a result on. A backward on its way to the number `sources` raises."""

    @staticmethod
    def forward(result: Tensor, sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Save nothing. `torch.func` needs this method."""

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, operators.refuse_gradient(gradients[0])


class _NoDerivative(_NoGradient):
    """`_NoGradient` that also refuses forward mode, which torch.compile would not trace."""

    generate_vmap_rule = True

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return operators.refuse_gradient(tangents[1])


def untrainable(result: Tensor, *sources: Tensor | None) -> Tensor:
    """Make a derivative through the result raise, if one of the sources needs it."""
    is_transformed = torch_internals.is_transformed()
    if not (is_transformed or needs_gradient(*sources)):
        return result
    total = torch.stack([x.sum().to(result.dtype) for x in sources if x is not None]).sum()
    return (_NoDerivative if is_transformed else _NoGradient).apply(result.detach(), total)


def as_matrix(rows: Tensor) -> Tensor:
    """The rows as a contiguous matrix, which the engine's products take."""
    return rows.reshape(-1, rows.shape[-1]).contiguous()


class Int8Linear(Int8Module, nn.Linear):
    def __init__(self, layer: nn.Linear, rounder: Rounder) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = layer.weight.shape
        self.store_weights(rounder, layer.weight.dtype)

    def weights(self) -> tuple[Weight, ...]:
        return (_LINEAR,)

    weight = property(lambda self: _LINEAR.as_floats(self))  # type: ignore[assignment]

    def kernel_operands(self, dtype: torch.dtype) -> Tensors:
        lines, scales, balance, bias = _LINEAR.tensors(self, dtype)
        operands = {"weight_int8": lines, "scales": scales, "balance": balance}
        return operands if bias is None else {**operands, "bias": bias}

    def forward(self, input: Tensor) -> Tensor:
        # The usual call goes straight to the kernel: the rest takes longer than a small product.
        if type(input) is Tensor and kernels.can_read(input) and self.out_features > 1:
            (*rows, width), tensors = input.shape or (0,), self.kernel_operands(input.dtype)
            if width == self.in_features and not needs_gradient(input, tensors.get("bias")):
                tensors["input"] = input.contiguous()
                tensors["output"] = output = input.new_empty(*rows, self.out_features)
                kernels.launch("linear", tensors)
                return output
        if isinstance(input, Tensor) and input.is_nested:  # as in torch's TransformerEncoder
            each = input.unbind()
            results = self.forward(torch.cat(each)).split([len(x) for x in each])
            return torch.nested.as_nested_tensor(results, layout=input.layout)
        check_rows("input", input, self.in_features)
        weight = _LINEAR.tensors(self, input.dtype)
        if self.out_features == 1:
            # From rows that are not rounded: attention can then be fused through it.
            vector = rounding.first_row(*weight[:-1]).to(input.dtype)
            result = nn.functional.linear(input, vector, weight[-1]).to(input.dtype)
        elif torch.compiler.is_compiling():
            result = operators.linear(as_matrix(input), *weight)
            result = result.view(*input.shape[:-1], self.out_features)
        else:
            result = operators.linear(input, *weight)
        return untrainable(result, input, weight[-1])


class Int8Embedding(Int8Module, nn.Embedding):
    """An embedding that is tied to an int8 layer, and shares that layer's tensors."""

    float_kind = nn.Embedding

    def __init__(self, table: nn.Embedding, rounder: Rounder) -> None:
        nn.Module.__init__(self)
        for name in table.__constants__:
            setattr(self, name, getattr(table, name))
        self.store_weights(rounder, table.weight.dtype)

    def weights(self) -> tuple[Weight, ...]:
        return (_EMBEDDING,)

    weight = property(lambda self: _EMBEDDING.as_floats(self))  # type: ignore[assignment]

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor) or input.dtype not in (torch.int64, torch.int32):
            got = input.dtype if isinstance(input, Tensor) else type(input).__name__
            raise TypeError(f"input must be a tensor of int64 or int32, got {got}")
        _check_device("input", input)
        table = _EMBEDDING.tensors(self, dtype := self.float_dtype())[:-1]
        try:
            return operators.lookup(input.contiguous(), *table, dtype)
        except IndexError:
            last, found = self.num_embeddings - 1, f"{int(input.min())} to {int(input.max())}"
            raise IndexError(f"input must hold indices from 0 to {last}, got {found}") from None


class Int8Cell(Int8Module):
    """Called like the `nn.GRUCell` or `nn.LSTMCell` that it is made from."""

    def __init__(self, cell: nn.GRUCell | nn.LSTMCell, rounder: Rounder) -> None:
        nn.Module.__init__(self)
        self.input_size, self.hidden_size = cell.input_size, cell.hidden_size
        self.is_lstm = isinstance(cell, nn.LSTMCell)
        self.store_weights(rounder, cell.weight_ih.dtype)

    def weights(self) -> tuple[Weight, ...]:
        return _OF_INPUT, _OF_HIDDEN

    weight_ih = property(lambda self: _OF_INPUT.as_floats(self))
    weight_hh = property(lambda self: _OF_HIDDEN.as_floats(self))
    bias_ih = property(lambda self: self.bias)
    bias_hh = property(lambda self: self.hidden_bias)

    def forward(self, input: Tensor, hx: Any = None) -> Tensor | State:
        new = self.step_any_rows(input, hx)
        return new if self.is_lstm else new[0]

    def step_any_rows(self, rows: Tensor, hx: Any) -> State:
        check_rows("input", rows, self.input_size)
        state = checked_state(hx, self.is_lstm, rows, (*rows.shape[:-1], self.hidden_size))
        first, second = _OF_INPUT.tensors(self, rows.dtype), _OF_HIDDEN.tensors(self, rows.dtype)
        if torch.compiler.is_compiling():
            new = operators.cell(as_matrix(rows), list(map(as_matrix, state)), *first, *second)
            new = [x.view(state[0].shape) for x in new]
        else:
            new = operators.cell(rows, state, *first, *second)
        return tuple([untrainable(x, rows, *state, first[-1], second[-1]) for x in new])

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier versions stored both kinds of cell as this class."""
        self.__class__ = Int8LSTMCell if state["is_lstm"] else Int8GRUCell
        super().__setstate__(state)


class Int8GRUCell(Int8Cell, nn.GRUCell):  # type: ignore[misc]
    pass


class Int8LSTMCell(Int8Cell, nn.LSTMCell):  # type: ignore[misc]
    pass
