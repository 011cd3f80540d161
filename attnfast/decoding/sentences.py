"""The options that each sentence of a search has for itself, checked."""

from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from attnfast.decoding.rules import Rules, first_of, integer, is_several, tokens

# These bound the arrays that a search makes before its first token.
MAX_HYPOTHESES, MAX_CHOICES, MAX_PREFIX_TOKENS = 2**22, 2**28, 2**22


class Sentences(NamedTuple):
    starts: list[int]
    limits: list[int]  # the most tokens
    prefixes: list[list[int]] | None  # unless all are empty

    @classmethod
    def checked(
        cls, count: int, rules: Rules, start: Any, max_length: Any, prefix: Any
    ) -> "Sentences":
        _check_size(count, rules)
        starts = [integer("start", x) for x in _one_or_each("start", start, count)]
        name = "max_length, which is at least min_length," if rules.min_length else "max_length"
        given = _one_or_each("max_length", max_length, count)
        limits = [integer(name, limit, rules.min_length) for limit in given]
        return cls(starts, limits, None if prefix is None else _prefixes(prefix, limits, rules))


def _check_size(count: int, rules: Rules) -> None:
    choices = len(rules.ends) + (1 if rules.samples else rules.width)  # of each hypothesis
    most = min(MAX_HYPOTHESES, MAX_CHOICES // choices) // rules.width
    if count > most:
        name = "n_best" if rules.samples else "beam"
        raise ValueError(
            f"state must have at most {most:,} sentences with {name}={rules.width}, "
            f"got {count:,}: split the batch"
        )


def _one_or_each(name: str, given: Any, count: int) -> list[Any]:
    if not is_several(given):
        return [given] * count
    return _each(f"{name} must be one integer, or one", given, count)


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
