"""The model's sizes and the training settings, each checked when it is made."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from attnfast.core.luong_scores import SCORES
from attnfast.support.errors import InputError, argument

ATTENTIONS = ("additive", "none", *SCORES)
CELLS = ("gru", "lstm")
PRECISIONS = ("float32", "bfloat16", "float16")

# Token ids that every vocabulary reserves. Those below END are never generated.
PAD, UNKNOWN, START, END = range(4)


def check_integer(name: str, value: object, minimum: int = 1, maximum: int = 2**31 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
        wanted = f"an integer from {minimum} to {maximum:,}"
        raise InputError(f"{argument(name)} must be {wanted}, got {value!r}")


def check_number(name: str, value: object, minimum: float = 0, maximum: float = math.inf) -> None:
    if not (
        isinstance(value, int | float) and math.isfinite(value) and minimum <= value <= maximum
    ):
        wanted = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise InputError(f"{argument(name)} must be a number {wanted}, got {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{argument(name)} must be one of {', '.join(choices)}, got {value!r}")


@dataclass(frozen=True)
class ModelConfig:
    """The shape of a model. A new field needs a default under which saved models still load.

    `attention` is "additive", "none" for the baseline RNNencdec, or one of Luong's scores, of which
    "location" takes sources of fewer than `locations` tokens. `maxout` is also the width of Luong's
    attentional layer; when it equals `embedding`, the output layer shares the target embeddings.
    Tokens are subwords, or `words`. Training treats the vocabulary sizes as upper limits.
    """

    source_vocabulary: int = 4000
    target_vocabulary: int = 4000
    embedding: int = 256
    hidden: int = 256
    maxout: int = 256
    attention: str = "additive"
    dropout: float = 0.25
    cell: str = "gru"
    layers: int = 1
    locations: int = 256
    words: bool = False

    def __post_init__(self) -> None:
        for name in ("source_vocabulary", "target_vocabulary"):
            check_integer(name, getattr(self, name), minimum=END + 2)
        for name in ("embedding", "hidden", "maxout", "locations"):
            check_integer(name, getattr(self, name))
        check_choice("attention", self.attention, ATTENTIONS)
        check_number("dropout", self.dropout, maximum=0.99)
        check_choice("cell", self.cell, CELLS)
        check_integer("layers", self.layers, maximum=100)

    @property
    def luong(self) -> bool:
        return self.attention in SCORES

    def check_source_length(self, tokens: int, name: str) -> None:
        """`tokens` includes the END that closes each source."""
        if self.attention == "location" and tokens > self.locations:
            raise InputError(
                f"{name} needs {tokens:,} positions, but this model's location attention has "
                f"{self.locations:,}: they are set by {argument('locations')} in training"
            )


PRESETS = {
    "laptop": ModelConfig(),
    "paper": ModelConfig(30_000, 30_000, embedding=620, hidden=1000, maxout=500),
}


@dataclass(frozen=True)
class TrainingConfig:
    """Everything besides the model and the text that decides the result of training."""

    epochs: int = 12
    batch_tokens: int = 1000
    max_length: int = 200
    learning_rate: float = 0.002
    weight_decay: float = 0.1
    label_smoothing: float = 0.1
    clip_norm: float = 1.0
    teacher_forcing: float = 1.0
    precision: str = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_tokens", "max_length"):
            check_integer(name, getattr(self, name))
        for name in ("learning_rate", "weight_decay", "clip_norm"):
            check_number(name, getattr(self, name))
        for name in ("label_smoothing", "teacher_forcing"):
            check_number(name, getattr(self, name), maximum=1)
        check_choice("precision", self.precision, PRECISIONS)
        check_integer("seed", self.seed, minimum=0, maximum=2**63 - 1)
