"""Do additive scores beat unscaled dot products in wide heads, as Vaswani et al. (2017) say?

A Transformer of torch's own blocks follows pointers: each token names a position, and the answer
there is the token at that position. Its width stays the same while the heads change.
"""

import argparse
import time

import torch
from torch import Tensor, nn

import attnfast

LENGTH, WIDTH = 24, 128


def sinusoids() -> Tensor:
    angles = torch.arange(LENGTH)[:, None] * 10000 ** -torch.linspace(0, 1, WIDTH // 2)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class Transformer(nn.Module):
    def __init__(self, score: str, head_width: int) -> None:
        super().__init__()
        heads = WIDTH // head_width
        self.embed, self.positions = nn.Embedding(LENGTH, WIDTH), sinusoids()
        self.block = nn.TransformerEncoderLayer(WIDTH, heads, WIDTH, dropout=0, batch_first=True)
        self.block.self_attn = attnfast.MultiheadAttention(
            WIDTH, heads, batch_first=True, score=score
        )
        self.answer = nn.Linear(WIDTH, LENGTH)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.answer(self.block(self.embed(tokens) + self.positions))


def task(size: int) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(LENGTH, (size, LENGTH))
    return tokens, tokens.gather(1, tokens)


def trial(score: str, head_width: int, steps: int, seed: int) -> tuple[float, float]:
    """The share of right answers after training, and the median seconds of a step."""
    torch.manual_seed(seed)
    model = Transformer(score, head_width)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        tokens, answers = task(32)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tokens).mT, answers).backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start)
    tokens, answers = task(256)
    with torch.no_grad():
        right = (model.eval()(tokens).argmax(2) == answers).float().mean()
    return right.item(), sorted(seconds)[steps // 2]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(arguments)
    print("head width  score       ms a step  right answers, by seed")
    for head_width in (16, 128):
        for score in ("additive", "dot", "scaled_dot"):
            trials = [trial(score, head_width, options.steps, s) for s in range(options.seeds)]
            milliseconds = 1e3 * min(seconds for _, seconds in trials)
            shares = "  ".join(f"{right:6.1%}" for right, _ in trials)
            print(f"{head_width:10}  {score:10}  {milliseconds:9.1f}  {shares}", flush=True)


if __name__ == "__main__":
    main()
