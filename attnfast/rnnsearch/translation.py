"""Text in, text out: all of translating but the search itself. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from attnfast.decoding.hypothesis import Hypothesis
from attnfast.decoding.seeds import Seeds
from attnfast.rnnsearch.batching import fill_batches
from attnfast.rnnsearch.config import ModelConfig
from attnfast.rnnsearch.corpus import Corpus
from attnfast.rnnsearch.search_options import TOKENS, check_search, check_seed
from attnfast.rnnsearch.text import clean, clean_sentence
from attnfast.rnnsearch.vocabulary import Vocabulary
from attnfast.support.errors import InputError, argument

if TYPE_CHECKING:
    import torch

Seed: TypeAlias = "int | Seeds | torch.Generator | None"

# These bound a batch's memory: its encoder states, and the scores of its beams' next tokens.
_BATCH_TOKENS, _BATCH_BEAMS = 4000, 320
_LOWER_CASE = ": the model knows only lower case, so lower-case the text"


class Candidate(NamedTuple):
    text: str
    score: float
    truncated: bool  # it was cut at the length limit


class TextTranslator(ABC):
    """A translator's checks, batches and text. A subclass supplies the search over token ids."""

    source: Vocabulary
    target: Vocabulary

    @property
    @abstractmethod
    def config(self) -> ModelConfig: ...

    @abstractmethod
    def _generate(
        self, sources: list[list[int]], seeds: np.ndarray | None, **options: Any
    ) -> list[list[Hypothesis]]:
        """Search one batch, with the options of `search_with`."""

    def translate(
        self,
        sentences: Iterable[str],
        *,
        beam: int = 5,
        length_penalty: float = 1.0,
        no_repeat_ngram: int = 0,
        max_length: int | None = None,
        prefix: str | Iterable[str] = "",
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: Seed = None,
    ) -> list[str]:
        """Return one line of text for each sentence, in order. An empty one stays empty.

        Args:
            prefix: the text that every translation begins with, or one for each sentence.
            temperature: above 0, sample among the tokens that top_k and top_p leave.
            seed: with it, a sample depends only on its sentence and that one's place in the list.
        """
        ranked = self.candidates(
            sentences,
            beam=beam,
            length_penalty=length_penalty,
            no_repeat_ngram=no_repeat_ngram,
            max_length=max_length,
            prefix=prefix,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        return [candidates[0].text for candidates in ranked]

    def candidates(
        self,
        sentences: Iterable[str],
        *,
        n_best: int = 1,
        beam: int = 5,
        length_penalty: float = 1.0,
        no_repeat_ngram: int = 0,
        max_length: int | None = None,
        prefix: str | Iterable[str] = "",
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: Seed = None,
    ) -> list[list[Candidate]]:
        """As `translate`, with up to n_best translations of each sentence, best first.

        A search gives each text once. Samples are independent, and may repeat.
        """
        if isinstance(sentences, str):
            raise InputError(
                "sentences must be a list of strings, got one string: put it in a list"
            )
        options: dict[str, Any] = {
            "n_best": n_best,
            "beam": beam,
            "length_penalty": length_penalty,
            "no_repeat_ngram": no_repeat_ngram,
            "max_length": max_length,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
        }
        check_search(**options)
        self._check_seed(seed)
        drops_repeats = n_best > 1 and not temperature
        if drops_repeats:  # other subwords can spell the same text, so keep some in reserve
            options["n_best"] = beam
        sources = [
            self._encode(clean_sentence(sentence, f"sentences[{number}]"))
            for number, sentence in enumerate(sentences)
        ]
        prefixes = self._prefixes(prefix, len(sources), max_length)
        # They are drawn in the sentences' own order, so that batches make no difference.
        seeds = self._draw_seeds(len(sources), seed) if temperature else None
        order = [index for index, tokens in enumerate(sources) if len(tokens) > 1]
        lengths = [max(map(len, both)) for both in zip(sources, prefixes, strict=True)]
        order.sort(key=lengths.__getitem__)
        width = n_best if temperature else beam
        sizes = [max(length, _BATCH_TOKENS * width // _BATCH_BEAMS) for length in lengths]
        ranked = [[Candidate("", 0.0, False)] for _ in sources]
        for batch in fill_batches(order, sizes, _BATCH_TOKENS):
            searched = self._search(
                [sources[index] for index in batch],
                [prefixes[index] for index in batch],
                None if seeds is None else seeds[batch],
                **options,
            )
            for index, hypotheses in zip(batch, searched, strict=True):
                found = [Candidate(self.target.decode(x[0]), *x[1:]) for x in hypotheses]
                ranked[index] = _distinct(found)[:n_best] if drops_repeats else found
        return ranked

    def _check_seed(self, seed: Any) -> None:
        if not isinstance(seed, Seeds):
            check_seed(seed)

    def _draw_seeds(self, count: int, seed: Any) -> np.ndarray:
        return (seed if isinstance(seed, Seeds) else Seeds(seed)).draw(count)

    def _search(
        self,
        sources: list[list[int]],
        prefixes: list[list[int]],
        seeds: np.ndarray | None,
        **options: Any,
    ) -> list[list[Hypothesis]]:
        """No translation is empty, unless max_length is 0."""
        if options.get("max_length") == 0:
            return self._generate(sources, seeds, **options)
        prefix, options["min_length"] = prefixes if any(prefixes) else None, 1
        ranked = self._generate(sources, seeds, prefix=prefix, **options)
        # A token may be a mere space, as before a digit. A search without it replaces any
        # hypothesis that has nothing else.
        for at, hypotheses in enumerate(ranked):
            if (
                kept := [x for x in hypotheses if not self.target.is_blank(x.tokens)]
            ) != hypotheses:
                options["forbidden"] = (*TOKENS["forbidden"], *self.target.blank_tokens)
                own = None if seeds is None else seeds[at : at + 1]
                (others,) = self._generate(sources[at : at + 1], own, **options)
                known = [x.tokens for x in kept] if seeds is None else []  # samples may repeat
                kept += [x for x in others if x.tokens not in known]
                ranked[at] = sorted(kept[: len(hypotheses)], key=lambda x: -x.score)
        return ranked

    def _prefixes(
        self, prefix: str | Iterable[str], count: int, max_length: int | None
    ) -> list[list[int]]:
        if isinstance(prefix, str) or not isinstance(prefix, Iterable):
            return [self._encode_prefix(prefix, argument("prefix"), max_length)] * count
        if len(each := list(prefix)) != count:
            raise InputError(
                f"prefix must be one string, or one for each of the {count:,} sentences, "
                f"got {len(each):,}"
            )
        return [self._encode_prefix(x, f"prefix[{at}]", max_length) for at, x in enumerate(each)]

    def _encode_prefix(self, text: str, name: str, max_length: int | None) -> list[int]:
        if not (text := clean_sentence(text, name)):
            return []
        if unknown := self.target.unknown(text):
            raise InputError(
                f"{name} holds {unknown[0][:20]!r}, which this model cannot write"
                + _LOWER_CASE * self.target.needs_lower_case(unknown[0])
            )
        tokens = self.target.encode(text)[:-1]
        if max_length is not None and len(tokens) > max_length:
            raise InputError(
                f"{name} must have at most {max_length:,} tokens, which is "
                f"{argument('max_length')}, got {len(tokens):,}"
            )
        return tokens

    def _encode(self, sentence: str) -> list[int]:
        tokens = self.source.encode(sentence)
        self.config.check_source_length(len(tokens), f"the sentence {sentence[:40]!r}...")
        return tokens


def _distinct(ranked: list[Candidate]) -> list[Candidate]:
    best: dict[str, Candidate] = {}
    for candidate in ranked:
        best.setdefault(candidate.text, candidate)
    return list(best.values())


@dataclass
class Unknowns:
    """A running count of the source text that a model has no token for, and so cannot read."""

    translator: TextTranslator
    place: Callable[[int], str] = Corpus().place  # of a line, by its index
    lines: int = 0
    total: int = 0
    first: str = ""
    is_cased: bool = False

    def count(self, lines: Iterable[str]) -> None:
        vocabulary = self.translator.source
        for line in lines:
            for text in vocabulary.unknown(clean(line)):
                if not self.total:
                    self.first, self.is_cased = f"{text[:20]!r} on {self.place(self.lines)}", False
                self.total += len(text.split() if self.translator.config.words else text)
                self.is_cased = self.is_cased or vocabulary.needs_lower_case(text)
            self.lines += 1

    def __str__(self) -> str:
        unit = "word" if self.translator.config.words else "character"
        return (
            f"{self.total:,} unknown {unit}{'s' * (self.total > 1)} cannot be translated "
            f"(first {self.first}){_LOWER_CASE * self.is_cased}"
        )
