"""The options that all sentences of a search share, checked."""

import itertools
import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

from attnfast.backends.base import Options

MAX_BEAM = MAX_ENDS = 1000
MAX_FORBIDDEN = 1_000_000
LARGEST = 2**31 - 1


class Rules(NamedTuple):
    ends: tuple[int, ...]
    width: int  # the beam, or the number of samples
    n_best: int
    min_length: int
    length_penalty: float
    no_repeat_ngram: int
    forbidden: tuple[int, ...]
    log_softmax: bool
    temperature: float
    top_k: int
    top_p: float

    @classmethod
    def checked(
        cls,
        end: Any,
        beam: int = 1,
        n_best: int = 1,
        min_length: int = 0,
        length_penalty: float = 1.0,
        no_repeat_ngram: int = 0,
        forbidden: Iterable[int] = (),
        log_softmax: bool = True,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
    ) -> "Rules":
        ends = tokens("end", end, MAX_ENDS) if is_several(end) else [integer("end", end)]
        if not ends:
            raise ValueError(f"end must hold at least one token, got {end!r}")
        if not isinstance(log_softmax, bool):
            raise TypeError(f"log_softmax must be True or False, got {log_softmax!r:.60}")
        beam = integer("beam", beam, 1, MAX_BEAM)
        temperature = _number("temperature", temperature, math.inf)
        most = (MAX_BEAM, "") if temperature else (beam, ", the beam")
        n_best = integer("n_best", n_best, 1, *most)
        rules = cls(
            tuple(dict.fromkeys(ends)),
            n_best if temperature else beam,
            n_best,
            integer("min_length", min_length),
            _number("length_penalty", length_penalty, 10),
            integer("no_repeat_ngram", no_repeat_ngram),
            tuple(tokens("forbidden", forbidden, MAX_FORBIDDEN)),
            log_softmax,
            temperature,
            integer("top_k", top_k),
            _number("top_p", top_p, 1),
        )
        if both := set(ends).intersection(rules.forbidden):
            raise ValueError(f"forbidden must not hold end, {min(both)}: it could finish nothing")
        if rules.top_p == 0:
            raise ValueError(f"top_p must be above 0, and 1 keeps every token, got {top_p!r}")
        if not temperature and (rules.top_k or rules.top_p < 1):
            name = "top_k" if rules.top_k else "top_p"
            raise ValueError(f"{name} is for sampling, which needs a temperature above 0, got 0")
        return rules

    @property
    def samples(self) -> bool:
        return self.temperature > 0

    def kernel_options(self, step: int) -> Options:
        integers = step, self.min_length, False, self.no_repeat_ngram, self.log_softmax, self.top_k
        return Options(*integers, self.length_penalty, self.temperature, self.top_p)


def _listed(given: Any) -> Any:
    return given.tolist() if hasattr(given, "tolist") else given


def is_several(given: Any) -> bool:
    is_scalar = isinstance(given, str | bytes) or getattr(given, "ndim", 1) == 0
    return isinstance(given, Iterable) and not is_scalar


def first_of(given: Any, most: int) -> list[Any]:
    """One more than the most, if there are that many, so that an endless one is refused quickly."""
    if hasattr(given, "tolist") and hasattr(given, "ndim"):
        return list(given[: most + 1].tolist())
    return list(itertools.islice(given, most + 1))


def tokens(name: str, given: Any, most: int, why: str = "") -> list[int]:
    if not is_several(given):
        raise TypeError(f"{name} must be a list of tokens, got {given!r:.60}")
    if len(first := first_of(given, most)) > most:
        raise ValueError(f"{name} must have at most {most:,} tokens{why}, got more")
    each = f"each token of {name}"
    return [integer(each, token) for token in first]


def integer(name: str, given: Any, least: int = 0, most: int = LARGEST, why: str = "") -> int:
    given = _listed(given)
    if not isinstance(given, int) or isinstance(given, bool):
        raise TypeError(f"{name} must be an integer, got {given!r:.60}")
    if not least <= given <= most:
        raise ValueError(f"{name} must be from {least:,} to {most:,}{why}, got {given:,}")
    return given


def _number(name: str, given: Any, most: float) -> float:
    if not isinstance(given, numbers.Real) or not 0 <= float(given) <= most or given == math.inf:
        wanted = "that is finite and at least 0" if most == math.inf else f"from 0 to {most}"
        raise ValueError(f"{name} must be a number {wanted}, got {given!r:.60}")
    return float(given)
