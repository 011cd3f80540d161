"""All that is decided about a call, so that a later one of its kind does only the work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnfast import backends, heuristics, reference
from attnfast.backends.base import Problem, problem_of
from attnfast.core import arguments, in_torch, layout, masking, operators
from attnfast.core.arguments import Keys
from attnfast.core.batch_dimensions import Fold, Shape, same_shape
from attnfast.core.deferred.keys import DeferredKeys
from attnfast.core.gradients import differentiable
from attnfast.core.operands import DOT, KEY_TERMS, Operands, Outputs, Setting, Tensors
from attnfast.core.projection import Projection
from attnfast.core.routing import (
    COMPILED,
    DIRECT,
    REFERENCE,
    Route,
    is_traced_for_search,
    needs_gradient,
    route_of,
)

# What torch can do around a backend's `scores` kernel.
_COMPOSABLE = ("attend", "attend_backward", "live", "mask", "dropout", "score_bias")


def backend_for(keys: Keys, dtype: torch.dtype, route: Route) -> str | None:
    """The backend whose kernels would read these keys, or None where torch must do the work."""
    key, forced = keys.key, backends.forced.name
    if route is REFERENCE:
        if forced not in (None, "reference") and keys.activation != DOT:
            raise RuntimeError(
                f"backend {forced!r} cannot serve this call: torch.func, forward-mode "
                "differentiation, tracing, export and tensor subclasses run on the reference"
            )
        return None
    choose = backends.choose_for_dot_scores if keys.activation == DOT else backends.choose
    name = choose(key.device, dtype, forced)
    return None if name is None or 0 in (*keys.batch, *key.shape[-2:]) else name


class Dispatch:
    """How the calls of one kind run. It holds no tensor.

    Calls are of a kind if their tensors have the same names, shapes, strides, dtypes and devices,
    and their options are the same.
    """

    def __init__(
        self,
        keys: Keys,
        given: Tensors,
        dtype: torch.dtype,
        route: Route,
        attends: bool,
        drops: bool,
    ) -> None:
        """It checks `given`: the query and the optional tensors, under their names in `KINDS`."""
        if attends and keys.value is None:
            raise ValueError("attend needs values, but prepare got None for value; use scores")
        self.fold = fold = arguments.check_call(given, keys)
        self.dtype, self.width = dtype, keys.key.shape[-1]
        self.score: Callable[..., Tensor] = reference.scores  # where no kernel attends
        self.composes_terms = self.has_groups = False
        # These three are known after the first run.
        self.problem: Problem | None = None
        self._to_lay_out: list[tuple[str, Shape | None]] | None = None  # with `_shape_if_reshaped`
        self.takes_them_as_they_come = False

        name = backend_for(keys, dtype, route)
        if name is not None and (0 in fold.weights_shape or self._suits_sdpa(keys, route)):
            name = None
        if name is not None:
            name = self._unless_lacking(name, keys, given, attends, drops)
        if name is not None and not any([term in given for term in KEY_TERMS]):  # noqa: C419
            rows = layout.distinct_rows(keys, name, route)
            if not same_shape(rows, keys.batch):
                self.has_groups = True
                self.fold = Fold(rows, fold.batch, fold.queries, fold.weights_shape[-1])
        self.on_kernel = name is not None
        # Whether a kernel's gradient for the query has the shape that the query came in.
        self.takes_query = (
            route is DIRECT
            and self.fold.is_flat
            and given["query"].shape[:-1] == fold.weights_shape[:-1]
        )
        self.setting = Setting(keys.activation, keys.slope, name or "reference")
        # A call that falls to the reference is decided anew, since it may have to warn or raise.
        self.is_lasting = self.on_kernel or keys.activation == DOT

    def _suits_sdpa(self, keys: Keys, route: Route) -> bool:
        if keys.activation != DOT or not self.fold.folded:
            return False
        if keys.key.is_cpu and is_traced_for_search():
            return False
        queries = self.fold.folded[0]
        if queries <= heuristics.MOST_QUERIES_OF_A_DOT_KERNEL:
            return False
        # Compiled code must not come to depend on more sizes.
        return route is COMPILED or self.fold.pairs > heuristics.MOST_PAIRS_OF_A_DOT_KERNEL

    def _unless_lacking(
        self, name: str, keys: Keys, given: Tensors, attends: bool, drops: bool
    ) -> str | None:
        """The backend, if it has all that the call needs."""
        needed = [*layout.operands_of(keys, attends), *given]
        if drops:
            needed.append("dropout")
        if "key_projection" in given:
            self.composes_terms = _must_compose(given, name) or bool(backends.lacking(name, *given))
        if self.composes_terms:
            needed = [x for x in needed if x not in KEY_TERMS]
            if _must_compose(given, name):
                needed.append("key_bias")
        kernels = ("attend", "attend_backward") if attends else ("scores", "scores_backward")
        lacking = backends.lacking(name, keys.activation, *kernels, *needed)
        if essential := tuple([feature for feature in lacking if feature not in _COMPOSABLE]):
            backends.refuse(name, essential)
        elif lacking:
            self.score = _scores_on_their_own
        return None if lacking else name

    def run(
        self,
        operands: Operands,
        route: Route,
        dropout_p: float,
        need_matrix: bool,
        is_hidden: bool = False,
    ) -> Outputs:
        """The context and the weights or, without values, None and the scores.

        The operands are all of the call's, in the caller's shapes. is_hidden says that the padding
        of keys and values holds zeros.
        """
        if self.on_kernel:
            padding = operands.get("live")
            return self.launch(
                self.laid_out(operands, padding, route, dropout_p), route, need_matrix
            )
        if dropout_p != 0:
            arguments.check_probability("dropout_p", dropout_p)
        cast = {
            name: x if name == "score_vector" else layout.in_dtype(name, x, self.dtype)
            for name, x in operands.items()
        }
        if self.setting.activation == DOT and "value" in cast:
            options = self.setting.slope, dropout_p, is_hidden, need_matrix
            return in_torch.attend_by_dot_products(cast, self.fold, *options)
        if dropout_p != 0:
            cast["dropout"] = self._draw_dropout(dropout_p, cast["query"])
        how = self.fold, self.setting, self.score
        return in_torch.by_reference(cast, *how, is_hidden, need_matrix)

    def laid_out(
        self, operands: Operands, padding: Tensor | None, route: Route, dropout_p: float
    ) -> Operands:
        """These operands as the kernel reads them, with the dropout. It may edit the dict."""
        if dropout_p != 0:
            operands["dropout"] = self._draw_dropout(dropout_p, operands["query"])
        if self.has_groups:
            operands["group_vectors"] = operands.pop("score_vector")
        if self._to_lay_out is not None and route is DIRECT:
            key = operands.get("key")
            for name, shape in self._to_lay_out:
                x = operands[name]
                if x is key and name == "value":  # the key came first
                    operands[name] = operands["key"]
                else:
                    operands[name] = self._lay_out(name, x) if shape is None else x.reshape(*shape)
            return operands

        given = self._compose_terms(operands, padding) if self.composes_terms else operands
        flat: Operands = {}
        for name, x in given.items():
            is_key = name == "value" and x is given["key"]
            flat[name] = flat["key"] if is_key else self._lay_out(name, x)
        if route is COMPILED and needs_gradient(*flat.values()):
            return _without_views(flat, operands)
        if route is DIRECT and not self.composes_terms:
            changed = [name for name, x in flat.items() if x is not given[name]]
            self._to_lay_out = [(x, self._shape_if_reshaped(given[x], flat[x])) for x in changed]
            self.takes_them_as_they_come = not (changed or dropout_p != 0 or self.has_groups)
        return flat

    def _shape_if_reshaped(self, tensor: Tensor, flat: Tensor) -> Shape | None:
        """The shape of the tensor as laid out, if `reshape` alone gives that."""
        if tensor.dtype is not flat.dtype or tensor.numel() != flat.numel():
            return None
        is_reshaped = self.fold.is_in_order and tensor.is_contiguous()
        return tuple(flat.shape) if is_reshaped else None

    def launch(
        self,
        operands: Operands,
        route: Route,
        need_matrix: bool,
        deferred: DeferredKeys | None = None,
        projection: Projection | None = None,
    ) -> Outputs:
        """Run the kernel on all the operands, which are `laid_out`."""
        dtype, setting, problem = self.dtype, self.setting, None
        if route is DIRECT and (problem := self.problem) is None:
            problem = self.problem = problem_of(operands, setting)
        trains = projection is not None or (
            torch.is_grad_enabled() and needs_gradient(*operands.values())
        )
        if trains and route is not COMPILED:
            context, matrix = differentiable(operands, setting, problem, deferred, projection)
        elif problem is not None:
            backend = backends.loaded[setting.backend]
            context, matrix = backend.forward(operands, problem, dtype if need_matrix else None)
        else:
            context, matrix = operators.forward(operands, setting, trains or bool(need_matrix))
        if matrix is None or not need_matrix:
            matrix = None
        elif matrix.dtype is not dtype:
            matrix = matrix.to(dtype)
        if self.fold.is_flat:
            return context, matrix
        return self.fold.restore(context), self.fold.restore(matrix)

    def _lay_out(self, name: str, tensor: Tensor) -> Tensor:
        tensor = layout.in_dtype(name, tensor, self.dtype)
        return layout.of_call(name, tensor, self.fold, self.width)

    def _draw_dropout(self, probability: float, like: Tensor) -> Tensor:
        arguments.check_probability("dropout_p", probability)
        # Drawn by torch in float32, so that one seed drops the same weights everywhere.
        ones = like.new_ones(self.fold.weights_shape, dtype=torch.float32)
        return functional.dropout(ones, probability)

    def _compose_terms(self, operands: Operands, padding: Tensor | None) -> Operands:
        """Turn a low-rank term into the kind of term that the backend has."""
        backend = self.setting.backend
        cast = {
            name: layout.in_dtype(name, x, self.dtype) if name in KEY_TERMS else x
            for name, x in operands.items()
        }
        if not _must_compose(cast, backend):
            return reference.with_features(cast)
        mask = cast.get("mask")
        allowed = masking.joined(mask, padding, not self.fold.queries)
        # Autograd saves it, and the caller may edit theirs before the backward.
        return reference.with_bias(cast, None if allowed is None else allowed.clone())


def _must_compose(given: Tensors, backend: str) -> bool:
    """Whether a low-rank term has to be built in full, as a key bias."""
    return (
        "key_bias" in given
        or 0 in given["key_projection"].shape
        or bool(backends.lacking(backend, "key_features", "key_projection"))
    )


def _without_views(operands: Operands, originals: Operands) -> Operands:
    """Copy what was reshaped. Inductor would save a view of an input, and miss an edit of that."""
    copies = {}
    for name, x in operands.items():
        own = originals.get(name) if x.is_floating_point() else None
        is_view = own is not None and (own.dim() != x.dim() or own.numel() != x.numel())
        copies[name] = operators.copy(x) if is_view else x
    return copies


def _scores_on_their_own(
    query: Tensor, key: Tensor, score_vector: Tensor, activation: str, slope: float, **terms: Tensor
) -> Any:
    keys = arguments.check_keys(key, score_vector, activation, slope)
    given = {"query": query, **terms}
    operands = layout.operands_of(keys) | given
    route = route_of(*operands.values())
    return Dispatch(keys, given, key.dtype, route, False, False).run(operands, route, 0.0, True)[1]
