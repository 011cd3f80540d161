"""What the layers share: input checks, masks, time-first inputs and `prepare`."""

from typing import Any

import torch
from torch import Tensor, nn

from attnfast import backends
from attnfast.core import arguments, layout, masking, products
from attnfast.core.arguments import UNCHECKED, Keys, Lengths, is_step
from attnfast.core.copies import Copies, keys_to_keep
from attnfast.core.modules import any_parameter, recompute_weights, weights_of_linear
from attnfast.core.once import attend_once
from attnfast.core.operands import DOT, Tensors
from attnfast.core.plan import Plan
from attnfast.core.projection import Projection, project
from attnfast.core.routing import may_be_differentiated
from attnfast.core.scripting import not_scriptable
from attnfast.layers.repeated import RepeatedStep, signature_of_step
from attnfast.memory import Memory, kept_fresh

# What a layer scores with: the projected keys, the score vector, the activation and its slope.
Scoring = tuple[Tensor, Tensor | None, str, float]


@not_scriptable
class AttentionLayer(nn.Module):
    """A subclass says how it scores keys, and what it does to a query."""

    _caches_keys = True

    def __init__(self, query_dim: int, key_dim: int, dropout: float, batch_first: bool) -> None:
        super().__init__()
        arguments.check_sizes(query_dim=query_dim, key_dim=key_dim)
        arguments.check_probability("dropout", dropout)
        self.query_dim, self.key_dim = query_dim, key_dim
        self.dropout, self.batch_first = dropout, batch_first

    def _has_dot_scores(self) -> bool:
        return False

    def _scoring(self, keys: Tensor, for_memory: bool) -> Scoring:
        """A memory must get copies of the parameters."""
        raise NotImplementedError

    def _query_projection(self, keys: Keys) -> nn.Module | None:
        """The module that a query goes through, and a NaN in it through that module's gradient."""
        raise NotImplementedError

    def _with_query(self, given: Tensors, projected: Tensor, keys: Keys) -> None:
        given["query"] = projected

    def prepare(
        self,
        keys: Tensor,
        values: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        key_lengths: Lengths | None = None,
    ) -> Memory:
        """Project keys (B, m, key_dim) once, for `layer(query, memory)`. mask is (B, m)."""
        return self._prepare(self, keys, values, mask, key_lengths)

    def _prepare(
        self,
        owner: nn.Module,
        keys: Tensor,
        values: Tensor | None,
        mask: Tensor | None,
        key_lengths: Lengths | None,
    ) -> Memory:
        """owner is the layer whose changes outdate the memory: this one, or one that holds it."""

        def make(copies: Copies) -> Plan:
            recompute_weights(self)
            rows, contents = self._check_keys(keys, values)
            batch = arguments.join_batch("values", contents, 2, tuple(rows.shape)[:-2], rows)
            padding = copies.of_padding(rows, batch, mask, key_lengths)
            in_torch = self._has_dot_scores() and not has_dot_kernel(rows)
            # A NaN in the padding would reach torch's products, or the projection's gradient.
            hides = in_torch or (may_be_differentiated() and self._projects_keys())
            own = copies.of("keys", rows, padding if hides else None)
            if contents is not rows:
                contents = copies.of("values", contents, padding if in_torch else None)
            key, vector, activation, slope = self._scoring(own, True)
            value = own if contents is rows else contents
            kept = keys_to_keep(key, value, vector, activation, slope, padding)
            return Plan(kept, self._caches_keys, is_hidden=in_torch)

        given = {"keys": keys, "values": values, "mask": mask, "key_lengths": key_lengths}
        return kept_fresh(make, given, owner)

    def forward(
        self,
        query: Tensor,
        keys: Tensor | Memory,
        values: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        key_lengths: Lengths | None = None,
        need_weights: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend with query (B, n, query_dim), or with (B, query_dim) for one step.

        keys is (B, m, key_dim) or a `Memory`; values (B, m, Dv) default to the keys. Returns the
        context (B, n, Dv), and the weights (B, n, m) or None. One step has no n.
        """
        signature, drops = None, self.training and self.dropout != 0
        memory = self._repeatable(keys) if values is None and key_lengths is None else None
        if memory is not None:
            signature = signature_of_step(query, mask, not need_weights, self.batch_first, drops)
            last = memory._last_step
            if last is not None and last.signature == signature and memory._is_current():
                if (outputs := last.run(query, mask)) is not None:
                    return outputs
                signature = None  # it is recorded already

        query, checked, plan, time_first = self._read(query, keys, values, mask, key_lengths)
        given = {} if mask is None else {"mask": mask}
        context, weights = self._attend(query, checked, plan, given, True, need_weights)
        if memory is not None and signature is not None:
            attend = None if time_first or drops else memory._plan.repeater(given, need_weights)
            projection = self._query_projection(checked)
            memory._last_step = RepeatedStep(signature, query, projection, attend)
        return with_time_first(context) if time_first else context, weights

    def _repeatable(self, keys: Tensor | Memory) -> Memory | None:
        """The memory, if it watches this layer's weights and has served a step already."""
        if type(keys) is not Memory or torch.compiler.is_compiling():
            return None
        is_known = keys._plan.has_run and keys._layer is self
        return keys if is_known and self._only_projects() else None

    def _read(
        self,
        query: Tensor,
        keys: Tensor | Memory,
        values: Tensor | None,
        mask: Tensor | None,
        key_lengths: Lengths | None,
    ) -> tuple[Tensor, Keys, Plan | None, bool]:
        """The query with its batch first, the keys, a memory's plan, and whether time was first."""
        if isinstance(keys, Memory):
            if (keys._plan.keys.activation == DOT) != self._has_dot_scores():
                raise TypeError("keys must be a memory from this layer's prepare, got another's")
            if values is not None or key_lengths is not None:
                name = "values" if values is not None else "key_lengths"
                raise ValueError(f"{name} must be None with a Memory: give it to prepare")
            plan = keys._plan_for(self)
            query, time_first = self._check_query(query, plan.keys.key)
            return query, plan.keys, plan, time_first

        keys, values = self._check_keys(keys, values)
        query, time_first = self._check_query(query, keys)
        padding = None
        if key_lengths is not None:
            batch = _batch_of(query, keys)
            padding = arguments.lengths_to_padding(key_lengths, batch, keys.shape[-2], keys.device)
        is_masked = mask is not None or padding is not None
        trains_keys = is_masked and may_be_differentiated() and self._projects_keys()
        if trains_keys and not masking.is_known_finite(keys):
            allowed = allowed_keys(query, keys, mask, padding)
            used = allowed.clone() if is_step(query, keys) else allowed.any(-2)
            keys = masking.hide_unused(keys, used)
        key, vector, activation, slope = self._scoring(keys, False)
        return (
            query,
            Keys(key, values, vector, padding, UNCHECKED, activation, slope),
            None,
            time_first,
        )

    def _projects_keys(self) -> bool:
        return True

    def _attend(
        self,
        query: Tensor,
        keys: Keys,
        plan: Plan | None,
        given: Tensors,
        attends: bool,
        need_matrix: bool,
    ) -> Any:
        """As `Plan.run`, for a query that is not projected yet. given has the other tensors."""
        layer, projection = self._query_projection(keys), None
        if layer is not None and may_be_differentiated():
            projection = self._project_in_training(layer, query, keys, plan, given)
        else:
            self._with_query(
                given, query if layer is None else products.project(layer, query), keys
            )
        if not attends:
            given.pop("mask", None)
        dropout_p = self.dropout if self.training and attends else 0.0
        if plan is not None:
            return plan.run(given, attends, dropout_p, need_matrix, projection)
        operands = layout.operands_of(keys, attends) | given
        return attend_once(operands, keys.activation, keys.slope, dropout_p, need_matrix)

    def _project_in_training(
        self, layer: nn.Module, query: Tensor, keys: Keys, plan: Plan | None, given: Tensors
    ) -> Projection | None:
        """Add the query to `given`. Returns its projection, if that joins the attention's node."""
        mask, padding = given.get("mask"), keys.padding
        has_keys = padding is None or (plan is not None and plan.each_row_has_a_key)
        may_lack_keys = mask is not None or not has_keys

        def as_written() -> Tensor:
            rows = query
            if may_lack_keys and not masking.is_known_finite(rows):
                rows = masking.hide_unused(
                    rows, allowed_keys(rows, keys.key, mask, padding).any(-1)
                )
            return products.project(layer, rows)

        if plan is not None and not torch.compiler.is_compiling() and self._only_projects():
            weight, bias = weights_of_linear(layer) or (None, None)
            if weight is not None and bias is None:
                projection = project(query, weight, plan.of_layer, may_lack_keys, as_written)
                if projection is not None:
                    given["query"] = projection.result
                    return projection
        self._with_query(given, as_written(), keys)
        return None

    def _only_projects(self) -> bool:
        """Whether `_with_query` leaves a projected query as it is."""
        return True

    def _check_keys(self, keys: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor]:
        """Both with the batch first."""
        check_input("keys", keys, "key_dim", self.key_dim, 2, self)
        rows = keys if self.batch_first else keys.movedim(0, -2)
        if values is None or values is keys:
            return rows, rows
        arguments.check_tensor("values", values, "(B, m, Dv)", 2, keys)
        return rows, values if self.batch_first else values.movedim(0, -2)

    def _check_query(self, query: Tensor, keys: Tensor) -> tuple[Tensor, bool]:
        check_input("query", query, "query_dim", self.query_dim, 1, self, keys)
        time_first = not self.batch_first and query.dim() >= keys.dim()
        return query.movedim(0, -2) if time_first else query, time_first


def check_input(
    name: str,
    tensor: Tensor,
    size: str,
    width: int,
    rank: int,
    layer: nn.Module,
    like: Tensor | None = None,
) -> None:
    """like is known to suit the layer, so a tensor with its dtype and device does too."""
    arguments.check_tensor(name, tensor, "(B, ..., width)", rank, None)
    if tensor.shape[-1] != width:
        raise ValueError(
            f"{name} must end in the layer's {size}, {width}, got {arguments.shape_of(tensor)}"
        )
    if like is not None and tensor.dtype is like.dtype and tensor.device == like.device:
        return
    parameter = any_parameter(layer)
    if parameter is None:
        return
    if tensor.device != parameter.device:
        raise ValueError(
            f"{name} must be on the layer's device, {parameter.device}, got {tensor.device}"
        )
    if tensor.dtype != parameter.dtype and not arguments.autocasts(tensor):
        raise TypeError(
            f"{name} must have the layer's dtype, {parameter.dtype}, got {tensor.dtype}"
        )


def has_dot_kernel(keys: Tensor) -> bool:
    return backends.choose_for_dot_scores(keys.device, keys.dtype, backends.forced.name) is not None


def with_time_first(context: Tensor) -> Tensor:
    """Contiguous, as torch's layers return it, so that it can be viewed."""
    return context.movedim(-2, 0).contiguous()


def _batch_of(query: Tensor, keys: Tensor) -> tuple[int, ...]:
    trailing = 1 if is_step(query, keys) else 2
    return arguments.join_batch("query", query, trailing, tuple(keys.shape)[:-2], keys)


def weights_shape(query: Tensor, keys: Tensor) -> tuple[int, ...]:
    queries = () if is_step(query, keys) else query.shape[-2:-1]
    return (*_batch_of(query, keys), *queries, keys.shape[-2])


def allowed_keys(
    query: Tensor, keys: Tensor, mask: Tensor | None, padding: Tensor | None
) -> Tensor:
    """Mask and padding, of which one may be None, as one mask with the rank of the weights.

    It may be the caller's own, which autograd must not save: they may edit it before the backward.
    """
    single = is_step(query, keys)
    if mask is not None:
        arguments.check_mask(mask, weights_shape(query, keys), keys, "the weights", not single)
    allowed = masking.joined(mask, padding, single)
    assert allowed is not None
    return allowed
