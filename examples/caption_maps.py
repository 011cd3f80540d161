"""Captioning with attention maps: a step's third result comes back with each hypothesis.

A picture is a 4 x 4 grid with three coloured cells, and its caption names them in reading order.
"""

import argparse
from typing import Any

import torch
from torch import Tensor, nn

import attnfast

WORDS = ("<end>", "red", "green", "blue", "yellow", "white")
END, SIDE = 0, 4
SEARCH: dict[str, Any] = {"start": END, "end": END, "max_length": 6, "beam": 3}


def pictures(count: int) -> tuple[Tensor, Tensor]:
    """Each cell's colour (count, 16), and the captions with their ends (count, 4)."""
    places = torch.rand(count, SIDE * SIDE).argsort(1)[:, :3].sort(1).values
    colours = torch.randint(1, len(WORDS), (count, 3))
    cells = torch.zeros(count, SIDE * SIDE, dtype=torch.int64).scatter(1, places, colours)
    return cells, nn.functional.pad(colours, (0, 1), value=END)


class Captioner(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.colours, self.words = nn.Embedding(len(WORDS), width), nn.Embedding(len(WORDS), width)
        self.places = nn.Parameter(torch.randn(SIDE * SIDE, width))
        self.attention = attnfast.AdditiveAttention(width, width, width)
        self.cell, self.output = nn.GRUCell(2 * width, width), nn.Linear(width, len(WORDS))

    def first_state(self, cells: Tensor) -> Any:
        regions = self.colours(cells) + self.places
        return torch.zeros_like(regions[:, 0]), self.attention.prepare(regions)

    def step(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any, Tensor]:
        hidden, memory = state
        context, weights = self.attention(hidden, memory, need_weights=True)
        rows = torch.cat([self.words(tokens), context], -1).flatten(0, -2)
        hidden = self.cell(rows, hidden.flatten(0, -2)).view_as(hidden)
        return hidden, (hidden, memory), weights.unflatten(-1, (SIDE, SIDE))

    def search(self, cells: Tensor) -> Any:
        return attnfast.generate(self.step, self.first_state(cells), self.output, **SEARCH)


def train(steps: int) -> Captioner:
    torch.manual_seed(0)
    model = Captioner()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        cells, captions = pictures(64)
        state, logits = model.first_state(cells), []
        for previous in captions.roll(1, 1).unbind(1):
            features, state, _ = model.step(previous, state)
            logits.append(model.output(features))
        optimiser.zero_grad()
        nn.functional.cross_entropy(torch.stack(logits, 2), captions).backward()
        optimiser.step()
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    model, (cells, _) = train(parser.parse_args(arguments).steps), pictures(3)
    for picture, (best,) in zip(cells.view(-1, SIDE, SIDE), model.search(cells), strict=True):
        print("coloured:", [(WORDS[picture[y, x]], y, x) for y, x in picture.nonzero().tolist()])
        for token, attention_map in zip(best.tokens, best.outputs[:-1], strict=True):
            row, column = divmod(int(attention_map.argmax()), SIDE)
            print(f"  {WORDS[token]}: {attention_map.max():.0%} of the attention on {row, column}")


if __name__ == "__main__":
    main()
