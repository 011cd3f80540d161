"""Trains a decoder on a GPU with its whole loop, forward and backward, in CUDA graphs.

The model learns to reverse sequences. Each batch is padded to one of a few lengths, and each of
those has its own pair of graphs.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

import attnfast

PAD, START, WORDS = 0, 1, 30

Forward = Callable[[Tensor, Tensor], Tensor]


class Reverser(nn.Module):
    def __init__(self, width: int, longest: int) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(WORDS, width), nn.Embedding(longest, width)
        self.attention = attnfast.AdditiveAttention(width, width, width)
        self.cell, self.output = nn.GRUCell(2 * width, width), nn.Linear(2 * width, WORDS)

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """Logits (B, T, WORDS). Nothing here reads a tensor's value, as a graph requires."""
        is_word = source != PAD
        from_the_end = (is_word.sum(1, keepdim=True) - is_word.cumsum(1)).clamp(min=0)
        encoded = self.embed(source) + self.places(from_the_end)
        attend = self.prepare(encoded, is_word)
        state, features = torch.zeros_like(encoded[:, 0]), []
        for word in self.embed(previous).unbind(1):
            context = attend(state)
            state = self.cell(torch.cat([word, context], 1), state)
            features.append(torch.cat([state, context], 1))
        return self.output(torch.stack(features, 1))

    def prepare(self, encoded: Tensor, mask: Tensor) -> Callable[[Tensor], Tensor]:
        memory = self.attention.prepare(encoded, mask=mask)
        return lambda query: self.attention(query, memory, need_weights=False)[0]


class _Alias(nn.Module):
    """`make_graphed_callables` replaces a module's forward, so each length needs its own module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        return self.model(source, previous)


def casting(dtype: torch.dtype | None) -> torch.autocast:
    """A graph must cast the weights at each replay, so autocast may not cache them."""
    return torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False)


def graphed(
    model: nn.Module, batch: int, lengths: Sequence[int], dtype: torch.dtype | None = None
) -> Forward:
    """The model's forward, for batches of this size and up to the longest of these lengths."""
    pool, graphs = torch.cuda.graph_pool_handle(), {}
    for length in sorted(lengths, reverse=True):  # the shorter ones fit in the memory of the first
        example = tuple(torch.full((batch, length), START, device="cuda") for _ in range(2))
        with casting(dtype):
            graphs[length] = torch.cuda.make_graphed_callables(_Alias(model), example, pool=pool)
    for parameter in model.parameters():
        # Or `.grad` would be the graph's own tensor, which the next replay overwrites.
        parameter.register_hook(torch.clone)

    def forward(source: Tensor, previous: Tensor) -> Tensor:
        length = min(x for x in lengths if x >= max(source.shape[1], previous.shape[1]))
        padded = [
            functional.pad(x, (0, length - x.shape[1]), value=PAD) for x in (source, previous)
        ]
        return graphs[length](*padded)[:, : previous.shape[1]]

    return forward


def make_batch(batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Sources of up to this length, and each of them reversed."""
    sizes, places = torch.randint(1 + length // 2, length + 1, (batch, 1)), torch.arange(length)
    source = torch.randint(START + 1, WORDS, (batch, length)) * (places < sizes)
    target = source.gather(1, (sizes - 1 - places) % length)
    return source.cuda(), target.cuda()


def loss_of(forward: Forward, source: Tensor, target: Tensor, dtype: torch.dtype | None) -> Tensor:
    with casting(dtype):
        logits = forward(source, functional.pad(target[:, :-1], (1, 0), value=START))
        return functional.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=PAD)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--lengths", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        sys.exit("this example needs a GPU")
    torch.manual_seed(0)
    # Torch warns of the side stream in which it has itself warmed the graphs up.
    warnings.filterwarnings("ignore", "The AccumulateGrad node's stream does not match")
    dtype, longest = torch.bfloat16 if options.bfloat16 else None, max(options.lengths)
    model = Reverser(options.width, longest).cuda()
    forward = graphed(model, options.batch, options.lengths, dtype)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    for step in range(1, options.steps + 1):
        source, target = make_batch(options.batch, int(torch.randint(1, longest + 1, ())))
        optimiser.zero_grad()
        loss = loss_of(forward, source, target, dtype)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        if step % 200 == 0 or step == options.steps:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
