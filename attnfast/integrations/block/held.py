"""Private copies of the user's tensors, and the proof that a tensor still equals one.

No one else can edit a copy, so whatever is derived from it stays right. It stands in for a later
tensor only if that has the same bytes, and would send its gradient to the same place.
"""

import functools
import itertools
import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attnfast import backends
from attnfast.core import torch_internals
from attnfast.core.freshness import Watch
from attnfast.integrations.block.gradients import Mode

Derived = TypeVar("Derived")

# In lookups: how long a copy is kept unused, before and after it has first been of use.
_PATIENCE, _PATIENCE_IF_USED = 24, 128
_MOST_DERIVED = 6
# Backward nodes that their sizes and arguments describe in full.
_REARRANGING = re.compile(
    "(Alias|Clone|Expand|Permute|Repeat|ReshapeAlias|Select|Slice|Squeeze|T|ToCopy|Transpose"
    r"|UnsafeView|Unsqueeze|View)Backward\d"
)
_serials = itertools.count()


def can_compare(tensor: Tensor) -> bool:
    """On a GPU the host would have to wait for the answer, so there edits are counted instead."""
    return tensor.is_cpu


class Held:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.serial = tensor, next(_serials)
        self._derived: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """make(), once. The result must not refer to this object, or neither is ever freed."""
        result = self._derived.pop(key, None)
        self._derived[key] = result = make() if result is None else result
        if len(self._derived) > _MOST_DERIVED:
            del self._derived[next(iter(self._derived))]
        return result


class Read(NamedTuple):
    """A user's tensor as it was: the first rows of a copy, which broadcast to its shape."""

    held: Held
    tensor: Tensor
    shape: torch.Size


def first_rows(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if like.dim() == 0 or tensor.shape[0] == like.shape[0] else tensor[: len(like)]


def unexpanded(tensor: Tensor) -> Tensor:
    """With a size of 1 where `expand` has repeated it."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    if tensor.requires_grad and torch.is_grad_enabled():
        if type(tensor.grad_fn).__name__ != "ExpandBackward0" or _is_watched(tensor):
            return tensor
        # Only the sum of the gradient over what this very expand repeated is ever seen.
        before = torch_internals.saved_by(tensor.grad_fn)[0]
        before = (1,) * (len(strides) - len(before)) + before
        strides = tuple(size - 1 for size in before)
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]


def _is_watched(tensor: Tensor) -> bool:
    return tensor.retains_grad or torch_internals.has_gradient_hooks(tensor)


@functools.cache
def _rearranges(kind: type) -> bool:
    # A user's autograd.Function may have any name.
    is_built_in = not issubclass(kind, torch.autograd.function.BackwardCFunction)
    return is_built_in and _REARRANGING.fullmatch(kind.__name__) is not None


def _origin(tensor: Tensor) -> tuple[Hashable, Any]:
    """Where its gradient goes, and the object whose id that names. Its first rows go there too."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return None, None
    node, output = tensor.grad_fn, tensor.output_nr
    steps: list[Any] = []
    while node is not None and _rearranges(type(node)) and not _is_watched(tensor):
        if (step := _described(node, is_first=not steps)) is not None:
            steps.append(step)
        below, output = node.next_functions[0]
        if below is None:
            return object(), None
        node = below
    end = tensor if node is None else getattr(node, "variable", node)
    return (*steps, id(end), output), end


def _described(node: Any, is_first: bool) -> Hashable:
    """None for a step that takes the first rows, or all of them."""
    name, saved = type(node).__name__, torch_internals.saved_by(node)
    if name == "SliceBackward0" and is_first:
        dim, end, sizes, start, step = saved
        if not start and step == 1 and (dim == 0 or end is None or sizes[dim] <= end < 2**63):
            return None
    return None if name == "AliasBackward0" else (name, saved, torch_internals.result_of(node))


def _same_bytes(tensor: Tensor, copy: Tensor) -> bool:
    if not (tensor.is_contiguous() and copy.is_contiguous()):
        order = sorted(range(copy.dim()), key=copy.stride, reverse=True)
        tensor, copy = (x.detach().permute(order).contiguous() for x in (tensor, copy))
    address = tensor.data_ptr()
    compare = backends.loaded["cpu"].module.same_bytes  # type: ignore[attr-defined]
    return address != 0 and not tensor.is_neg() and compare(address, copy.data_ptr(), tensor.nbytes)


class _Entry:
    def __init__(self, tensor: Tensor, core: Tensor, origin: tuple[Hashable, Any]) -> None:
        self.held, self.origin = Held(core.clone()), origin
        self.expires = 0
        if not can_compare(core):
            self.place = core.data_ptr(), core.stride()
            self.watch = None if core.is_inference() else Watch.over({"it": tensor})

    def equals(self, core: Tensor) -> bool:
        copy = self.held.tensor
        if core.dim() > 0 and core.shape[0] > copy.shape[0]:
            return False
        if can_compare(core):
            return _same_bytes(core, copy if copy.is_contiguous() else first_rows(copy, core))
        is_unchanged = self.watch is not None and self.watch.change() is None
        return is_unchanged and self.place == (core.data_ptr(), core.stride())


class Holdings:
    """The copies that a block keeps. One that is no longer asked for is dropped."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[_Entry]] = {}
        self._clock = 0

    def clear(self) -> None:
        self._entries.clear()

    def read(self, tensor: Tensor, core: Tensor, mode: Mode) -> Read:
        """core is `unexpanded(tensor)`."""
        self._clock += 1
        shape, origin = tensor.shape, _origin(tensor)
        stream = torch_internals.current_cuda_stream(core.get_device()) if core.is_cuda else 0
        # Rows that stand for repeats of themselves are no first rows of anything else.
        repeats = None if core is tensor else (shape, core.shape)
        key = core.shape[1:], core.dim(), core.dtype, core.device, stream, mode, origin[0], repeats
        alike = self._entries.setdefault(key, [])
        for entry in reversed(alike):
            if entry.equals(core):
                entry.expires = self._clock + _PATIENCE_IF_USED
                break
        else:
            alike.append(entry := _Entry(tensor, core, origin))
            entry.expires = self._clock + _PATIENCE
        if self._clock % 8 == 0:
            self._drop_expired()
        return Read(entry.held, first_rows(entry.held.tensor, core), shape)

    def _drop_expired(self) -> None:
        kept = {k: [x for x in v if x.expires > self._clock] for k, v in self._entries.items()}
        self._entries = {key: alike for key, alike in kept.items() if alike}
