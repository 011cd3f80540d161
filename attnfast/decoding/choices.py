"""From a step's features to the few tokens that each beam may go on with."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attnfast import heuristics
from attnfast.backends.base import Backend
from attnfast.core import kernels
from attnfast.core.operands import DTYPES, Tensors
from attnfast.core.routing import DIRECT, route_of
from attnfast.decoding import sampling
from attnfast.decoding.beams import Beams
from attnfast.decoding.rules import Rules
from attnfast.decoding.transfers import uploaded

Output = Callable[[Tensor], Tensor]  # from features to logits
Mask = Tensor | None  # of the tokens that may come next, or None if all may

_GROUP = 64  # logits that `_top` ranks as one


class Choices(NamedTuple):
    """(B, beams, others + ends): the best W tokens that are no end, and last the ends.

    Where too few tokens are allowed, the others stop at a score of -inf. A vacant slot's
    choices mean nothing. In sampling, the others are a row's W / beams draws, and may be ends.
    """

    scores: Tensor  # in float32. Those of the ends are NaN if the row has NaN or +inf
    tokens: Tensor


class Chooser:
    """Makes the choices at each step of one search. They last until the next step."""

    def __init__(self, rules: Rules, device: torch.device, backend: Backend | None) -> None:
        """Choose by the backend's kernels or, without a backend, in torch."""
        self.rules, self.backend = rules, backend
        self.ends = uploaded(torch.tensor(rules.ends, device="cpu"), device)
        self._choices: Choices | None = None

    def from_logits(self, logits: Tensor, beams: Beams, mask: Mask) -> Choices:
        if self.backend is not None and is_plain(logits, self.ends.device):
            operands = {"logits": logits.contiguous().flatten(0, 1)}
            return self.on_kernel(operands, logits.shape[1], beams, mask)
        return self._in_torch(logits, beams, mask, beams.step_counters[0])

    def room_for(self, stepped: int, totals: Tensor) -> Choices:
        batch, width = totals.shape
        others = width // stepped if self.rules.samples else width
        shape = batch, stepped, others + len(self.rules.ends)
        if self._choices is None or self._choices.scores.shape != shape:
            dtypes = torch.float32, torch.int64
            self._choices = Choices(*[totals.new_empty(shape, dtype=x) for x in dtypes])
        return self._choices

    def name_of_totals(self, width: int) -> str:
        """The totals' operand name: as `totals` the kernel ranks a sentence's beams together."""
        return "totals" if width >= heuristics.WIDE_BEAM and not self.rules.samples else "living"

    def on_kernel(
        self, operands: Tensors, stepped: int, beams: Beams, mask: Mask, after: str = ""
    ) -> Choices:
        """Rank logits, or an output layer's product. `after` names a function to apply first."""
        totals, operands["ends"] = beams.totals, self.ends
        choices = operands["top_scores"], operands["top_tokens"] = self.room_for(stepped, totals)
        if mask is not None:
            operands["allowed"] = mask.expand(len(totals), stepped, -1)
        if beams.seeds is not None:
            operands["seeds"] = beams.seeds
        width = totals.shape[1]
        operands[self.name_of_totals(width)] = totals if stepped == width else totals[:, :stepped]
        operands["step_counters"] = beams.step_counters
        options = self.rules.kernel_options(0)
        kernels.launch("top_tokens", operands, options, self.backend, function=after)
        return choices

    def _in_torch(self, logits: Tensor, beams: Beams, allowed: Mask, step: Tensor) -> Choices:
        """Define the choices in torch, which the kernels must agree with."""
        rules, ends, never = self.rules, self.ends, -torch.inf
        if rules.log_softmax:
            largest = logits.amax(-1, keepdim=True)
            scores = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
            scores = scores.float().masked_fill_(largest == never, never)  # a dead end, and no NaN
        else:
            scores = logits.to(torch.float32, copy=True)
            largest = scores.amax(-1, keepdim=True)
        if allowed is not None:
            scores.masked_fill_(~allowed, never)
        of_ends = torch.where(largest < torch.inf, scores.index_select(-1, ends), torch.nan)
        if rules.samples:
            is_early = step < rules.min_length
            scores.index_copy_(-1, ends, of_ends.masked_fill(is_early, never))
            tokens = sampling.draw(scores, beams, rules, step)
            best = scores.gather(-1, tokens)
        else:
            count = beams.totals.shape[1]
            best, tokens = _top(scores.index_fill_(-1, ends, never), min(count, scores.shape[-1]))
            if missing := count - best.shape[-1]:
                best = functional.pad(best, (0, missing), value=never)
                tokens = functional.pad(tokens, (0, missing), value=rules.ends[0])
        tokens = torch.cat([tokens, ends.expand_as(of_ends)], -1)
        return Choices(torch.cat([best, of_ends], -1), tokens)


def is_plain(logits: Tensor, device: torch.device) -> bool:
    is_dense = route_of(logits) is DIRECT and logits.layout is torch.strided
    return is_dense and logits.dtype in DTYPES and logits.device == device and logits.numel() > 0


def check_logits(logits: Tensor, features: Tensor) -> None:
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        got = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
        raise TypeError(f"output must return floating-point logits, got {got}")
    if logits.shape[:-1] != features.shape[:-1]:
        wanted = f"shaped (B, beams, vocabulary), with {tuple(features.shape[:-1])} first"
        raise ValueError(f"output must return logits {wanted}, got {tuple(logits.shape)}")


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
