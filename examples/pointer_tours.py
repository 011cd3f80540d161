"""A pointer model whose mask changes at each step: each beam's visited cities are in its state.

A tour starts at city 0, and ends by going back there, which it may once it has seen all others.
The model learns to point at the nearest city. The best of its beams is often a shorter tour.
"""

import argparse
from typing import Any

import torch
from torch import Tensor, nn

import attnfast

HOME, CITIES = 0, 10
SEARCH: dict[str, Any] = {"start": HOME, "end": HOME, "max_length": CITIES - 1}
SEARCH |= {"beam": 16, "n_best": 16}


class Traveller(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.read = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width))
        self.pointer = attnfast.PointerAttention(width, width, width)

    def first_state(self, cities: Tensor) -> Any:
        items = self.read(4 * cities - 2)
        return torch.zeros(cities.shape[:2]), items, self.pointer.prepare(items)

    def step(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        visits, items, memory = state
        numbers = torch.arange(CITIES)
        here = (numbers == tokens[..., None]).float()
        visits = visits + here
        is_done = visits.sum(-1, keepdim=True) >= CITIES
        is_open = (visits == 0) | (is_done & (numbers == HOME))
        query = (here[..., None] * items).sum(-2)
        return self.pointer(query, memory, mask=is_open), (visits, items, memory)

    def search(self, cities: Tensor) -> Any:
        return attnfast.generate(self.step, self.first_state(cities), nn.Identity(), **SEARCH)


def train(steps: int) -> Traveller:
    torch.manual_seed(0)
    model = Traveller()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        cities, here, losses = torch.rand(64, CITIES, 2), torch.full((64,), HOME), []
        state, distances = model.first_state(cities), torch.cdist(cities, cities)
        for _ in range(CITIES - 1):
            scores, state = model.step(here, state)
            here = distances[range(64), here].masked_fill(scores.isinf(), torch.inf).argmin(1)
            losses.append(nn.functional.nll_loss(scores, here))
        optimiser.zero_grad()
        torch.stack(losses).mean().backward()
        optimiser.step()
    return model


def length_of(cities: Tensor, tour: list[int]) -> float:
    return float(cities[[HOME, *tour, HOME]].diff(dim=0).norm(dim=1).sum())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    model, maps = train(parser.parse_args(arguments).steps), torch.rand(100, CITIES, 2)
    pairs = zip(maps, model.search(maps), strict=True)
    lengths = torch.tensor(
        [[length_of(cities, x.tokens) for x in tours] for cities, tours in pairs]
    )
    print(f"mean length of the likeliest tour: {lengths[:, 0].mean():.2f}")
    print(f"mean length of the shortest of {lengths.shape[1]}: {lengths.amin(1).mean():.2f}")


if __name__ == "__main__":
    main()
