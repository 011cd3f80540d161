"""Batched beam search and sampling for any decoder."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast.core.scripting import not_scriptable
from attnfast.decoding.search import Search, Step
from attnfast.decoding.stepper import Stepper
from attnfast.decoding.trail import Hypothesis
from attnfast.heuristics import SYNC_INTERVAL
from attnfast.support.moved import add_moved_names

add_moved_names(__name__)


@not_scriptable
def generate(
    step: Step,
    state: Any,
    output: Callable[[Tensor], Tensor],
    *,
    start: int | Sequence[int] | Tensor,
    end: int | Iterable[int],
    max_length: int | Sequence[int] | Tensor,
    beam: int = 1,
    min_length: int = 0,
    length_penalty: float = 1.0,
    n_best: int = 1,
    no_repeat_ngram: int = 0,
    forbidden: Iterable[int] = (),
    cuda_graph: bool | None = None,
    prefix: Sequence[Sequence[int]] | Tensor | None = None,
    log_softmax: bool = True,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    generator: torch.Generator | None = None,
) -> list[list[Hypothesis]]:
    """Each sentence's n_best hypotheses, best first. No gradient is recorded.

    A step that has run a few thousand times is captured, and its search then runs without Python.

    Args:
        step: step(tokens (B, beams), state) -> (features (B, beams, width), state). B and beams
            change between calls. A third result, a nest of tensors (B, beams, ...), comes back as
            each hypothesis's `outputs`.
        state: tensors and memories with a row for each of B sentences, in any nest of lists,
            tuples, dicts and dataclasses. Each tensor gets a beam dimension after its first, and
            moves with its beam. A sentence's beams share its row of a memory.
        output: maps features to logits. A plain or quantized `nn.Linear` is fused with the search.
        start: the first token fed: one, or one for each sentence.
        end: one token or several. Any of them finishes a hypothesis.
        max_length: the most tokens, without end: one number, or one for each sentence.
        no_repeat_ngram: no run of this many tokens comes twice in a hypothesis. 0 allows any.
        forbidden: tokens that are never generated.
        cuda_graph: whether to replay the step as a graph. None means once it is captured.
        prefix: for each sentence, the tokens that its hypotheses must begin with.
        log_softmax: if False, output's values are added to the score as they are.
        temperature: above 0, draw n_best independent samples, and do not search.
        top_k: sample among this many best tokens. 0 keeps all.
        top_p: sample among the fewest best tokens that have this much of the probability.
        generator: gives the samples their seeds. By default torch's own does.
    """
    arguments = {name: x for name, x in locals().items() if name != "cuda_graph"}
    for name, function in (("step", step), ("output", output)):
        if not callable(function):
            raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    if cuda_graph is not None and not isinstance(cuda_graph, bool):
        raise TypeError(f"cuda_graph must be True, False or None, got {cuda_graph!r}")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {generator!r:.60}")
    search = Search(**arguments)
    return run_search(search, Stepper(search, cuda_graph))


@torch.no_grad()
def run_search(search: Search, stepper: Stepper) -> list[list[Hypothesis]]:
    try:
        while search.steps_left > 0:
            until_sync = SYNC_INTERVAL - search.steps % SYNC_INTERVAL
            stepper.advance(search.steps_left if search.is_native else until_sync)
            if search.steps_left and (search.is_native or search.steps % SYNC_INTERVAL == 0):
                widths = search.beams.widths.tolist()
                if not any(widths):
                    break
                stepper.shrink(widths)
    finally:
        stepper.close()
    return search.trail.hypotheses(search.beams)
