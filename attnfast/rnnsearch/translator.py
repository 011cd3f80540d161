"""A trained model with its vocabularies: text in, text out."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attnfast.rnnsearch.alignment import MAX_TOKENS, Alignment
from attnfast.rnnsearch.batching import fill_batches
from attnfast.rnnsearch.config import usable_device
from attnfast.rnnsearch.folder import load_model
from attnfast.rnnsearch.model import RNNsearch
from attnfast.rnnsearch.search import beam_search, check_search, search
from attnfast.rnnsearch.text import clean, clean_sentence
from attnfast.rnnsearch.vocabulary import Vocabulary
from attnfast.support.errors import InputError
from attnfast.support.saving import FilePath

# These bound a batch's memory: its encoder states, and the scores of its beams' next tokens.
_BATCH_TOKENS, _BATCH_BEAMS = 4000, 320


class Candidate(NamedTuple):
    text: str
    score: float
    truncated: bool  # it was cut at the length limit


@dataclass(frozen=True)
class Translator:
    model: RNNsearch
    source: Vocabulary
    target: Vocabulary

    @classmethod
    def load(cls, folder: FilePath, device: str | torch.device = "cpu") -> "Translator":
        """Load the best model of a folder that `train` wrote. No pickle is run."""
        device = usable_device(device)
        model, blueprint = load_model(Path(folder))
        return cls(model.to(device).eval(), blueprint.source, blueprint.target)

    def translate(
        self,
        sentences: Iterable[str],
        *,
        beam: int = 5,
        length_penalty: float = 1.0,
        no_repeat_ngram: int = 0,
        max_length: int | None = None,
    ) -> list[str]:
        """Return one line of text for each sentence, in order. An empty one stays empty."""
        ranked = self.candidates(
            sentences,
            beam=beam,
            length_penalty=length_penalty,
            no_repeat_ngram=no_repeat_ngram,
            max_length=max_length,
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
    ) -> list[list[Candidate]]:
        """As `translate`, with up to n_best translations of each sentence, best first."""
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
        }
        check_search(**options)
        sources = [
            self._encode(clean_sentence(sentence, f"sentences[{number}]"))
            for number, sentence in enumerate(sentences)
        ]
        order = [index for index, tokens in enumerate(sources) if len(tokens) > 1]
        order.sort(key=lambda index: len(sources[index]))
        sizes = [max(len(tokens), _BATCH_TOKENS * beam // _BATCH_BEAMS) for tokens in sources]
        ranked = [[Candidate("", 0.0, False)] for _ in sources]
        for batch in fill_batches(order, sizes, _BATCH_TOKENS):
            searched = search(self.model, [sources[index] for index in batch], **options)
            for index, hypotheses in zip(batch, searched, strict=True):
                ranked[index] = [Candidate(self.target.decode(x[0]), *x[1:]) for x in hypotheses]
        return ranked

    def align(self, sentence: str, *, beam: int = 5, length_penalty: float = 1.0) -> Alignment:
        """Translate one sentence, and return the attention between its words and the result's."""
        sentence = clean_sentence(sentence, "sentence")
        pieces = self.source.split(sentence)
        if not 0 < len(pieces) <= MAX_TOKENS:
            raise InputError(
                f"a heat map needs a sentence of 1 to {MAX_TOKENS} tokens, got {len(pieces):,}"
            )
        (hypothesis,) = beam_search(
            self.model,
            [self._encode(sentence)],
            beam=beam,
            length_penalty=length_penalty,
            need_alignments=True,
        )
        assert hypothesis.alignment is not None
        translated = self.target.pieces(hypothesis.tokens)
        return Alignment.from_pieces(pieces, translated, hypothesis.alignment)

    def _encode(self, sentence: str) -> list[int]:
        tokens = self.source.encode(sentence)
        self.model.config.check_source_length(len(tokens), f"the sentence {sentence[:40]!r}...")
        return tokens


@dataclass
class Unknowns:
    """A running count of the source text that a model has no token for, and so cannot read."""

    translator: Translator
    lines: int = 0
    total: int = 0
    first: str = ""

    def count(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.lines += 1
            for text in self.translator.source.unknown(clean(line)):
                if not self.total:
                    self.first = f"{text[:20]!r} on line {self.lines}"
                self.total += len(text.split() if self.translator.model.config.words else text)

    def __str__(self) -> str:
        unit = "word" if self.translator.model.config.words else "character"
        return (
            f"{self.total:,} unknown {unit}{'s' * (self.total > 1)} cannot be translated "
            f"(first {self.first})"
        )
