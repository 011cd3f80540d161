"""Turn sentence pairs into token ids, and group sentences of like length into batches."""

import random
from collections.abc import Iterable, Sequence

from attnfast.rnnsearch.config import PAD
from attnfast.rnnsearch.corpus import Corpus
from attnfast.rnnsearch.vocabulary import Vocabulary
from attnfast.support.errors import argument

Example = tuple[list[int], list[int]]


def encode_pairs(
    pairs: Corpus, source: Vocabulary, target: Vocabulary, max_length: int
) -> tuple[list[Example], str]:
    """Return the usable pairs as token ids, and a sentence that counts the skipped ones."""
    examples = []
    skipped: dict[str, list[int]] = {}
    for index, pair in enumerate(pairs):
        example = source.encode(pair[0]), target.encode(pair[1])
        shorter, longer = sorted(len(tokens) - 1 for tokens in example)
        if shorter == 0:
            skipped.setdefault("with an empty side", []).append(index)
        elif longer > max_length:
            reason = f"longer than {argument('max_length')} {max_length}"
            skipped.setdefault(reason, []).append(index)
        else:
            examples.append(example)
    counts = [
        f"skipped {len(indices):,} {reason} (first at {pairs.place(indices[0])})"
        for reason, indices in skipped.items()
    ]
    return examples, "; ".join([f"{len(examples):,} pairs", *counts])


def padded(sentences: Sequence[Sequence[int]]) -> list[list[int]]:
    """Fill token lists with PAD to the length of the longest."""
    longest = max(map(len, sentences))
    return [[*tokens, *[PAD] * (longest - len(tokens))] for tokens in sentences]


def fill_batches(order: Iterable[int], sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Cut indices, ordered by rising size, into batches of at most `budget` padded tokens.

    A sentence larger than the budget gets a batch of its own.
    """
    batches: list[list[int]] = []
    for index in order:
        if not batches or (len(batches[-1]) + 1) * sizes[index] > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


def bucket(examples: Sequence[Example], budget: int, seed: str = "") -> list[list[Example]]:
    """Return shuffled batches of like length. Their number does not depend on `seed`."""
    generator = random.Random(seed)
    sizes = [max(len(source), len(target)) for source, target in examples]
    order = sorted(
        range(len(examples)), key=lambda i: (sizes[i], len(examples[i][1]), generator.random())
    )
    batches = fill_batches(order, sizes, budget)
    generator.shuffle(batches)
    return [[examples[index] for index in batch] for batch in batches]


def rest_of_epoch(
    examples: Sequence[Example], stages: Sequence[Sequence[int]], seed: str
) -> list[list[Example]]:
    """Return the batches that an epoch has yet to train on.

    Args:
        stages: each budget that the epoch has had, in order, with the batches done under it.
    """
    batches: list[list[Example]] = []
    for budget, done in stages:
        batches = bucket(examples, budget, seed)[done:]
        examples = [example for batch in batches for example in batch]
    return batches
