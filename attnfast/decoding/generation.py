"""Batched beam search for any decoder."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast.core.scripting import not_scriptable
from attnfast.decoding.rules import Rules
from attnfast.decoding.search import Search, Step
from attnfast.decoding.stepper import Stepper
from attnfast.decoding.trail import Hypothesis

Hypothesis.__module__ = __name__  # the name that pickles have

# Asking a device which sentences have finished makes the host wait for it.
SYNC_INTERVAL = 8


@not_scriptable
def generate(
    step: Step,
    state: Any,
    output: Callable[[Tensor], Tensor],
    *,
    start: int,
    end: int,
    max_length: int | Sequence[int] | Tensor,
    beam: int = 1,
    min_length: int = 0,
    length_penalty: float = 1.0,
    n_best: int = 1,
    no_repeat_ngram: int = 0,
    forbidden: Iterable[int] = (),
    cuda_graph: bool | None = None,
) -> list[list[Hypothesis]]:
    """Each sentence's n_best hypotheses, best first. No gradient is recorded.

    A step that has run a few thousand times is captured, and its search then runs without Python.

    Args:
        step: step(tokens (B, beams), state) -> (features (B, beams, width), state). B and beams
            change between calls.
        state: tensors and memories with a row for each of B sentences, in any nest of lists, tuples
            and dicts. Each tensor gets a beam dimension after its first, and moves with its beam.
            A sentence's beams share its row of a memory.
        output: maps features to logits. A plain or quantized `nn.Linear` is fused with the search.
        max_length: the most tokens, without end: one number, or one for each sentence.
        no_repeat_ngram: no run of this many tokens comes twice in a hypothesis. 0 allows any.
        forbidden: tokens that are never generated.
        cuda_graph: whether to replay the step as a graph. None means once it is captured.
    """
    for name, function in (("step", step), ("output", output)):
        if not callable(function):
            raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    if cuda_graph is not None and not isinstance(cuda_graph, bool):
        raise TypeError(f"cuda_graph must be True, False or None, got {cuda_graph!r}")
    options: Any = start, end, beam, min_length, length_penalty, n_best, no_repeat_ngram, forbidden
    search = Search(step, state, output, Rules(*options).checked(), max_length)
    return run_search(search, Stepper(search, cuda_graph))


@torch.no_grad()
def run_search(
    search: Search, stepper: Stepper, after_advance: Callable[[], object] | None = None
) -> list[list[Hypothesis]]:
    while search.steps_left > 0:
        stepper.advance()
        if after_advance is not None:
            after_advance()
        if search.is_native or search.steps % SYNC_INTERVAL == 0:
            widths = search.beams.widths.tolist()
            if not any(widths):
                break
            if not stepper.is_replaying:
                search.shrink(widths)
    hypotheses = search.trail.hypotheses(search.beams)
    stepper.release()
    return hypotheses
