"""What an int8 weight stands for, and the definition of a product with one."""

import torch
from torch import Tensor
from torch.nn import functional

# A line of a stored weight, as csrc/cpu/decoding/call.h has it.
_LINE_OUTPUTS, _LINE_INPUTS = 16, 4
# csrc/cpu/decoding/int8_rows.h has the reasons for these.
_LEAST_MEAN_SQUARE, _REMAINDER_FACTOR = 208, 254

# The weight is its whole numbers, times a scale for each row, times a balance for each column.
Rounded = tuple[Tensor, Tensor, Tensor]


def _scale_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Numbers from -127 to 127, and a scale for each row: NaN unless the row is finite."""
    largest = rows.abs().amax(-1, keepdim=True)
    boost = torch.where(largest < 2.0**-100, 2.0**64, 1.0).float()  # or the factor would overflow
    scaled = (rows * boost * (torch.full_like(largest, 127) / (largest * boost))).nan_to_num(0)
    return scaled, torch.where(largest.isfinite(), largest / 127, torch.nan)


def _balance_of(weight: Tensor) -> Tensor:
    """A power of two for each column, which moves from the weight to the input without rounding.

    Training gives a large input small weights, and a small one large weights. Moving the factor
    evens out both sides at once.
    """
    sizes = weight.abs().nan_to_num_(0, 0)
    # A column that is large in most rows would set all their scales.
    usual = (sizes / sizes.mean(1, keepdim=True)).nan_to_num_(0).mean(0)
    lowered = (usual / usual.median() / 2).nan_to_num(1, 1).clamp(1, 2**24).log2().floor().exp2()
    sizes /= lowered
    # Any other grows only as far as leaves each row's largest alone.
    share = (sizes / sizes.amax(1, keepdim=True)).nan_to_num_(0).amax(0)
    return lowered * share.clamp(min=2**-24).log2().ceil().exp2()


def round_weight(weight: Tensor) -> Rounded:
    weight = weight.detach().to("cpu", torch.float32)
    (outputs, inputs), balance = weight.shape, _balance_of(weight)
    scaled, scales = _scale_rows(weight / balance)
    whole = functional.pad(scaled.round(), (0, -inputs % _LINE_INPUTS, 0, -outputs % _LINE_OUTPUTS))
    lines = whole.unflatten(1, (-1, _LINE_INPUTS)).unflatten(0, (-1, _LINE_OUTPUTS))
    return lines.transpose(1, 2).flatten(2).to(torch.int8).contiguous(), scales[:, 0], balance


def _whole_numbers(lines: Tensor, scales: Tensor, balance: Tensor) -> Tensor:
    matrix = lines.unflatten(2, (_LINE_OUTPUTS, _LINE_INPUTS)).transpose(1, 2)
    return matrix.flatten(2).flatten(0, 1)[: len(scales), : len(balance)]


def as_floats(lines: Tensor, scales: Tensor, balance: Tensor, dtype: torch.dtype) -> Tensor:
    return (_whole_numbers(lines, scales, balance) * scales[:, None] * balance).to(dtype)


def first_row(lines: Tensor, scales: Tensor, balance: Tensor) -> Tensor:
    return lines[0, :, :_LINE_INPUTS].reshape(1, -1)[:, : balance.shape[0]] * scales * balance


def look_up(indices: Tensor, lines: Tensor, scales: Tensor, balance: Tensor) -> Tensor:
    own_scales = functional.embedding(indices, scales[:, None])  # which checks the indices
    by_output = lines.unflatten(2, (_LINE_OUTPUTS, _LINE_INPUTS))
    whole = by_output[indices // _LINE_OUTPUTS, :, indices % _LINE_OUTPUTS].flatten(-2)
    return whole[..., : len(balance)] * own_scales * balance


def multiply(
    rows: Tensor, lines: Tensor, scales: Tensor, balance: Tensor, bias: Tensor | None
) -> Tensor:
    """Define a product with an int8 weight. In float64 its sums are exact, as the kernels' are."""
    matrix = _whole_numbers(lines, scales, balance).double().T
    scaled, row_scales = _scale_rows(rows.detach().float() * balance)
    whole = scaled.round()
    product = (whole.double() @ matrix).float() * (row_scales * scales)
    product = product if bias is None else product + bias.detach().float()
    excess = (whole.double().square() - _LEAST_MEAN_SQUARE * (scaled != 0)).sum(-1, keepdim=True)
    left = ((scaled - whole) * _REMAINDER_FACTOR).round() * (excess < 0)
    return product + (left.double() @ matrix).float() * (row_scales / _REMAINDER_FACTOR * scales)
