"""The two ways to a kernel: a call on its own, and the steps on keys that were made ready once.

Checks take longer than a short sentence's kernel, so each kind of call is checked and decided once.
"""

import math
from typing import Any, Self

import torch
from torch import Tensor

from attnfast import backends, reference
from attnfast.core import arguments, layout, masking, operators, torch_internals
from attnfast.core.arguments import Keys, Lengths
from attnfast.core.batch_dimensions import same_shape
from attnfast.core.deferred.keys import DeferredKeys
from attnfast.core.dispatch import Dispatch, backend_for
from attnfast.core.operands import DOT, Operands, Setting, Tensors
from attnfast.core.projection import Projection
from attnfast.core.routing import COMPILED, DIRECT, OPERATOR, REFERENCE, Route, route_of

Signature = tuple[Any, ...]
# Each with the features that its backend had: another may have taken that name since.
Known = dict[Signature, tuple[Dispatch, frozenset[str] | None]]

_MOST_KNOWN = 4096
_calls_alone: Known = {}
_steps_by_keys: dict[Signature, Known] = {}


def _signature(tensors: Tensors, *options: Any) -> Signature | None:
    """All that checks, layout and the choice of a backend look at."""
    try:
        for name, x in tensors.items():
            options += name, x.shape, x.stride(), x.dtype, x.device, x.layout
    except (AttributeError, RuntimeError):  # no dense tensor, as the checks will say
        return None
    return options


def _recall(known: Known, signature: Signature | None) -> Dispatch | None:
    if signature is None or (entry := known.get(signature)) is None:
        return None
    dispatch, features = entry
    if features is None or backends.loaded[dispatch.setting.backend].features is features:
        return dispatch
    return None


def _remember(known: Known, signature: Signature | None, dispatch: Dispatch) -> None:
    """The reference is not remembered, since a kernel may be missing only for now."""
    if signature is None or not (dispatch.on_kernel or dispatch.setting.activation == DOT):
        return
    if len(known) >= _MOST_KNOWN:
        known.clear()
    backend = dispatch.setting.backend
    known[signature] = dispatch, backends.load(backend).features if dispatch.on_kernel else None


def attend_once(
    operands: Operands,
    activation: str,
    slope: float,
    dropout_p: float,
    need_matrix: bool,
    key_lengths: Lengths | None = None,
) -> Any:
    """The context and the weights or, without a value, None and the scores.

    The operands are unchecked, under their names in `KINDS`. It may edit the dict.
    """
    route, signature = route_of(*operands.values()), None
    if route is DIRECT and type(activation) is str and type(slope) is float:
        options = activation, slope, dropout_p != 0, key_lengths is None, backends.forced.name
        signature = _signature(operands, options, torch_internals.autocast_state())
    if (dispatch := _recall(_calls_alone, signature) if signature else None) is None:
        dispatch = _decide_alone(operands, activation, slope, route, dropout_p != 0, key_lengths)
        _remember(_calls_alone, signature, dispatch)
    elif key_lengths is not None:
        operands["live"] = arguments.lengths_to_padding(
            key_lengths, dispatch.fold.batch, operands["key"].shape[-2], operands["key"].device
        )
    return dispatch.run(operands, route, dropout_p, need_matrix)


def _decide_alone(
    operands: Operands,
    activation: str,
    slope: float,
    route: Route,
    drops: bool,
    key_lengths: Lengths | None,
) -> Dispatch:
    """It adds the lengths to the operands, as padding."""
    given, attends = dict(operands), "value" in operands
    key = given.pop("key")
    if "score_vector" in given:
        keys = arguments.check_keys(key, given.pop("score_vector"), activation, slope)
    else:
        keys = arguments.check_dot_keys(key, slope)
    if attends:
        keys = arguments.add_value(keys, given.pop("value"))
    if key_lengths is not None:
        batch = arguments.fold_of(given["query"], keys).batch
        padding = arguments.lengths_to_padding(key_lengths, batch, key.shape[-2], key.device)
        given["live"] = operands["live"] = padding
    keys = arguments.add_padding(keys, given.pop("live", None))
    return Dispatch(keys, given, arguments.dtype_of_call(key), route, attends, drops)


class Plan:
    """Checked keys, and whatever can be done for them before a query comes."""

    backend: str | None = None
    _flat: Operands  # as that backend reads the keys' side
    _has_groups = False
    deferred: DeferredKeys | None = None
    # Of keys with padding. It is known only on a CPU, and only training asks.
    each_row_has_a_key = False
    _signature: Signature | None = None
    _hidden: Keys | None = None  # for torch's operators: the keys with their padding zeroed
    _steps_before_settling = 0

    def __init__(self, keys: Keys, cache: bool = True, is_hidden: bool = False) -> None:
        """cache says whether the steps could use a key cache; is_hidden, that padding is zeroed."""
        self.keys, self.cache, self.is_hidden = keys, cache, is_hidden
        # What its layer keeps from step to step about the weights that project the queries.
        self.of_layer: dict[Any, Any] = {}
        # The tensors that each step must ask the route of. Plain ones stay plain.
        self._watched: tuple[Tensor | None, ...] = keys[:4]

    def for_keys(self, keys: Keys) -> "Plan":
        """An unbound plan like this one, for some rows of its keys."""
        other = Plan(keys, self.cache, self.is_hidden)
        other.of_layer, other.each_row_has_a_key = self.of_layer, self.each_row_has_a_key
        return other

    def bound(self, waits: bool = False) -> Self:
        """Do that work. With `waits`, what pays only over several steps is left for the second."""
        keys, operands = self.keys, layout.operands_of(self.keys)
        route = route_of(*operands.values())
        backend = backend_for(keys, keys.key.dtype, route)
        if backend is None and keys.value is not None and not self.is_hidden:
            key, value = reference.hide_keys(keys.key, keys.value, keys.padding)
            self._hidden = Keys(key, value, *keys[2:])
        if route is COMPILED or route is REFERENCE:
            return self
        if backend is not None:
            self._lay_out(operands, backend, route)
            if waits and route is DIRECT:
                self._steps_before_settling = 2
            else:
                self._settle(route)
        self._sign(operands, route)
        return self

    def bound_as_rows_of(self, whole: "Plan", start: int, stop: int) -> Self:
        """Take over what was done for `whole`, of whose first dimension these keys are a slice."""
        route = route_of(*whole._watched)
        if route is COMPILED or route is REFERENCE or start == stop:
            return self
        operands = layout.operands_of(self.keys)
        if whole.backend is not None and whole._has_groups:
            self._lay_out(operands, whole.backend, route)
        elif whole.backend is not None:
            inner, unsliced = math.prod(whole.keys.batch[1:]), layout.operands_of(whole.keys)
            first, last = start * inner, stop * inner
            self.backend, self._has_groups, self._flat = whole.backend, False, {}
            for name, x in whole._flat.items():
                if x is unsliced.get(name):
                    self._flat[name] = operands[name]
                else:
                    x = x if x.dim() == 1 else x[first:last]
                    self._flat[name] = x if torch.is_grad_enabled() else x.detach()
            if whole.deferred is not None and torch.is_grad_enabled():
                self.deferred = whole.deferred.for_rows(first, last, whole._flat)
        self._sign(operands, route)
        return self

    def _lay_out(self, operands: Operands, backend: str, route: Route) -> None:
        keys, key = self.keys, self.keys.key
        rows, count = layout.distinct_rows(keys, backend, route), key.shape[-2]
        self.backend, self._has_groups = backend, not same_shape(rows, keys.batch)
        self._flat = {}
        for name, x in operands.items():
            if name == "value" and x is key:
                self._flat[name] = self._flat["key"]
            elif name != "score_vector" or not self._has_groups:
                x = layout.in_dtype(name, x, key.dtype)
                self._flat[name] = layout.of_keys(name, x, rows, count)

    def _settle(self, route: Route) -> None:
        """Add the key cache, and the tokens through which gradients are deferred."""
        assert self.backend is not None
        keys, key, backend = self.keys, self._flat["key"], backends.load(self.backend)
        setting = Setting(keys.activation, keys.slope, self.backend)
        if self.cache and backend.cache_width(key.shape[2], keys.activation):
            if route is DIRECT:
                cache = backend.cache_keys(key, setting)
            else:
                cache = operators.cache_keys(key.detach(), *setting)
            self._flat = {**self._flat, "key_cache": cache}
        if torch.is_grad_enabled():
            if keys.padding is not None and not self.each_row_has_a_key:
                self.each_row_has_a_key = masking.each_row_has_a_key(keys.padding)
            if not self._has_groups:
                self.deferred = DeferredKeys.of(self._flat, setting)

    def _sign(self, operands: Operands, route: Route) -> None:
        if route is DIRECT:
            self._watched = ()
            self._signature = _signature(operands, self.keys[4:], self.backend)
            assert self._signature is not None
            if len(_steps_by_keys) >= _MOST_KNOWN:
                _steps_by_keys.clear()
            self._known = _steps_by_keys.setdefault(self._signature, {})

    def _count_step(self, route: Route) -> None:
        # A checkpoint must save the same tensors when it runs again, so there it stays as it is.
        if route is OPERATOR or torch_internals.has_saved_tensor_hooks():
            self._steps_before_settling = 0
        elif route is DIRECT:
            self._steps_before_settling -= 1
            if not self._steps_before_settling:
                self._settle(route)

    def run(
        self,
        given: Tensors,
        attends: bool,
        dropout_p: float,
        need_matrix: bool,
        projection: Projection | None = None,
    ) -> Any:
        """The context and the weights or, unless it attends, None and the scores.

        given has the query and the optional tensors, under their names in `KINDS`, and may be
        edited. With a projection the query is its result, and has no gradient of its own.
        """
        route, keys = route_of(*given.values(), *self._watched), self.keys
        dispatch = signature = None
        if route is DIRECT and self._signature is not None:
            options = attends, dropout_p != 0, backends.forced.name
            signature = _signature(given, options, torch_internals.autocast_state())
            dispatch = _recall(self._known, signature)
        if dispatch is None:
            dispatch = Dispatch(keys, given, keys.key.dtype, route, attends, dropout_p != 0)
            if signature is not None:
                _remember(self._known, signature, dispatch)

        is_bound = (
            route is not COMPILED
            and dispatch.setting.backend == self.backend
            and dispatch.has_groups == self._has_groups
        )
        if projection is not None and not (is_bound and dispatch.fold.is_flat):
            given["query"], projection = projection.as_written(), None
        if not is_bound:
            hidden = self._hidden if attends else None
            operands = layout.operands_of(hidden or keys, attends) | given
            is_hidden = self.is_hidden or hidden is not None
            return dispatch.run(operands, route, dropout_p, need_matrix, is_hidden)

        if self._steps_before_settling:
            self._count_step(route)
        if self._has_groups:
            given["score_vector"] = keys.score_vector  # type: ignore[assignment]
        padding = keys.padding if attends else None
        operands = self._flat | dispatch.laid_out(given, padding, route, dropout_p)
        if not attends:
            operands.pop("value", None)
            operands.pop("live", None)
        return dispatch.launch(operands, route, need_matrix, self.deferred, projection)
