"""Keys and values made ready once, for a loop that attends to them at every step."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from attnfast.core import arguments, freshness
from attnfast.core.arguments import Keys, Lengths
from attnfast.core.copies import Copies, keys_to_keep
from attnfast.core.freshness import Watch
from attnfast.core.operands import Tensors
from attnfast.core.plan import Plan
from attnfast.core.routing import DIRECT, may_be_differentiated, route_of
from attnfast.core.scripting import not_scriptable

_TRAILING = 2, 2, 1, 1  # the dimensions after the batch, of the tensors in `Keys`


class Memory:
    """What `prepare` and a layer's `prepare` return. It is not built directly."""

    # Makes it afresh from its inputs, when one comes to need a gradient.
    _remake: Callable[[], "Memory"] | None = None
    _sliced_from: tuple[Callable[[], "Memory"], int] | None = None  # and its first row
    # Slices are known by their start, their stop and whether gradients were enabled.
    _last_slice: tuple[tuple[int, int, bool], Any] | None = None
    _as_its_own_slice: tuple[int, int, bool] | None = None
    _last_step: Any = None  # the layer's `RepeatedStep`

    def __init__(self, plan: Plan | Keys) -> None:
        """A pickle holds the keys alone."""
        self._plan = plan if isinstance(plan, Plan) else Plan(plan).bound()
        # Every memory has these itself, so that one capture serves it and what is selected of it.
        self._watch: Watch | None = None
        # The layer that made it and, for a memory that was copied without it, that layer's digest.
        self._layer: nn.Module | None = None
        self._fingerprint: str | None = None

    def attend(
        self,
        query: Tensor,
        *,
        mask: Tensor | None = None,
        key_bias: Tensor | None = None,
        dropout_p: float = 0.0,
        need_weights: bool = False,
        key_features: Tensor | None = None,
        key_projection: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """As `additive_attention`, for one step (..., H) or for beams (..., n, H).

        mask is combined with the memory's padding, and may be edited once the call returns.
        key_bias, (..., m, H) for one step or (..., n, m, H), is added to the keys in this call.
        So is key_features @ key_projection.T, without being built: key_features is (..., m, F) or
        (..., n, m, F), and key_projection (H, F).
        """
        given = {"query": query}
        if mask is not None:
            given["mask"] = mask
        if key_bias is not None or key_features is not None or key_projection is not None:
            given |= _key_terms(key_bias, key_features, key_projection)
        return self._current_plan().run(given, True, dropout_p, need_weights)

    def scores(
        self,
        query: Tensor,
        *,
        key_bias: Tensor | None = None,
        key_features: Tensor | None = None,
        key_projection: Tensor | None = None,
    ) -> Tensor:
        """As `additive_scores`, with the key terms of `attend`. No mask or padding is applied."""
        given = {"query": query, **_key_terms(key_bias, key_features, key_projection)}
        return self._current_plan().run(given, False, 0.0, True)[1]

    def select(self, index: Tensor | Sequence[int]) -> Self:
        """A copy with these rows of the first dimension: row numbers, or one boolean a row."""
        plan = self._current_plan()
        rows = _check_index(index, plan.keys.batch, plan.keys.key.device)
        picked = _pick(plan.keys, rows.shape[0], lambda x: x.index_select(0, rows))
        # A search may select again after a single step.
        copy = self._with_plan(plan.for_keys(picked).bound(waits=True))
        if self._watch is not None and not torch.compiler.is_compiling():
            copy._watch = self._watch.for_copy()
        return copy

    def __getitem__(self, rows: slice) -> Self:
        """These rows of the first dimension, with nothing copied or computed again."""
        plan = self._current_plan()
        start, stop = _check_slice(rows, plan.keys.batch)
        # A batch that shrinks keeps each size for many steps, so the latest slice is kept.
        is_plain = route_of() is DIRECT
        if is_plain:
            if (asked := (start, stop, torch.is_grad_enabled())) == self._as_its_own_slice:
                return self
            if self._last_slice is not None and self._last_slice[0] == asked:
                return self._last_slice[1]
        picked = _pick(plan.keys, stop - start, lambda x: x[start:stop])
        part = self._with_plan(plan.for_keys(picked).bound_as_rows_of(plan, start, stop))
        part._watch = self._watch
        if self._remake is not None and not torch.compiler.is_compiling():
            # From the whole memory, however many slices lie between.
            remake, first = self._sliced_from or (self._remake, 0)
            part._sliced_from = remake, first + start
            part._remake = lambda: remake()[first + start : first + stop]
        if is_plain:
            self._last_slice, part._as_its_own_slice = (asked, part), (0, stop - start, asked[2])
        return part

    __iter__ = None  # or Python would take `__getitem__` as a way to iterate

    def __repr__(self) -> str:
        key = self._keys.key
        count, width = key.shape[-2:]
        return f"Memory(batch={self._keys.batch}, keys={count}, width={width}, dtype={key.dtype})"

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        # Versions and deferred gradients mean nothing in a copy, but a digest does.
        keys = self._current_plan().keys
        digest = self._fingerprint if self._layer is None else freshness.fingerprint(self._layer)
        return type(self), (keys,), {"_fingerprint": digest}

    @property
    def _keys(self) -> Keys:
        """For their shapes. `_current_plan` has keys that are known to be fresh."""
        return self._plan.keys

    def _with_plan(self, plan: Plan) -> Self:
        other = type(self)(plan)
        other._layer, other._fingerprint = self._layer, self._fingerprint
        return other

    def _current_plan(self) -> Plan:
        watch = self._watch
        if watch is None:
            return self._plan
        if change := watch.change():
            raise _out_of_date(change)
        if torch.is_grad_enabled() and watch.frozen and (name := watch.unfrozen()):
            if self._remake is None:
                raise _out_of_date(f"{name} began to require a gradient")
            self.__dict__ = vars(self._remake())
        return self._plan

    def _is_current(self) -> bool:
        """Whether a step would find nothing to raise or to verify. Compiled code cannot tell."""
        return self._fingerprint is None and (self._watch is None or not self._watch.change())

    def _plan_for(self, layer: nn.Module) -> Plan:
        """As `_current_plan`. One that was copied from the layer, or compiled, now watches it."""
        if self._fingerprint is not None and not torch.compiler.is_compiling():
            if self._fingerprint and self._fingerprint != freshness.fingerprint(layer):
                raise _out_of_date(f"a parameter of the layer {freshness.EDITED} or replaced")
            self._layer, self._fingerprint, self._watch = layer, None, Watch({}, layer)
        return self._current_plan()


def _key_terms(bias: Tensor | None, features: Tensor | None, projection: Tensor | None) -> Tensors:
    terms = {"key_bias": bias, "key_features": features, "key_projection": projection}
    return {name: term for name, term in terms.items() if term is not None}


def _pick(keys: Keys, count: int, rows_of: Callable[[Tensor], Tensor]) -> Keys:
    """Keys with `count` rows. A tensor that all rows share is shared with the result too."""
    key, value, score_vector, padding, batch, activation, slope = keys
    rank, size = len(batch), batch[0]
    picked: list[Any] = [key, None if value is key else value, score_vector, padding]
    for at, tensor in enumerate(picked):
        if tensor is not None:
            if tensor.requires_grad and not may_be_differentiated():
                picked[at] = tensor = tensor.detach()
            if tensor.dim() == rank + _TRAILING[at] and tensor.shape[0] == size:
                picked[at] = rows_of(tensor)
    own_key, own_value, own_vector, own_padding = picked
    own_value = own_key if value is key else own_value
    return Keys(own_key, own_value, own_vector, own_padding, (count, *batch[1:]), activation, slope)


def _out_of_date(change: str) -> RuntimeError:
    hint = ", or give attend a mask that changes" if change.startswith("mask ") else ""
    return RuntimeError(
        f"{change} after prepare, so this memory is out of date; call prepare again{hint}"
    )


def kept_fresh(
    make: Callable[[Copies], Plan], inputs: Mapping[str, object], layer: nn.Module | None = None
) -> Memory:
    """The memory of a plan that is made from copies, with a watch on the inputs and the layer.

    The watch reports the edits that bump a tensor's version. The copies keep out the others.
    """
    copies = Copies()
    memory = Memory(make(copies).bound())
    if torch.compiler.is_compiling():
        memory._fingerprint = None if layer is None else ""  # no digest: any layer will do
        return memory
    memory._watch, memory._layer = (watch := Watch(inputs, layer)), layer
    if not watch.frozen:
        return memory
    device_type, setting = memory._keys.key.device.type, None
    if torch.amp.is_autocast_available(device_type):
        setting = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)

    def make_again(new: Copies) -> Plan:
        plan = make(new)
        for name, copy in copies.items():
            if not torch.equal(copy.nan_to_num(), new[name].nan_to_num()):
                raise _out_of_date(f"{name} {freshness.EDITED}")
        return plan

    def remake() -> Memory:
        with contextlib.nullcontext() if setting is None else torch.autocast(device_type, *setting):
            return kept_fresh(make_again, inputs, layer)

    memory._remake = remake
    return memory


@not_scriptable
def prepare(
    key: Tensor,
    value: Tensor | None,
    weight: Tensor,
    *,
    mask: Tensor | None = None,
    key_lengths: Lengths | None = None,
    activation: str = "tanh",
    negative_slope: float = 0.01,
) -> Memory:
    """Make projected keys (..., m, H) and values (..., m, Dv) ready for a decoding loop.

    mask is a padding mask shaped (..., m); the other arguments are those of `additive_attention`.
    Without values, the memory gives scores only.
    """

    def make(copies: Copies) -> Plan:
        keys = arguments.check_keys(key, weight, activation, negative_slope)
        batch = keys.batch if value is None else arguments.add_value(keys, value).batch
        padding = copies.of_padding(key, batch, mask, key_lengths)
        own_key = own_value = copies.of("key", key)
        if value is not key:
            own_value = None if value is None else copies.of("value", value)  # type: ignore[assignment]
        own = own_key, own_value, copies.of("weight", weight)
        return Plan(keys_to_keep(*own, activation, keys.slope, padding))

    given = {"key": key, "value": value, "weight": weight, "mask": mask, "key_lengths": key_lengths}
    return kept_fresh(make, given)


def _check_slice(rows: slice, batch: Sequence[int]) -> tuple[int, int]:
    if not isinstance(rows, slice):
        raise TypeError(
            f"a memory takes a slice, as in memory[:4], got {type(rows).__name__}; "
            "select copies any other rows"
        )
    if not batch:
        raise ValueError("a slice needs a batch dimension, got a memory without one")
    if rows.step not in (None, 1):
        raise ValueError(f"a memory's slice must have a step of 1, got {rows.step}; use select")
    chosen = range(batch[0])[rows]
    return chosen.start, max(chosen.start, chosen.stop)


def _check_index(
    index: Tensor | Sequence[int], batch: Sequence[int], device: torch.device
) -> Tensor:
    if not batch:
        raise ValueError("select needs a batch dimension, got a memory without one")
    size = batch[0]
    if isinstance(index, (list, tuple, range)):
        index = torch.tensor(index) if index else torch.zeros(0, dtype=torch.int64)
    if not isinstance(index, Tensor):
        raise TypeError(f"index must be a list or a tensor, got {type(index).__name__}")
    if index.dtype not in (torch.int64, torch.int32, torch.bool):
        raise TypeError(f"index must hold row numbers or booleans, got {index.dtype}")
    if index.dim() != 1:
        raise ValueError(f"index must have one dimension, got shape {arguments.shape_of(index)}")
    if index.dtype == torch.bool:
        if len(index) != size:
            raise ValueError(f"index must have a boolean for each of {size} rows, got {len(index)}")
        return index.nonzero().squeeze(1).to(device)
    capturing = index.is_cuda and torch.cuda.is_current_stream_capturing()
    if route_of(index) is DIRECT and not capturing and not index.is_meta:
        # Worth a read from a GPU, where a bad row would take the whole process down.
        rows = index.tolist()
        if rows and not 0 <= min(rows) <= max(rows) < size:
            row = next(row for row in rows if not 0 <= row < size)
            raise IndexError(f"index must hold rows from 0 to {size - 1}, got {row}")
    if index.device == device:
        return index
    return index.to(device, non_blocking=device.type == "cuda" and not index.is_pinned())
