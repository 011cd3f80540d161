"""Speech decoding with a language model's score added, which `log_softmax=False` keeps as it is.

An utterance is one noisy frame for each letter of a word. The recogniser learns from random
letters, so only the language model, a table of letter triples, knows how words are spelt.
"""

import argparse
from typing import Any

import torch
from torch import Tensor, nn

import attnfast

WORDS = ("stone", "notes", "train", "rains", "toast", "roast", "snore", "irate", "arise", "inert")
LETTERS = "." + "".join(sorted(set("".join(WORDS))))
END, SIZE = 0, len(LETTERS)
SPELLINGS = torch.tensor([[LETTERS.index(x) for x in word + "."] for word in WORDS])
SEARCH: dict[str, Any] = {"start": END, "end": END, "max_length": 8, "beam": 5}
SEARCH |= {"log_softmax": False, "length_penalty": 0}


def spoken(letters: Tensor) -> Tensor:
    return nn.functional.one_hot(letters, SIZE) + 0.35 * torch.randn(*letters.shape, SIZE)


def language_model() -> Tensor:
    """A letter's log-probability (SIZE * SIZE, SIZE), in the row of the two before it."""
    padded = nn.functional.pad(SPELLINGS, (2, 0), value=END)
    triples = (padded[:, :-2] * SIZE + padded[:, 1:-1]) * SIZE + padded[:, 2:]
    counts = triples.flatten().bincount(minlength=SIZE**3).view(-1, SIZE) + 0.01
    return (counts / counts.sum(1, keepdim=True)).log()


class Recogniser(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.listen = nn.GRU(SIZE, width, batch_first=True)
        self.attention = attnfast.AdditiveAttention(width, width, width)
        self.cell, self.letters = nn.GRUCell(width, width), nn.Linear(width, SIZE)
        self.language_model, self.weight = language_model(), 0.0

    def first_state(self, frames: Tensor) -> Any:
        heard, _ = self.listen(frames)
        before = torch.full((len(frames),), END)
        return torch.zeros_like(heard[:, 0]), before, self.attention.prepare(heard)

    def step(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        hidden, before, memory = state
        context, _ = self.attention(hidden, memory)
        hidden = self.cell(context.flatten(0, -2), hidden.flatten(0, -2)).view_as(hidden)
        spelling = self.language_model[before * SIZE + tokens]
        scores = self.letters(hidden).log_softmax(-1) + self.weight * spelling
        return scores, (hidden, tokens, memory)

    def search(self, frames: Tensor) -> Any:
        return attnfast.generate(self.step, self.first_state(frames), nn.Identity(), **SEARCH)


def train(steps: int) -> Recogniser:
    torch.manual_seed(0)
    model = Recogniser()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        letters = nn.functional.pad(torch.randint(1, SIZE, (64, 5)), (0, 1), value=END)
        state, scores = model.first_state(spoken(letters)), []
        for previous in letters.roll(1, 1).unbind(1):
            own, state = model.step(previous, state)
            scores.append(own)
        optimiser.zero_grad()
        nn.functional.nll_loss(torch.stack(scores, 2), letters).backward()
        optimiser.step()
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    model, said = train(parser.parse_args(arguments).steps), SPELLINGS.repeat(20, 1)
    frames = spoken(said)
    for weight in (0.0, 0.5, 1.0):
        model.weight = weight
        pairs = zip(model.search(frames), said[:, :-1].tolist(), strict=True)
        right = sum(best.tokens == word for (best,), word in pairs) / len(said)
        print(f"language model's weight {weight}: {right:.0%} of the words right")


if __name__ == "__main__":
    main()
