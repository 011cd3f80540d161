"""The options and the failure of a translator's search, whether or not torch runs it."""

from collections.abc import Callable, Sequence
from typing import Any

from attnfast.decoding.hypothesis import Hypothesis, NotANumberError
from attnfast.decoding.rules import MAX_BEAM
from attnfast.rnnsearch.config import END, START, check_integer, check_number
from attnfast.support.errors import InputError, argument

# The token arguments of `generate`.
TOKENS: dict[str, Any] = {"start": START, "end": END, "forbidden": tuple(range(END))}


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


def check_seed(seed: object) -> None:
    if seed is not None:
        check_integer("seed", seed, minimum=0, maximum=2**63 - 1)


def search_with(
    generate: Callable[..., list[list[Hypothesis]]],
    sources: Sequence[Sequence[int]],
    max_length: int | None = None,
    min_length: int = 0,
    prefix: Sequence[Sequence[int]] | None = None,
    **options: Any,
) -> list[list[Hypothesis]]:
    """Call `generate` with these options, the translator's tokens and its default length limits."""
    pairs = zip(sources, prefix or [()] * len(sources), strict=True)
    limits = [max(2 * len(source) + 10 + len(forced), min_length) for source, forced in pairs]
    options |= {
        "min_length": min_length,
        "max_length": limits if max_length is None else max_length,
        "prefix": prefix,
    }
    try:
        ranked = generate(**TOKENS | options)
    except NotANumberError:
        ranked = [[]]
    if not all(ranked):
        raise InputError("the model gives no translation a finite score: check its weights")
    return ranked
