"""The fused forward of each layer that `patch` knows.

Each class is mixed in ahead of the host's, so `super().forward` is the host's own.
"""

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from attnfast import backends
from attnfast.core.freshness import Watch
from attnfast.core.parts import is_plain
from attnfast.core.routing import DIRECT, route_of
from attnfast.core.torch_internals import edit_count
from attnfast.layers.location import attend_with_location
from attnfast.memory import Memory, checked_keys, with_padding


class _Recent(NamedTuple):
    """The memory of a layer's last call, and what it was made from."""

    memory: Memory
    tensors: tuple[Tensor, ...]
    watch: Watch
    mask: weakref.ref[Tensor]
    state: tuple[Any, ...]


# Kept outside the layers, so that their attributes, copies and files stay as they were.
_recent: weakref.WeakKeyDictionary[object, _Recent] = weakref.WeakKeyDictionary()


def _forget(layer: object) -> None:
    if layer is not None:
        _recent.pop(layer, None)


class FusedForward:
    """What the fused layers share. The prefix keeps their names apart from a host's."""

    # The host's methods whose work the fused forward does, and its Linear(H, 1).
    _fused_methods: tuple[str, ...] = ("forward",)
    _fused_score_layer: str
    forward: Callable[..., Any]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _fused_obstacle(self) -> str | None:
        """Why the fused forward would differ from the host's. It must work before `patch` too."""
        raise NotImplementedError

    def _can_fuse(self, values: Tensor) -> bool:
        choice = backends.choose(values.device, values.dtype, backends.forced.name)
        return choice is not None and self._fused_obstacle() is None

    def _fused_memory(
        self,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        attended: Callable[[Tensor], Tensor],
        cache: bool,
        scaling: float = 1.0,
    ) -> Memory:
        """The memory of the last call if that had the same inputs, as in a decoding loop.

        attended turns the host's mask into a padding mask. cache says whether the kernels should
        precompute what they can from the keys.
        """
        weight = getattr(self, self._fused_score_layer).weight
        tensors = keys, values, weight

        def build(cache: bool) -> Memory:
            vector = weight.squeeze(0)
            if scaling != 1:
                # Unlike a product this saves no tensor, so any number of backwards may pass.
                vector = torch.add(torch.zeros_like(vector), vector, alpha=scaling)
            checked = with_padding(checked_keys(keys, values, vector, "tanh"), attended(mask))
            return Memory(checked, cache=cache)

        # An edit to an inference tensor leaves no trace, so nothing made from one may be kept.
        inputs = (*tensors, mask)
        if route_of(*inputs) is not DIRECT or any(x.is_inference() for x in inputs):
            return build(False)
        device = keys.device.type
        state = (
            (edit_count(mask), mask.data_ptr(), [x.requires_grad for x in tensors]),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            backends.forced.name,
            scaling,
        )
        last = _recent.get(self)
        if (
            last is None
            or last.mask() is not mask
            or last.state != state
            or any(old is not new for old, new in zip(last.tensors, tensors, strict=True))
            or last.watch.change()
        ):
            # The host drops its mask when it is done with a batch, and the memory goes with it.
            owner = weakref.ref(self)
            weak_mask = weakref.ref(mask, lambda _: _forget(owner()))
            watch = Watch.over({"keys": keys, "values": values, "weight": weight})
            last = _recent[self] = _Recent(build(cache), tensors, watch, weak_mask, state)
        return last.memory


def _score_obstacle(name: str, layer: nn.Module) -> str | None:
    if not is_plain(layer, nn.Linear) or layer.bias is not None or layer.out_features != 1:
        return f"its {name} is not a plain Linear(H, 1) without a bias or hooks"
    return None


class Tacotron2(FusedForward):
    _fused_methods = ("forward", "_get_alignment_energies")
    _fused_score_layer = "v"

    def _fused_obstacle(self) -> str | None:
        if self.score_mask_value != -math.inf:
            return "its score_mask_value is not -inf"
        return _score_obstacle("v", self.v)

    def forward(
        self,
        attention_hidden_state: Tensor,
        memory: Tensor,
        processed_memory: Tensor,
        attention_weights_cat: Tensor,
        mask: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        if not self._can_fuse(memory):
            return super().forward(
                attention_hidden_state, memory, processed_memory, attention_weights_cat, mask
            )
        prepared = self._fused_memory(processed_memory, memory, mask, torch.logical_not, False)
        query, location = self.query_layer(attention_hidden_state), self.location_layer
        if not _is_tacotrons_location(location):
            bias = location(attention_weights_cat)
            return prepared.attend(query, key_bias=bias, need_weights=True)
        parts = location.location_conv, location.location_dense
        return attend_with_location(prepared, query, attention_weights_cat, *parts)


def _is_tacotrons_location(layer: nn.Module) -> bool:
    kind = type(layer)
    name = f"{kind.__module__}.{kind.__qualname__}"
    return name == "torchaudio.models.tacotron2._LocationLayer" and is_plain(layer, kind)


class SpeechBrainContent(FusedForward):
    _fused_score_layer = "mlp_attn"
    _fused_caches_keys = True
    precomputed_enc_h: Tensor | None

    def _fused_obstacle(self) -> str | None:
        if not is_plain(self.softmax, nn.Softmax) or self.softmax.dim != -1:
            return "its softmax is not a plain Softmax(dim=-1) without hooks"
        if not isinstance(self.scaling, (int, float)):
            return "its scaling is not a number"
        return _score_obstacle("mlp_attn", self.mlp_attn)

    def _fused_start(self, enc_states: Tensor, enc_len: Tensor) -> None:
        """Set what the host's first step sets, so either forward can go on from the other."""
        self.precomputed_enc_h = self.mlp_enc(enc_states)
        frames = torch.arange(enc_states.shape[1], device=enc_len.device)
        self.mask = (frames < enc_len[:, None]).to(enc_states.device, enc_len.dtype)

    def _fused_attend(self, memory: Memory, query: Tensor) -> tuple[Tensor, Any]:
        return memory.attend(query, need_weights=True)

    def forward(
        self, enc_states: Tensor, enc_len: Tensor, dec_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not self._can_fuse(enc_states):
            return super().forward(enc_states, enc_len, dec_states)
        if self.precomputed_enc_h is None:
            self._fused_start(enc_states, enc_len)
        keys = self.precomputed_enc_h
        assert keys is not None
        memory = self._fused_memory(
            keys, enc_states, self.mask, Tensor.bool, self._fused_caches_keys, self.scaling
        )
        context, weights = self._fused_attend(memory, self.mlp_dec(dec_states))
        return self.mlp_out(context), weights


class SpeechBrainLocation(SpeechBrainContent):
    _fused_caches_keys = False  # every step changes them

    def _fused_start(self, enc_states: Tensor, enc_len: Tensor) -> None:
        super()._fused_start(enc_states, enc_len)
        self.prev_attn = self.mask / enc_len.to(self.mask.device, torch.float32)[:, None]

    def _fused_attend(self, memory: Memory, query: Tensor) -> tuple[Tensor, Tensor]:
        history = self.prev_attn[:, None]
        context, weights = attend_with_location(memory, query, history, self.conv_loc, self.mlp_loc)
        self.prev_attn = weights.detach()
        return context, weights


class JoeyNMT(FusedForward):
    _fused_score_layer = "energy_layer"

    def _fused_obstacle(self) -> str | None:
        return _score_obstacle("energy_layer", self.energy_layer)

    def forward(self, query: Tensor, mask: Tensor, values: Tensor) -> tuple[Tensor, Tensor | None]:
        keys = self.proj_keys
        if keys is None or mask is None or not self._can_fuse(values):
            return super().forward(query, mask, values)
        self._check_input_shapes_forward(query=query, mask=mask, values=values)
        self.compute_proj_query(query)
        # Its searches project the keys anew at every step, so only training reads them twice.
        memory = self._fused_memory(
            keys, values, mask, lambda x: x[:, 0] > 0, torch.is_grad_enabled()
        )
        return memory.attend(self.proj_query, need_weights=True)


HOSTS: dict[str, type[FusedForward]] = {
    "torchaudio.models.tacotron2._Attention": Tacotron2,
    "speechbrain.nnet.attention.ContentBasedAttention": SpeechBrainContent,
    "speechbrain.nnet.attention.LocationAwareAttention": SpeechBrainLocation,
    "joeynmt.attention.BahdanauAttention": JoeyNMT,
}
