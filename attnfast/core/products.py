"""The product of a few rows with a weight, for which torch's BLAS is slow."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnfast import heuristics
from attnfast.core import kernels
from attnfast.core.deferred import weights as deferred_weights
from attnfast.core.deferred.weights import Deferred
from attnfast.core.modules import has_no_hooks_or_overrides, weights_of_linear
from attnfast.core.operands import Tensors
from attnfast.core.routing import DIRECT, backward_route_of, may_be_differentiated, needs_gradient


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


class Path(NamedTuple):
    """How a product or a cell runs. With none of these, torch does it all."""

    on_kernel: bool = False
    trains: bool = False
    deferred: tuple[Deferred, ...] = ()  # for each weight

    @property
    def defers(self) -> bool:
        return any(deferred is not None for deferred, _ in self.deferred)


IN_TORCH = Path()


def path_for(
    rows: Tensor, layers: list[tuple[Tensor, Tensor, Tensor | None]], serves: bool, trains: bool
) -> Path:
    """layers has the rows, weight and bias of each product. serves: a kernel could run."""
    sizes = [layer[1].numel() for layer in layers]
    count, size, largest = rows.numel() // rows.shape[-1], sum(sizes), max(sizes)
    deferred = tuple([deferred_weights.token_for(*x, largest) for x in layers]) if trains else ()
    path = Path(False, trains, deferred)
    if not serves or (count > 16 and rows.shape[-1] < heuristics.SHORTEST_OF_MANY_ROWS):
        return path
    if kernels.is_intel():
        streams = count == 1 and size > heuristics.LARGEST_WEIGHT_OF_ONE_ROW_ON_INTEL
        if count > heuristics.MOST_ROWS_ON_INTEL or (streams and rows.dtype is torch.float32):
            return path
    if trains and kernels.outrun_blas(rows, size):
        pays = True
    elif trains and not path.defers:
        pays = (
            count <= heuristics.MOST_ROWS_IN_TRAINING
            and size >= heuristics.SMALLEST_WEIGHT_IN_TRAINING
        )
    else:
        pays = count <= heuristics.MOST_ROWS and size >= heuristics.SMALLEST_WEIGHT
    return Path(pays, trains, deferred)


def operands_of(weight: Tensor, bias: Tensor | None, prefix: str = "") -> Tensors:
    operands = {prefix + "weight": weight}
    if bias is not None:
        operands[prefix + "bias"] = bias
    return operands


def multiply(rows: Tensor, weight: Tensors, outputs: int, function: str = "") -> Tensor:
    """Run the kernel, on the operands of a float or an int8 weight."""
    output = rows.new_empty(*rows.shape[:-1], outputs)
    tensors = {"input": rows.contiguous(), "output": output, **weight}
    kernels.launch("linear", tensors, function=function)
    return output


def operands_of_layer(layer: Any, rows: Tensor) -> tuple[Tensors, int] | None:
    """The operands and outputs of a float or int8 `Linear`, if a kernel may stand in for it."""
    if not isinstance(layer, nn.Linear) or torch.is_autocast_enabled("cpu"):
        return None
    if "kernel_operands" in vars(type(layer)) and has_no_hooks_or_overrides(layer, type(layer)):
        if kernels.can_read(rows) and rows.shape[-1] == layer.in_features:
            return layer.kernel_operands(rows.dtype), layer.out_features  # type: ignore[operator]
    elif (weights := weights_of_linear(layer)) is not None:
        weight, bias = weights
        if kernels.can_read(rows, weight, bias) and fits(rows, weight, bias):
            return operands_of(weight, bias), weight.shape[0]
    return None


def path_of(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Path:
    # Compiled code takes torch's form, and must not come to depend on a size.
    if torch.compiler.is_compiling() or weight.numel() < heuristics.SMALLEST_WEIGHT:
        return IN_TORCH
    if not fits(rows, weight, bias):
        return IN_TORCH
    serves = kernels.can_read(rows, weight, bias) and not torch.is_autocast_enabled("cpu")
    return path_for(rows, [(rows, weight, bias)], serves, needs_gradient(rows, weight, bias))


def suits_kernel(rows: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """For an attention layer's projection, which is often small, without gradients."""
    if torch.compiler.is_compiling() or not rows.is_cpu:
        return False
    # Torch has finished a small product before our kernel has been chosen.
    is_small = rows.numel() * weight.shape[0] < heuristics.SMALLEST_PROJECTION
    return not (is_small and rows.dtype is torch.float32) and path_of(rows, weight, bias).on_kernel


def small_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `linear`, for an attention layer's projections."""
    if torch.is_grad_enabled() or not suits_kernel(rows, weight, bias):
        return functional.linear(rows, weight, bias)
    return multiply(rows, operands_of(weight, bias), weight.shape[0])


def project(layer: Any, rows: Tensor) -> Tensor:
    """As `call_linear`, for an attention layer's projections."""
    if may_be_differentiated():
        # It is called, so that the fused block can hoist it and a checkpoint can repeat it.
        return call_linear(layer, rows) if deferred_weights.is_open() else layer(rows)
    weights = weights_of_linear(layer)
    return layer(rows) if weights is None else small_linear(rows, *weights)


def linear_by(path: Path, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if path.trains and (path.on_kernel or path.defers):
        return _Linear.apply(rows, path.deferred[0][1], weight, bias, path)
    if path.on_kernel:
        return multiply(rows, operands_of(weight, bias), weight.shape[0])
    return functional.linear(rows, weight, bias)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    return linear_by(path_of(rows, weight, bias), rows, weight, bias)


def call_linear(layer: Any, rows: Tensor, activation: str = "") -> Tensor:
    """layer(rows), for an `nn.Linear` or whatever has taken its place, and then an activation.

    Without gradients one kernel does both, so the result has the bits of a compiled step's.
    """
    if activation:
        if not may_be_differentiated() and (product := operands_of_layer(layer, rows)):
            return multiply(rows, *product, activation)
        return getattr(torch, activation)(call_linear(layer, rows))
    weights = weights_of_linear(layer)
    return layer(rows) if weights is None else linear(rows, *weights)


def input_gradient(grad_output: Tensor, weight: Tensor, on_kernel: bool) -> Tensor:
    """on_kernel says whether the product itself ran on the kernel."""
    if not on_kernel or backward_route_of(grad_output) is not DIRECT:
        return grad_output @ weight
    grad_rows = grad_output.new_empty(*grad_output.shape[:-1], weight.shape[1])
    given = {"grad_output": grad_output.contiguous(), "grad_input": grad_rows}
    kernels.launch("linear_backward", {**given, "weight": kernels.with_dense_rows(weight)})
    return grad_rows


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, _: Any, weight: Tensor, bias: Any, path: Path) -> Tensor:
        needs_rows, _, needs_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(rows if needs_weight else None, weight if needs_rows else None)
        ctx.on_kernel, ctx.deferred = path.on_kernel, path.deferred[0][0]
        if path.on_kernel:
            return multiply(rows, operands_of(weight, bias), weight.shape[0])
        # Detached, because torch returns a view here, which the caller then could not edit.
        return functional.linear(rows, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,), (rows, weight) = grad_outputs, ctx.saved_tensors
        grad_rows = None if weight is None else input_gradient(grad_output, weight, ctx.on_kernel)
        needs_bias = ctx.needs_input_grad[3]
        return (
            grad_rows,
            *deferred_weights.weight_gradients(ctx.deferred, rows, grad_output, needs_bias),
            None,
        )
