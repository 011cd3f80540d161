"""The accuracy rule that every backend obeys. docs/numerics.md states it."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from attnfast.backends import use_backend

Function = Callable[..., Tensor | Sequence[Tensor | None]]


def violation(actual: Tensor, exact: Tensor, same_dtype: Tensor) -> str | None:
    """How `actual` breaks the rule, given the reference in float64 and in actual's dtype."""
    if actual.shape != exact.shape or actual.dtype != same_dtype.dtype:
        return (
            f"{actual.dtype} {tuple(actual.shape)} where {same_dtype.dtype} "
            f"{tuple(exact.shape)} was expected"
        )
    error, own_error = ((x.double() - exact).norm().item() for x in (actual, same_dtype))
    size = exact.norm().item()
    # A reference that overflowed excuses nothing.
    allowed = max(3 * own_error if math.isfinite(own_error) else 0, 1e-5 * size)
    if error <= allowed or error < 1e-6 * math.sqrt(exact.numel()):
        return None
    return f"error {error:.3g} on a norm of {size:.3g}, where {allowed:.3g} is allowed"


def results(function: Function, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The outputs with and without autograd, and all gradients of a fixed random loss."""

    def outputs_of(arguments: Mapping[str, Tensor]) -> list[Tensor]:
        returned = function(**arguments)
        return (
            [returned] if isinstance(returned, Tensor) else [y for y in returned if y is not None]
        )

    with torch.no_grad():
        actual = {f"output {i} without autograd": y for i, y in enumerate(outputs_of(inputs))}
    leaves = {n: x.detach().requires_grad_(x.is_floating_point()) for n, x in inputs.items()}
    outputs = outputs_of(leaves)
    actual |= {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    generator = torch.Generator().manual_seed(0)
    # Rounded so that every dtype holds the same numbers.
    seeds = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    wanted = {name: x for name, x in leaves.items() if x.requires_grad}
    gradients = torch.autograd.grad(outputs, list(wanted.values()), seeds, materialize_grads=True)
    return actual | {f"gradient of {n}": g for n, g in zip(wanted, gradients, strict=True)}


def violations(function: Function, inputs: Mapping[str, Tensor]) -> list[str]:
    """Run function(**inputs) on the current backend, and list what breaks the rule."""
    actual = results(function, inputs)
    with use_backend("reference"):
        same_dtype = results(function, inputs)
        wide = {n: x.double() if x.is_floating_point() else x for n, x in inputs.items()}
        exact = results(function, wide)
    broken = {name: violation(actual[name], exact[name], same_dtype[name]) for name in exact}
    return [f"{name}: {how}" for name, how in broken.items() if how]
