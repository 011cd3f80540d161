"""Train a translator into a model folder: its epochs, its progress, and when it saves and stops."""

import contextlib
import importlib.util
import math
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from attnfast.rnnsearch import checkpoints, folder
from attnfast.rnnsearch.batching import Example, bucket, encode_pairs, rest_of_epoch
from attnfast.rnnsearch.checkpoints import History, Texts
from attnfast.rnnsearch.config import ModelConfig, TrainingConfig, check_number
from attnfast.rnnsearch.corpus import Corpus, Pair
from attnfast.rnnsearch.distributed import Workers, join_workers
from attnfast.rnnsearch.folder import Blueprint
from attnfast.rnnsearch.locking import locked
from attnfast.rnnsearch.stopping import HeldSignals
from attnfast.rnnsearch.text import clean_pairs
from attnfast.rnnsearch.trainer import Trainer, count_tokens
from attnfast.rnnsearch.vectors import VectorFile, Vectors, open_vectors
from attnfast.rnnsearch.vocabulary import Vocabulary
from attnfast.rnnsearch.weights import check_sizes, unpack
from attnfast.support.errors import InputError, argument, notify
from attnfast.support.extras import require
from attnfast.support.saving import FilePath, check_writable, write_files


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

    A checkpoint is saved after each epoch, every `save_minutes`, and at the next update after
    Ctrl-C or SIGTERM. With `resume`, the same call goes on from it to the result of an unbroken
    run. Only the number of epochs and the size of a batch may differ.
    """
    for module in ("sentencepiece", "safetensors", "tqdm"):
        require(module)
    if not importlib.util.find_spec("matplotlib"):  # a broken one must not stop the training
        require("matplotlib")
    check_number("save_minutes", save_minutes)
    if resume and overwrite:
        raise InputError(f"{argument('resume')} and {argument('overwrite')} exclude each other")
    model, settings = model or ModelConfig(), settings or TrainingConfig()
    if source_vectors or target_vectors:
        model = replace(model, words=True)
    longest = settings.max_length
    model.check_source_length(longest + 1, f"{argument('max_length')} {longest}")
    held_out = None if validation is None else clean_pairs(validation, "validation")
    texts, out = Texts(clean_pairs(pairs, "pairs"), held_out), Path(out)
    with (
        join_workers(device) as workers,
        _sole_writer(out, workers),
        torch.random.fork_rng(devices=[]),
    ):
        run = _TrainingRun(
            out, texts, model, settings, workers, resume=resume, overwrite=overwrite, quiet=quiet
        )
        if not run.history.updates:
            run.start_from(open_vectors(source_vectors, target_vectors, encoding))
        return run.finish(save_minutes)


@contextlib.contextmanager
def _sole_writer(out: Path, workers: Workers) -> Iterator[None]:
    """The leading process locks the folder for all. No process reads it before that."""
    with contextlib.ExitStack() as stack:
        is_refused = True
        try:
            if workers.leads:
                check_writable(out / folder.CHECKPOINT)
                stack.enter_context(locked(out))
            is_refused = False
        finally:
            is_refused = bool(workers.highest(is_refused))
        if is_refused:
            raise InputError(f"the first process cannot write to {out}")
        yield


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


class _TrainingRun:
    def __init__(
        self,
        out: Path,
        texts: Texts,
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
        self.owns_folder = resume and (out / folder.CHECKPOINT).exists()
        if resume and not self.owns_folder and (out / folder.WEIGHTS).exists():
            raise InputError(f"{out} has no {folder.CHECKPOINT}, so its training cannot be resumed")
        if not (resume or overwrite):
            folder.check_vacant(out)
        self.overwrite = overwrite

        self.blueprint = (
            Blueprint.load(out) if self.owns_folder else _learn_blueprint(texts.training, config)
        )
        if resume and not self.owns_folder:
            folder.check_vacant(out, expected=self.blueprint.files())
            self.say(f"{out} has no checkpoint yet: starting from the beginning")
        # Each size of batch that the unfinished epoch has had, with the updates made at that size.
        self.stages = [[settings.batch_tokens, 0]]
        if self.owns_folder:
            self.restore(texts)
        else:
            self.trainer = Trainer(self.blueprint.config, settings, workers)
            self.history = History()
            self.take(texts)

    def take(self, texts: Texts) -> None:
        self.text_checksum = texts.checksum()
        self.examples = self.encode(texts.training, "training")
        held_out = [] if texts.validation is None else self.encode(texts.validation, "validation")
        self.validation = bucket(held_out, self.settings.batch_tokens)

    def say(self, message: str) -> None:
        if not self.quiet:
            require("tqdm").tqdm.write(message, file=sys.stderr)

    def encode(self, pairs: Corpus, role: str) -> list[Example]:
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
        per_epoch = len(bucket(self.examples, self.settings.batch_tokens))
        with HeldSignals() as signals:
            if self.owns_folder:
                self.save()  # the last save may have been cut short between two of its files
                self.draw()
            for epoch in range(len(history.training_loss), epochs):
                batches = rest_of_epoch(self.examples, self.stages, f"{self.settings.seed} {epoch}")
                done = (epoch + 1) * tokens - sum(map(count_tokens, batches))
                saved_at = time.monotonic()
                with self.progress_bar(epoch, done, epochs * tokens) as bar:
                    for step, batch in enumerate(batches, (epoch + 1) * per_epoch - len(batches)):
                        self.stop_if_signalled(signals)
                        if time.monotonic() - saved_at >= 60 * save_minutes and history.updates:
                            self.save()
                            saved_at = time.monotonic()
                        history.epoch_loss += self.trainer.update(batch, step, epochs * per_epoch)
                        history.updates += 1
                        self.stages[-1][1] += 1
                        bar.update(count_tokens(batch))
                    status = bar.format_dict
                self.end_epoch(tokens, (status["n"] - done) / (status["elapsed"] or 1), epochs)
            self.stop_if_signalled(signals)
        return history

    def stop_if_signalled(self, signals: HeldSignals) -> None:
        """Save, and then obey a signal that any of the processes has got."""
        if not (number := self.workers.highest(signals.pending)):
            return
        if not self.owns_folder and folder.holds_model(self.out):
            # Whoever stops a run this early may have just seen that it would replace a model.
            outcome = (
                f"the model that {self.out} held is kept, so {argument('resume')} would go on with "
                f"that one: repeat {argument('overwrite')} to start again"
            )
        elif self.history.updates and self.save():
            instead = f" in the place of {argument('overwrite')}" * self.overwrite
            outcome = f"saved {self.out}, so that {argument('resume')}{instead} goes on from here"
        else:
            outcome = "there is nothing new to save"
        if self.workers.leads:
            with require("tqdm").tqdm.external_write_mode(sys.stderr):
                notify(f"stopped after {self.history.updates:,} updates: {outcome}")
        self.workers.highest(0)  # torchrun would end the leader once another process had left
        signals.deliver(number)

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
        history.epoch_loss, self.stages = 0.0, [[self.settings.batch_tokens, 0]]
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
        if self.save():
            self.draw()
        elif epoch == epochs:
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
        files = {} if self.owns_folder else self.blueprint.files()
        if not (self.owns_folder or self.overwrite):
            folder.check_vacant(self.out, expected=files)  # files may have been put there since
        notes = {"recipe": self.recipe, "text": self.text_checksum, "stages": self.stages}
        files |= checkpoints.checkpoint_files(self.blueprint, self.trainer, self.history, notes)
        stale = () if self.owns_folder else (folder.LOSS_PLOT, folder.CHECKPOINT, folder.WEIGHTS)
        write_files(self.out, files, remove=stale)

    def draw(self) -> None:
        if self.workers.leads and self.history.training_loss:
            checkpoints.draw_losses(self.out, self.history)

    def restore(self, texts: Texts) -> None:
        path = self.out / folder.CHECKPOINT
        tensors, notes = unpack(self.blueprint, path)
        check_sizes(self.out, self.blueprint.config, tensors)
        self.trainer = Trainer(self.blueprint.config, self.settings, self.workers)
        with folder.reading(path):
            texts = checkpoints.resumable_texts(self.out, notes, texts, self.recipe)
            self.trainer.restore(tensors, notes["scaler"])
            self.history = history = History(**notes["history"])
            budget = notes["recipe"]["batch_tokens"]
        epochs = f"{len(history.training_loss)} of {self.settings.epochs} epochs"
        self.say(f"resuming after {history.updates:,} updates, with {epochs} done")
        self.take(texts)
        # Version 0.2.0 saved no stages, since all its epochs had the same batches.
        stages = notes.get("stages") or [
            [budget, history.updates % len(bucket(self.examples, budget))]
        ]
        self.stages = stages if budget == self.settings.batch_tokens else stages + self.stages
