"""`torch.nn.MultiheadAttention` with a choice of score."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnfast.core import arguments, layout, masking, products
from attnfast.core.arguments import UNCHECKED, Keys
from attnfast.core.batch_dimensions import same_shape
from attnfast.core.copies import Copies, keys_to_keep, snapshot
from attnfast.core.modules import recompute_weights, weights_of
from attnfast.core.once import attend_once
from attnfast.core.operands import DOT, Tensors
from attnfast.core.plan import Plan
from attnfast.core.routing import may_be_differentiated
from attnfast.core.scripting import not_scriptable
from attnfast.core.torch_internals import own_parameters, submodules
from attnfast.layers.base import check_input, has_dot_kernel
from attnfast.memory import Memory, kept_fresh

SCORES = ("scaled_dot", "dot", "additive")
_PROJECTIONS = {"in_proj_weight", "in_proj_bias", "q_proj_weight"}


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

        def make(copies: Copies) -> Plan:
            recompute_weights(self)
            arguments.check_tensor("key", key, "(B, m, kdim), or (m, B, kdim)", 3, None)
            rows, contents = self._check_keys(key, value)
            padding = self._read_padding(key_padding_mask, rows)
            if padding is not None and padding.dtype != torch.bool:
                raise TypeError(f"key_padding_mask must be boolean in prepare, got {padding.dtype}")
            padding = None if padding is None else copies.of("key_padding_mask", padding)
            in_torch = self.score != "additive" and not has_dot_kernel(rows)
            # Without gradients a memory keeps only the projections, which are copies already.
            if may_be_differentiated() or (in_torch and padding is not None):
                used, is_key = self._in_own_order(padding), contents is rows
                rows = copies.of("key", rows, used)
                contents = rows if is_key else copies.of("value", contents, used)
            weights = self._projections()
            _, own_key, own_value = self._project(None, rows, contents, weights)
            keys = self._keys(own_key.contiguous(), own_value.contiguous(), padding)
            vector = None if keys.score_vector is None else snapshot(keys.score_vector)
            checked = keys_to_keep(*keys[:2], vector, keys.activation, keys.slope, keys.padding)
            plan = Plan(checked, is_hidden=in_torch)
            # They are no parameters once they are pruned or normalised.
            if not torch.compiler.is_compiling() and own_parameters(self).keys() >= _PROJECTIONS:
                plan.of_layer[torch.is_grad_enabled()] = weights[0]
            return plan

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
        plan, bias, batch_axis = None, None, 0 if self.batch_first else 1
        # A query of two dimensions lacks time beside a memory, and otherwise the batch.
        is_step = is_unbatched = False
        if query.dim() == 2:
            is_step, is_unbatched = isinstance(key, Memory), not isinstance(key, Memory)
        rows = query if is_step else self._batched("query", query)
        if isinstance(key, Memory):
            if value is not None or key_padding_mask is not None:
                raise ValueError("value and key_padding_mask must be None with a Memory")
            if (key._keys.activation == DOT) == (self.score == "additive"):
                raise TypeError("key must be a memory from this layer's prepare, got another's")
            plan = key._plan_for(self)
            keys, batch = plan.keys, plan.keys.batch[0]
            heads = self._split(self._project_query(rows, key))
        else:
            sources = self._check_keys(key, value, query)
            sources = (rows, rows) if key is query and sources[0] is sources[1] else sources
            if key_padding_mask is not None and is_unbatched:
                key_padding_mask = key_padding_mask[None]
            padding = self._read_padding(key_padding_mask, sources[0])
            if padding is not None and padding.dtype != torch.bool:
                bias, padding = self._widen(padding)[:, None, None], None
            heads, key, value = self._project(rows, *self._without_nan(*sources, padding))
            keys, batch = self._keys(key, value, padding), key.shape[0]
        if heads.shape[0] != batch:
            raise ValueError(f"query must have the keys' batch size, {batch}, got {len(heads)}")

        context, weights = self._attend(heads, keys, plan, bias, attn_mask, is_causal, need_weights)
        if not is_step:
            # Laid out before the projection, so that the output is contiguous and can be viewed.
            context = context.permute(2, 0, 1, 3) if batch_axis else context.transpose(1, 2)
        output = products.project(submodules(self)["out_proj"], context.reshape(*rows.shape))
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if is_unbatched:
            return output.squeeze(batch_axis), None if weights is None else weights.squeeze(0)
        return output, weights.squeeze(-2) if is_step and weights is not None else weights

    def _attend(
        self,
        query: Tensor,
        keys: Keys,
        plan: Plan | None,
        bias: Tensor | None,
        attn_mask: Tensor | None,
        is_causal: bool,
        need_weights: bool,
    ) -> Any:
        """query is (B, heads, n, d). bias is a key_padding_mask of floats, (B, 1, 1, m)."""
        dropout_p = self.dropout if self.training else 0.0
        given: Tensors = {"query": query}
        if is_causal or attn_mask is not None:
            count = keys.key.shape[2] - self._extra_keys()
            is_plain = keys.padding is None and bias is None and count == keys.key.shape[2]
            if is_causal and is_plain and keys.activation == DOT and not need_weights:
                assert keys.value is not None
                heads = query, keys.key, keys.value, None, dropout_p, True
                return functional.scaled_dot_product_attention(*heads, scale=keys.slope), None
            if attn_mask is None:
                attn_mask = query.new_ones(query.shape[2], count, dtype=torch.bool).triu(1)
            mask = self._read_attn_mask(attn_mask, query, count)
            if mask.dtype == torch.bool:
                given["mask"] = mask
            else:  # torch's Transformer layers turn every mask into numbers to add to the scores
                bias = mask if bias is None else mask + bias
        if bias is not None:
            given["score_bias"] = bias.to(query.dtype)
        if plan is not None:
            return plan.run(given, True, dropout_p, need_weights)
        operands = layout.operands_of(keys) | given
        return attend_once(operands, keys.activation, keys.slope, dropout_p, need_weights)

    def _without_nan(
        self, key: Tensor, value: Tensor, padding: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A NaN in the padding would reach the projections' gradients."""
        if padding is None or not may_be_differentiated():
            return key, value
        used = self._in_own_order(padding)
        hidden = [
            x if masking.is_known_finite(x) else masking.hide_unused(x, used)
            for x in ([key] if value is key else [key, value])
        ]
        return hidden[0], hidden[-1]

    def _in_own_order(self, padding: Any) -> Any:
        return padding if padding is None or self.batch_first else padding.T

    def _keys(self, key: Tensor, value: Tensor, padding: Tensor | None) -> Keys:
        """From the projected heads. The keys that the layer appends come last."""
        if self.bias_k is not None and self.bias_v is not None:
            key, value = (
                torch.cat([x, self._split(own).to(x.dtype).expand(x.shape[0], -1, -1, -1)], 2)
                for x, own in ((key, self.bias_k), (value, self.bias_v))
            )
        if self.add_zero_attn:
            key, value = (functional.pad(x, (0, 0, 0, 1)) for x in (key, value))
        live = None if padding is None else self._widen(padding).unsqueeze(1)
        if self.score == "additive":
            return Keys(
                key, value, weights_of(self, "score_weight")[0], live, UNCHECKED, "tanh", 0.0
            )
        return Keys(key, value, None, live, UNCHECKED, DOT, self._scale())

    def _projections(self) -> list[tuple[Tensor, Tensor | None]]:
        """The weight and the bias for the query, the key and the value."""
        packed, bias = weights_of(self, "in_proj_weight", "in_proj_bias")
        if packed is None:
            weights = weights_of(self, "q_proj_weight", "k_proj_weight", "v_proj_weight")
        else:
            weights = packed.chunk(3)
        return list(zip(weights, [None] * 3 if bias is None else bias.chunk(3), strict=True))

    def _project_query(self, rows: Tensor, memory: Memory) -> Tensor:
        # Views of the parameters, which the memory watches. Each new one has a whole gradient.
        kept = None
        if not torch.compiler.is_compiling() and memory._layer is self:
            kept = memory._plan.of_layer.get(torch.is_grad_enabled())
        return products.small_linear(rows, *(kept or self._projections()[0]))

    def _project(
        self, query: Tensor | None, key: Tensor, value: Tensor, weights: Sequence[Any] = ()
    ) -> Sequence[Any]:
        """Each as (B, heads, r, d). Self-attention takes one product for all three."""
        if query is key and key is value:
            packed, bias = weights_of(self, "in_proj_weight", "in_proj_bias")
            if packed is not None:
                heads = self._split(products.small_linear(key, packed, bias), 3)
                return heads.chunk(3, 1)
        pairs = zip((query, key, value), weights or self._projections(), strict=True)
        return [
            None if rows is None else self._split(products.small_linear(rows, *own))
            for rows, own in pairs
        ]

    def _split(self, rows: Tensor, parts: int = 1) -> Tensor:
        """A step (B, E), or a sequence in the layer's order -> (B, parts * heads, r, d)."""
        heads, width = parts * self.num_heads, self.head_dim
        if rows.dim() == 2:
            return rows.view(rows.shape[0], heads, 1, width)
        rows = rows.view(rows.shape[0], rows.shape[1], heads, width)
        return rows.transpose(1, 2) if self.batch_first else rows.permute(1, 2, 0, 3)

    def _scale(self) -> float:
        return float(self.head_dim**-0.5) if self.score == "scaled_dot" else 1.0

    def _extra_keys(self) -> int:
        return (self.bias_k is not None) + self.add_zero_attn

    def _widen(self, mask: Tensor) -> Tensor:
        """Allow the keys that add_bias_kv and add_zero_attn append."""
        extra = self._extra_keys()
        return functional.pad(mask, (0, extra), value=mask.dtype == torch.bool) if extra else mask

    def _batched(self, name: str, rows: Tensor) -> Tensor:
        if rows.dim() > 3:
            raise ValueError(f"{name} must have 2 or 3 dimensions, got {arguments.shape_of(rows)}")
        return rows if rows.dim() == 3 else rows.unsqueeze(int(not self.batch_first))

    def _check_keys(
        self, key: Tensor, value: Tensor | None, query: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Both with a batch. The query has been checked."""
        value = key if value is None else value
        check_input("key", key, "kdim", self.kdim, 2, self, query)
        check_input("value", value, "vdim", self.vdim, 2, self, key)
        rows = self._batched("key", key)
        if value is key:
            return rows, rows
        if not same_shape(value.shape[:-1], key.shape[:-1]):
            raise ValueError(
                f"value must be shaped like key, {arguments.shape_of(key)}, but for its width, "
                f"got {arguments.shape_of(value)}"
            )
        return rows, self._batched("value", value)

    def _read_padding(self, mask: Tensor | None, key: Tensor) -> Tensor | None:
        if mask is None:
            return None
        first, second, _ = key.shape
        shape = (first, second) if self.batch_first else (second, first)
        return _read_mask("key_padding_mask", mask, [shape], key)

    def _read_attn_mask(self, mask: Tensor, query: Tensor, count: int) -> Tensor:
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
