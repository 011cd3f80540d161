"""A trained model with its vocabularies, which translates with torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attnfast.decoding.hypothesis import Hypothesis
from attnfast.decoding.sampling import draw_seeds
from attnfast.rnnsearch.alignment import MAX_TOKENS, Alignment
from attnfast.rnnsearch.config import ModelConfig
from attnfast.rnnsearch.devices import usable_device
from attnfast.rnnsearch.model import RNNsearch
from attnfast.rnnsearch.search import check_has_alignments, search
from attnfast.rnnsearch.search_options import check_search
from attnfast.rnnsearch.text import clean_sentence
from attnfast.rnnsearch.translation import TextTranslator
from attnfast.rnnsearch.vocabulary import Vocabulary
from attnfast.rnnsearch.weights import load_model
from attnfast.support.errors import InputError
from attnfast.support.moved import add_moved_names
from attnfast.support.saving import FilePath

add_moved_names(__name__)


@dataclass(frozen=True)
class Translator(TextTranslator):
    model: RNNsearch
    source: Vocabulary
    target: Vocabulary

    @classmethod
    def load(cls, folder: FilePath, device: str | torch.device = "cpu") -> "Translator":
        """Load the best model of a folder that `train` wrote. No pickle is run."""
        device = usable_device(device)
        model, blueprint = load_model(Path(folder))
        return cls(model.to(device).eval(), blueprint.source, blueprint.target)

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    def align(self, sentence: str, *, beam: int = 5, length_penalty: float = 1.0) -> Alignment:
        """Translate one sentence, and return the attention between its words and the result's."""
        sentence = clean_sentence(sentence, "sentence")
        pieces = self.source.split(sentence)
        if not 0 < len(pieces) <= MAX_TOKENS:
            raise InputError(
                f"a heat map needs a sentence of 1 to {MAX_TOKENS} tokens, got {len(pieces):,}"
            )
        check_search(beam, length_penalty)
        check_has_alignments(self.model)
        source = self._encode(sentence)
        options: dict[str, Any] = {"beam": beam, "length_penalty": length_penalty}
        ((best,),) = self._search([source], [[]], None, need_alignments=True, **options)
        weights = best.outputs[:, : len(source)]
        return Alignment.from_pieces(pieces, self.target.pieces(best.tokens), weights)

    def _generate(
        self, sources: list[list[int]], seeds: np.ndarray | None, **options: Any
    ) -> list[list[Hypothesis]]:
        own = None if seeds is None else torch.from_numpy(seeds)
        return search(self.model, sources, seeds=own, **options)

    def _check_seed(self, seed: Any) -> None:
        if not isinstance(seed, torch.Generator):
            super()._check_seed(seed)

    def _draw_seeds(self, count: int, seed: Any) -> np.ndarray:
        if seed is None or isinstance(seed, torch.Generator):
            return draw_seeds(count, seed).numpy()
        return super()._draw_seeds(count, seed)
