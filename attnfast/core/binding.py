"""The side of attention that stays the same from one decoding step to the next."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfast import backends
from attnfast.backends import Choice
from attnfast.backends.base import laid_out
from attnfast.core import operators
from attnfast.core.arguments import Keys
from attnfast.core.batch_dimensions import flatten
from attnfast.core.deferred.keys import ALL_ROWS, DeferredKeys
from attnfast.core.operands import Operands, Setting
from attnfast.core.routing import DIRECT, REFERENCE, Route


class Binding(NamedTuple):
    """The keys as kernels take them, and the backends that were chosen for them."""

    forced: str | None  # the backend that was forced at the time
    choice: Choice
    operands: Operands
    rows: slice  # of the whole memory; no default, since torch 2.11 cannot compile a slice as one
    # Only for a memory: where its steps save their gradients, and what collects those.
    deferred: DeferredKeys | None = None
    key_token: Tensor | None = None
    value_token: Tensor | None = None


def bind(keys: Keys, route: Route) -> Binding | None:
    """None if the reference must serve."""
    key, value, score_vector, padding, batch, _, _ = keys
    forced = backends.forced.name
    if route is REFERENCE:
        if forced is not None and forced != "reference":
            raise RuntimeError(
                f"backend {forced!r} cannot serve this call: torch.func, forward-mode "
                "differentiation, tracing, export and tensor subclasses run on the reference"
            )
        return None
    choice = backends.choose(key.device, key.dtype, forced)
    count, width = key.shape[-2], key.shape[-1]
    if choice is None or 0 in (*batch, count, width):
        return None
    if score_vector.dtype != torch.float32:
        score_vector = score_vector.float()
    score_vector = laid_out("score_vector", score_vector)
    operands = {
        "key": flatten(laid_out("key", key), batch, count, width),
        "score_vector": flatten(score_vector, batch, width)
        if score_vector.dim() > 1
        else score_vector,
    }
    if value is key:
        operands["value"] = operands["key"]
    elif value is not None:
        operands["value"] = flatten(laid_out("value", value), batch, count, value.shape[-1])
    if padding is not None:
        operands["live"] = laid_out("live", flatten(padding, batch, count))
    return Binding(forced, choice, operands, ALL_ROWS)


def for_many_steps(binding: Binding, keys: Keys, route: Route, cache: bool) -> Binding:
    """Add the key cache, and the tokens through which gradients are deferred."""
    forced, choice, operands, rows = binding[:4]
    few, many = (Setting(keys.activation, keys.negative_slope, name) for name in choice)
    key, backend = operands["key"], backends.load(few.backend)
    if cache and backend.cache_width(key.shape[2], keys.activation):
        if route is DIRECT:
            operands["key_cache"] = backend.cache_keys(key, few)
        else:
            operands["key_cache"] = operators.cache_keys(key.detach(), *few)
    if not torch.is_grad_enabled():
        return binding
    deferred = DeferredKeys()
    key_token = deferred.key_token(key, operands["score_vector"], many)
    value_token = deferred.value_token(operands.get("value"))
    return Binding(forced, choice, operands, rows, deferred, key_token, value_token)


def some_rows(binding: Binding, start: int, stop: int) -> Binding:
    """Views of these rows of the flat batch, whose gradients go to the same tokens."""
    operands = {name: x if x.dim() == 1 else x[start:stop] for name, x in binding.operands.items()}
    deferred = binding.deferred
    if not torch.is_grad_enabled():
        detached = {name: x.detach() for name, x in operands.items()}
        return Binding(binding.forced, binding.choice, detached, ALL_ROWS)
    if deferred is not None and deferred.whole is None:
        deferred.whole = {
            name: x.detach() for name, x in binding.operands.items() if name != "value"
        }
    first = binding.rows.start or 0
    return binding._replace(operands=operands, rows=slice(first + start, first + stop))
