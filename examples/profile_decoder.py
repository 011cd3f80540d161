"""Profile a speech decoder on up to 4,000 frames, before and after the change that is advised.

python examples/profile_decoder.py [--changed] [--plot FILE]
"""

import argparse

import torch
from torch import Tensor, nn

import attnfast


class Speller(nn.Module):
    def __init__(self, checks_each_step: bool, width: int = 256, letters: int = 500) -> None:
        super().__init__()
        self.checks_each_step = checks_each_step
        self.embed, self.cell = nn.Embedding(letters, width), nn.GRUCell(2 * width, width)
        self.of_state, self.of_frames = nn.Linear(width, width), nn.Linear(width, width)
        self.score, self.output = nn.Linear(width, 1), nn.Linear(width, letters)

    def step(self, letter: Tensor, state: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.of_frames(frames)
        weights = self.score(torch.tanh(keys + self.of_state(state)[:, None])).softmax(1)
        if self.checks_each_step and weights.isnan().any():
            raise ValueError("the attention has diverged")
        context = weights.mT.bmm(frames)[:, 0]
        state = self.cell(torch.cat([self.embed(letter), context], 1), state)
        return self.output(state).argmax(1), state

    @torch.no_grad()
    def forward(self, frames: Tensor, steps: int = 30) -> Tensor:
        state, letters = frames.mean(1), [frames.new_zeros(len(frames), dtype=torch.long)]
        for _ in range(steps):
            letter, state = self.step(letters[-1], state, frames)
            letters.append(letter)
        if state.isnan().any():  # a NaN in any step's weights ends up here
            raise ValueError("the attention has diverged")
        return torch.stack(letters[1:], 1)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--changed", action="store_true", help="check only after the loop")
    parser.add_argument("--lengths", type=int, nargs="+", default=[60, 250, 1000, 4000])
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args(arguments)

    model = Speller(checks_each_step=not options.changed)
    frames = {length: torch.randn(4, length, 256) for length in options.lengths}
    result = attnfast.profile(model, {n: lambda x=x: model(x) for n, x in frames.items()})
    print(result)
    if options.plot:
        result.save_plot(options.plot)


if __name__ == "__main__":
    main()
