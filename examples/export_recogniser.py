"""Exports a recogniser with its encoder, loads the file, and feeds it NumPy's arrays.

An utterance is a few digits and then a silence, each of which lasts two noisy frames.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import attnfast

END, SIZE, BANDS, LONGEST = 10, 11, 16, 5
SOUNDS = np.random.default_rng(0).standard_normal((SIZE, BANDS), np.float32)
SEARCH: dict[str, Any] = {"start": END, "end": END, "max_length": 2 * LONGEST, "beam": 4}


def utterances(count: int, random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Frames (count, time, BANDS), each row's number of frames, and its digits padded with ends."""
    counts = random.integers(1, LONGEST + 1, count)
    digits = random.integers(0, END, (count, counts.max() + 1))
    digits[np.arange(digits.shape[1]) >= counts[:, None]] = END
    frames = SOUNDS[digits.repeat(2, 1)]
    return frames + 0.5 * random.standard_normal(frames.shape, np.float32), 2 * counts + 2, digits


class Recogniser(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.subsample = nn.Conv1d(BANDS, width, 2, stride=2)
        self.listen = nn.GRU(width, width, batch_first=True)
        self.attention = attnfast.LocationSensitiveAttention(
            width, width, width, filters=4, kernel_size=3
        )
        self.cell, self.output = nn.GRUCell(width, width), nn.Linear(width, SIZE)

    def encode(self, frames: Tensor, lengths: Tensor) -> Any:
        heard, _ = self.listen(self.subsample(frames.mT).mT.relu())
        history = heard.new_zeros(len(heard), 2, heard.shape[1])
        memory = self.attention.prepare(heard, key_lengths=lengths // 2)
        return torch.zeros_like(heard[:, 0]), history, memory

    def step(self, _: Tensor | None, state: Any) -> tuple[Tensor, Any]:
        hidden, history, memory = state
        context, _, history = self.attention(hidden, memory, state=history)
        hidden = self.cell(context.flatten(0, -2), hidden.flatten(0, -2)).view_as(hidden)
        return hidden, (hidden, history, memory)


def train(steps: int, random: np.random.Generator) -> Recogniser:
    torch.manual_seed(0)
    model = Recogniser()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        frames, lengths, digits = map(torch.from_numpy, utterances(64, random))
        state, logits = model.encode(frames, lengths), []
        for _ in range(digits.shape[1]):
            features, state = model.step(None, state)
            logits.append(model.output(features))
        optimiser.zero_grad()
        nn.functional.cross_entropy(torch.stack(logits, 2), digits).backward()
        optimiser.step()
    return model.eval()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--file", type=Path, default=Path("recogniser.safetensors"))
    options, random = parser.parse_args(arguments), np.random.default_rng(1)
    model = train(options.steps, random)
    example = tuple(map(torch.from_numpy, utterances(8, random)[:2]))
    attnfast.export(options.file, model.step, example, model.output, encode=model.encode)

    # A server needs only the file, `load` and its `generate`, which run without torch.
    frames, lengths, digits = utterances(200, random)
    decoder = attnfast.load(options.file)
    heard = [best.tokens for (best,) in decoder.generate((frames, lengths), **SEARCH)]

    state = model.encode(torch.from_numpy(frames), torch.from_numpy(lengths))
    in_torch = [x.tokens for (x,) in attnfast.generate(model.step, state, model.output, **SEARCH)]
    said = [row[row != END].tolist() for row in digits]
    right, same = (np.mean(list(map(list.__eq__, heard, x))) for x in (said, in_torch))
    print(f"{options.file}: {right:.0%} of the utterances right, {same:.0%} as in torch")


if __name__ == "__main__":
    main()
