"""Carries a checked call to the reference, to the registered operators or straight to a kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnfast import backends, checks, deferred, ops, reference
from attnfast.backends import FEW_QUERIES, Choice
from attnfast.backends.base import Source, unit_stride
from attnfast.checks import Keys
from attnfast.layout import Fold, Shape, flatten
from attnfast.routing import Route, needs_gradient, route


class Fused(NamedTuple):
    """A memory as the kernels want it."""

    choice: Choice
    source: Source
    live: Tensor | None  # (B, m)
    ledger: deferred.Ledger
    token: Tensor
    forced: str | None  # the backend that was forced at the time
    step_shape: tuple[int, int] | None  # (B, H), if the caller's tensors have one batch dimension


class Hidden(NamedTuple):
    """A memory as the reference wants it, with its padding zeroed."""

    key: Tensor
    value: Tensor


Prepared = Fused | Hidden | None


def _choose(keys: Keys, way: Route, *sizes: int) -> Choice | None:
    name = backends.forced.name
    if way is Route.REFERENCE:
        if name is not None and name != "reference":
            raise RuntimeError(
                f"backend {name!r} cannot serve this call: torch.func, forward-mode "
                "differentiation, tracing, export and tensor subclasses run on the reference"
            )
        return None
    key = keys.key
    choice = backends.choose(key.device, key.dtype, name)
    for size in sizes:
        if size == 0:
            return None
    return None if key.numel() == 0 else choice


def _flatten_keys(keys: Keys) -> tuple[Source, Tensor | None]:
    key, value, weight, padding, batch, activation, slope = keys
    shape = key.shape
    count, width = shape[-2], shape[-1]
    flat_key = flatten(unit_stride(key), batch, count, width)
    if value is key:
        value = flat_key
    elif value is not None:
        value = flatten(unit_stride(value), batch, count, value.shape[-1])
    if weight.dtype != torch.float32:
        weight = weight.float()
    weight = flatten(unit_stride(weight), batch, width)
    live = None if padding is None else flatten(padding, batch, count)
    return Source(flat_key, value, weight, activation, slope), live


def prepare(keys: Keys, cache: bool) -> Prepared:
    """Do once what every step would repeat. None: each step is a call of its own."""
    assert keys.value is not None
    way = route(keys.key, keys.value, keys.weight, keys.padding)
    choice = _choose(keys, way, *keys.batch)
    if choice is None:
        return Hidden(*reference.hide_keys(keys.key, keys.value, keys.padding))
    if way is not Route.DIRECT:
        return None
    source, live = _flatten_keys(keys)
    if cache:
        source = source._replace(key_cache=backends.load(choice[0]).cache_keys(source))
    ledger = deferred.Ledger(choice)
    token = deferred.Collect.apply(source.key, source.value, source.weight, ledger)
    flat = len(keys.batch) == 1 and keys.key.dim() == 3
    step_shape = (keys.batch[0], keys.key.shape[2]) if flat else None
    return Fused(choice, source, live, ledger, token, backends.forced.name, step_shape)


def _serve(
    keys: Keys, prepared: Prepared, way: Route, choice: Choice, queries: int
) -> tuple[str, Source, Tensor | None, Fused | None]:
    """The backend for this many queries, its inputs, and the memory if it was made for it."""
    few, many = choice
    name = few if few == many or queries <= FEW_QUERIES else many
    if way is Route.DIRECT and isinstance(prepared, Fused) and prepared.choice == choice:
        source = prepared.source if name == few else prepared.source._replace(key_cache=None)
        return name, source, prepared.live, prepared
    return name, *_flatten_keys(keys), None


def scores(keys: Keys, query: Tensor, prepared: Prepared = None) -> Tensor:
    query, batch, single = checks.check_query(keys, query)
    queries, width = query.shape[-2:]
    way = route(query, keys.key, keys.weight)
    choice = _choose(keys, way, queries, *batch)
    if choice is None:
        query = _expand(query, batch)
        found = reference.scores(query, keys.key, keys.weight, keys.activation, keys.negative_slope)
    else:
        fold = Fold(keys.batch, batch, queries)
        query = fold.rows(query, width)
        name, source, _, memory = _serve(keys, prepared, way, choice, query.shape[1])
        key, _, weight, activation, slope, _ = source
        if way is Route.DIRECT and not needs_gradient(query, key, weight):
            found = backends.load(name).scores(query, source)
        elif memory is not None:
            call = source, memory.ledger, name
            found = deferred.ScoresStep.apply(memory.token, query, key, weight, call)
        else:
            found = ops.scores(query, key, weight, activation, slope, name)
        found = fold.restore(found)
    found = found.to(query.dtype)
    return found.squeeze(-2) if single else found


def _expand(query: Tensor, batch: Shape) -> Tensor:
    """Give the reference's results the leading dimensions that only the values have."""
    return query if query.shape[:-2] == batch else query.expand(*batch, -1, -1)


def attend(
    keys: Keys,
    query: Tensor,
    mask: Tensor | None,
    key_bias: Tensor | None,
    dropout_p: float,
    need_weights: bool,
    prepared: Prepared = None,
) -> tuple[Tensor, Tensor | None]:
    query, batch, single = checks.check_query(keys, query)
    key = keys.key
    queries, count = query.shape[-2], key.shape[-2]
    shape = (*batch, count) if single else (*batch, queries, count)
    if mask is not None:
        checks.check_mask(mask, shape, key, "the weights", not single)
        mask = mask.unsqueeze(-2) if single else mask
    if key_bias is not None:
        key_bias = checks.check_key_bias(key_bias, shape, key)
        key_bias = key_bias.unsqueeze(-3) if single else key_bias
    dropout = None
    if dropout_p != 0:
        checks.check_probability("dropout_p", dropout_p)
        # Drawn by torch in float32, so that one seed drops the same weights everywhere.
        ones = torch.ones((*batch, queries, count), dtype=torch.float32, device=key.device)
        dropout = torch.nn.functional.dropout(ones, dropout_p)

    way = route(query, key, keys.value, keys.weight, keys.padding, mask, key_bias)
    choice = _choose(keys, way, queries, *batch)
    weights: Tensor | None
    if choice is None:
        query = _expand(query, batch)
        context, weights = _attend_plainly(keys, query, mask, key_bias, dropout, prepared)
    else:
        fold = Fold(keys.batch, batch, queries)
        context, weights = _attend_fused(
            keys, query, mask, key_bias, dropout, need_weights, prepared, way, choice, fold
        )
    if weights is None or not need_weights:
        return context.squeeze(-2) if single else context, None
    return (context.squeeze(-2), weights.squeeze(-2)) if single else (context, weights)


def _attend_plainly(
    keys: Keys,
    query: Tensor,
    mask: Tensor | None,
    key_bias: Tensor | None,
    dropout: Tensor | None,
    prepared: Prepared,
) -> tuple[Tensor, Tensor]:
    key, value, weight, padding, _, activation, slope = keys
    assert value is not None
    if isinstance(prepared, Hidden):
        key, value = prepared
    else:
        key, value = reference.hide_keys(key, value, padding)
    allowed = None if padding is None else padding.unsqueeze(-2)
    if mask is not None:
        # Autograd saves it, and the caller may edit theirs before the backward.
        allowed = mask.clone() if allowed is None else mask & allowed
        key, value = reference.hide_keys(key, value, mask.any(-2))
    return reference.attend(
        query, key, value, weight, activation, slope, allowed, key_bias, dropout
    )


def _attend_fused(
    keys: Keys,
    query: Tensor,
    mask: Tensor | None,
    key_bias: Tensor | None,
    dropout: Tensor | None,
    need_weights: bool,
    prepared: Prepared,
    way: Route,
    choice: Choice,
    fold: Fold,
) -> tuple[Tensor, Tensor | None]:
    count, width = keys.key.shape[-2], query.shape[-1]
    query = fold.rows(query, width)
    name, source, live, memory = _serve(keys, prepared, way, choice, query.shape[1])
    if mask is not None:
        attended, mask = fold.masks(mask, count)
        live = attended if live is None else live & attended
    if key_bias is not None:
        key_bias = fold.rows(key_bias, count, width)
    if dropout is not None:
        dropout = fold.rows(dropout, count)

    context, weights = _launch(
        query, source, live, mask, key_bias, dropout, need_weights, name, way, memory
    )
    return fold.restore(context), None if weights is None else fold.restore(weights)


def _launch(
    query: Tensor,
    source: Source,
    live: Tensor | None,
    mask: Tensor | None,
    key_bias: Tensor | None,
    dropout: Tensor | None,
    need_weights: bool,
    name: str,
    way: Route,
    memory: Fused | None,
) -> tuple[Tensor, Tensor | None]:
    key, value, weight, activation, slope, _ = source
    inputs = query, key, value, weight, key_bias
    training = needs_gradient(*inputs)
    if way is Route.DIRECT and not training:
        return backends.load(name).attend(
            query, source, live, mask, key_bias, dropout, query.dtype if need_weights else None
        )
    if memory is not None:
        call = source, memory.ledger, name, live, mask, dropout
        context, weights = deferred.AttendStep.apply(memory.token, *inputs, call)
    else:
        run = ops.Attend.apply if way is Route.DIRECT else ops.attend
        context, weights = run(
            *inputs, dropout, live, mask, activation, slope, name, bool(need_weights) or training
        )
    if not need_weights:
        return context, None
    return context, weights if weights.dtype == query.dtype else weights.to(query.dtype)


def attend_usual_step(
    memory: Fused, query: Tensor, need_weights: bool
) -> tuple[Tensor, Tensor | None] | None:
    """The commonest call, which the general path would make take twice as long. Else None."""
    if route(query) is not Route.DIRECT or not isinstance(query, Tensor):
        return None
    key = memory.source.key
    if (
        backends.forced.name != memory.forced
        or query.layout != key.layout
        or query.is_nested
        or query.dtype != key.dtype
        or query.device != key.device
    ):
        return None
    shape = query.shape
    single = shape == memory.step_shape
    if single:
        query = query.unsqueeze(1)
    elif not (
        len(shape) == 3
        and 0 < shape[1] <= FEW_QUERIES
        and (shape[0], shape[2]) == memory.step_shape
    ):
        return None
    name, way = memory.choice[0], Route.DIRECT
    context, weights = _launch(
        query, memory.source, memory.live, None, None, None, need_weights, name, way, memory
    )
    if not single:
        return context, weights
    return context.squeeze(1), None if weights is None else weights.squeeze(1)
