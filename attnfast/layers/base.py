"""What the layers share: input checks, masks, time-first inputs and `prepare`."""

from collections.abc import Sequence

from torch import Tensor, nn

from attnfast import checks, reference
from attnfast.checks import Lengths
from attnfast.memory import Memory, Watch, watch
from attnfast.routing import may_be_differentiated


class AttentionLayer(nn.Module):
    """A subclass says how it projects a query and how it makes a memory of the keys."""

    memory_type: type[Memory] = Memory

    def __init__(self, query_dim: int, key_dim: int, dropout: float, batch_first: bool) -> None:
        super().__init__()
        checks.check_sizes(query_dim=query_dim, key_dim=key_dim)
        checks.check_probability("dropout", dropout)
        self.query_dim, self.key_dim = query_dim, key_dim
        self.dropout, self.batch_first = dropout, batch_first

    def _project_query(self, query: Tensor) -> Tensor:
        raise NotImplementedError

    def _memorise(
        self, keys: Tensor, values: Tensor, padding: Tensor | None, watched: Sequence[Watch] | None
    ) -> Memory:
        """watched is None for a memory that serves a single call."""
        raise NotImplementedError

    def _any_parameter(self) -> Tensor | None:
        """The one whose device and dtype the inputs must have."""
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
        given = {"keys": keys, "values": values, "mask": mask, "key_lengths": key_lengths}
        keys, values = self._check_keys(keys, values)
        batch = checks.join_batch("values", values, 2, tuple(keys.shape)[:-2], keys)
        padding = checks.check_padding(keys, batch, mask, key_lengths)
        if padding is not None and may_be_differentiated():
            keys = _hide(keys, padding)
        parameters = {f"the layer's {name}": p for name, p in self.named_parameters()}
        return self._memorise(keys, values, padding, watch({**given, **parameters}))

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
        return context.movedim(-2, 0) if time_first else context, weights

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
            if type(keys) is not self.memory_type:
                raise TypeError("keys must be a memory from this layer's prepare, got another's")
            if values is not None or key_lengths is not None:
                name = "values" if values is not None else "key_lengths"
                raise ValueError(f"{name} must be None with a Memory: give it to prepare")
            key, padding = keys._keys.key, keys._keys.padding
            query, time_first = self._check_query(query, key)
            if (mask is not None or padding is not None) and may_be_differentiated():
                query = _hide(query, allowed_keys(query, key, mask, padding).any(-1))
            return query, keys, time_first

        keys, values = self._check_keys(keys, values)
        query, time_first = self._check_query(query, keys)
        padding = None
        if key_lengths is not None:
            padding = checks.check_padding(keys, _batch_of(query, keys), None, key_lengths)
        if (mask is not None or padding is not None) and may_be_differentiated():
            allowed = allowed_keys(query, keys, mask, padding)
            keys = _hide(keys, allowed if is_step(query, keys) else allowed.any(-2))
            query = _hide(query, allowed.any(-1))
        return query, self._memorise(keys, values, padding, None), time_first

    def _check_keys(self, keys: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor]:
        """Both with the batch first."""
        check_input("keys", keys, "key_dim", self.key_dim, 2, self._any_parameter())
        values = keys if values is None else values
        checks.check_tensor("values", values, "(B, m, Dv)", 2, keys)
        if self.batch_first:
            return keys, values
        return keys.movedim(0, -2), values.movedim(0, -2)

    def _check_query(self, query: Tensor, keys: Tensor) -> tuple[Tensor, bool]:
        check_input("query", query, "query_dim", self.query_dim, 1, self._any_parameter())
        time_first = not self.batch_first and query.dim() >= keys.dim()
        return query.movedim(0, -2) if time_first else query, time_first


def check_input(
    name: str, tensor: Tensor, size: str, width: int, rank: int, parameter: Tensor | None
) -> None:
    checks.check_tensor(name, tensor, f"(B, ..., {size})", rank, None)
    if tensor.shape[-1] != width:
        raise ValueError(
            f"{name} must end in the layer's {size}, {width}, got {checks.shape_of(tensor)}"
        )
    if parameter is None:
        return
    if tensor.device != parameter.device:
        raise ValueError(
            f"{name} must be on the layer's device, {parameter.device}, got {tensor.device}"
        )
    if tensor.dtype != parameter.dtype and not checks.autocasts(tensor):
        raise TypeError(
            f"{name} must have the layer's dtype, {parameter.dtype}, got {tensor.dtype}"
        )


def is_step(query: Tensor, keys: Tensor) -> bool:
    return query.dim() == keys.dim() - 1


def _batch_of(query: Tensor, keys: Tensor) -> tuple[int, ...]:
    trailing = 1 if is_step(query, keys) else 2
    return checks.join_batch("query", query, trailing, tuple(keys.shape)[:-2], keys)


def weights_shape(query: Tensor, keys: Tensor) -> tuple[int, ...]:
    queries = () if is_step(query, keys) else query.shape[-2:-1]
    return (*_batch_of(query, keys), *queries, keys.shape[-2])


def allowed_keys(
    query: Tensor, keys: Tensor, mask: Tensor | None, padding: Tensor | None
) -> Tensor:
    """Mask and padding, of which one may be None, as one mask with the rank of the weights."""
    shape, single = weights_shape(query, keys), is_step(query, keys)
    if padding is not None and not single:
        padding = padding.unsqueeze(-2)
    if mask is None:
        assert padding is not None
        return padding
    checks.check_mask(mask, shape, keys, "the weights", not single)
    # Autograd saves it, and the caller may edit theirs before the backward.
    return mask.clone() if padding is None else padding & mask


def _hide(rows: Tensor, used: Tensor) -> Tensor:
    """Zero the rows (..., r, D) that nothing uses: a NaN there would reach a Linear's gradient."""
    # A row that several batch entries share stays one row, and is used if any of them uses it.
    while used.dim() >= rows.dim():
        used = used.any(0)
    for dim in range(-used.dim(), 0):
        if rows.shape[dim - 1] == 1 and used.shape[dim] != 1:
            used = used.any(dim, keepdim=True)
    return reference.hide(rows, used)
