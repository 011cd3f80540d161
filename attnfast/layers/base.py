"""What the layers share: input checks, masks, time-first inputs and `prepare`."""

from typing import Any

from torch import Tensor, nn

from attnfast import reference
from attnfast.core import arguments
from attnfast.core.arguments import Lengths, is_step
from attnfast.core.modules import any_parameter, recompute_weights
from attnfast.core.routing import may_be_differentiated
from attnfast.core.scripting import not_scriptable
from attnfast.memory import Memory, kept_fresh


@not_scriptable
class AttentionLayer(nn.Module):
    """A subclass says how it projects a query and how it makes a memory of the keys."""

    _memory_types: tuple[type[Memory], ...] = (Memory,)

    def __init__(self, query_dim: int, key_dim: int, dropout: float, batch_first: bool) -> None:
        super().__init__()
        arguments.check_sizes(query_dim=query_dim, key_dim=key_dim)
        arguments.check_probability("dropout", dropout)
        self.query_dim, self.key_dim = query_dim, key_dim
        self.dropout, self.batch_first = dropout, batch_first

    def _project_query(self, query: Tensor) -> Tensor:
        raise NotImplementedError

    def _memorise(
        self, keys: Tensor, values: Tensor, padding: Tensor | None, reused: bool
    ) -> Memory:
        """reused is False for a memory that serves a single call."""
        raise NotImplementedError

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

        def make(keys: Tensor, values: Any, mask: Any, key_lengths: Any) -> Memory:
            recompute_weights(self)
            rows, contents = self._check_keys(keys, values)
            batch = arguments.join_batch("values", contents, 2, tuple(rows.shape)[:-2], rows)
            padding = arguments.check_padding(rows, batch, mask, key_lengths)
            if padding is not None and may_be_differentiated():
                rows = _hide(rows, padding)
            return self._memorise(rows, contents, padding, True)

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
        query, memory, time_first = self._read(query, keys, values, mask, key_lengths)
        context, weights = memory.attend(
            self._project_query(query),
            mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
            need_weights=need_weights,
        )
        return with_time_first(context) if time_first else context, weights

    def _read(
        self,
        query: Tensor,
        keys: Tensor | Memory,
        values: Tensor | None,
        mask: Tensor | None,
        key_lengths: Lengths | None,
    ) -> tuple[Tensor, Memory, bool]:
        """The query with its batch first, a memory, and whether the query had time first."""
        if isinstance(keys, Memory):
            if type(keys) not in self._memory_types:
                raise TypeError("keys must be a memory from this layer's prepare, got another's")
            if values is not None or key_lengths is not None:
                name = "values" if values is not None else "key_lengths"
                raise ValueError(f"{name} must be None with a Memory: give it to prepare")
            key, _, _, padding, _, _, _ = keys._keys_for(self)
            query, time_first = self._check_query(query, key)
            if (mask is not None or padding is not None) and may_be_differentiated():
                query = _hide(query, _has_key(query, key, mask, padding))
            return query, keys, time_first

        keys, values = self._check_keys(keys, values)
        query, time_first = self._check_query(query, keys)
        padding = None
        if key_lengths is not None:
            padding = arguments.check_padding(keys, _batch_of(query, keys), None, key_lengths)
        if (mask is not None or padding is not None) and may_be_differentiated():
            allowed = allowed_keys(query, keys, mask, padding)
            keys = _hide(keys, allowed if is_step(query, keys) else allowed.any(-2))
            query = _hide(query, allowed.any(-1))
        return query, self._memorise(keys, values, padding, False), time_first

    def _check_keys(self, keys: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor]:
        """Both with the batch first."""
        check_input("keys", keys, "key_dim", self.key_dim, 2, self)
        values = keys if values is None else values
        arguments.check_tensor("values", values, "(B, m, Dv)", 2, keys)
        if self.batch_first:
            return keys, values
        return keys.movedim(0, -2), values.movedim(0, -2)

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
    """Mask and padding, of which one may be None, as one mask with the rank of the weights."""
    allowed = _joined(query, keys, mask, padding)
    # Autograd saves it, and the caller may edit theirs before the backward.
    return allowed.clone() if allowed is mask else allowed


def _has_key(query: Tensor, keys: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    return _joined(query, keys, mask, padding).any(-1)


def _joined(query: Tensor, keys: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    shape, single = weights_shape(query, keys), is_step(query, keys)
    if padding is not None and not single:
        padding = padding.unsqueeze(-2)
    if mask is None:
        assert padding is not None
        return padding
    arguments.check_mask(mask, shape, keys, "the weights", not single)
    return mask if padding is None else padding & mask


def _hide(rows: Tensor, used: Tensor) -> Tensor:
    """Zero the rows (..., r, D) that nothing uses: a NaN there would reach a Linear's gradient."""
    # A row that several batch entries share stays one row, and is used if any of them uses it.
    while used.dim() >= rows.dim():
        used = used.any(0)
    for dim in range(-used.dim(), 0):
        if rows.shape[dim - 1] == 1 and used.shape[dim] != 1:
            used = used.any(dim, keepdim=True)
    return reference.hide(rows, used)
