"""The sizes, options and tensors of one case."""

import math
import random

import torch

MODES = ("inference", "training")
PRECISIONS = ("float32", "bfloat16", "autocast")
# Larger cases take seconds each, and the other benchmarks have them.
MOST_ELEMENTS, MOST_MULTIPLY_ADDS = 1 << 25, 1 << 32


class Draw:
    """Sizes are uniform in their logarithm. It notes each option, and each tensor to train."""

    def __init__(self, seed, loop, mode, precision, device):
        self.random = random.Random(seed)
        self.loop, self.trains, self.precision = loop, mode == "training", precision
        self.dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        self.device, self.options, self.leaves = device, {}, []
        torch.manual_seed(self.random.getrandbits(32))

    def between(self, least, most):
        return round(math.exp(self.random.uniform(math.log(least), math.log(most))))

    def width(self):
        """Half of them are powers of two, as most models' are."""
        width = self.between(16, 1024)
        return 1 << round(math.log2(width)) if self.random.random() < 0.5 else width

    def choose(self, name, *choices):
        """The first choice is the default, which the case's description leaves out."""
        choice = self.random.choice(choices)
        if choice != choices[0]:
            self.options[name] = choice
        return choice

    def sizes(self, widths, several_queries=True):
        """Draws batch, keys, steps and queries, which is () for one. Returns this many widths."""
        while True:
            self.batch, self.keys = self.between(1, 128), self.between(5, 400)
            self.steps = self.between(8, 40) if self.loop else 1
            kind = self.random.random() if several_queries else 0
            most = 12 if self.loop else 100  # beams, or a whole sequence
            self.queries = () if kind < 0.7 else (self.between(2, most),)
            drawn = [self.width() for _ in range(widths)]
            rows, widest = self.batch * math.prod(self.queries) * self.steps, max(drawn)
            products = (self.batch * self.keys + rows) * widest**2
            if rows * self.keys * widest <= MOST_ELEMENTS and products <= MOST_MULTIPLY_ADDS:
                break
        self.options |= {"B": self.batch, "m": self.keys, "widths": "/".join(map(str, drawn))}
        self.options |= {"n": self.queries[0]} if self.queries else {}
        self.options |= {"steps": self.steps} if self.loop else {}
        return drawn

    def tensor(self, *shape, scale=0.5, projected=False):
        """Under autocast, what a Linear has projected is bfloat16 and all else is float32."""
        dtype = torch.bfloat16 if projected and self.precision == "autocast" else self.dtype
        tensor = (torch.randn(shape) * scale).to(self.device, dtype).requires_grad_(self.trains)
        self.leaves.append(tensor)
        return tensor

    def each_step(self, *shape, **options):
        return [self.tensor(*shape, **options) for _ in range(self.steps)]

    def module(self, module):
        self.leaves += module.to(self.device, self.dtype).train(self.trains).parameters()
        return module

    def lengths(self):
        """The first sentence fills the batch, and no other has under half its length."""
        others = [self.random.randint(self.keys // 2, self.keys) for _ in range(self.batch - 1)]
        return torch.tensor([self.keys, *others], device=self.device)

    def padding(self):
        return torch.arange(self.keys, device=self.device) < self.lengths()[:, None]

    def step_masks(self):
        """A mask for each step, which allows the first key and three in four of the others."""
        masks = torch.rand(self.steps, self.batch, *self.queries, self.keys) < 0.75
        masks[..., 0] = True
        return masks.to(self.device).unbind()

    def dropout(self):
        return self.choose("dropout", 0.0, 0.0, 0.0, 0.1) if self.trains else 0.0
