"""Beam search with an RNNsearch, through `attnfast.generate`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnfast.decoding import generation
from attnfast.decoding.rules import MAX_BEAM
from attnfast.decoding.trail import NotANumberError
from attnfast.rnnsearch.config import END, PAD, START, check_integer, check_number
from attnfast.rnnsearch.model import RNNsearch, pad
from attnfast.support.errors import InputError, argument

# The token arguments of `generate`.
TOKENS: dict[str, Any] = {"start": START, "end": END, "forbidden": tuple(range(END))}


@dataclass(frozen=True)
class Hypothesis:
    """A translation as token ids, without its END.

    `score` is its log-probability over `(len(tokens) + 1) ** length_penalty`. `alignment` has a
    row of attention weights over the source for each token, and one for END.
    """

    tokens: list[int]
    score: float
    alignment: Tensor | None = None


def check_search(
    beam: int,
    length_penalty: float,
    n_best: int = 1,
    no_repeat_ngram: int = 0,
    min_length: int = 0,
    max_length: int | None = None,
) -> None:
    check_integer("beam", beam, maximum=MAX_BEAM)
    check_number("length_penalty", length_penalty, maximum=10)
    check_integer("n_best", n_best)
    if n_best > beam:
        raise InputError(f"{argument('n_best')} must be at most the beam, {beam}, got {n_best}")
    check_integer("no_repeat_ngram", no_repeat_ngram, minimum=0)
    check_integer("min_length", min_length, minimum=0)
    if max_length is not None:
        check_integer("max_length", max_length, minimum=min_length)


def beam_search(
    model: RNNsearch,
    sources: Sequence[Sequence[int]],
    *,
    beam: int = 5,
    length_penalty: float = 1.0,
    min_length: int = 0,
    max_length: int | None = None,
    need_alignments: bool = False,
) -> list[Hypothesis]:
    """Translate lists of token ids, without dropout. `beam=1` is greedy decoding.

    A translation has `min_length` to `max_length` tokens, by default at most twice its source's
    plus 10.
    """
    check_search(beam, length_penalty, min_length=min_length, max_length=max_length)
    if need_alignments and model.attention is None:
        raise InputError(f"a model trained with {argument('attention')} none has no alignments")
    size = model.config.source_vocabulary
    for number, tokens in enumerate(sources):
        if len(tokens) == 0 or not PAD < min(tokens) <= max(tokens) < size:
            raise InputError(
                f"sources[{number}] must hold token ids from 1 to {size - 1}, got {tokens!r:.60}"
            )
        model.config.check_source_length(len(tokens), f"sources[{number}]")
    if len(sources) == 0:
        return []
    ranked = search(
        model, sources, max_length, min_length, beam=beam, length_penalty=length_penalty
    )
    best = [hypotheses[0] for hypotheses in ranked]
    if not need_alignments:
        return [Hypothesis(one.tokens, one.score) for one in best]
    alignments = _alignments(model, sources, [one.tokens for one in best])
    return [Hypothesis(*one[:2], rows) for one, rows in zip(best, alignments, strict=True)]


def search(
    model: RNNsearch,
    sources: Sequence[Sequence[int]],
    max_length: int | None = None,
    min_length: int = 0,
    **options: Any,
) -> list[list[generation.Hypothesis]]:
    """`generate`, with its options, on sources that have been checked."""
    limits = [max(2 * len(tokens) + 10, min_length) for tokens in sources]
    options |= {
        "min_length": min_length,
        "max_length": limits if max_length is None else max_length,
    }
    try:
        with _evaluating(model), torch.inference_mode():
            step, state, output = decoder_of(model, sources)
            ranked = generation.generate(step, state, output, **TOKENS, **options)
    except NotANumberError:
        ranked = [[]]
    if not all(ranked):
        raise InputError("the model gives no translation a finite score: check its weights")
    return ranked


def decoder_of(model: RNNsearch, sources: Sequence[Sequence[int]]) -> tuple[Any, Any, Any]:
    """The step, the state and the output layer for `generate`. This runs the encoder."""
    source = pad(sources, model.device)
    # A graph serves one shape, so on a GPU a few lengths stand for all.
    multiple = 16 if source.is_cuda and model.config.attention != "location" else 1
    memory, first = model.encode(source, multiple)

    def step(tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        cells, memory = state
        cells, features, _ = model.step(model.embed(tokens), cells, memory)
        return model.summarise(features), (cells, memory)

    return step, (first, memory), model.output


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


@torch.no_grad()
def _alignments(
    model: RNNsearch, sources: Sequence[Sequence[int]], translations: Sequence[Sequence[int]]
) -> list[Tensor]:
    """The attention along each translation, which is read once more for it."""
    previous = pad([[START, *tokens] for tokens in translations], model.device)
    with _evaluating(model):
        (memory, state), rows = model.encode(pad(sources, model.device)), []
        for word in model.embed(previous).unbind(1):
            state, _, weights = model.step(word, state, memory, need_weights=True)
            assert weights is not None
            rows.append(weights)
    return [
        weights[: len(tokens) + 1, : len(source)].clone()
        for weights, source, tokens in zip(torch.stack(rows, 1), sources, translations, strict=True)
    ]
