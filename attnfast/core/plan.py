"""The one path from a call to the reference, to the registered operators or to a kernel."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast import backends, reference
from attnfast.backends import FEW_QUERIES
from attnfast.backends.base import Problem, laid_out, problem_of
from attnfast.core import arguments, operators
from attnfast.core.arguments import Keys
from attnfast.core.batch_dimensions import Fold, same_shape
from attnfast.core.binding import Binding, bind, for_many_steps, some_rows
from attnfast.core.gradients import Attention
from attnfast.core.operands import KINDS, Operands, Setting, Tensors
from attnfast.core.operators import Outputs
from attnfast.core.routing import (
    COMPILED,
    DIRECT,
    OPERATOR,
    REFERENCE,
    Route,
    needs_gradient,
    route_of,
)

# What torch can do around a backend's `scores` kernel.
_COMPOSABLE = ("attend", "attend_backward", "live", "mask", "dropout")


class _Dispatch(NamedTuple):
    """How kernels serve a call. It holds for every call with the same `_signature`."""

    binding: Binding
    key_side: Operands
    setting: Setting
    problem: Problem | None  # None unless the kernel is called directly


class Plan:
    """Checked keys, and whatever can be done for them before a query comes.

    A memory keeps one plan for all its steps. A call on its own makes one that is not `reused`.
    """

    def __init__(self, keys: Keys, reused: bool = False, cache: bool = True) -> None:
        self.keys = keys
        self.binding: Binding | None = None
        # For the reference: the key and the value with their padding zeroed.
        self._zeroed: tuple[Tensor, Tensor] | None = None
        self._last: tuple[list[Any] | None, _Dispatch] | None = None
        # The latest call whose tensors a kernel took just as they came.
        self.plain_dispatch: _Dispatch | None = None
        self._key_tensors: tuple[Tensor | None, ...] = keys[:4]
        if not reused:
            return
        route = route_of(*self._key_tensors)
        binding = bind(keys, route)
        if binding is None and keys.value is not None:
            self._zeroed = reference.hide_keys(keys.key, keys.value, keys.padding)
        elif binding is not None and route is not COMPILED:
            self.binding = for_many_steps(binding, keys, route, cache)
            if route is DIRECT:
                self._key_tensors = ()  # they are plain, so no step need ask again

    def share_rows(self, whole: "Plan", start: int, stop: int) -> None:
        """Take over what was done for `whole`, of whose first dimension these keys are a slice."""
        if whole.binding is not None and start < stop and route_of() in (DIRECT, OPERATOR):
            inner = math.prod(whole.keys.batch[1:])
            self.binding = some_rows(whole.binding, start * inner, stop * inner)
            self._key_tensors = whole._key_tensors

    def run(self, given: Tensors, attends: bool, dropout_p: float, need_matrix: bool) -> Any:
        """The context and the weights or, unless it attends, None and the scores.

        given has the query and the optional tensors, under their names in `KINDS`.
        """
        route = route_of(*given.values(), *self._key_tensors)
        signature = None
        if route is DIRECT and self.binding is not None and dropout_p == 0:
            signature = _signature(given, attends)
            # The steps of a loop are alike, and what follows below was needless for the last one.
            last = self._last
            if last is not None and last[0] == signature:
                return _launch(last[1], given, route, need_matrix)

        if attends and self.keys.value is None:
            raise ValueError("attend needs values, but prepare got None for value; use scores")
        checked, fold = arguments.check_call(given, self.keys)
        if dropout_p != 0:
            checked["dropout"] = _draw_dropout(dropout_p, fold, self.keys.key.device)
        binding = self.binding
        if route in (COMPILED, REFERENCE) or not binding or binding.forced != backends.forced.name:
            binding = bind(self.keys, route)
        if binding is None or 0 in fold.weights_shape:
            return self._run_in_torch(checked, fold, attends, need_matrix, reference.scores)

        setting, key_side = _choose(binding, self.keys, fold, attends)
        if "key_projection" in checked:
            checked = self._compose_terms(checked, fold, setting.backend, attends)
        kernels = ("attend", "attend_backward") if attends else ("scores", "scores_backward")
        if lacking := backends.lacking(setting.backend, setting[0], *kernels, *key_side, *checked):
            score = _stand_in_for(lacking, setting.backend)
            return self._run_in_torch(checked, fold, attends, need_matrix, score)

        flat = _flatten(checked, fold, key_side["key"])
        if route is COMPILED and needs_gradient(*(key_side | flat).values()):
            originals = {
                **given,
                "key": self.keys.key,
                "value": self.keys.value,
                "score_vector": self.keys.score_vector,
            }
            key_side, flat = (_without_views(x, originals) for x in (key_side, flat))
        problem = problem_of(key_side | flat, setting) if route is DIRECT else None
        dispatch = _Dispatch(binding, key_side, setting, problem)
        if route is DIRECT and all(flat.get(name) is given[name] for name in given):
            self.plain_dispatch = dispatch
            if signature and binding is self.binding:
                self._last = signature, dispatch
        context, matrix = _launch(dispatch, flat, route, need_matrix)
        return fold.restore(context), fold.restore(matrix)

    def _compose_terms(self, checked: Tensors, fold: Fold, backend: str, attends: bool) -> Tensors:
        """Turn a low-rank term into the kind of term that the backend has."""
        dtype = self.keys.key.dtype  # autocast may give the results another
        if "history" in checked and backends.lacking(backend, "history", "filters"):
            checked = reference.with_features(checked)
            checked["key_features"] = checked["key_features"].to(dtype)
        beside_bias = "key_bias" in checked or 0 in checked["key_projection"].shape
        if not beside_bias and not backends.lacking(backend, "key_features", "key_projection"):
            return checked
        allowed, padding = checked.get("mask"), self.keys.padding if attends else None
        if padding is not None:
            padding = padding.unsqueeze(-2) if fold.queries else padding
            allowed = padding if allowed is None else allowed & padding
        # Autograd saves it, and the caller may edit theirs before the backward.
        checked = reference.with_bias(checked, None if allowed is None else allowed.clone())
        return {**checked, "key_bias": checked["key_bias"].to(dtype)}

    def _run_in_torch(
        self,
        checked: Tensors,
        fold: Fold,
        attends: bool,
        need_matrix: bool,
        score: Callable[..., Tensor],
    ) -> Outputs:
        """The reference, with the scores from `score`."""
        key, value, score_vector, padding, _, activation, slope = self.keys
        terms = {
            name: x if fold.queries else _with_query_axis(name, x) for name, x in checked.items()
        }
        query, mask = terms.pop("query"), terms.pop("mask", None)
        if not same_shape(query.shape[:-2], fold.batch):
            query = query.expand(*fold.batch, -1, -1)  # to the dimensions that only the values have
        context = None
        if attends:
            assert value is not None
            key, value = self._zeroed or reference.hide_keys(key, value, padding)
            allowed = None if padding is None else padding.unsqueeze(-2)
            if mask is not None:
                # Autograd saves it, and the caller may edit theirs before the backward.
                allowed = mask.clone() if allowed is None else mask & allowed
                key, value = reference.hide_keys(key, value, mask.any(-2))
            context, matrix = reference.attend(
                query, key, value, score_vector, activation, slope, allowed, score=score, **terms
            )
        else:
            matrix = score(query, key, score_vector, activation, slope, **terms).to(query.dtype)
        if not fold.queries:
            context, matrix = None if context is None else context.squeeze(-2), matrix.squeeze(-2)
        return context, matrix if need_matrix else None


# How calls on their own were served, by all that their checks look at. It holds no tensors.
_known_calls: dict[tuple[Any, ...], tuple[_Dispatch, frozenset[str]]] = {}
_MOST_KNOWN_CALLS = 1024


def attend_once(operands: Tensors, activation: str, negative_slope: float, need: bool) -> Any:
    """Attend with no memory, padding or dropout. need says whether to return the weights.

    Checks take longer than a short sentence's kernel, so a call like an earlier one skips them.
    """
    signature = _signature_of_whole_call(operands, activation, negative_slope)
    key, score_vector = operands["key"], operands["score_vector"]
    if signature and (known := _known_calls.get(signature)):
        dispatch, features = known
        if backends.load(dispatch.setting.backend).features is features:  # not another of that name
            return _launch(dispatch, operands, DIRECT, need)

    keys = arguments.check_keys(key, score_vector, activation, negative_slope)
    plan = Plan(arguments.add_value(keys, operands["value"]))
    given: Tensors = {name: operands[name] for name in ("query", "mask") if name in operands}
    outputs = plan.run(given, True, 0.0, need)
    plain = plan.plain_dispatch
    if signature and plain and all(x is operands[name] for name, x in plain.key_side.items()):
        if len(_known_calls) >= _MOST_KNOWN_CALLS:
            _known_calls.clear()
        dispatch = plain._replace(binding=plain.binding._replace(operands={}), key_side={})
        _known_calls[signature] = dispatch, backends.load(dispatch.setting.backend).features
    return outputs


def _signature_of_whole_call(
    operands: Tensors, activation: str, negative_slope: float
) -> tuple[Any, ...] | None:
    if route_of(*operands.values()) is not DIRECT:
        return None
    signature = _signature(operands, True)
    if not signature or type(activation) is not str or type(negative_slope) is not float:
        return None
    return *signature, activation, negative_slope, arguments.autocasts(operands["key"])


def _signature(given: Tensors, attends: bool) -> list[Any] | None:
    """All that checks, layout and the choice of a backend look at."""
    signature: list[Any] = [attends, backends.forced.name]
    try:
        for name, x in given.items():
            signature += name, x.shape, x.stride(), x.dtype, x.device, x.layout
    except (AttributeError, RuntimeError):  # no dense tensor, as the checks will say
        return None
    return signature


def _choose(binding: Binding, keys: Keys, fold: Fold, attends: bool) -> tuple[Setting, Operands]:
    """The backend for this many queries, and what it reads of the keys' side."""
    few, many = binding.choice
    name = few if few == many or not fold.folded or fold.folded[0] <= FEW_QUERIES else many
    unread = [] if attends else ["value", "live"]
    if name != few:
        unread.append("key_cache")  # it is another backend's
    key_side = binding.operands
    if unread:
        key_side = {name: x for name, x in key_side.items() if name not in unread}
    return Setting(keys.activation, keys.negative_slope, name), key_side


def _flatten(checked: Tensors, fold: Fold, key: Tensor) -> Operands:
    sizes = {"m": key.shape[1], "H": key.shape[2]}
    flat = {}
    for name, tensor in checked.items():
        axes = KINDS[name].axes
        if "n" in axes:
            # An axis that the keys lack does not broadcast.
            last = range(2 - len(axes), 0)
            tensor = fold.rows(tensor, *[sizes.get(axes[at], tensor.shape[at]) for at in last])
        flat[name] = laid_out(name, tensor)
    return flat


def _without_views(operands: Operands, originals: dict[str, Any]) -> Operands:
    """Copy what was reshaped. Inductor would save a view of an input, and miss an edit of that."""
    copies = {}
    for name, x in operands.items():
        own = originals.get(name) if x.is_floating_point() else None
        is_view = own is not None and (own.dim() != x.dim() or own.numel() != x.numel())
        copies[name] = operators.copy(x) if is_view else x
    return copies


def _launch(dispatch: _Dispatch, flat: Operands, route: Route, need_matrix: bool) -> Outputs:
    binding, key_side, setting, problem = dispatch
    operands = key_side | flat
    training = torch.is_grad_enabled() and needs_gradient(*operands.values())
    if problem is not None and not training:
        backend = backends.loaded[setting.backend]
        context, matrix = backend.forward(operands, problem, problem.dtype if need_matrix else None)
        if context is not None:
            return context, matrix  # only scores come in another dtype
    elif training and route is not COMPILED:
        call = operands, setting, problem, binding.deferred, binding.rows
        value_token = binding.value_token if "value" in operands else None
        context, matrix = Attention.apply(call, binding.key_token, value_token, *operands.values())
    else:
        context, matrix = operators.forward(operands, setting, training or bool(need_matrix))
    if matrix is None or not need_matrix:
        return context, None
    dtype = flat["query"].dtype
    return context, matrix if matrix.dtype == dtype else matrix.to(dtype)


def _draw_dropout(probability: float, fold: Fold, device: torch.device) -> Tensor:
    arguments.check_probability("dropout_p", probability)
    # Drawn by torch in float32, so that one seed drops the same weights everywhere.
    ones = torch.ones(fold.weights_shape, dtype=torch.float32, device=device)
    return torch.nn.functional.dropout(ones, probability)


def _with_query_axis(name: str, tensor: Tensor) -> Tensor:
    axes = KINDS[name].axes
    return tensor.unsqueeze(1 - len(axes)) if "n" in axes else tensor


def _stand_in_for(lacking: tuple[str, ...], backend: str) -> Callable[..., Tensor]:
    """What gives the scores of a call that needs features which its backend lacks."""
    essential = tuple([feature for feature in lacking if feature not in _COMPOSABLE])
    if essential:
        backends.refuse(backend, essential)
        return reference.scores
    return _scores_on_their_own


def _scores_on_their_own(
    query: Tensor, key: Tensor, score_vector: Tensor, activation: str, slope: float, **terms: Tensor
) -> Tensor:
    plan = Plan(arguments.check_keys(key, score_vector, activation, slope))
    return plan.run({"query": query, **terms}, False, 0.0, True)[1]
