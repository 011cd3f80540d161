"""From a step's features to the few tokens that each beam may go on with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnfast.backends.base import Options
from attnfast.core import kernels, products
from attnfast.core.operands import Tensors
from attnfast.core.parts import is_unobserved, weights_of
from attnfast.decoding.int8 import Int8Linear

# Given the vocabulary's size: the tokens that may come next, (V,) or (B, beams, V), or None: all.
Allowed = Callable[[int], Tensor | None]

# From this width on, a kernel ranks a sentence's beams together. Each alone would cost W * W.
WIDE_BEAM = 16
_GROUP = 64  # logits that `_top` ranks as one


class Choices(NamedTuple):
    """(B, beams, W + 1): the best tokens other than the end, and last the end.

    Where too few tokens are allowed, the others stop at a score of -inf. A vacant slot's
    choices mean nothing.
    """

    scores: Tensor  # log-probabilities over the whole vocabulary, in float32
    tokens: Tensor


class Chooser:
    """Makes the choices at each step of one search. They last until the next step.

    totals is (B, W), those of the beams.
    """

    def __init__(self, end: int) -> None:
        self._options = Options(end)
        self._choices: Choices | None = None

    def from_features(
        self, features: Tensor, output: Any, totals: Tensor, allowed: Allowed
    ) -> Choices:
        if product := _product_of(output, features):
            operands, vocabulary = product
            operands["input"] = features.contiguous()
            return self._on_kernel(operands, features.shape[1], totals, allowed(vocabulary))
        logits = output(features)
        check_logits(logits, features)
        return self.from_logits(logits, totals, allowed)

    def from_logits(self, logits: Tensor, totals: Tensor, allowed: Allowed) -> Choices:
        mask = allowed(logits.shape[-1])
        if kernels.can_read(logits):
            return self._on_kernel({"logits": logits.contiguous()}, logits.shape[1], totals, mask)
        return _choose_in_torch(logits, totals.shape[1], self._options.end, mask)

    def room_for(self, stepped: int, totals: Tensor) -> Choices:
        shape = totals.shape[0], stepped, totals.shape[1] + 1
        if self._choices is None or self._choices.scores.shape != shape:
            dtypes = torch.float32, torch.int64
            self._choices = Choices(*[totals.new_empty(shape, dtype=x) for x in dtypes])
        return self._choices

    def _on_kernel(
        self, operands: Tensors, stepped: int, totals: Tensor, mask: Tensor | None
    ) -> Choices:
        choices = operands["top_scores"], operands["top_tokens"] = self.room_for(stepped, totals)
        if mask is not None:
            operands["allowed"] = mask.expand(len(totals), stepped, -1)
        width = totals.shape[1]
        operands[name_of_totals(width)] = totals if stepped == width else totals[:, :stepped]
        kernels.launch("top_tokens", operands, self._options)
        return choices


def name_of_totals(width: int) -> str:
    """The kernel only skips vacant slots by `living`. By `totals` it also ranks beams together."""
    return "totals" if width >= WIDE_BEAM else "living"


def _product_of(layer: Any, features: Tensor) -> tuple[Tensors, int] | None:
    """A linear layer's operands and number of outputs, if a kernel may stand in for its call."""
    if torch.is_autocast_enabled("cpu"):
        return None
    if type(layer) is Int8Linear and is_unobserved(layer, Int8Linear):
        if kernels.can_read(features) and features.shape[-1] == layer.in_features:
            return layer.operands(features.dtype), layer.out_features
    elif isinstance(layer, nn.Linear) and is_unobserved(layer, nn.Linear):
        weight, bias = weights_of(layer, "weight", "bias")
        if kernels.can_read(features, weight, bias) and products.fits(features, weight, bias):
            return products.operands_of(weight, bias), weight.shape[0]
    return None


def check_logits(logits: Tensor, features: Tensor) -> None:
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        got = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
        raise TypeError(f"output must return floating-point logits, got {got}")
    if logits.shape[:-1] != features.shape[:-1]:
        raise ValueError(
            f"output must return logits shaped (B, beams, vocabulary), with "
            f"{tuple(features.shape[:-1])} first, got {tuple(logits.shape)}"
        )


def _choose_in_torch(logits: Tensor, count: int, end: int, allowed: Tensor | None) -> Choices:
    """The definition."""
    scores = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32)).float()
    of_end = scores[..., end : end + 1].clone()
    scores[..., end : end + 1].fill_(-torch.inf)
    if allowed is not None:
        scores.masked_fill_(~allowed, -torch.inf)
    best, tokens = _top(scores, min(count, scores.shape[-1]))
    missing = count - best.shape[-1]
    if missing:
        best = functional.pad(best, (0, missing), value=-torch.inf)
    return Choices(
        torch.cat([best, of_end], -1), functional.pad(tokens, (0, missing + 1), value=end)
    )


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)`, which on a CPU is much slower than the `amax` that shortlists here."""
    *rows, size = scores.shape
    groups = size // _GROUP
    if groups <= count or not scores.is_cpu:
        return scores.topk(count)
    # The best lie in the groups with the best maxima, or in the ungrouped tail.
    maxima = scores[..., : groups * _GROUP].unflatten(-1, (groups, _GROUP)).amax(-1)
    starts = maxima.topk(count).indices[..., None] * _GROUP
    members = (starts + torch.arange(_GROUP)).flatten(-2)
    shortlist = torch.cat([members, torch.arange(groups * _GROUP, size).expand(*rows, -1)], -1)
    best, places = scores.gather(-1, shortlist).topk(count)
    return best, shortlist.gather(-1, places)
