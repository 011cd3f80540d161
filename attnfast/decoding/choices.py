"""From a step's features to the few tokens that each beam may go on with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attnfast.core.operands import Tensors
from attnfast.decoding import bound, kernels
from attnfast.decoding.kernels import Options

# Given the vocabulary's size: the tokens that may come next, (V,) or (B, beams, V), or None: all.
Allowed = Callable[[int], Tensor | None]

_CHOICE_DTYPES = (torch.float32, torch.int64)
_GROUP = 64  # logits that `_top` ranks as one


class Choices(NamedTuple):
    """(B, beams, count + 1): the best tokens other than the end, best first, and then the end.

    Where too few tokens are allowed, the rest have a score of -inf.
    """

    scores: Tensor  # log-probabilities over the whole vocabulary, in float32
    tokens: Tensor


class Chooser:
    """Makes the choices at each step of one search. They last until the next step."""

    def __init__(self, output: Any, end: int) -> None:
        """output maps the features (B, beams, width) to logits."""
        self.output, self.options = output, Options(end)
        # What the last call was like, and what has been worked out for calls like it.
        self._kind: tuple[Any, ...] = ()
        self._product: tuple[Tensors, int, int] | None = None
        self._sizes: tuple[Any, ...] = ()
        self._operands: Tensors = {}
        self._mask: Tensor | None = None

    def __call__(self, features: Tensor, count: int, allowed: Allowed) -> Choices:
        kind = type(features), features.dtype, features.is_cpu, features.shape[-1]
        if kind != self._kind:
            product = bound.product_of(self.output, features)
            self._product = product if product and product[1] == features.shape[-1] else None
            self._kind, self._sizes = kind, ()
        if self._product is not None:
            return self._on_kernel("input", features, self._product[2], count, allowed)
        logits = self.output(features)
        _check_logits(logits, features)
        if kernels.can_read(logits):
            return self._on_kernel("logits", logits, logits.shape[-1], count, allowed)
        return _choose_in_torch(logits, count, self.options.end, allowed(logits.shape[-1]))

    def _on_kernel(
        self, name: str, rows: Tensor, vocabulary: int, count: int, allowed: Allowed
    ) -> Choices:
        if (sizes := (*rows.shape[:-1], count + 1)) != self._sizes:
            self._sizes, self._mask = sizes, None
            self._choices = Choices(*[rows.new_empty(*sizes, dtype=x) for x in _CHOICE_DTYPES])
            self._operands = dict(self._product[0] if self._product else {})
            self._operands["top_scores"], self._operands["top_tokens"] = self._choices
        if (mask := allowed(vocabulary)) is not None and mask is not self._mask:
            self._mask, self._operands["allowed"] = mask, mask.expand(*sizes[:-1], -1)
        self._operands[name] = rows.contiguous()
        kernels.launch("top_tokens", self._operands, self.options)
        return self._choices


def _check_logits(logits: Tensor, features: Tensor) -> None:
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
