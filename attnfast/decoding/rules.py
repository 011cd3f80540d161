"""The options of a search, checked: the `Rules` that all share, and those of the `Sentences`."""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple, Self

from attnfast.support.native import Options

MAX_BEAM = MAX_ENDS = 1000
MAX_FORBIDDEN = 1_000_000
LARGEST = 2**31 - 1
# These bound the arrays that a search makes before its first token.
MAX_HYPOTHESES, MAX_CHOICES, MAX_PREFIX_TOKENS = 2**22, 2**28, 2**22


class Rules(NamedTuple):
    ends: tuple[int, ...]
    width: int  # the beam, or the number of samples
    n_best: int
    min_length: int = 0
    length_penalty: float = 1.0
    no_repeat_ngram: int = 0
    forbidden: tuple[int, ...] = ()
    log_softmax: bool = True
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    @classmethod
    def checked(cls, end: Any, beam: int = 1, n_best: int = 1, **options: Any) -> "Rules":
        given = cls((), beam, n_best, **options)
        ends = tokens("end", end, MAX_ENDS) if is_several(end) else [integer("end", end)]
        if not ends:
            raise ValueError(f"end must hold at least one token, got {end!r}")
        if not isinstance(given.log_softmax, bool):
            raise TypeError(f"log_softmax must be True or False, got {given.log_softmax!r:.60}")
        beam = integer("beam", beam, 1, MAX_BEAM)
        temperature = _number("temperature", given.temperature, math.inf)
        most = (MAX_BEAM, "") if temperature else (beam, ", the beam")
        n_best = integer("n_best", n_best, 1, *most)
        rules = cls(
            tuple(dict.fromkeys(ends)),
            n_best if temperature else beam,
            n_best,
            integer("min_length", given.min_length),
            _number("length_penalty", given.length_penalty, 10),
            integer("no_repeat_ngram", given.no_repeat_ngram),
            tuple(tokens("forbidden", given.forbidden, MAX_FORBIDDEN)),
            given.log_softmax,
            temperature,
            integer("top_k", given.top_k),
            _number("top_p", given.top_p, 1),
        )
        if both := set(ends).intersection(rules.forbidden):
            raise ValueError(f"forbidden must not hold end, {min(both)}: it could finish nothing")
        if rules.top_p == 0:
            raise ValueError(f"top_p must be above 0, and 1 keeps every token, got {given.top_p!r}")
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


class Sentences(NamedTuple):
    starts: list[int]
    limits: list[int]  # the most tokens
    prefixes: list[list[int]] | None  # unless all are empty

    @classmethod
    def checked(cls, count: int, rules: Rules, start: Any, max_length: Any, prefix: Any) -> Self:
        _check_size(count, rules)
        starts = [integer("start", x) for x in _one_or_each("start", start, count)]
        name = "max_length, which is at least min_length," if rules.min_length else "max_length"
        given = _one_or_each("max_length", max_length, count)
        limits = [integer(name, limit, rules.min_length) for limit in given]
        return cls(starts, limits, None if prefix is None else _prefixes(prefix, limits, rules))


def check_vocabulary(vocabulary: int, rules: Rules, sentences: Sentences) -> None:
    given = {"end": rules.ends, "forbidden": rules.forbidden}
    given |= {f"prefix[{at}]": tuple(x) for at, x in enumerate(sentences.prefixes or ())}
    for name, own in given.items():
        if (top := max(own, default=0)) >= vocabulary:
            raise ValueError(f"{name} must be among the output's {vocabulary} tokens, got {top}")


def _check_size(count: int, rules: Rules) -> None:
    choices = len(rules.ends) + (1 if rules.samples else rules.width)  # of each hypothesis
    most = min(MAX_HYPOTHESES, MAX_CHOICES // choices) // rules.width
    if count > most:
        wanted = f"{most:,} sentences with {'n_best' if rules.samples else 'beam'}={rules.width}"
        raise ValueError(f"state must have at most {wanted}, got {count:,}: split the batch")


def _one_or_each(name: str, given: Any, count: int) -> list[Any]:
    demand = f"{name} must be one integer, or one"
    return _each(demand, given, count) if is_several(given) else [given] * count


def _each(demand: str, given: Any, count: int) -> list[Any]:
    if isinstance(given, Set | Mapping):
        raise TypeError(f"{demand} for each sentence, in order, got a {type(given).__name__}")
    if len(each := first_of(given, count)) != count:
        got = len(given) if hasattr(given, "__len__") else "another number"
        raise ValueError(f"{demand} for each of the state's {count} sentences, got {got}")
    return each


def _prefixes(given: Any, limits: list[int], rules: Rules) -> list[list[int]] | None:
    demand, count, prefixes = "prefix must have a list of tokens", len(limits), []
    if not is_several(given):
        raise TypeError(f"{demand} for each sentence, got {given!r:.60}")
    for at, (own, limit) in enumerate(zip(_each(demand, given, count), limits, strict=True)):
        bounds = (limit, ", its max_length"), (MAX_PREFIX_TOKENS // count, " in a batch this large")
        prefixes.append(tokens(f"prefix[{at}]", own, *min(bounds)))
        if ends := set(rules.ends).intersection(prefixes[-1]):
            raise ValueError(f"prefix[{at}] must not hold end, got {min(ends)} in it")
    return prefixes if any(prefixes) else None


def is_several(given: Any) -> bool:
    is_scalar = isinstance(given, str | bytes) or getattr(given, "ndim", 1) == 0
    return isinstance(given, Iterable) and not is_scalar


def first_of(given: Any, most: int) -> list[Any]:
    """Up to `most` + 1 items of an iterable, so that an endless one is refused quickly."""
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
    given = given.tolist() if hasattr(given, "tolist") else given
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
