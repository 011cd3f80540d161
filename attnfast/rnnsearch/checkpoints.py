"""What a training run saves into its model folder, and reads back in order to resume."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from attnfast.rnnsearch import folder, plots
from attnfast.rnnsearch.corpus import Corpus
from attnfast.rnnsearch.folder import Blueprint
from attnfast.rnnsearch.text import without_zero_width_spaces
from attnfast.rnnsearch.trainer import Trainer
from attnfast.rnnsearch.weights import pack
from attnfast.support import pictures
from attnfast.support.errors import InputError, argument, notify, reason_of
from attnfast.support.saving import write_files

_MAY_CHANGE = ("epochs", "batch_tokens")  # on resuming


@dataclass
class History:
    """How far training has come. Losses are cross-entropy per target token, one for each epoch."""

    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    updates: int = 0
    best_update: int = 0  # when the weights in the model file were reached
    epoch_loss: float = 0.0  # summed over the unfinished epoch


class Texts(NamedTuple):
    training: Corpus
    validation: Corpus | None

    def checksum(self) -> str:
        """Format 1 leaves zero-width spaces out of it."""
        joined = [
            None if text is None else [list(map(without_zero_width_spaces, pair)) for pair in text]
            for text in self
        ]
        return hashlib.sha256(json.dumps(joined).encode()).hexdigest()


def resumable_texts(
    out: Path, notes: dict[str, Any], texts: Texts, recipe: dict[str, Any]
) -> Texts:
    """Return the texts that a checkpoint was trained on, or raise if this is another run."""
    if notes["text"] != texts.checksum():
        # A run that version 0.2.0 began took each header for a pair, and goes on so.
        has_header = any(text.headers for text in texts if text)
        texts = Texts(texts.training.with_headers(), texts[1] and texts[1].with_headers())
        if notes["text"] != texts.checksum():
            advice = f", or on other columns, which {argument('columns')} names"
            raise InputError(
                f"cannot resume {out}: it was trained or validated on other text"
                + advice * has_header
            )
        notify(f"{out} was begun with the header as a pair, so this run keeps it after all")
    for name, saved in notes["recipe"].items():
        if name not in _MAY_CHANGE and recipe[name] != saved:
            raise InputError(
                f"cannot resume {out}: it was trained with {argument(name)} {saved}, "
                f"not {recipe[name]}"
            )
    return texts


def checkpoint_files(
    blueprint: Blueprint, trainer: Trainer, history: History, notes: dict[str, Any]
) -> dict[str, bytes]:
    """The checkpoint, and the weights if they are the best so far, in the order to write them."""
    tensors, scaler = trainer.state()
    notes = notes | {"history": asdict(history), "scaler": scaler}
    # The checkpoint goes before the weights, because resuming can restore those from it.
    files = {folder.CHECKPOINT: pack(blueprint, tensors, notes)}
    if history.best_update == history.updates:
        weights = dict(trainer.model.named_parameters())
        files[folder.WEIGHTS] = pack(blueprint, weights, {"updates": history.updates})
    return files


def draw_losses(out: Path, history: History) -> None:
    """Draw the loss plot. No failure of this may end the training."""
    losses = history.training_loss, history.validation_loss
    try:
        picture = pictures.render(lambda: plots.loss_figure(*losses), "png")
        write_files(out, {folder.LOSS_PLOT: picture})
    except Exception as error:
        notify(f"the model is saved, but not {out / folder.LOSS_PLOT}: {reason_of(error)}")
