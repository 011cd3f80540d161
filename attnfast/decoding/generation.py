"""Batched beam search and sampling for any decoder."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.core import events, kernels
from attnfast.core.routing import DIRECT, route_of
from attnfast.core.scripting import not_scriptable
from attnfast.decoding.hypothesis import Hypothesis
from attnfast.decoding.native_search import NativeSearch
from attnfast.decoding.rules import Rules, Sentences
from attnfast.decoding.sampling import draw_seeds
from attnfast.decoding.search import Job, Search, Step
from attnfast.decoding.state import sentences_in
from attnfast.decoding.stepper import Stepper
from attnfast.decoding.torch_search import TorchSearch
from attnfast.heuristics import SYNC_INTERVAL
from attnfast.runtime.state import thread
from attnfast.support.moved import add_moved_names

_NO_EVENT = contextlib.nullcontext()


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
    compile: bool | None = None,
    cuda_graph: bool | None = None,
    prefix: Sequence[Sequence[int]] | Tensor | None = None,
    log_softmax: bool = True,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    generator: torch.Generator | None = None,
) -> list[list[Hypothesis]]:
    """Each sentence's n_best hypotheses, best first. No gradient is recorded.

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
        compile: True compiles the step in this search, or raises why it cannot. False runs it as
            written. None compiles it once it has done enough work to repay that.
        cuda_graph: whether to replay the step as a graph. None means once it is captured.
        prefix: for each sentence, the tokens that its hypotheses must begin with.
        log_softmax: if False, output's values are added to the score as they are.
        temperature: above 0, draw n_best independent samples, and do not search.
        top_k: sample among this many best tokens. 0 keeps all.
        top_p: sample among the fewest best tokens that have this much of the probability.
        generator: gives the samples their seeds. By default torch's own does.
    """
    arguments = locals()
    for name in ("step", "output"):
        if not callable(arguments[name]):
            raise TypeError(f"{name} must be callable, got {type(arguments[name]).__name__}")
    for name in ("compile", "cuda_graph"):
        if arguments[name] is not None and not isinstance(arguments[name], bool):
            raise TypeError(f"{name} must be True, False or None, got {arguments[name]!r:.60}")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {generator!r:.60}")
    return search(**arguments)


def search(
    step: Step,
    state: Any,
    output: Callable[[Tensor], Tensor],
    compile: bool | None = None,
    cuda_graph: bool | None = None,
    **options: Any,
) -> list[list[Hypothesis]]:
    """As `generate`. A caller that makes its own batches gives each sentence's `seeds`."""
    with events.current.stage(events.SEARCH) if events.is_profiling() else _NO_EVENT:
        running = start_search(step, state, output, **options)
        return run_search(running, Stepper(running, compile, cuda_graph))


def start_search(
    step: Step,
    state: Any,
    output: Callable[[Tensor], Tensor],
    *,
    start: Any,
    max_length: Any,
    prefix: Any = None,
    generator: torch.Generator | None = None,
    seeds: Any = None,
    **options: Any,
) -> Search:
    rules = Rules.checked(**options)
    count, device = sentences_in(state)
    sentences = Sentences.checked(count, rules, start, max_length, prefix)
    if rules.samples:
        seeds = (
            draw_seeds(count, generator) if seeds is None else torch.as_tensor(seeds, device="cpu")
        )
    job = Job(step, state, output, device, rules, sentences, seeds)
    if thread.trial and not thread.trial.compiles:
        # The reference's search is far slower than a user's own loop, and so is no fair baseline.
        with backends.forcing(None):
            return _search_for(job)
    return _search_for(job)


def _search_for(job: Job) -> Search:
    is_native = job.device.type == "cpu" and route_of() is DIRECT and kernels.are_usable()
    return NativeSearch(job) if is_native else TorchSearch(job)


@torch.no_grad()
def run_search(search: Search, stepper: Stepper) -> list[list[Hypothesis]]:
    try:
        while (left := search.steps_left) > 0:
            if not isinstance(search, TorchSearch):
                stepper.advance(left)
                continue
            stepper.advance(SYNC_INTERVAL - search.steps % SYNC_INTERVAL)
            if search.steps_left and search.steps % SYNC_INTERVAL == 0:
                if not any(widths := search.beams.widths.tolist()):
                    break
                if search.can_shrink(widths) and stepper.lets_it_shrink():
                    search.shrink(widths)
    finally:
        stepper.close()
    return search.hypotheses()


add_moved_names(__name__)
