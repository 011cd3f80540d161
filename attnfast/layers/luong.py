"""The global attention of Luong, Pham and Manning (2015)."""

import torch
from torch import Tensor, nn

from attnfast.core import arguments
from attnfast.core.modules import recompute_weights
from attnfast.layers.additive import AdditiveAttention
from attnfast.layers.base import AttentionLayer
from attnfast.layers.dot import DotMemory, PositionMemory, check_length, dot_keys
from attnfast.memory import Memory

SCORES = ("dot", "general", "scaled_dot", "scaled_general", "concat", "location")


class LuongAttention(AttentionLayer):
    """Called like `AdditiveAttention`, with a choice of score.

    Args:
        attention_dim: the width of "concat", by default query_dim. The other scores ignore it.
        score: "dot" is q . k and "general" is q . W k; their "scaled_" forms divide by
            sqrt(query_dim). "concat" is v . tanh(W [q; k]). "location" scores position j with
            (W q)[j], whatever the key holds.
        max_length: the most keys that "location" takes. The other scores ignore it.
    """

    def __init__(
        self,
        query_dim: int,
        key_dim: int,
        attention_dim: int | None = None,
        *,
        score: str = "general",
        max_length: int | None = None,
        dropout: float = 0.0,
        batch_first: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(query_dim, key_dim, dropout, batch_first)
        arguments.check_option("score", score, SCORES)
        self.score = score
        if score == "concat":
            width = query_dim if attention_dim is None else attention_dim
            self.concat = AdditiveAttention(
                query_dim, key_dim, width, bias=False, device=device, dtype=dtype
            )
        elif score == "location":
            arguments.check_sizes(max_length=max_length)
            assert max_length is not None
            self.location = nn.Linear(query_dim, max_length, False, device, dtype)
        elif score.endswith("general"):
            self.key_proj = nn.Linear(key_dim, query_dim, False, device, dtype)
        elif key_dim != query_dim:
            raise ValueError(
                f"key_dim must equal query_dim, {query_dim}, for the score {score!r}, "
                f"got {key_dim}; the 'general' scores take any widths"
            )

    def extra_repr(self) -> str:
        return f"score={self.score!r}, dropout={self.dropout}, batch_first={self.batch_first}"

    @property
    def _memory_types(self) -> tuple[type[Memory], ...]:  # type: ignore[override]
        return (Memory,) if self.score == "concat" else (DotMemory, PositionMemory)

    def _project_query(self, query: Tensor) -> Tensor:
        return self.concat._project_query(query) if self.score == "concat" else query

    def _memorise(
        self, keys: Tensor, values: Tensor, padding: Tensor | None, reused: bool
    ) -> Memory:
        if self.score == "concat":
            recompute_weights(self.concat)
            return self.concat._memorise(keys, values, padding, reused)
        if self.score == "location":
            count = keys.shape[-2]
            check_length(count, getattr(self.location, "out_features", count))
            unused = keys.new_zeros(self.query_dim).expand(*keys.shape[:-1], -1)
            return PositionMemory(dot_keys(unused, values, padding), self.location)
        if self.score.endswith("general"):
            keys = self.key_proj(keys)
        scale = self.query_dim**-0.5 if self.score.startswith("scaled") else 1.0
        return DotMemory(dot_keys(keys, values, padding), scale)
