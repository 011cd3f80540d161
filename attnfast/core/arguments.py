"""Argument checks. Every mistake is caught here, before a kernel sees a pointer."""

import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.core.batch_dimensions import Fold, Shape, broadcast, same_shape
from attnfast.core.operands import ACTIVATIONS, DOT, DTYPES, KEY_TERMS, Tensors
from attnfast.core.routing import DIRECT, REFERENCE, route_of

Lengths = Tensor | Sequence[int]

_FLOATS = (*DTYPES, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

# torch.jit.trace warns at every comparison of sizes. Ours only check, so traces stay general.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"attnfast\.")


# The batch of keys that a plan or a call has yet to check.
UNCHECKED: Any = None


class Keys(NamedTuple):
    """The key side of a call, in the caller's shapes."""

    key: Tensor  # (..., m, H)
    value: Tensor | None  # (..., m, Dv)
    score_vector: Tensor | None  # (..., H), or None for dot scores
    padding: Tensor | None  # (..., m), True where a key is real
    batch: Shape  # what the leading dimensions of these four broadcast to
    activation: str  # or DOT
    slope: float


def shape_of(tensor: Tensor) -> str:
    return str(tuple(tensor.shape))


def check_tensor(name: str, tensor: object, shape: str, rank: int, key: Tensor | None) -> None:
    """A dense tensor of at least this rank, on the key's device."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor shaped {shape}, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if tensor.dim() < rank:
        raise ValueError(f"{name} must be shaped {shape}, got {shape_of(tensor)}")
    if key is not None and tensor.device != key.device:
        raise ValueError(f"{name} must be on the key's device, {key.device}, got {tensor.device}")


def autocasts(tensor: Tensor) -> bool:
    kind = "cpu" if tensor.is_cpu else tensor.device.type  # naming a device takes a microsecond
    return tensor.dtype in DTYPES and kind != "meta" and torch.is_autocast_enabled(kind)


def dtype_of_call(key: Tensor) -> torch.dtype:
    """The dtype that the query, the key and the value are read in."""
    return torch.get_autocast_dtype(key.device.type) if autocasts(key) else key.dtype


def check_dtype(name: str, tensor: Tensor, key: Tensor) -> None:
    if tensor.dtype != key.dtype and not (autocasts(tensor) and key.dtype in DTYPES):
        raise TypeError(
            f"{name} must have the key's dtype, {key.dtype}, got {tensor.dtype} "
            "(dtypes may be mixed only under torch.autocast)"
        )


def check_option(name: str, option: str, options: Sequence[str]) -> None:
    if option not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {option!r}")


def check_activation(activation: str, negative_slope: float = 0.0) -> None:
    check_option("activation", activation, ACTIVATIONS)
    if not _is_number(negative_slope) or not -math.inf < negative_slope < math.inf:
        raise ValueError(f"negative_slope must be a finite number, got {negative_slope!r}")


def check_probability(name: str, probability: float) -> None:
    if not _is_number(probability) or not 0 <= probability <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {probability!r}")


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or isinstance(size, bool) or int(size) < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def _is_number(value: object) -> bool:
    return isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)


def join_batch(name: str, tensor: Tensor, trailing: int, batch: Shape, key: Tensor) -> Shape:
    if tensor.dim() == trailing:
        return batch
    joined = broadcast(batch, tuple(tensor.shape)[:-trailing])
    if joined is None:
        raise ValueError(
            f"the leading dimensions of {name}, shaped {shape_of(tensor)}, must broadcast with "
            f"{batch}, those of the keys; key is shaped {shape_of(key)}"
        )
    return joined


def check_width(name: str, tensor: Tensor, key: Tensor) -> None:
    if tensor.shape[-1] != key.shape[-1]:
        raise ValueError(
            f"{name} must end in the key's width, {key.shape[-1]}, got shape {shape_of(tensor)}; "
            f"key is shaped {shape_of(key)}"
        )


def _check_key(key: Tensor) -> None:
    check_tensor("key", key, "(..., m, H)", 2, None)
    if key.dtype not in _FLOATS:
        raise TypeError(f"key must be float32, float16, bfloat16 or float64, got {key.dtype}")


def check_keys(key: Tensor, weight: Tensor, activation: str, negative_slope: float) -> Keys:
    check_activation(activation, negative_slope)
    _check_key(key)
    check_tensor("weight", weight, "(H,) or (..., H)", 1, key)
    check_width("weight", weight, key)
    check_dtype("weight", weight, key)
    batch = join_batch("weight", weight, 1, tuple(key.shape)[:-2], key)
    return Keys(key, None, weight, None, batch, activation, float(negative_slope))


def check_dot_keys(key: Tensor, scale: float) -> Keys:
    _check_key(key)
    return Keys(key, None, None, None, tuple(key.shape)[:-2], DOT, scale)


def add_value(keys: Keys, value: Tensor) -> Keys:
    key, _, weight, padding, _, activation, slope = keys
    check_tensor("value", value, "(..., m, Dv)", 2, key)
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(
            f"value must have one row for each of the {key.shape[-2]} keys, got shape "
            f"{shape_of(value)}; key is shaped {shape_of(key)}"
        )
    batch = join_batch("value", value, 2, keys.batch, key)
    check_dtype("value", value, key)
    return Keys(key, value, weight, padding, batch, activation, slope)


def add_padding(keys: Keys, padding: Tensor | None) -> Keys:
    if padding is None:
        return keys
    key, value, weight, _, batch, activation, slope = keys
    batch = join_batch("the padding", padding, 1, batch, key)
    return Keys(key, value, weight, padding, batch, activation, slope)


def check_all(keys: Keys) -> Keys:
    """The same keys, with their batch."""
    key, value, score_vector, padding, _, activation, slope = keys
    if score_vector is None:
        checked = check_dot_keys(key, slope)
    else:
        checked = check_keys(key, score_vector, activation, slope)
    return add_padding(checked if value is None else add_value(checked, value), padding)


def check_broadcasts(name: str, tensor: Tensor, shape: Shape, meaning: str, fix: str = "") -> None:
    """The same rank as shape, with sizes that match it or are 1."""
    if same_shape(tensor.shape, shape):
        return
    if tensor.dim() != len(shape) or broadcast(shape, tuple(tensor.shape)) != shape:
        raise ValueError(
            f"{name} must be shaped like {meaning}, {shape}, with 1 where it broadcasts, "
            f"got {shape_of(tensor)}{fix if tensor.dim() < len(shape) else ''}"
        )


def check_mask(mask: Tensor, shape: Shape, key: Tensor, meaning: str, has_queries: bool) -> None:
    check_tensor("mask", mask, meaning, 0, key)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"mask must be boolean, with True where a key is attended, got {mask.dtype}; use "
            "`mask != 0` for a mask of ones and zeros, or `mask == 0` for one that adds -inf"
        )
    if same_shape(mask.shape, shape):
        return
    fix = ". Insert the missing dimensions with None"
    if has_queries:
        fix += ": mask[:, None, :] for a (B, m) padding mask, mask[None] for an (n, m) mask"
    check_broadcasts("mask", mask, shape, meaning, fix)


def _check_range(lengths: Sequence[int], keys: int) -> None:
    if set(map(type, lengths)) == {int} and min(lengths) >= 0 and max(lengths) <= keys:
        return
    for row, length in enumerate(lengths):
        if not isinstance(length, (int, numbers.Integral)) or isinstance(length, bool):
            raise TypeError(f"key_lengths must hold integers, got {length!r} in row {row}")
        if not 0 <= length <= keys:
            raise ValueError(
                f"key_lengths must lie between 0 and the number of keys, {keys}, "
                f"got {length} in row {row}"
            )


# An operator, so that compiled code checks the lengths that it is run with.
@torch.library.custom_op("attnfast::checked_lengths", mutates_args=())
def _checked_lengths(lengths: Tensor, keys: int) -> Tensor:
    _check_range(lengths.tolist(), keys)
    return lengths.clone()


_checked_lengths.register_fake(lambda lengths, keys: torch.empty_like(lengths))


def lengths_to_padding(lengths: Lengths, batch: Shape, keys: int, device: torch.device) -> Tensor:
    """A mask shaped (batch[0], 1, ..., keys)."""
    if isinstance(lengths, Tensor):
        if lengths.dtype not in _INTEGERS:
            raise TypeError(f"key_lengths must hold integers, got {lengths.dtype}")
        # Reading lengths back from a GPU would stall it and break graph capture.
        if lengths.is_cpu and lengths.dim() == 1:
            route = route_of(lengths)
            if route is DIRECT:
                _check_range(lengths.tolist(), keys)
            elif route is not REFERENCE:
                lengths = _checked_lengths(lengths, keys)
    elif isinstance(lengths, (list, tuple, range)):
        _check_range(lengths, keys)
        lengths = torch.tensor(lengths, dtype=torch.int64)
    if not isinstance(lengths, Tensor):
        raise TypeError(f"key_lengths must be a list or a tensor, got {type(lengths).__name__}")
    if not batch:
        raise ValueError("key_lengths needs a batch dimension, got inputs without one; use mask")
    if lengths.shape != batch[:1]:
        raise ValueError(
            f"key_lengths must have one integer for each of the {batch[0]} rows of the first "
            f"dimension, got shape {shape_of(lengths)}"
        )
    column = lengths.to(device).view(batch[0], *(1,) * len(batch))
    return torch.arange(keys, device=device) < column


def check_padding(
    key: Tensor, batch: Shape, mask: Tensor | None, lengths: Lengths | None
) -> Tensor | None:
    """Combine a padding mask (..., m) and lengths."""
    if mask is not None:
        check_mask(mask, (*batch, key.shape[-2]), key, "the keys without their width", False)
    if lengths is None:
        return mask
    padding = lengths_to_padding(lengths, batch, key.shape[-2], key.device)
    return padding if mask is None else padding & mask


def is_step(query: Tensor, key: Tensor) -> bool:
    return query.dim() == key.dim() - 1


def fold_of(query: Tensor, keys: Keys) -> Fold:
    """Check the query, and say how one of its shape meets the keys."""
    key = keys.key
    check_tensor("query", query, "(..., n, H), or (..., H) for one step", 1, key)
    check_dtype("query", query, key)
    check_width("query", query, key)
    if is_step(query, key):
        return Fold(keys.batch, join_batch("query", query, 1, keys.batch, key), (), key.shape[-2])
    if query.dim() < 2:
        check_tensor("query", query, "(..., n, H), or have one dimension fewer than key", 2, None)
    batch = join_batch("query", query, 2, keys.batch, key)
    return Fold(keys.batch, batch, (query.shape[-2],), key.shape[-2])


def check_call(given: Tensors, keys: Keys) -> Fold:
    """Check the query and the optional tensors of one call."""
    for name in KEY_TERMS if keys.activation == DOT else ():
        if name in given:
            raise ValueError(f"{name} must be None for dot-product scores, got a tensor")
    fold = fold_of(given["query"], keys)
    for name, tensor in given.items():
        if name == "mask":
            check_mask(tensor, fold.weights_shape, keys.key, "the weights", len(fold.queries) > 0)
        elif name != "query":
            if name != "score_bias":  # a layer has made it, or checked it under the user's name
                _TERM_CHECKS[name](tensor, fold, keys.key)
            check_dtype(name, tensor, keys.key)
    if "key_projection" in given or "key_features" in given:
        _check_low_rank_pair(given)
    return fold


def _check_key_bias(key_bias: Tensor, fold: Fold, key: Tensor) -> None:
    check_tensor("key_bias", key_bias, "(..., m, H), or (..., n, m, H) with beams", 0, key)
    shape = (*fold.weights_shape, key.shape[-1])
    fix = ". To share one bias between the queries, use key_bias.unsqueeze(-3)"
    check_broadcasts("key_bias", key_bias, shape, "the weights, then the key's width", fix)


def _check_key_features(features: Tensor, fold: Fold, key: Tensor) -> None:
    check_tensor("key_features", features, "(..., m, F), or (..., n, m, F) with beams", 1, key)
    shape = (*fold.weights_shape, features.shape[-1])
    fix = ". To share them between the queries, use key_features.unsqueeze(-3)"
    check_broadcasts("key_features", features, shape, "the weights, then the features", fix)


def _check_key_projection(projection: Tensor, _: Fold, key: Tensor) -> None:
    check_tensor("key_projection", projection, "(H, F)", 2, key)
    if projection.dim() != 2 or projection.shape[0] != key.shape[-1]:
        raise ValueError(
            f"key_projection must be shaped (H, F), like a Linear's weight, with the key's width "
            f"{key.shape[-1]} for H, got {shape_of(projection)}"
        )


def _check_history(history: Tensor, fold: Fold, key: Tensor) -> None:
    check_tensor("history", history, "(..., C, m)", 2, key)
    *rows, keys = fold.weights_shape
    check_broadcasts("history", history, (*rows, history.shape[-2], keys), "(..., C, m)")


def _check_filters(filters: Tensor, _: Fold, key: Tensor) -> None:
    check_tensor("filters", filters, "(F, C, K)", 3, key)


def _check_low_rank_pair(given: Tensors) -> None:
    if "key_projection" not in given:
        raise TypeError("key_projection, shaped (H, F), must come with key_features, got None")
    if "key_features" not in given and "filters" not in given:
        raise TypeError("key_features, shaped (..., m, F), must come with key_projection, got None")
    name, axis = ("filters", 0) if "filters" in given else ("key_features", -1)
    features, projection = given[name], given["key_projection"]
    if features.shape[axis] != projection.shape[1]:
        raise ValueError(
            f"{name} must have as many features as key_projection has columns, "
            f"{projection.shape[1]}, got shape {shape_of(features)}"
        )


_TERM_CHECKS = {
    "key_bias": _check_key_bias,
    "key_features": _check_key_features,
    "key_projection": _check_key_projection,
    "history": _check_history,
    "filters": _check_filters,
}
