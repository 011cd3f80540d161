"""Beam search with an RNNsearch, on the search of `attnfast.generate`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnfast.decoding import generation, trail
from attnfast.decoding.rules import MAX_BEAM
from attnfast.rnnsearch.config import END, PAD, START, check_integer, check_number
from attnfast.rnnsearch.model import RNNsearch, pad
from attnfast.support.errors import InputError, argument
from attnfast.support.moved import add_moved_names

add_moved_names(__name__)

# The token arguments of `generate`.
TOKENS: dict[str, Any] = {"start": START, "end": END, "forbidden": tuple(range(END))}


@dataclass(frozen=True)
class BeamResult:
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
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> None:
    check_integer("beam", beam, maximum=MAX_BEAM)
    check_number("length_penalty", length_penalty, maximum=10)
    check_number("temperature", temperature)
    check_integer("n_best", n_best, maximum=MAX_BEAM)
    if n_best > beam and not temperature:
        raise InputError(f"{argument('n_best')} must be at most the beam, {beam}, got {n_best}")
    check_integer("no_repeat_ngram", no_repeat_ngram, minimum=0)
    check_integer("min_length", min_length, minimum=0)
    if max_length is not None:
        check_integer("max_length", max_length, minimum=min_length)
    check_integer("top_k", top_k, minimum=0)
    check_number("top_p", top_p, maximum=1)
    if top_p == 0:
        raise InputError(f"{argument('top_p')} must be above 0, and 1 keeps every token, got 0")
    if not temperature and (top_k or top_p < 1):
        raise InputError(
            f"{argument('top_k' if top_k else 'top_p')} is for sampling: "
            f"give {argument('temperature')} above 0, such as 1"
        )


def check_has_alignments(model: RNNsearch) -> None:
    if model.attention is None:
        raise InputError(f"a model trained with {argument('attention')} none has no alignments")


def generator_of(seed: int | torch.Generator | None) -> torch.Generator | None:
    if seed is None or isinstance(seed, torch.Generator):
        return seed
    check_integer("seed", seed, minimum=0, maximum=2**63 - 1)
    return torch.Generator().manual_seed(seed)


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
    prefix: Sequence[Sequence[int]] | None = None,
    **options: Any,
) -> list[list[trail.Hypothesis]]:
    """`generate`, with its options or `Search`'s seeds, on sources that have been checked."""
    pairs = zip(sources, prefix or [()] * len(sources), strict=True)
    limits = [max(2 * len(source) + 10 + len(forced), min_length) for source, forced in pairs]
    options |= {
        "min_length": min_length,
        "max_length": limits if max_length is None else max_length,
        "prefix": prefix,
    }
    try:
        with _evaluating(model), torch.inference_mode():
            ranked = generation.search(
                *decoder_of(model, sources, need_alignments), **TOKENS | options
            )
    except trail.NotANumberError:
        ranked = [[]]
    if not all(ranked):
        raise InputError("the model gives no translation a finite score: check its weights")
    return ranked


def decoder_of(
    model: RNNsearch, sources: Sequence[Sequence[int]], need_weights: bool = False
) -> tuple[Any, Any, Any]:
    """The step, the state and the output layer for `generate`. This runs the encoder."""
    source = pad(sources, model.device)
    # A graph serves one shape, so on a GPU a few lengths stand for all.
    multiple = 16 if source.is_cuda and model.config.attention != "location" else 1
    memory, first = model.encode(source, multiple)

    def step(tokens: Tensor, state: Any) -> tuple[Tensor, Any, Tensor | None]:
        cells, memory = state
        cells, features, weights = model.step(model.embed(tokens), cells, memory, need_weights)
        return model.summarise(features), (cells, memory), weights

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
