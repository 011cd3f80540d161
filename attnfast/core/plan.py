"""Keys that are made ready once, and the steps that attend to them."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from attnfast import backends, heuristics, reference
from attnfast.core import arguments, layout, masking, operators, torch_internals
from attnfast.core.arguments import UNCHECKED, Keys
from attnfast.core.batch_dimensions import same_shape
from attnfast.core.deferred.keys import DeferredKeys
from attnfast.core.dispatch import Dispatch, backend_for
from attnfast.core.operands import DOT, Operands, Outputs, Setting, Tensors
from attnfast.core.projection import Projection
from attnfast.core.routing import COMPILED, DIRECT, OPERATOR, REFERENCE, Route, route_of
from attnfast.core.signatures import decisions, remember, signature_of

Repeater = Callable[[Tensor, Tensor | None], Outputs]


class _KindOfKeys:
    """What is decided about keys before any query comes. It holds no tensor."""

    def __init__(self, keys: Keys, route: Route) -> None:
        keys = arguments.check_all(keys) if keys.batch is UNCHECKED else keys
        self.batch = self.rows = keys.batch
        self.backend = backend_for(keys, keys.key.dtype, route)
        self.has_groups, self.caches = False, False
        self.to_lay_out: list[str] | None = None  # known once some have been laid out
        if self.backend is not None and route is not COMPILED:
            self.rows = layout.distinct_rows(keys, self.backend, route)
            self.has_groups = not same_shape(self.rows, keys.batch)
            self.setting = Setting(keys.activation, keys.slope, self.backend)
            self.caches = (
                backends.load(self.backend).cache_width(keys.key.shape[-1], keys.activation) > 0
            )

    def laid_out(self, operands: Operands) -> Operands:
        """As the backend reads them. Score vectors that belong to groups come with each query."""
        flat, key = dict(operands), operands["key"]
        if self.has_groups:
            del flat["score_vector"]
        for name in list(flat) if self.to_lay_out is None else self.to_lay_out:
            if name == "value" and flat[name] is key:
                flat[name] = flat["key"]
            else:
                own = layout.in_dtype(name, flat[name], key.dtype)
                flat[name] = layout.of_keys(name, own, self.rows, key.shape[-2])
        if self.to_lay_out is None:
            self.to_lay_out = [name for name, x in flat.items() if x is not operands[name]]
        return flat


class Plan:
    """Keys, and whatever can be done for them before a query comes. `bound` makes it ready."""

    _kind: _KindOfKeys | None = None
    _flat: Operands  # as the kind's backend reads the keys' side
    _hidden: Keys | None = None  # for torch's operators: the keys with their padding zeroed
    _steps_before_settling = 0
    has_run = False  # on what it has laid out and will not add to
    deferred: DeferredKeys | None = None
    # Of keys with padding. It is known only on a CPU, and only training asks.
    each_row_has_a_key = False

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
        """Check the keys if they are new, and lay them out.

        With `waits`, what pays only over several steps is left for the second.
        """
        operands = layout.operands_of(self.keys)
        kind, route = self._decide(operands)
        keys = self.keys
        if kind.backend is None:
            if keys.value is not None and not self.is_hidden:
                key, value = reference.hide_keys(keys.key, keys.value, keys.padding)
                self._hidden = Keys(key, value, *keys[2:])
        elif route is not COMPILED:
            self._flat = kind.laid_out(operands)
            if waits and route is DIRECT:
                self._steps_before_settling = 2
            else:
                self._settle(kind, route)
        return self

    def bound_as_rows_of(self, whole: "Plan", start: int, stop: int) -> Self:
        """Take over what was done for `whole`, of whose first dimension these keys are a slice."""
        operands = layout.operands_of(self.keys)
        (kind, route), of_whole = self._decide(operands), whole._kind
        if kind.backend is None or route is COMPILED:
            return self
        if of_whole is None or of_whole.backend != kind.backend or of_whole.has_groups:
            self._flat = kind.laid_out(operands)
            return self
        inner, as_given = math.prod(kind.batch[1:]), layout.operands_of(whole.keys)
        first, last, self._flat = start * inner, stop * inner, operands
        for name, x in whole._flat.items():
            if x is not as_given.get(name):
                x = x if x.dim() == 1 else x[first:last]
                operands[name] = (
                    x.detach() if x.requires_grad and not torch.is_grad_enabled() else x
                )
        if whole.deferred is not None and torch.is_grad_enabled():
            self.deferred = whole.deferred.for_rows(first, last, whole._flat)
        return self

    def _decide(self, operands: Operands) -> tuple[_KindOfKeys, Route]:
        keys, route = self.keys, route_of(*operands.values())
        signature = kind = None
        if route is DIRECT:
            self._watched = ()
            signature = signature_of(operands, *keys[4:])
            kind = decisions.get(signature)
        if kind is None:
            kind = _KindOfKeys(keys, route)
            if signature is not None and (kind.backend is not None or keys.activation == DOT):
                remember(signature, kind)
        if keys.batch is UNCHECKED:
            self.keys = Keys(*keys[:4], kind.batch, *keys[5:])
        if route is not COMPILED and route is not REFERENCE:
            self._kind = kind
        return kind, route

    def _settle(self, kind: _KindOfKeys, route: Route) -> None:
        """Add the key cache, and the tokens through which gradients are deferred."""
        flat, setting, padding = self._flat, kind.setting, self.keys.padding
        key = flat["key"]
        if self.cache and kind.caches:
            if route is DIRECT:
                cache = backends.loaded[setting.backend].cache_keys(key, setting)
            else:
                cache = operators.cache_keys(key.detach(), *setting)
            self._flat = flat = {**flat, "key_cache": cache}
        if not torch.is_grad_enabled():
            return
        if padding is not None and not self.each_row_has_a_key:
            self.each_row_has_a_key = masking.each_row_has_a_key(padding)
        size = key.numel() + (flat["value"].numel() if "value" in flat else 0)
        if not kind.has_groups and (size >= heuristics.SMALLEST_DEFERRED_KEYS or not key.is_cpu):
            self.deferred = DeferredKeys.of(flat, setting)

    def _count_step(self, kind: _KindOfKeys, route: Route) -> None:
        # A checkpoint must save the same tensors when it runs again, so there it stays as it is.
        if route is OPERATOR or torch_internals.has_saved_tensor_hooks():
            self._steps_before_settling = 0
        else:
            self._steps_before_settling -= 1
            if not self._steps_before_settling:
                self._settle(kind, route)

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
        kind = None if route is COMPILED else self._kind
        dispatch = signature = None
        if route is DIRECT and kind is not None:
            signature = signature_of(given, kind, attends, dropout_p != 0)
            dispatch = decisions.get(signature)
        if dispatch is None:
            dispatch = Dispatch(keys, given, keys.key.dtype, route, attends, dropout_p != 0)
            if signature is not None and dispatch.is_lasting:
                remember(signature, dispatch)

        if kind is not None and (
            dispatch.setting.backend != kind.backend or dispatch.has_groups != kind.has_groups
        ):
            kind = None  # what was laid out does not serve this call
        if projection is not None and (kind is None or not dispatch.takes_query):
            given["query"], projection = projection.as_written(), None
        if kind is None:
            hidden = self._hidden if attends else None
            operands = layout.operands_of(hidden or keys, attends) | given
            is_hidden = self.is_hidden or hidden is not None
            return dispatch.run(operands, route, dropout_p, need_matrix, is_hidden)

        if not self.has_run:
            if self._steps_before_settling:
                self._count_step(kind, route)
            self.has_run = not self._steps_before_settling
        if not dispatch.takes_them_as_they_come:
            if kind.has_groups:
                given["score_vector"] = keys.score_vector  # type: ignore[assignment]
            given = dispatch.laid_out(given, keys.padding if attends else None, route, dropout_p)
        operands = self._flat | given
        if not attends:
            operands.pop("value", None)
            operands.pop("live", None)
        return dispatch.launch(operands, route, need_matrix, self.deferred, projection)

    def repeater(self, given: Tensors, need_weights: bool) -> Repeater | None:
        """A function that attends without gradients, for a query and a mask like a past step's.

        It is None unless a kernel took those as they came, and gave its results in their shapes.
        """
        kind, dispatch = self._kind, decisions.get(signature_of(given, self._kind, True, False))
        if kind is None or dispatch is None or dispatch.setting.backend != kind.backend:
            return None
        if not (dispatch.takes_them_as_they_come and dispatch.fold.is_flat) or kind.has_groups:
            return None
        forward, flat = backends.load(kind.setting.backend).forward, self._flat
        problem, dtype = dispatch.problem, dispatch.dtype if need_weights else None

        def attend(query: Tensor, mask: Tensor | None) -> Outputs:
            operands = flat.copy()
            operands["query"] = query
            if mask is not None:
                operands["mask"] = mask
            return forward(operands, problem, dtype)

        return attend
