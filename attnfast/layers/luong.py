"""The global attention of Luong, Pham and Manning (2015)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from attnfast import checks
from attnfast.layers.additive import AdditiveAttention
from attnfast.layers.base import AttentionLayer
from attnfast.layers.dot import DotMemory
from attnfast.memory import Memory, Watch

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
        checks.check_option("score", score, SCORES)
        self.score = score
        self.memory_type = Memory if score == "concat" else DotMemory
        if score == "concat":
            width = query_dim if attention_dim is None else attention_dim
            self.concat = AdditiveAttention(
                query_dim, key_dim, width, bias=False, device=device, dtype=dtype
            )
        elif score == "location":
            checks.check_sizes(max_length=max_length)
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

    def _any_parameter(self) -> Tensor | None:
        return next(self.parameters(), None)

    def _project_query(self, query: Tensor) -> Tensor:
        return self.concat._project_query(query) if self.score == "concat" else query

    def _memorise(
        self, keys: Tensor, values: Tensor, padding: Tensor | None, watched: Sequence[Watch] | None
    ) -> Memory:
        if self.score == "concat":
            return self.concat._memorise(keys, values, padding, watched)
        if self.score == "location":
            count, most = keys.shape[-2], self.location.out_features
            if count > most:
                raise ValueError(f"keys must number at most max_length, {most}, got {count}")
            keys = self.location.weight[:count].expand(*keys.shape[:-2], -1, -1)
        elif self.score.endswith("general"):
            keys = self.key_proj(keys)
        scale = self.query_dim**-0.5 if self.score.startswith("scaled") else 1.0
        return DotMemory.of(keys, values, padding, scale, watched)
