"""The product of a few rows with a weight, for which torch's BLAS is slow."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnfast.core.operands import Tensors
from attnfast.core.parts import is_unobserved, weights_of
from attnfast.core.routing import DIRECT, backward_route_of, needs_gradient
from attnfast.decoding import kernels
from attnfast.decoding.kernels import NO_OPTIONS, Options

# Where torch measures faster, it takes over. Its backward also costs less to enter than ours.
MOST_ROWS, MOST_ROWS_IN_TRAINING = 512, 64
SMALLEST_WEIGHT, SMALLEST_WEIGHT_IN_TRAINING = 1 << 13, 1 << 18
# Each result ends in a sum over a vector's lanes, which short rows do not repay.
SHORTEST_OF_MANY_ROWS = 128


def fits(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether a kernel could multiply them, reading the weight in place."""
    return (
        weight.dim() == 2
        and weight.stride(1) == 1
        and rows.dim() > 0
        and rows.shape[-1] == weight.shape[1]
        and (bias is None or (bias.shape == weight.shape[:1] and bias.stride(0) == 1))
        and weight.numel() > 0
    )


def pays(rows: Tensor, weight_size: int, training: bool) -> bool:
    count = rows.numel() // rows.shape[-1]
    if count > 16 and rows.shape[-1] < SHORTEST_OF_MANY_ROWS:
        return False
    if training:
        return count <= MOST_ROWS_IN_TRAINING and weight_size >= SMALLEST_WEIGHT_IN_TRAINING
    return count <= MOST_ROWS and weight_size >= SMALLEST_WEIGHT


def serves(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        kernels.can_read(rows, weight, bias)
        and fits(rows, weight, bias)
        and not torch.is_autocast_enabled("cpu")
    )


def operands_of(weight: Tensor, bias: Tensor | None, prefix: str = "") -> Tensors:
    operands = {prefix + "weight": weight}
    if bias is not None:
        operands[prefix + "bias"] = bias
    return operands


def multiply(rows: Tensor, weight: Tensors, outputs: int) -> Tensor:
    """Run the kernel, on the operands of a float or an int8 weight."""
    output = rows.new_empty(*rows.shape[:-1], outputs)
    kernels.launch("linear", {"input": rows.contiguous(), "output": output, **weight})
    return output


def gather(table: Tensor, picks: Tensor, options: Options = NO_OPTIONS) -> Tensor:
    """Run the kernel: rows (B, beams) of a table whose leading dimensions count as one."""
    output = table.new_empty(*picks.shape, table.shape[-1])
    kernels.launch("gather", {"table": table, "picks": picks, "output": output}, options)
    return output


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    # Compiled code takes torch's form, and must not come to depend on a size.
    if not torch.compiler.is_compiling() and weight.numel() >= SMALLEST_WEIGHT:
        training = needs_gradient(rows, weight, bias)
        if serves(rows, weight, bias) and pays(rows, weight.numel(), training):
            if training:
                return _Linear.apply(rows, weight, bias)
            return multiply(rows, operands_of(weight, bias), weight.shape[0])
    return functional.linear(rows, weight, bias)


def call_linear(layer: Any, rows: Tensor) -> Tensor:
    """layer(rows), for an `nn.Linear` or whatever has taken its place."""
    if is_unobserved(layer, nn.Linear):
        return linear(rows, *weights_of(layer, "weight", "bias"))
    return layer(rows)


def weight_gradients(
    rows: Tensor, grad_output: Tensor, needs_weight: bool, needs_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    rows, grad_output = (x.reshape(-1, x.shape[-1]) for x in (rows, grad_output))
    with torch.autocast("cpu", enabled=False):
        weight = grad_output.T @ rows.to(grad_output.dtype) if needs_weight else None
    return weight, grad_output.sum(0) if needs_bias else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_rows, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if needs_weight else None, weight if needs_rows else None)
        return multiply(rows, operands_of(weight, bias), weight.shape[0])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,), (rows, weight) = grad_outputs, ctx.saved_tensors
        grad_rows = None
        if weight is not None and backward_route_of(grad_output) is DIRECT:
            grad_rows = grad_output.new_empty(*grad_output.shape[:-1], weight.shape[1])
            given = {"grad_output": grad_output.contiguous(), "grad_input": grad_rows}
            kernels.launch("linear_backward", {**given, "weight": kernels.with_dense_rows(weight)})
        elif weight is not None:
            grad_rows = grad_output @ weight
        rows = grad_output if rows is None else rows  # only a weight's gradient reads them
        return grad_rows, *weight_gradients(rows, grad_output, *ctx.needs_input_grad[1:])
