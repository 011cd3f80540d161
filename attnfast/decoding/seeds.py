"""The seed of each sentence's samples, drawn without torch."""

import numpy as np

from attnfast.decoding.rules import integer


class Seeds:
    """Draws what `sampling.draw_seeds` would from `torch.Generator().manual_seed(seed)`."""

    def __init__(self, seed: int | None) -> None:
        # Both are Mersenne twisters, and torch's takes the low half of its seed.
        low = None if seed is None else integer("seed", seed, most=2**64 - 1) % 2**32
        self._twister = np.random.RandomState(low)

    def draw(self, count: int) -> np.ndarray:
        high, low = self._twister.randint(2**32, size=(count, 2), dtype=np.uint32).T
        return (high.astype(np.int64) % 2**30) << 32 | low
