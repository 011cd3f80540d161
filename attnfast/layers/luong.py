"""The global attention of Luong, Pham and Manning (2015)."""

import torch
from torch import Tensor, nn

from attnfast.core import arguments, products
from attnfast.core.arguments import Keys
from attnfast.core.luong_scores import SCORES
from attnfast.core.modules import recompute_weights
from attnfast.core.operands import DOT, Tensors
from attnfast.core.torch_internals import submodules
from attnfast.layers.additive import AdditiveAttention
from attnfast.layers.base import AttentionLayer, Scoring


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

    def _has_dot_scores(self) -> bool:
        return self.score != "concat"

    def _projects_keys(self) -> bool:
        return self.score in ("concat", "general", "scaled_general")

    def _query_projection(self, keys: Keys) -> nn.Module | None:
        if self.score == "concat":
            return submodules(self)["concat"]._query_projection(keys)
        # The keys say so, since a stored memory may hold the location's weights as its keys.
        return submodules(self).get("location") if keys.slope == 0 else None

    def _only_projects(self) -> bool:
        return self.score != "location"

    def _with_query(self, given: Tensors, projected: Tensor, keys: Keys) -> None:
        if self.score != "location" or keys.slope != 0:
            given["query"] = projected
            return
        *rows, length = projected.shape
        _check_length(count := keys.key.shape[-2], length)
        given["query"] = projected.new_zeros(*rows, 1)
        given["score_bias"] = projected.narrow(-1, 0, count)

    def _scoring(self, keys: Tensor, for_memory: bool) -> Scoring:
        score = self.score
        if score == "concat":
            recompute_weights(concat := submodules(self)["concat"])
            return concat._scoring(keys, for_memory)
        if score == "location":
            count = keys.shape[-2]
            _check_length(count, getattr(submodules(self)["location"], "out_features", count))
            return unread_keys(keys), None, DOT, 0.0
        if score.endswith("general"):
            keys = products.project(submodules(self)["key_proj"], keys)
        return keys, None, DOT, self.query_dim**-0.5 if score.startswith("scaled") else 1.0


def unread_keys(keys: Tensor) -> Tensor:
    """The location score is all bias: a dot score with a slope of 0, on keys of width 1."""
    return keys.new_zeros(*keys.shape[:-1], 1)


def _check_length(count: int, max_length: int) -> None:
    if count > max_length:
        raise ValueError(f"keys must number at most max_length, {max_length}, got {count}")
