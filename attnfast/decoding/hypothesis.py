"""What a search returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

NO_TOKEN = -1


class _Unpacked(NamedTuple):
    tokens: list[int]
    score: float
    truncated: bool


class Hypothesis(_Unpacked):
    """One result of `generate`. It unpacks to, and compares by, its first three attributes.

    Attributes:
        tokens: without the end.
        score: the sum of token_scores, over (len(tokens) + 1) ** length_penalty.
        truncated: whether max_length cut it, where it would have gone on.
        end: the token that finished it, or None if none was possible.
        token_scores: one for each token, and one for the end.
        outputs: the nest of the step's third result, with a row for each of token_scores.
    """

    end: int | None = None
    token_scores: Sequence[float] = ()
    outputs: Any = None

    def _replace(self, **changes: Any) -> Self:  # type: ignore[override]
        changed = super()._replace(**changes)
        vars(changed).update(vars(self))
        return changed


class NotANumberError(ValueError):
    """A beam's logits held NaN or +inf."""

    @classmethod
    def of(cls, sentence: int) -> Self:
        return cls(f"the logits of sentence {sentence} hold NaN or +inf")
