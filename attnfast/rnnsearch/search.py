"""Beam search with an RNNsearch, on the search of `attnfast.generate`."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnfast.decoding import generation, hypothesis
from attnfast.decoding.search import Step
from attnfast.rnnsearch.config import PAD
from attnfast.rnnsearch.model import RNNsearch, pad
from attnfast.rnnsearch.search_options import check_search, search_with
from attnfast.support.errors import InputError, argument
from attnfast.support.moved import add_moved_names

add_moved_names(__name__)


@dataclass(frozen=True)
class BeamResult:
    """A translation as token ids, without its END.

    `score` is its log-probability over `(len(tokens) + 1) ** length_penalty`. `alignment` has a
    row of attention weights over the source for each token, and one for END.
    """

    tokens: list[int]
    score: float
    alignment: Tensor | None = None


def check_has_alignments(model: RNNsearch) -> None:
    if model.attention is None:
        raise InputError(f"a model trained with {argument('attention')} none has no alignments")


def beam_search(
    model: RNNsearch,
    sources: Sequence[Sequence[int]],
    *,
    beam: int = 5,
    length_penalty: float = 1.0,
    min_length: int = 0,
    max_length: int | None = None,
    need_alignments: bool = False,
) -> list[BeamResult]:
    """Translate lists of token ids, without dropout. `beam=1` is greedy decoding.

    A translation has `min_length` to `max_length` tokens, by default at most twice its source's
    plus 10.
    """
    check_search(beam, length_penalty, min_length=min_length, max_length=max_length)
    if need_alignments:
        check_has_alignments(model)
    size = model.config.source_vocabulary
    for number, tokens in enumerate(sources):
        if len(tokens) == 0 or not PAD < min(tokens) <= max(tokens) < size:
            raise InputError(
                f"sources[{number}] must hold token ids from 1 to {size - 1}, got {tokens!r:.60}"
            )
        model.config.check_source_length(len(tokens), f"sources[{number}]")
    if len(sources) == 0:
        return []
    options: dict[str, Any] = {"beam": beam, "length_penalty": length_penalty}
    ranked = search(model, sources, max_length, min_length, need_alignments, **options)
    # The copy is a plain tensor, where the search's was made in inference mode.
    return [
        BeamResult(
            best.tokens,
            best.score,
            best.outputs[:, : len(source)].clone() if need_alignments else None,
        )
        for (best,), source in zip(ranked, sources, strict=True)
    ]


def search(
    model: RNNsearch,
    sources: Sequence[Sequence[int]],
    max_length: int | None = None,
    min_length: int = 0,
    need_alignments: bool = False,
    **options: Any,
) -> list[list[hypothesis.Hypothesis]]:
    """`generate`, with its options or the sentences' seeds, on sources that have been checked."""
    with _evaluating(model), torch.inference_mode():
        decoder = decoder_of(model, sources, need_alignments)
        generate = functools.partial(generation.search, *decoder)
        return search_with(generate, sources, max_length, min_length, **options)


def decoder_of(
    model: RNNsearch, sources: Sequence[Sequence[int]], need_weights: bool = False
) -> tuple[Any, Any, Any]:
    """The step, the state and the output layer for `generate`. This runs the encoder."""
    source = pad(sources, model.device)
    # A graph serves one shape, so on a GPU a few lengths stand for all.
    multiple = 16 if source.is_cuda and model.config.attention != "location" else 1
    return step_of(model, need_weights), first_state(model, source, multiple), model.output


def first_state(model: RNNsearch, source: Tensor, multiple: int = 1) -> tuple[Any, Any]:
    """The state that the step starts from. The arguments are those of `RNNsearch.encode`."""
    memory, cells = model.encode(source, multiple)
    return cells, memory


def step_of(model: RNNsearch, need_weights: bool = False) -> Step:
    def step(tokens: Tensor, state: Any) -> tuple[Tensor, Any, Tensor | None]:
        cells, memory = state
        cells, features, weights = model.step(model.embed(tokens), cells, memory, need_weights)
        return model.summarise(features), (cells, memory), weights

    return step


@contextmanager
def _evaluating(model: RNNsearch) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
