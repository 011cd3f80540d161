"""Attention as an output (Vinyals, Fortunato and Jaitly, 2015; Bello et al., 2016)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from attnfast.core import arguments, masking
from attnfast.core.arguments import Lengths
from attnfast.core.modules import recompute_weights
from attnfast.core.routing import DIRECT, route_of
from attnfast.core.scripting import not_scriptable
from attnfast.core.torch_internals import submodules
from attnfast.layers.additive import AdditiveAttention
from attnfast.memory import Memory


class PointerMemory:
    """What `PointerAttention.prepare` returns."""

    def __init__(self, pointer: Memory, glimpse: Memory | None) -> None:
        self._pointer, self._glimpse = pointer, glimpse

    def select(self, index: Tensor | Sequence[int]) -> "PointerMemory":
        """As `Memory.select`."""
        glimpse = None if self._glimpse is None else self._glimpse.select(index)
        return PointerMemory(self._pointer.select(index), glimpse)

    def __getitem__(self, rows: slice) -> "PointerMemory":
        """As a slice of a `Memory`."""
        glimpse = None if self._glimpse is None else self._glimpse[rows]
        return PointerMemory(self._pointer[rows], glimpse)

    __iter__ = None


@not_scriptable
class PointerAttention(nn.Module):
    """Log-probabilities over the input positions, from additive scores.

    Args:
        clip: if given, the scores become clip * tanh(scores).
        glimpses: how many times the query is first replaced by a context of the keys, from an
            attention with parameters of its own. It needs query_dim == key_dim.
    """

    def __init__(
        self,
        query_dim: int,
        key_dim: int,
        attention_dim: int,
        *,
        clip: float | None = None,
        glimpses: int = 0,
        bias: bool = True,
        batch_first: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if clip is not None and not (isinstance(clip, (int, float)) and 0 < clip < torch.inf):
            raise ValueError(f"clip must be a positive number or None, got {clip!r}")
        if not isinstance(glimpses, int) or glimpses < 0:
            raise ValueError(f"glimpses must be an integer from 0 up, got {glimpses!r}")
        if glimpses and query_dim != key_dim:
            raise ValueError(
                f"key_dim must equal query_dim, {query_dim}, to glimpse, got {key_dim}"
            )
        self.clip, self.glimpses = clip, glimpses

        def attention() -> AdditiveAttention:
            sizes = query_dim, key_dim, attention_dim
            return AdditiveAttention(
                *sizes, bias=bias, batch_first=batch_first, device=device, dtype=dtype
            )

        self.pointer = attention()
        self.glimpse = attention() if glimpses else None

    def extra_repr(self) -> str:
        return f"clip={self.clip}, glimpses={self.glimpses}"

    def prepare(
        self, keys: Tensor, *, mask: Tensor | None = None, key_lengths: Lengths | None = None
    ) -> PointerMemory:
        """Project keys (B, m, key_dim) once, for `layer(query, memory)`. mask is (B, m)."""
        given = self, keys, None, mask, key_lengths
        glimpse = None if self.glimpse is None else self.glimpse._prepare(*given)
        return PointerMemory(self.pointer._prepare(*given), glimpse)

    def forward(
        self,
        query: Tensor,
        keys: Tensor | PointerMemory,
        *,
        mask: Tensor | None = None,
        key_lengths: Lengths | None = None,
    ) -> Tensor:
        """(B, m) for a query (B, query_dim), or (B, n, m). A masked position gets -inf."""
        pointer = submodules(self)["pointer"]
        pointed: Tensor | Memory
        glimpsed: Tensor | Memory | None
        if isinstance(keys, PointerMemory):
            pointed, glimpsed = keys._pointer, keys._glimpse
            for memory in (keys._pointer, keys._glimpse):
                if memory is not None and memory._fingerprint is not None:
                    memory._plan_for(self)  # it stands for this whole layer
        else:
            arguments.check_tensor("keys", keys, "(B, m, key_dim), or come from prepare", 2, None)
            pointed = glimpsed = keys
            recompute_weights(pointer)
        for _ in range(self.glimpses):
            query, _ = submodules(self)["glimpse"](
                query, glimpsed, mask=mask, key_lengths=key_lengths, need_weights=False
            )
        query, checked, plan, _ = pointer._read(query, pointed, None, mask, key_lengths)
        given = {} if mask is None else {"mask": mask}
        _, scores = pointer._attend(query, checked, plan, given, False, True)
        if self.clip is not None:
            scores = self.clip * torch.tanh(scores)
        is_step = arguments.is_step(query, checked.key)
        if mask is not None:
            arguments.check_mask(mask, tuple(scores.shape), scores, "the weights", not is_step)
        allowed = masking.joined(mask, checked.padding, is_step)
        if allowed is None:
            return scores.log_softmax(-1)
        # A row of nothing but -inf would turn into NaN.
        hidden, least = ~allowed, torch.finfo(scores.dtype).min
        if scores.requires_grad or route_of(scores) is not DIRECT:
            return scores.masked_fill(hidden, least).log_softmax(-1).masked_fill(hidden, -torch.inf)
        return scores.masked_fill_(hidden, least).log_softmax(-1).masked_fill_(hidden, -torch.inf)
