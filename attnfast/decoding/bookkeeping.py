"""From a step's choices to the next beams, and to the hypotheses that finish.

As in the search of Bahdanau, Cho and Bengio (2015), a sentence's beam narrows as hypotheses finish.
Each backend's kernel `advance` does in one call what `advance_in_torch` defines.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnfast.core import kernels
from attnfast.decoding.beams import SLOTS, Beams
from attnfast.decoding.choices import Choices, Chooser
from attnfast.decoding.hypothesis import NO_TOKEN
from attnfast.decoding.rules import Rules

OPERANDS = (*Beams._fields[:-3], "choice_scores", "choice_tokens", "ends")
_NEVER = -math.inf


def advance(beams: Beams, choices: Choices, chooser: Chooser, **more: Tensor) -> None:
    """Update the beams from the choices: in torch, or by a kernel that takes `more` operands."""
    ends, rules, backend = chooser.ends, chooser.rules, chooser.backend
    if backend is None:
        advance_in_torch(beams, choices, rules, beams.step_counters[0])
        beams.step_counters.add_(1)
        return
    tensors = dict(zip(OPERANDS, (*beams[:-3], *choices, ends), strict=True))
    tensors |= {"step_counters": beams.step_counters, **more}
    kernels.launch("advance", tensors, rules.kernel_options(0), backend)


class _Taken(NamedTuple):
    """(B, W): the choices that a sentence takes."""

    totals: Tensor  # -inf where there is none
    tokens: Tensor
    slots: Tensor  # of the beams that they extend
    ends: Tensor
    is_cut: Tensor


def advance_in_torch(beams: Beams, choices: Choices, rules: Rules, step: Tensor) -> None:
    """The definition of `advance`. It never waits for the device, and takes the step as data."""
    batch, stepped, _ = choices.scores.shape
    has_nan = ((beams.totals[:, :stepped] > _NEVER) & choices.scores[..., -1].isnan()).any(1)
    taken = (_take_samples if rules.samples else _take_best)(beams, choices, rules, step)
    ranks = torch.arange(beams.totals.shape[1], device=step.device)
    exists = (ranks < beams.widths[:, None]) & (taken.totals > _NEVER)
    ended, alive = exists & taken.ends, exists & ~taken.ends

    def normalised(total: Tensor, length: Tensor) -> Tensor:
        return total / (length + 1).to(total.dtype) ** rules.length_penalty

    new_scores = torch.where(ended, normalised(taken.totals, step), _NEVER)
    ranked = torch.cat([beams.best_scores, new_scores], 1).sort(dim=1, descending=True, stable=True)
    scores, order = (x[:, : rules.n_best] for x in ranked)
    beams.best_scores.copy_(scores)
    beams.best_scores[:, 0].masked_fill_(has_nan, torch.nan)
    for best, new in (
        (beams.best_totals, taken.totals),
        (beams.best_places, step * SLOTS + taken.slots),
        (beams.best_endings, taken.tokens * 2 + taken.is_cut),
    ):
        torch.gather(torch.cat([best, new], 1), 1, order, out=best)

    order = torch.where(alive, 0, 1).argsort(dim=1, stable=True)
    totals = torch.where(alive, taken.totals, _NEVER).gather(1, order)
    if rules.log_softmax:
        # A log-probability only falls, so this is the most that going on could score.
        goes_on = (normalised(totals[:, 0], beams.limits) > beams.best_scores[:, -1]) & ~has_nan
    else:
        goes_on = (totals[:, 0] > _NEVER) & ~has_nan
    vacant = ~(goes_on[:, None] & (totals > _NEVER))
    slots = taken.slots.gather(1, order).masked_fill(vacant, 0)
    beams.widths.sub_(ended.sum(1)).mul_(goes_on)
    beams.totals.copy_(totals.masked_fill(vacant, _NEVER))
    # The step still runs on a vacant slot, and may know no end. So that slot repeats the token of
    # the first beam or, once the sentence has finished, the last that this beam was fed.
    tokens = taken.tokens.gather(1, order)
    filler = torch.where(goes_on, tokens[:, 0], beams.tokens[:, 0])
    beams.tokens.copy_(torch.where(vacant, filler[:, None], tokens))
    beams.origins.copy_(torch.arange(batch, device=step.device)[:, None] * stepped + slots)
    beams.moves.copy_(beams.tokens * SLOTS + slots)


def _take_best(beams: Beams, choices: Choices, rules: Rules, step: Tensor) -> _Taken:
    _, stepped, count = choices.scores.shape
    width, others = beams.totals.shape[1], count - len(rules.ends)
    at_limit = (step >= beams.limits)[:, None]
    totals = beams.totals[:, :stepped, None] + choices.scores
    is_end = torch.arange(count, device=step.device) >= others
    permitted = torch.where(is_end, step >= rules.min_length, ~at_limit[..., None])
    totals = torch.where(permitted & (totals > _NEVER), totals, _NEVER)
    totals, picked = totals.flatten(1).topk(width)
    tokens, slots = choices.tokens.flatten(1).gather(1, picked), picked // count
    would_go_on = choices.scores[..., :others].amax(-1) > choices.scores[..., others:].amax(-1)
    # Where nothing has ended or can, the living beams are all that there is to return.
    has_no_end = at_limit & (totals[:, :1] == _NEVER) & (beams.best_scores[:, :1] == _NEVER)
    return _Taken(
        torch.where(has_no_end, beams.totals, totals),
        tokens.masked_fill(has_no_end, NO_TOKEN),
        torch.where(has_no_end, torch.arange(width, device=step.device), slots),
        has_no_end | (picked % count >= others),
        has_no_end | (at_limit & would_go_on.gather(1, slots)),
    )


def _take_samples(beams: Beams, choices: Choices, rules: Rules, step: Tensor) -> _Taken:
    """Take each sample's draw. At the limit, one that drew no end gets its best end, or none."""
    draws = choices.scores.shape[-1] - len(rules.ends)
    slots = torch.arange(beams.totals.shape[1], device=step.device) // draws
    slots = slots.expand_as(beams.totals)
    scores, tokens = (x[..., :draws].flatten(1) for x in choices)
    ends = choices.tokens[:, :1, draws:]
    drew_end = (tokens[..., None] == ends).any(-1) & (scores > _NEVER)
    is_cut = (step >= beams.limits)[:, None] & ~drew_end
    end_scores, places = (x.gather(1, slots) for x in choices.scores[..., draws:].max(-1))
    has_no_end = end_scores == _NEVER
    scores = torch.where(is_cut, end_scores.masked_fill(has_no_end, 0), scores)
    best_ends = ends[:, 0].gather(1, places).masked_fill(has_no_end, NO_TOKEN)
    totals = beams.totals.gather(1, slots) + scores
    return _Taken(totals, torch.where(is_cut, best_ends, tokens), slots, drew_end | is_cut, is_cut)
