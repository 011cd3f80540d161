"""Keys and values made ready once, for a loop that attends to them at every step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast import checks, dispatch
from attnfast.checks import Keys, Lengths
from attnfast.routing import Route, may_be_differentiated, route

# A tensor's name, the tensor, and the count of in-place edits that it had.
Watch = tuple[str, Tensor, int]


class Memory:
    """What `prepare` and a layer's `prepare` return. It is not built directly."""

    def __init__(
        self,
        keys: Keys,
        watched: Sequence[Watch] = (),
        *,
        once: bool = False,
        cache: bool = True,
        reread: Callable[[], Keys] | None = None,
    ) -> None:
        self._keys = keys
        self._watched = watched
        self._reread = reread
        self._prepared = None if once or reread else dispatch.prepare(keys, cache)

    def attend(
        self,
        query: Tensor,
        *,
        mask: Tensor | None = None,
        key_bias: Tensor | None = None,
        dropout_p: float = 0.0,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """As `additive_attention`, for one step (..., H) or for beams (..., n, H).

        mask is combined with the memory's padding, and may be edited once the call returns.
        key_bias, (..., m, H) for one step or (..., n, m, H), is added to the keys in this call.
        """
        keys, prepared = self._current_keys(), self._prepared
        if (
            mask is None
            and key_bias is None
            and dropout_p == 0
            and type(prepared) is dispatch.Fused
        ):
            found = dispatch.attend_usual_step(prepared, query, need_weights)
            if found is not None:
                return found
        return dispatch.attend(keys, query, mask, key_bias, dropout_p, need_weights, prepared)

    def scores(self, query: Tensor) -> Tensor:
        """As `additive_scores`: no mask is applied, not even the memory's padding."""
        return dispatch.scores(self._current_keys(), query, self._prepared)

    def select(self, index: Tensor | Sequence[int]) -> "Memory":
        """A copy with these rows of the first dimension: row numbers, or one boolean a row."""
        keys = self._current_keys()
        key, value, weight, padding, batch, activation, slope = keys
        assert value is not None
        rows = _check_index(index, batch, key.device)

        def pick(tensor: Tensor, trailing: int) -> Tensor:
            if tensor.dim() - trailing < len(batch) or tensor.shape[0] != batch[0]:
                return tensor.clone()  # shared by all rows
            return tensor.index_select(0, rows)

        picked_key = pick(key, 2)
        picked = Keys(
            picked_key,
            picked_key if value is key else pick(value, 2),
            pick(weight, 1),
            None if padding is None else pick(padding, 1),
            (rows.shape[0], *batch[1:]),
            activation,
            slope,
        )
        return type(self)(*self._rebuild(picked))

    def __repr__(self) -> str:
        key = self._keys.key
        count, width = key.shape[-2:]
        return f"Memory(batch={self._keys.batch}, keys={count}, width={width}, dtype={key.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Edit counts and the ledger of gradients mean nothing in a copy.
        return type(self), self._rebuild(self._current_keys())

    def _rebuild(self, keys: Keys) -> tuple[Any, ...]:
        """The arguments that make a memory like this one from other keys."""
        return (keys,)

    def _current_keys(self) -> Keys:
        if self._reread is not None:
            return self._reread()
        if not torch.compiler.is_compiling():
            for name, tensor, version in self._watched:
                if tensor._version != version:
                    hint = ", or give attend a mask that changes" if name == "mask" else ""
                    raise RuntimeError(
                        f"{name} was edited in place after prepare, so this memory is out of "
                        f"date; call prepare again{hint}"
                    )
        return self._keys


def watch(inputs: Mapping[str, object]) -> list[Watch]:
    """Note the edit counts of the inputs that have one. Inference tensors have none."""
    if torch.compiler.is_compiling():
        return []
    return [
        (name, tensor, tensor._version)
        for name, tensor in inputs.items()
        if isinstance(tensor, Tensor) and not tensor.is_inference()
    ]


def _check_keys(key: Tensor, value: Tensor, weight: Tensor, activation: str, slope: float) -> Keys:
    keys = checks.add_value(checks.check_keys(key, weight, activation, slope), value)
    if may_be_differentiated():
        return keys
    # As for any result of no_grad, nothing flows back through it later.
    assert keys.value is not None
    key, value, weight = (
        x.detach() if x.requires_grad else x for x in (keys.key, keys.value, keys.weight)
    )
    return Keys(key, value, weight, *keys[3:])


def build_keys(
    key: Tensor,
    value: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    key_lengths: Lengths | None,
    activation: str,
    negative_slope: float,
) -> Keys:
    keys = _check_keys(key, value, weight, activation, negative_slope)
    return checks.add_padding(keys, checks.check_padding(key, keys.batch, mask, key_lengths))


def make_memory(
    key: Tensor,
    value: Tensor,
    weight: Tensor,
    padding: Tensor | None,
    activation: str,
    watched: Sequence[Watch] | None,
) -> Memory:
    """For a layer, whose projected keys nobody else can edit. No `watched`: for a single call."""
    keys = checks.add_padding(_check_keys(key, value, weight, activation, 0.01), padding)
    return Memory(keys, once=True) if watched is None else Memory(keys, watched)


def prepare(
    key: Tensor,
    value: Tensor,
    weight: Tensor,
    *,
    mask: Tensor | None = None,
    key_lengths: Lengths | None = None,
    activation: str = "tanh",
    negative_slope: float = 0.01,
) -> Memory:
    """Make projected keys (..., m, H) and values (..., m, Dv) ready for a decoding loop.

    mask is a padding mask shaped (..., m); the other arguments are those of `additive_attention`.
    """

    def read() -> Keys:
        return build_keys(key, value, weight, mask, key_lengths, activation, negative_slope)

    keys = read()
    if torch.compiler.is_compiling():
        return Memory(keys)
    given = {"key": key, "value": value, "weight": weight, "mask": mask, "key_lengths": key_lengths}
    watched = watch(given)
    # An edit to an inference tensor leaves no trace, so nothing made from one may be kept.
    blind = {n: x for n, x in given.items() if isinstance(x, Tensor) and x.is_inference()}
    memory = Memory(keys, watched, cache="key" not in blind)
    if blind and not _reads_in_place(memory._prepared, blind):
        return Memory(keys, reread=read)
    return memory


def _reads_in_place(prepared: dispatch.Prepared, inputs: Mapping[str, Tensor]) -> bool:
    if not isinstance(prepared, dispatch.Fused):
        return False
    read = {**prepared.source._asdict(), "mask": prepared.live}
    return all(name in read and read[name].data_ptr() == x.data_ptr() for name, x in inputs.items())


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
        raise ValueError(f"index must have one dimension, got shape {checks.shape_of(index)}")
    if index.dtype == torch.bool:
        if len(index) != size:
            raise ValueError(f"index must have a boolean for each of {size} rows, got {len(index)}")
        return index.nonzero().squeeze(1).to(device)
    capturing = index.is_cuda and torch.cuda.is_current_stream_capturing()
    if route(index) is Route.DIRECT and not capturing and not index.is_meta:
        # Worth a read from a GPU, where a bad row would take the whole process down.
        for row in index.tolist():
            if not 0 <= row < size:
                raise IndexError(f"index must hold rows from 0 to {size - 1}, got {row}")
    return index.to(device)
