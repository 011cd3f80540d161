"""Read-Process-Write (Vinyals, Bengio and Kudlur, 2016) sorts sets of numbers.

No part of the model sees the order of its input: it reads each number alone, sums over them with
attention, and points at them.
"""

import argparse

import torch
from torch import Tensor, nn

import attnfast


class ReadProcessWrite(nn.Module):
    def __init__(self, process_steps: int, width: int = 32) -> None:
        super().__init__()
        self.process_steps = process_steps
        self.read = nn.Sequential(nn.Linear(1, width), nn.ReLU(), nn.Linear(width, width))
        self.process = nn.LSTMCell(width, width)
        self.attention = attnfast.LuongAttention(width, width, score="dot")
        self.write = nn.LSTMCell(width, width)
        self.pointer = attnfast.PointerAttention(width, width, width, glimpses=1)

    def forward(self, numbers: Tensor, truth: Tensor | None = None) -> Tensor:
        """Log-probabilities (B, m, m), following `truth` if given and else its own choices."""
        items = self.read(4 * numbers[..., None] - 2)
        last = torch.zeros_like(items[:, 0])
        state = last, last
        readable = self.attention.prepare(items)
        for _ in range(self.process_steps):
            state = self.process(last, state)
            last, _ = self.attention(state[0], readable)

        # Used items are not masked: with that help, "point at the smallest" would do.
        memory, rows, steps = self.pointer.prepare(items), torch.arange(len(items)), []
        for step in range(numbers.shape[1]):
            state = self.write(last, state)
            steps.append(self.pointer(state[0], memory))
            last = items[rows, steps[-1].argmax(1) if truth is None else truth[:, step]]
        return torch.stack(steps, 1)

    @torch.no_grad()
    def sort(self, numbers: Tensor) -> Tensor:
        return numbers.gather(1, self(numbers).argmax(2))


def train(process_steps: int, steps: int) -> ReadProcessWrite:
    torch.manual_seed(0)
    model = ReadProcessWrite(process_steps)
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for _ in range(steps):
        numbers = torch.rand(128, 5)
        truth = numbers.argsort(1)
        optimiser.zero_grad()
        nn.functional.nll_loss(model(numbers, truth).mT, truth).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    options = parser.parse_args(arguments)
    for process_steps in (5, 0):
        model = train(process_steps, options.steps)
        numbers = torch.rand(5000, 5)
        predicted = model.sort(numbers)
        right = (predicted == numbers.sort(1).values).all(1).float().mean()
        shuffled = numbers.gather(1, torch.rand(numbers.shape).argsort(1))
        same = (model.sort(shuffled) == predicted).all(1).float().mean()
        print(
            f"{process_steps} process steps: {right:.1%} exactly right, "
            f"{same:.1%} unchanged by shuffling the input",
            flush=True,
        )


if __name__ == "__main__":
    main()
