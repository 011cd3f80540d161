"""Attention that sees where it has looked (Chorowski et al., 2015; Shen et al., 2018)."""

from typing import Any

import torch
from torch import Tensor, nn

from attnfast.core import arguments, torch_internals
from attnfast.core.arguments import Keys, Lengths
from attnfast.core.batch_dimensions import same_shape
from attnfast.core.modules import any_parameter, is_plain, weights_of
from attnfast.core.operands import Tensors
from attnfast.core.torch_internals import submodules
from attnfast.layers.additive import AdditiveAttention
from attnfast.layers.base import weights_shape, with_time_first
from attnfast.memory import Memory

HISTORIES = {
    "both": ("previous", "cumulative"),
    "previous": ("previous",),
    "cumulative": ("cumulative",),
}


class LocationSensitiveAttention(AdditiveAttention):
    """`AdditiveAttention` whose keys gain location_proj(location_conv(earlier weights)).

    Args:
        filters, kernel_size: the channels and the (odd) width of the convolution.
        history: what it reads: the "previous" weights, their "cumulative" sum, or "both" as in
            Tacotron 2. Coverage is history="cumulative" with one filter of size 1.
    """

    _caches_keys = False  # every step changes them

    def __init__(
        self,
        query_dim: int,
        key_dim: int,
        attention_dim: int,
        *,
        filters: int = 32,
        kernel_size: int = 31,
        history: str = "both",
        bias: bool = True,
        dropout: float = 0.0,
        batch_first: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            query_dim,
            key_dim,
            attention_dim,
            bias=bias,
            dropout=dropout,
            batch_first=batch_first,
            device=device,
            dtype=dtype,
        )
        arguments.check_sizes(filters=filters, kernel_size=kernel_size)
        arguments.check_option("history", history, tuple(HISTORIES))
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, so that it has a centre, got {kernel_size}")
        self.history = history
        channels, half = len(HISTORIES[history]), kernel_size // 2
        self.location_conv = nn.Conv1d(
            channels, filters, kernel_size, padding=half, bias=False, device=device, dtype=dtype
        )
        self.location_proj = nn.Linear(filters, attention_dim, False, device, dtype)

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        keys: Tensor | Memory,
        values: Tensor | None = None,
        *,
        state: Tensor | None = None,
        mask: Tensor | None = None,
        key_lengths: Lengths | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step, for query (B, query_dim) or for beams (B, n, query_dim).

        Returns the context, the weights and the state to pass to the next step. The state is
        (B, C, m) or (B, n, C, m), with a channel C for each kind of history; None starts afresh.
        """
        query, checked, plan, time_first = self._read(query, keys, values, mask, key_lengths)
        kinds = HISTORIES[self.history]
        *rows, count = weights_shape(query, checked.key)
        shape = (*rows, len(kinds), count)
        parameter = any_parameter(self)
        dtype = query.dtype if parameter is None else parameter.dtype
        if state is None:
            state = query.new_zeros(shape, dtype=dtype)
        arguments.check_tensor("state", state, "(B, C, m)", 2, query)
        if not same_shape(state.shape, shape):
            raise ValueError(f"state must be shaped {shape}, got {arguments.shape_of(state)}")

        conv, projection = submodules(self)["location_conv"], submodules(self)["location_proj"]
        given = location_terms(state if state.dtype is dtype else state.to(dtype), conv, projection)
        if mask is not None:
            given["mask"] = mask
        context, weights = self._attend(query, checked, plan, given, True, True)
        channels = [
            weights if kind == "previous" else state[..., -1, :] + weights for kind in kinds
        ]
        return (
            with_time_first(context) if time_first else context,
            weights,
            torch.stack(channels, -2),
        )

    def _only_projects(self) -> bool:
        return self._offset() is None

    def _with_query(self, given: Tensors, projected: Tensor, keys: Keys) -> None:
        offset = self._offset()
        given["query"] = projected if offset is None else projected + offset.to(projected.dtype)

    def _offset(self) -> Tensor | None:
        """The bias that `location_terms` leaves out. It is the same for all keys."""
        projection = submodules(self)["location_proj"]
        (bias,) = weights_of(projection, "bias") if isinstance(projection, nn.Linear) else (None,)
        return bias if bias is not None and is_plain(projection, nn.Linear) else None


def location_terms(history: Tensor, conv: nn.Module, projection: nn.Module) -> Tensors:
    """The key terms for projection(conv(history)), but a Linear's bias. history is (..., C, m).

    The kernels take over a module's work only where calling it would do nothing more.
    """
    terms = {}
    *rows, channels, keys = history.shape
    if is_linear := is_plain(projection, nn.Linear):
        (terms["key_projection"],) = weights_of(projection, "weight")
    if is_linear and _is_centred(conv, channels):
        return terms | {"history": history, "filters": weights_of(conv, "weight")[0]}
    if keys == 0:  # a convolution refuses an empty row
        return {}
    term = conv(history.reshape(-1, channels, keys)).transpose(1, 2)
    term = term if is_linear else projection(term)
    return terms | {
        "key_features" if is_linear else "key_bias": term.reshape(*rows, *term.shape[1:])
    }


def _is_centred(conv: Any, channels: int) -> bool:
    """Whether it is the plain convolution that keeps each key in its place."""
    return (
        is_plain(conv, nn.Conv1d)
        and not torch_internals.overrides_convolution(conv)
        and conv.bias is None
        and conv.padding_mode == "zeros"
        and (conv.in_channels, conv.groups, conv.stride, conv.dilation) == (channels, 1, (1,), (1,))
        and conv.kernel_size[0] % 2 == 1
        and conv.padding in ("same", (conv.kernel_size[0] // 2,))
    )
