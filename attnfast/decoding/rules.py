"""The options of a search, checked."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

MAX_BEAM = 1000
_LARGEST = 2**31 - 1


class Rules(NamedTuple):
    start: int
    end: int
    beam: int = 1
    min_length: int = 0
    length_penalty: float = 1.0
    n_best: int = 1
    no_repeat_ngram: int = 0
    forbidden: tuple[int, ...] = ()

    def checked(self) -> "Rules":
        beam = _integer("beam", self.beam, 1, MAX_BEAM)
        penalty = self.length_penalty
        if not isinstance(penalty, numbers.Real) or math.isnan(penalty) or not 0 <= penalty <= 10:
            raise ValueError(f"length_penalty must be a number from 0 to 10, got {penalty!r}")
        forbidden = _listed(self.forbidden)
        if not isinstance(forbidden, Iterable) or isinstance(forbidden, str):
            raise TypeError(f"forbidden must be a list of tokens, got {self.forbidden!r}")
        rules = Rules(
            _integer("start", self.start),
            _integer("end", self.end),
            beam,
            _integer("min_length", self.min_length),
            float(penalty),
            _integer("n_best", self.n_best, 1, beam, ", the beam"),
            _integer("no_repeat_ngram", self.no_repeat_ngram),
            tuple([_integer("each token of forbidden", token) for token in forbidden]),
        )
        if rules.end in rules.forbidden:
            raise ValueError(f"forbidden must not hold end, {rules.end}: nothing could finish")
        return rules

    def limits(self, max_length: int | Sequence[int] | Tensor, sentences: int) -> list[int]:
        given = _listed(max_length)
        each = list(given) if isinstance(given, list | tuple | range) else [given] * sentences
        if len(each) != sentences:
            raise ValueError(
                f"max_length must be one integer, or one for each of the state's {sentences} "
                f"sentences, got {len(each)}"
            )
        name = "max_length, which is at least min_length," if self.min_length else "max_length"
        return [_integer(name, limit, self.min_length) for limit in each]

    def check_vocabulary(self, size: int) -> None:
        for name, token in (("end", self.end), ("forbidden", max(self.forbidden, default=0))):
            if token >= size:
                raise ValueError(f"{name} must be among the output's {size} tokens, got {token}")


def _listed(given: Any) -> Any:
    return given.tolist() if hasattr(given, "tolist") else given


def _integer(name: str, given: Any, least: int = 0, most: int = _LARGEST, why: str = "") -> int:
    given = _listed(given)
    if not isinstance(given, int) or isinstance(given, bool):
        raise TypeError(f"{name} must be an integer, got {given!r:.60}")
    if not least <= given <= most:
        raise ValueError(f"{name} must be from {least:,} to {most:,}{why}, got {given:,}")
    return given
