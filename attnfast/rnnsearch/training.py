"""Train a translator into a model folder: epochs, progress, checkpoints and resuming."""

import hashlib
import json
import math
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from attnfast.rnnsearch import folder, plots
from attnfast.rnnsearch.batching import Example, bucket, encode_pairs
from attnfast.rnnsearch.config import ModelConfig, TrainingConfig, check_number
from attnfast.rnnsearch.distributed import Workers, join_workers
from attnfast.rnnsearch.folder import Blueprint
from attnfast.rnnsearch.text import Pair, clean_pairs, without_zero_width_spaces
from attnfast.rnnsearch.trainer import Trainer, count_tokens
from attnfast.rnnsearch.vectors import VectorFile, Vectors, open_vectors
from attnfast.rnnsearch.vocabulary import Vocabulary
from attnfast.rnnsearch.weights import check_sizes, pack, unpack
from attnfast.support import pictures
from attnfast.support.errors import InputError, argument
from attnfast.support.extras import require
from attnfast.support.saving import FilePath, check_writable, write_files


@dataclass
class History:
    """How far training has come. Losses are cross-entropy per target token, one for each epoch."""

    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    updates: int = 0
    best_update: int = 0  # when the weights in the model file were reached
    epoch_loss: float = 0.0  # summed over the unfinished epoch


def train(
    pairs: Iterable[Pair],
    out: FilePath,
    *,
    validation: Iterable[Pair] | None = None,
    model: ModelConfig | None = None,
    settings: TrainingConfig | None = None,
    source_vectors: Vectors = None,
    target_vectors: Vectors = None,
    encoding: str | None = None,
    device: str | torch.device = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    save_minutes: float = 5.0,
    quiet: bool = False,
) -> History:
    """Train on (source, target) sentences, keeping the model of lowest validation loss in `out`.

    `source_vectors` and `target_vectors` are fastText or GloVe files to start the embeddings from;
    they make the vocabularies whole words. `encoding` is for those files, if they are not UTF-8.

    A checkpoint is saved after each epoch and every `save_minutes`. With `resume`, the same call
    goes on from it to the result of an unbroken run; only the number of epochs may differ.
    """
    for module in ("sentencepiece", "safetensors", "matplotlib", "tqdm"):
        require(module)
    check_number("save_minutes", save_minutes)
    if resume and overwrite:
        raise InputError(f"{argument('resume')} and {argument('overwrite')} exclude each other")
    model, settings = model or ModelConfig(), settings or TrainingConfig()
    if source_vectors or target_vectors:
        model = replace(model, words=True)
    longest = settings.max_length
    model.check_source_length(longest + 1, f"{argument('max_length')} {longest}")
    with join_workers(device) as workers, torch.random.fork_rng(devices=[]):
        run = _TrainingRun(
            Path(out),
            clean_pairs(pairs, "pairs"),
            None if validation is None else clean_pairs(validation, "validation"),
            model,
            settings,
            workers,
            resume=resume,
            overwrite=overwrite,
            quiet=quiet,
        )
        if not run.history.updates:
            run.start_from(open_vectors(source_vectors, target_vectors, encoding))
        return run.finish(save_minutes)


def _learn_blueprint(pairs: list[Pair], config: ModelConfig) -> Blueprint:
    whole = [pair for pair in pairs if all(pair)]
    if not whole:
        raise InputError("the training text has no pair with words on both sides")
    source, target = (
        Vocabulary.learn([pair[side] for pair in whole], getattr(config, size), config.words, size)
        for side, size in enumerate(("source_vocabulary", "target_vocabulary"))
    )
    config = replace(config, source_vocabulary=len(source), target_vocabulary=len(target))
    return Blueprint(config, source, target)


def _checksum(*texts: list[Pair] | None) -> str:
    """Format 1 leaves zero-width spaces out of it."""
    joined = [
        None if text is None else [list(map(without_zero_width_spaces, pair)) for pair in text]
        for text in texts
    ]
    return hashlib.sha256(json.dumps(joined).encode()).hexdigest()


class _TrainingRun:
    def __init__(
        self,
        out: Path,
        pairs: list[Pair],
        validation: list[Pair] | None,
        config: ModelConfig,
        settings: TrainingConfig,
        workers: Workers,
        *,
        resume: bool,
        overwrite: bool,
        quiet: bool,
    ) -> None:
        self.out, self.settings, self.workers = out, settings, workers
        self.quiet = quiet or not workers.leads
        self.recipe = asdict(config) | asdict(settings)
        self.text_checksum = _checksum(pairs, validation)
        self.owns_folder = resume and (out / folder.CHECKPOINT).exists()
        if resume and not self.owns_folder and (out / folder.WEIGHTS).exists():
            raise InputError(f"{out} has no {folder.CHECKPOINT}, so its training cannot be resumed")
        if not (resume or overwrite):
            folder.check_vacant(out)
        check_writable(out / folder.CHECKPOINT)
        self.overwrite = overwrite

        self.blueprint = (
            Blueprint.load(out) if self.owns_folder else _learn_blueprint(pairs, config)
        )
        if resume and not self.owns_folder:
            folder.check_vacant(out, expected=self.blueprint.files())
            self.say(f"{out} has no checkpoint yet: starting from the beginning")
        if self.owns_folder:
            self.trainer, self.history = self.restore()
        else:
            self.trainer = Trainer(self.blueprint.config, settings, workers)
            self.history = History()
        self.examples = self.encode(pairs, "training")
        held_out = [] if validation is None else self.encode(validation, "validation")
        self.validation = bucket(held_out, settings.batch_tokens)

    def say(self, message: str) -> None:
        if not self.quiet:
            require("tqdm").tqdm.write(message, file=sys.stderr)

    def encode(self, pairs: list[Pair], role: str) -> list[Example]:
        source, target = self.blueprint.source, self.blueprint.target
        examples, counts = encode_pairs(pairs, source, target, self.settings.max_length)
        if not examples:
            raise InputError(f"the {role} text has nothing to use: {counts}")
        self.say(f"{role}: {counts}")
        return examples

    def start_from(self, files: list[VectorFile | None]) -> None:
        model, blueprint = self.trainer.model, self.blueprint
        sides = (
            (model.source_embedding, blueprint.source),
            (model.target_embedding, blueprint.target),
        )
        for file in dict.fromkeys(filter(None, files)):
            served = [side for side, own in zip(sides, files, strict=True) if own is file]
            file.check_size(blueprint.config.embedding)
            file.read([vocabulary for _, vocabulary in served])
            for table, vocabulary in served:
                self.say(file.copy_into(table, vocabulary))

    def finish(self, save_minutes: float) -> History:
        history, epochs = self.history, self.settings.epochs
        tokens = count_tokens(self.examples)
        parameters = sum(parameter.numel() for parameter in self.trainer.model.parameters())
        shared = f" in {self.workers.count} processes" if self.workers.count > 1 else ""
        self.say(f"{parameters:,} parameters on {self.workers.device}{shared}")
        if self.owns_folder:
            self.save()  # the last save may have been cut short between two of its files
        for epoch in range(len(history.training_loss), epochs):
            batches = bucket(
                self.examples, self.settings.batch_tokens, f"{self.settings.seed} {epoch}"
            )
            remaining = batches[history.updates % len(batches) :]
            done = (epoch + 1) * tokens - sum(map(count_tokens, remaining))
            saved_at = time.monotonic()
            with self.progress_bar(epoch, done, epochs * tokens) as bar:
                for batch in remaining:
                    if time.monotonic() - saved_at >= 60 * save_minutes and history.updates:
                        self.save()
                        saved_at = time.monotonic()
                    steps = epochs * len(batches)
                    history.epoch_loss += self.trainer.update(batch, history.updates, steps)
                    history.updates += 1
                    bar.update(count_tokens(batch))
                status = bar.format_dict
            self.end_epoch(tokens, (status["n"] - done) / (status["elapsed"] or 1), epochs)
        return history

    def progress_bar(self, epoch: int, done: int, total: int) -> Any:
        return require("tqdm").tqdm(
            desc=f"epoch {epoch + 1}/{self.settings.epochs}",
            initial=done,
            total=total,
            unit=" tokens",
            unit_scale=True,
            bar_format="{l_bar}{bar}| {rate_noinv_fmt}, {remaining} left",
            smoothing=0,
            leave=False,
            mininterval=0.2 if sys.stderr.isatty() else 30,  # spare log files
            disable=self.quiet,
        )

    def end_epoch(self, tokens: int, rate: float, epochs: int) -> None:
        history = self.history
        history.training_loss.append(history.epoch_loss / tokens)
        history.epoch_loss = 0.0
        epoch = len(history.training_loss)
        report = f"epoch {epoch}/{epochs}: loss {history.training_loss[-1]:.3f}"
        if self.validation:
            loss = self.trainer.validate(self.validation)
            if not math.isfinite(loss):
                raise self.trainer.divergence(history.updates)
            history.validation_loss.append(loss)
            report += f", validation {loss:.3f}"
            if loss <= min(history.validation_loss):
                history.best_update = history.updates
                report += " (best)"
        if not self.save() and epoch == epochs:
            raise self.trainer.divergence(history.updates)
        if not self.quiet:
            left = require("tqdm").tqdm.format_interval((epochs - epoch) * tokens / rate)
            self.say(f"{report}, {rate:,.0f} tokens/s, {left} left")

    def save(self) -> bool:
        """Return False, and leave the folder as it is, while the weights are unsound."""
        history = self.history
        if not self.trainer.is_sound(self.examples[0]):
            return False
        if not (history.validation_loss and self.owns_folder):
            history.best_update = history.updates
        if self.workers.leads:
            self.write()
        self.owns_folder = True
        return True

    def write(self) -> None:
        history = self.history
        tensors, scaler = self.trainer.state()
        notes = {
            "recipe": self.recipe,
            "text": self.text_checksum,
            "history": asdict(history),
            "scaler": scaler,
        }
        files = {} if self.owns_folder else self.blueprint.files()
        if not (self.owns_folder or self.overwrite):
            folder.check_vacant(self.out, expected=files)  # another run may have taken it since
        # The checkpoint goes before the weights, because resuming can restore those from it.
        files[folder.CHECKPOINT] = pack(self.blueprint, tensors, notes)
        if history.best_update == history.updates:
            weights = dict(self.trainer.model.named_parameters())
            files[folder.WEIGHTS] = pack(self.blueprint, weights, {"updates": history.updates})
        if history.training_loss:
            figure = plots.loss_figure(history.training_loss, history.validation_loss)
            files[folder.LOSS_PLOT] = pictures.render(figure, "png")
        stale = () if self.owns_folder else (folder.LOSS_PLOT, folder.CHECKPOINT, folder.WEIGHTS)
        write_files(self.out, files, remove=stale)

    def restore(self) -> tuple[Trainer, History]:
        path = self.out / folder.CHECKPOINT
        tensors, notes = unpack(self.blueprint, path)
        check_sizes(self.out, self.blueprint.config, tensors)
        trainer = Trainer(self.blueprint.config, self.settings, self.workers)
        with folder.reading(path):
            if notes["text"] != self.text_checksum:
                raise InputError(
                    f"cannot resume {self.out}: it was trained or validated on other text"
                )
            for name, saved in notes["recipe"].items():
                if name != "epochs" and self.recipe[name] != saved:
                    raise InputError(
                        f"cannot resume {self.out}: it was trained with {argument(name)} {saved}, "
                        f"not {self.recipe[name]}"
                    )
            trainer.restore(tensors, notes["scaler"])
            history = History(**notes["history"])
        epochs = f"{len(history.training_loss)} of {self.settings.epochs} epochs"
        self.say(f"resuming after {history.updates:,} updates, with {epochs} done")
        return trainer, history
