"""The attention layer of Bahdanau, Cho and Bengio (2015)."""

import torch
from torch import Tensor, nn

from attnfast import checks, reference
from attnfast.checks import Lengths
from attnfast.functional import additive_attention
from attnfast.memory import Memory, build_keys, watch
from attnfast.routing import may_be_differentiated


class AdditiveAttention(nn.Module):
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
        super().__init__()
        checks.check_sizes(query_dim=query_dim, key_dim=key_dim, attention_dim=attention_dim)
        checks.check_activation(activation)
        checks.check_probability("dropout", dropout)
        self.query_dim, self.key_dim, self.attention_dim = query_dim, key_dim, attention_dim
        self.activation, self.dropout, self.batch_first = activation, dropout, batch_first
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

    def prepare(
        self,
        keys: Tensor,
        values: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        key_lengths: Lengths | None = None,
    ) -> Memory:
        """Project keys (B, m, key_dim) once, for `layer(query, memory)`. mask is (B, m)."""
        given = {"keys": keys, "values": values, "mask": mask, "key_lengths": key_lengths}
        keys, values = self._check_keys(keys, values)
        batch = checks.join_batch("values", values, 2, tuple(keys.shape)[:-2], keys)
        padding = checks.check_padding(keys, batch, mask, key_lengths)
        if padding is not None and may_be_differentiated():
            keys = _hide(keys, padding)
        projected = build_keys(
            self.key_proj(keys), values, self._score_weight(), padding, None, self.activation, 0.01
        )
        parameters = {
            "the layer's weight": self.weight,
            "the layer's scale": self.scale,
            **{f"key_proj.{name}": p for name, p in self.key_proj.named_parameters()},
        }
        return Memory(projected, watch({**given, **parameters}))

    def forward(
        self,
        query: Tensor,
        keys: Tensor | Memory,
        values: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        key_lengths: Lengths | None = None,
        need_weights: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend with query (B, n, query_dim), or with (B, query_dim) for one step.

        keys is (B, m, key_dim) or a `Memory`; values (B, m, Dv) default to the keys. Returns the
        context (B, n, Dv), and the weights (B, n, m) or None. One step has no n.
        """
        dropout_p = self.dropout if self.training else 0.0
        if isinstance(keys, Memory):
            if values is not None or key_lengths is not None:
                name = "values" if values is not None else "key_lengths"
                raise ValueError(f"{name} must be None with a Memory: give it to prepare")
            query, time_first = self._check_query(query, keys._keys.key)
            if may_be_differentiated():
                query, _ = _hide_unused(query, keys._keys.key, mask, keys._keys.padding, False)
            context, weights = keys.attend(
                self.query_proj(query), mask=mask, dropout_p=dropout_p, need_weights=need_weights
            )
        else:
            keys, values = self._check_keys(keys, values)
            query, time_first = self._check_query(query, keys)
            if may_be_differentiated() and (mask is not None or key_lengths is not None):
                batch = _batch_of(query, keys)
                padding = checks.check_padding(keys, batch, None, key_lengths)
                query, keys = _hide_unused(query, keys, mask, padding, True)
            context, weights = additive_attention(
                self.query_proj(query),
                self.key_proj(keys),
                values,
                self._score_weight(),
                mask=mask,
                key_lengths=key_lengths,
                activation=self.activation,
                dropout_p=dropout_p,
                need_weights=need_weights,
            )
        return context.movedim(-2, 0) if time_first else context, weights

    def _score_weight(self) -> Tensor:
        if self.scale is None:
            return self.weight
        return self.scale * self.weight / self.weight.norm()

    def _check_keys(self, keys: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor]:
        """Both with the batch first."""
        self._check_input("keys", keys, "key_dim", self.key_dim, 2)
        values = keys if values is None else values
        checks.check_tensor("values", values, "(B, m, Dv)", 2, keys)
        if self.batch_first:
            return keys, values
        return keys.movedim(0, -2), values.movedim(0, -2)

    def _check_query(self, query: Tensor, keys: Tensor) -> tuple[Tensor, bool]:
        """The query with the batch first, and whether its time dimension was moved."""
        self._check_input("query", query, "query_dim", self.query_dim, 1)
        time_first = not self.batch_first and query.dim() >= keys.dim()
        return query.movedim(0, -2) if time_first else query, time_first

    def _check_input(self, name: str, tensor: Tensor, size: str, width: int, rank: int) -> None:
        checks.check_tensor(name, tensor, f"(B, ..., {size})", rank, None)
        if tensor.shape[-1] != width:
            raise ValueError(
                f"{name} must end in the layer's {size}, {width}, got {checks.shape_of(tensor)}"
            )
        if tensor.device != self.weight.device:
            raise ValueError(
                f"{name} must be on the layer's device, {self.weight.device}, got {tensor.device}"
            )
        if tensor.dtype != self.weight.dtype and not checks.autocasts(tensor):
            raise TypeError(
                f"{name} must have the layer's dtype, {self.weight.dtype}, got {tensor.dtype}"
            )


def _batch_of(query: Tensor, keys: Tensor) -> tuple[int, ...]:
    trailing = 1 if query.dim() == keys.dim() - 1 else 2
    return checks.join_batch("query", query, trailing, tuple(keys.shape)[:-2], keys)


def _hide(rows: Tensor, used: Tensor) -> Tensor:
    """Zero the rows (..., r, D) that nothing uses: a NaN there would reach a Linear's gradient."""
    # A row that several batch entries share stays one row, and is used if any of them uses it.
    while used.dim() >= rows.dim():
        used = used.any(0)
    for dim in range(-used.dim(), 0):
        if rows.shape[dim - 1] == 1 and used.shape[dim] != 1:
            used = used.any(dim, keepdim=True)
    return reference.hide(rows, used)


def _hide_unused(
    query: Tensor, keys: Tensor, mask: Tensor | None, padding: Tensor | None, keys_too: bool
) -> tuple[Tensor, Tensor]:
    """Zero the queries that have no key and, with keys_too, the keys that have no query."""
    single = query.dim() == keys.dim() - 1
    batch = _batch_of(query, keys)
    allowed = padding if single or padding is None else padding.unsqueeze(-2)
    if mask is not None:
        shape = (*batch, *(() if single else query.shape[-2:-1]), keys.shape[-2])
        checks.check_mask(mask, shape, keys, "the weights", not single)
        allowed = mask.clone() if allowed is None else allowed & mask
    if allowed is None:
        return query, keys
    if keys_too:
        keys = _hide(keys, allowed if single else allowed.any(-2))
    return _hide(query, allowed.any(-1)), keys
