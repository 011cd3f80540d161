"""A generated language pair, in which adjectives move behind their nouns, and a model of it.

The model in `format1/` was trained on `pairs(600)`. It stands for the folders that users have
saved, so it must keep loading as it is: never write it again.
"""

import itertools
import random
import signal
from pathlib import Path

from attnfast.rnnsearch import ModelConfig, TrainingConfig
from attnfast.rnnsearch.trainer import Trainer

FORMAT_1 = Path(__file__).parent / "format1"
TINY = ModelConfig(40, 40, embedding=8, hidden=8, maxout=8)
BRIEF = TrainingConfig(epochs=2, batch_tokens=150)

ADJECTIVES = {"red": "rouge", "green": "vert", "naïve": "naïf", "old": "âgé"}
NOUNS = {"cat": "chat", "dog": "chien", "café": "bistro", "pupil": "élève"}
VERBS = {"sees": "voit", "likes": "aime", "finds": "trouve"}


def pairs(count, seed=0):
    generator = random.Random(seed)

    def word(table):
        return generator.choice(list(table.items()))

    def phrase():
        noun, adjective = word(NOUNS), word(ADJECTIVES)
        if generator.random() < 0.3:
            return noun
        return f"{adjective[0]} {noun[0]}", f"{noun[1]} {adjective[1]}"

    sentences = [(phrase(), word(VERBS), phrase()) for _ in range(count)]
    return [tuple(" ".join(side) for side in zip(*parts, strict=True)) for parts in sentences]


def write(folder, pairs, name="text"):
    """Save pairs as two parallel files, and return their paths."""
    paths = folder / f"{name}.en", folder / f"{name}.fr"
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return paths


def during_update(monkeypatch, number, action):
    """Call `action` within the update of this number, counted from now."""
    update, numbers = Trainer.update, itertools.count(1)

    def with_action(*arguments):
        if next(numbers) == number:
            action()
        return update(*arguments)

    monkeypatch.setattr(Trainer, "update", with_action)


def signal_during_update(monkeypatch, number, *signals):
    """Send signals within an update. A background job inherits them ignored, so heed them first."""
    for x in signals:
        if signal.getsignal(x) == signal.SIG_IGN:
            signal.signal(x, signal.default_int_handler if x == signal.SIGINT else signal.SIG_DFL)
    during_update(monkeypatch, number, lambda: list(map(signal.raise_signal, signals)))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
