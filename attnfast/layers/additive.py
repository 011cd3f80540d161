"""The attention layer of Bahdanau, Cho and Bengio (2015)."""

import torch
from torch import Tensor, nn

from attnfast.core import arguments, products
from attnfast.core.arguments import Keys
from attnfast.core.copies import snapshot
from attnfast.core.modules import weights_of
from attnfast.core.torch_internals import submodules
from attnfast.layers.base import AttentionLayer, Scoring

NEGATIVE_SLOPE = 0.01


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
        arguments.check_sizes(attention_dim=attention_dim)
        arguments.check_activation(activation)
        self.attention_dim, self.activation = attention_dim, activation
        self.query_proj = nn.Linear(query_dim, attention_dim, False, device, dtype)
        self.key_proj = nn.Linear(key_dim, attention_dim, bias, device, dtype)
        self.weight = nn.Parameter(torch.empty(attention_dim, device=device, dtype=dtype))
        self.scale = nn.Parameter(self.weight.new_empty(())) if normalize else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for submodule in self.children():
            if hasattr(submodule, "reset_parameters"):
                submodule.reset_parameters()  # type: ignore[operator]
        bound = self.attention_dim**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.scale is not None:
            nn.init.constant_(self.scale, bound)

    def extra_repr(self) -> str:
        return (
            f"normalize={self.scale is not None}, activation={self.activation!r}, "
            f"dropout={self.dropout}, batch_first={self.batch_first}"
        )

    def _query_projection(self, keys: Keys) -> nn.Module:
        # As an attribute, it would take a twentieth of a small step to find.
        return submodules(self)["query_proj"]

    def _scoring(self, keys: Tensor, for_memory: bool) -> Scoring:
        (weight,) = weights_of(self, "weight")
        if (scale := self.scale) is not None:
            weight = scale * weight / weight.norm()
        elif for_memory:
            weight = snapshot(weight)
        key = products.project(submodules(self)["key_proj"], keys)
        return key, weight, self.activation, NEGATIVE_SLOPE
