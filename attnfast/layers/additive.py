"""The attention layer of Bahdanau, Cho and Bengio (2015)."""

import torch
from torch import Tensor, nn

from attnfast import heuristics
from attnfast.core import arguments
from attnfast.core.deferred import weights as deferred_weights
from attnfast.core.products import call_linear
from attnfast.core.routing import may_be_differentiated
from attnfast.core.torch_internals import submodules
from attnfast.layers.base import AttentionLayer
from attnfast.memory import Memory, checked_keys, snapshot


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

    _caches_keys = True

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

    def _project_query(self, query: Tensor) -> Tensor:
        # As an attribute, it would take a twentieth of a small step to find.
        return self._project(submodules(self)["query_proj"], query)

    def _memorise(
        self, keys: Tensor, values: Tensor, padding: Tensor | None, reused: bool
    ) -> Memory:
        weight: Tensor = self.weight
        if self.scale is not None:
            weight = self.scale * weight / weight.norm()
        elif reused:
            weight = snapshot(weight)
        checked = checked_keys(self._project(self.key_proj, keys), values, weight, self.activation)
        return Memory(
            arguments.add_padding(checked, padding), reused=reused, cache=self._caches_keys
        )

    def _project(self, layer: nn.Module, rows: Tensor) -> Tensor:
        if may_be_differentiated():
            # A checkpoint must save the same tensors when it runs again, whatever is watching then.
            as_written = not deferred_weights.is_open()
        else:
            as_written = (
                not torch.compiler.is_compiling()
                and rows.dtype is torch.float32
                and rows.numel() * self.attention_dim < heuristics.SMALLEST_PROJECTION
            )
        return layer(rows) if as_written else call_linear(layer, rows)
