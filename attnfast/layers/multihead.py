"""`torch.nn.MultiheadAttention` with a choice of score."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnfast import reference
from attnfast.core import arguments
from attnfast.core.batch_dimensions import same_shape
from attnfast.core.modules import recompute_weights
from attnfast.core.scripting import not_scriptable
from attnfast.layers import dot
from attnfast.layers.base import check_input
from attnfast.memory import Memory, checked_keys, kept_fresh, snapshot

SCORES = ("scaled_dot", "dot", "additive")


@not_scriptable
class MultiheadAttention(nn.MultiheadAttention):
    """Torch's layer: its arguments, parameters and masks, in which True means *ignore*.

    score is "scaled_dot", "dot" or "additive"; the last adds `score_weight`, a vector a head.
    Unlike torch's, a query with no allowed key gives zero weights and not NaN, weights are
    returned before dropout, and is_causal needs no attn_mask.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        score: str = "scaled_dot",
    ) -> None:
        arguments.check_sizes(embed_dim=embed_dim, num_heads=num_heads)
        arguments.check_probability("dropout", dropout)
        arguments.check_option("score", score, SCORES)
        if embed_dim % num_heads:
            raise ValueError(f"num_heads must divide embed_dim, {embed_dim}, got {num_heads}")
        options = dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first, device, dtype
        super().__init__(embed_dim, num_heads, *options)
        self.score = score
        if score == "additive":
            self.score_weight = nn.Parameter(
                self.out_proj.weight.new_empty(num_heads, self.head_dim)
            )
            self._reset_parameters()
        if score != "scaled_dot":
            # Where this is true, torch's Transformer layers skip `forward` in inference and
            # compute scaled dot products themselves.
            self._qkv_same_embed_dim = False

    def _reset_parameters(self) -> None:
        declared = self._qkv_same_embed_dim
        self._qkv_same_embed_dim = self.in_proj_weight is not None
        super()._reset_parameters()
        self._qkv_same_embed_dim = declared
        if hasattr(self, "score_weight"):
            nn.init.uniform_(self.score_weight, -(self.head_dim**-0.5), self.head_dim**-0.5)

    def extra_repr(self) -> str:
        return f"score={self.score!r}"

    def prepare(
        self, key: Tensor, value: Tensor | None = None, key_padding_mask: Tensor | None = None
    ) -> Memory:
        """Project a batch of keys and values once, for `layer(query, memory)`."""

        def make(key: Tensor, value: Tensor | None, key_padding_mask: Tensor | None) -> Memory:
            recompute_weights(self)
            arguments.check_tensor("key", key, "(B, m, kdim), or (m, B, kdim)", 3, None)
            rows, contents = self._check_keys(key, value)
            padding = self._read_padding(key_padding_mask, rows)
            if padding is not None and padding.dtype != torch.bool:
                raise TypeError(f"key_padding_mask must be boolean in prepare, got {padding.dtype}")
            return self._memorise(rows, contents, padding, True)

        given = {"key": key, "value": value, "key_padding_mask": key_padding_mask}
        return kept_fresh(make, given, self)

    def forward(
        self,
        query: Tensor,
        key: Tensor | Memory,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """As torch's. With a memory for key, query may also be one step, (B, embed_dim)."""
        if isinstance(query, Tensor) and query.is_nested and query is key and query is value:
            return self._self_attend_nested(query), None
        check_input("query", query, "embed_dim", self.embed_dim, 2, self)
        # A query of two dimensions lacks time beside a memory, and otherwise the batch.
        absent = None if query.dim() > 2 else int(isinstance(key, Memory))
        query = query.unsqueeze(1) if absent == 1 else self._batch_first("query", query)
        padding = None
        if isinstance(key, Memory):
            if value is not None or key_padding_mask is not None:
                raise ValueError("value and key_padding_mask must be None with a Memory")
            if isinstance(key, dot.DotMemory) == (self.score == "additive"):
                raise TypeError("key must be a memory from this layer's prepare, got another's")
            memory = key
        else:
            key, value = self._check_keys(key, value)
            if key_padding_mask is not None and absent == 0:
                key_padding_mask = key_padding_mask[None]
            padding = self._read_padding(key_padding_mask, key)
            if padding is not None and padding.dtype != torch.bool:
                memory = self._memorise(key, value, None, False)
            else:
                memory, padding = self._memorise(key, value, padding, False), None
        if query.shape[0] != memory._keys_for(self).batch[0]:
            raise ValueError(
                f"query must have the keys' batch size, {memory._keys.batch[0]}, got {len(query)}"
            )

        heads = self._project(query, 0)
        context, weights = self._attend(heads, memory, padding, attn_mask, is_causal, need_weights)
        # Laid out before the projection, so that the output is contiguous and can be viewed.
        time_first = absent is None and not self.batch_first
        rows = context.permute(2, 0, 1, 3) if time_first else context.transpose(1, 2)
        output = self.out_proj(rows.flatten(2).contiguous())
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if absent is None:
            return output, weights
        return output.squeeze(absent), None if weights is None else weights.squeeze(-2 * absent)

    def _attend(
        self,
        query: Tensor,
        memory: Memory,
        added: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
        need_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """query is (B, heads, n, d). added is a key_padding_mask of floats, (B, m)."""
        key, value, _, padding, *_ = memory._current_plan().keys
        assert value is not None
        dropout_p = self.dropout if self.training else 0.0
        by_sdpa = isinstance(memory, dot.DotMemory) and not need_weights
        if is_causal and by_sdpa and padding is None and added is None and not self._extra_keys():
            context = functional.scaled_dot_product_attention(
                query, key, value, None, dropout_p, True, scale=self._scale()
            )
            return context, None

        count = key.shape[2] - self._extra_keys()
        if is_causal and attn_mask is None:
            attn_mask = query.new_ones(query.shape[2], count, dtype=torch.bool).triu(1)
        mask = self._read_attn_mask(attn_mask, query, count)
        added = None if added is None else self._widen(added)[:, None, None]
        if mask is not None and mask.dtype != torch.bool:
            added = mask if added is None else mask + added
            mask = None
        if added is None:
            return memory.attend(query, mask=mask, dropout_p=dropout_p, need_weights=need_weights)

        # Torch's Transformer layers turn every mask into numbers to add to the scores.
        for allowed in (mask, None if padding is None else padding[:, :, None]):
            added = added if allowed is None else torch.where(allowed, added, -torch.inf)
        added = added.to(query.dtype)
        if by_sdpa:
            context = functional.scaled_dot_product_attention(
                query, key, value, added, dropout_p, scale=self._scale()
            )
            return context, None
        scores = memory.scores(query) + added
        context, weights = dot.weigh(scores, value, added != -torch.inf, dropout_p)
        return context, weights if need_weights else None

    def _memorise(self, key: Tensor, value: Tensor, padding: Tensor | None, reused: bool) -> Memory:
        if padding is not None:
            # A NaN in the padding would reach the projections' gradients.
            key, value = reference.hide_keys(key, value, padding)
            padding = self._widen(padding)[:, None]
        key, value = self._project(key, 1, self.bias_k), self._project(value, 2, self.bias_v)
        if self.add_zero_attn:
            key, value = (functional.pad(x, (0, 0, 0, 1)) for x in (key, value))
        if self.score == "additive":
            weight = snapshot(self.score_weight) if reused else self.score_weight
            checked = checked_keys(key, value, weight, "tanh")
            return Memory(arguments.add_padding(checked, padding), reused=reused)
        return dot.DotMemory(dot.dot_keys(key, value, padding), self._scale())

    def _project(self, rows: Tensor, which: int, appended: Tensor | None = None) -> Tensor:
        """(B, r, width) -> (B, heads, r, d), as query (0), key (1) or value (2)."""
        if self.in_proj_weight is None:
            weight = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)[which]
        else:
            weight = self.in_proj_weight.chunk(3)[which]
        bias = None if self.in_proj_bias is None else self.in_proj_bias.chunk(3)[which]
        rows = functional.linear(rows, weight, bias)
        if appended is not None:
            rows = torch.cat([rows, appended.to(rows.dtype).expand(rows.shape[0], -1, -1)], 1)
        return rows.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _scale(self) -> float:
        return float(self.head_dim**-0.5) if self.score == "scaled_dot" else 1.0

    def _extra_keys(self) -> int:
        return (self.bias_k is not None) + self.add_zero_attn

    def _widen(self, mask: Tensor) -> Tensor:
        """Allow the keys that add_bias_kv and add_zero_attn append."""
        extra = self._extra_keys()
        return functional.pad(mask, (0, extra), value=mask.dtype == torch.bool) if extra else mask

    def _batch_first(self, name: str, rows: Tensor) -> Tensor:
        if rows.dim() > 3:
            raise ValueError(f"{name} must have 2 or 3 dimensions, got {arguments.shape_of(rows)}")
        if rows.dim() == 2:
            return rows[None]
        return rows if self.batch_first else rows.transpose(0, 1)

    def _check_keys(self, key: Tensor, value: Tensor | None) -> tuple[Tensor, Tensor]:
        value = key if value is None else value
        check_input("key", key, "kdim", self.kdim, 2, self)
        check_input("value", value, "vdim", self.vdim, 2, self)
        if not same_shape(value.shape[:-1], key.shape[:-1]):
            raise ValueError(
                f"value must be shaped like key, {arguments.shape_of(key)}, but for its width, "
                f"got {arguments.shape_of(value)}"
            )
        return self._batch_first("key", key), self._batch_first("value", value)

    def _read_padding(self, mask: Tensor | None, key: Tensor) -> Tensor | None:
        if mask is None:
            return None
        return _read_mask("key_padding_mask", mask, [tuple(key.shape)[:2]], key)

    def _read_attn_mask(self, mask: Tensor | None, query: Tensor, count: int) -> Tensor | None:
        if mask is None:
            return None
        batch, heads, queries, _ = query.shape
        shapes = [(queries, count), (batch * heads, queries, count)]
        mask = self._widen(_read_mask("attn_mask", mask, shapes, query))
        return mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (batch, heads))

    def _self_attend_nested(self, nested: Tensor) -> Tensor:
        """`nn.TransformerEncoder` passes these in inference if it was built with torch's layer."""
        lengths = [len(rows) for rows in nested.unbind()]
        padded = nested.to_padded_tensor(0.0)
        real = arguments.lengths_to_padding(
            lengths, (len(lengths),), padded.shape[1], padded.device
        )
        output, _ = self.forward(padded, padded, padded, ~real, need_weights=False)
        rows = [sentence[:length] for sentence, length in zip(output, lengths, strict=True)]
        return torch.nested.as_nested_tensor(rows, layout=nested.layout)


def _read_mask(name: str, mask: Tensor, shapes: list[tuple[int, ...]], like: Tensor) -> Tensor:
    """A boolean mask comes back with True for *attend*; one of floats as it is."""
    arguments.check_tensor(name, mask, "as torch's MultiheadAttention takes it", 0, like)
    if not any([same_shape(mask.shape, shape) for shape in shapes]):  # noqa: C419 (torch.compile)
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must be shaped {expected}, got {arguments.shape_of(mask)}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be boolean or floating-point, got {mask.dtype}")
    return ~mask if mask.dtype == torch.bool else mask
