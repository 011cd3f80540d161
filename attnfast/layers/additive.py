"""The attention layer of Bahdanau, Cho and Bengio (2015)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from attnfast import checks
from attnfast.layers.base import AttentionLayer
from attnfast.memory import Memory, Watch, make_memory


class AdditiveAttention(AttentionLayer):
    """score(q, k) = weight . activation(query_proj(q) + key_proj(k)).

    Args:
        query_dim, key_dim: the widths of the unprojected queries and keys.
        attention_dim: the width H that both are projected to.
        bias: whether to add a bias inside the activation. It is `key_proj.bias`.
        normalize: score with `scale * weight / |weight|`, as GNMT does.
        activation: "tanh", "relu" or "leaky_relu".
        dropout: the probability of dropping a weight in training.
        batch_first: if False, queries, keys, values and the context have time first. Masks and
            weights keep the batch first, as in `torch.nn.MultiheadAttention`.
    """

    def __init__(
        self,
        query_dim: int,
        key_dim: int,
        attention_dim: int,
        *,
        bias: bool = True,
        normalize: bool = False,
        activation: str = "tanh",
        dropout: float = 0.0,
        batch_first: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(query_dim, key_dim, dropout, batch_first)
        checks.check_sizes(attention_dim=attention_dim)
        checks.check_activation(activation)
        self.attention_dim, self.activation = attention_dim, activation
        self.query_proj = nn.Linear(query_dim, attention_dim, False, device, dtype)
        self.key_proj = nn.Linear(key_dim, attention_dim, bias, device, dtype)
        self.weight = nn.Parameter(torch.empty(attention_dim, device=device, dtype=dtype))
        self.scale = nn.Parameter(self.weight.new_empty(())) if normalize else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.query_proj.reset_parameters()
        self.key_proj.reset_parameters()
        bound = self.attention_dim**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.scale is not None:
            nn.init.constant_(self.scale, bound)

    def extra_repr(self) -> str:
        return (
            f"normalize={self.scale is not None}, activation={self.activation!r}, "
            f"dropout={self.dropout}, batch_first={self.batch_first}"
        )

    def _any_parameter(self) -> Tensor:
        return self.weight

    def _project_query(self, query: Tensor) -> Tensor:
        return self.query_proj(query)

    def _memorise(
        self, keys: Tensor, values: Tensor, padding: Tensor | None, watched: Sequence[Watch] | None
    ) -> Memory:
        weight: Tensor = self.weight
        if self.scale is not None:
            weight = self.scale * weight / weight.norm()
        return make_memory(self.key_proj(keys), values, weight, padding, self.activation, watched)
