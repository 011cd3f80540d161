"""What becomes of a torch function that is called on a marked or a lazy tensor."""

import itertools
import math
import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnfast import backends
from attnfast.core import torch_internals
from attnfast.core.operands import DTYPES
from attnfast.core.routing import DIRECT, route_of
from attnfast.integrations.block import forms
from attnfast.integrations.block.forms import Constant, Given
from attnfast.integrations.block.gradients import Mode
from attnfast.integrations.block.held import Held, Holdings, Read, unexpanded
from attnfast.integrations.block.report import DEFERRED, FUSED, PASSED_OVER, Site
from attnfast.integrations.block.tensors import Lazy, Mark, Marked, Node, Pending, mapped

# A tensor with fewer elements is built sooner than it is followed.
SMALLEST_LAZY = 1 << 16
_DEEPEST = 32


def _named(names: str) -> dict[Any, str]:
    owners = Tensor, torch, functional
    return {getattr(x, n): n.strip("_") for n in names.split() for x in owners if hasattr(x, n)}


_ADDING = _named("add __add__ __radd__ sub __sub__")
_MULTIPLYING = _named("mul __mul__ __rmul__")
_CONTRACTING = _named("matmul __matmul__ __rmatmul__ bmm mm mv einsum tensordot")
_TILING = _named("repeat tile repeat_interleave")
_COPYING = _named("contiguous reshape flatten clone cat concat")
# The result of these is still the query, in another shape or with a little added.
_PASSING = _ADDING | _MULTIPLYING | _COPYING | _TILING
_PASSING |= _named("view view_as reshape_as unflatten squeeze unsqueeze expand expand_as")
_PASSING |= _named("permute transpose t movedim __getitem__ to type_as float div __truediv__")
_FOLLOWED = _PASSING | _CONTRACTING | {Tensor.T.__get__: "T", Tensor.mT.__get__: "mT"}  # type: ignore[attr-defined]
_FOLLOWED |= _named("tanh relu leaky_relu neg __neg__ sum mean linear conv1d conv2d dropout")
_IN_PLACE = {
    function: getattr(functional if name == "leaky_relu" else Tensor, name.removeprefix("i"))
    for function, name in _named(
        "add_ __iadd__ sub_ __isub__ mul_ __imul__ div_ tanh_ relu_ leaky_relu_"
    ).items()
}
# They use only the shape of their second argument.
_WITH_SHAPE: dict[Any, Any] = {Tensor.expand_as: Tensor.expand, Tensor.view_as: Tensor.view}
_MAKING = _named("new_zeros new_ones new_full new_empty")
_SHOWING_ITS_TYPE = _named("__reduce_ex__ __deepcopy__ __repr__ __format__")
_CONSTANTS = (int, float, bool, str, type(None), type(...), torch.dtype, torch.device)


class Workspace:
    """What one block has put off, and what it holds."""

    def __init__(self) -> None:
        self.pending, self.holdings = Pending(), Holdings()
        self.sites: dict[int, Site] = {}  # by the id of the module


class _Current(threading.local):
    workspace: Workspace | None = None


current = _Current()


def obstacle() -> str | None:
    """Why everything must run as written for now."""
    if torch_internals.has_saved_tensor_hooks():
        return "it is checkpointed, or its saved tensors are hooked"
    if torch_internals.current_backward_pass() >= 0:
        return "it runs inside a backward pass"
    if route_of() is not DIRECT:
        return "it is being traced, transformed or watched by a dispatch mode"
    return None


def can_serve(tensor: Tensor) -> bool:
    return (
        tensor.dtype in DTYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and backends.choose(tensor.device, tensor.dtype, backends.forced.name) is not None
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


class _Unfollowed(Exception):
    pass


class _Call:
    """A call's arguments, sorted into what describes them and the tensors themselves."""

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        self.real: list[tuple[Tensor, Tensor]] = []
        self.parents: list[Node] = []
        self.sites: tuple[Site, ...] = ()
        self.weights: Mark | None = None
        self.device = torch.device("cpu")
        self.arguments = self._describe(args)
        self.options = tuple([(key, self._describe(x)) for key, x in kwargs.items()])

    def _describe(self, x: Any) -> Hashable:
        kind = type(x)
        if kind is Lazy:
            node = x.node
            if node.real is not None or node.depth > _DEEPEST:
                raise _Unfollowed
            self.parents.append(node)
            self.device = node.form.device
            return node.form
        if kind in (Tensor, Marked, nn.Parameter):
            return self._given(x)
        if kind in _CONSTANTS or kind is torch.memory_format:
            return Constant(kind, x)
        if kind is slice and all(type(n) in _CONSTANTS for n in (x.start, x.stop, x.step)):
            return Constant(kind, (x.start, x.stop, x.step))
        if kind in (tuple, list, torch.Size):
            return tuple([self._describe(part) for part in x])
        raise _Unfollowed

    def _given(self, x: Tensor) -> Given:
        if not can_serve(x):
            raise _Unfollowed
        is_weights = False
        if type(x) is Marked:
            is_weights = bool(x.mark.weights) and self.weights is None
            self.weights = x.mark if is_weights else self.weights
            self.sites += x.mark.sites
        core, self.device = unexpanded(x), x.device
        self.real.append((x, core))
        is_parameter = isinstance(torch_internals.viewed_tensor(x), nn.Parameter)
        return Given(x.shape, x.stride(), x.dtype, x.device, core.shape, is_parameter, is_weights)


def _read(workspace: Workspace, function: Any, tensor: Tensor, core: Tensor, mode: Mode) -> Read:
    # A query or weights are new at every step, so no earlier copy is worth a look.
    is_passing = type(tensor) is Marked or (type(tensor) is Tensor and function in _ADDING)
    if is_passing and 8 * core.numel() < SMALLEST_LAZY:
        return Read(Held(copy := core.clone()), copy, tensor.shape)
    return workspace.holdings.read(tensor, core, mode)


def put_off(function: Any, args: Any, kwargs: dict[str, Any], *sites: Site) -> Node | str:
    """The call as a node, or why it cannot be one."""
    workspace = current.workspace
    name = _FOLLOWED.get(function)
    if workspace is None or name is None or "out" in kwargs:
        return f"it goes to {getattr(function, '__name__', function)}"
    if reason := obstacle():
        return reason
    try:
        call = _Call(args, kwargs)
    except _Unfollowed:
        return f"it goes to {name}"
    mode = Mode.now(call.device.type)
    reads: dict[Any, Read] = {}
    for parent in call.parents:
        if parent.form.mode != mode or not workspace.pending.has(parent):
            return "the grad mode, autocast or the thread changes between its steps"
        for slot, read in parent.reads.items():
            if reads.setdefault(slot, read) is not read:
                return "two results of one module meet"
    form = forms.of_call(function, name, call.arguments, call.options, mode)
    if isinstance(form, str):
        return form
    own = [_read(workspace, function, tensor, core, mode) for tensor, core in call.real]
    reads.update(zip(form.slots, own, strict=True))
    unused = iter(own)
    arguments = mapped(
        (args, kwargs), Tensor, lambda x: x.node if type(x) is Lazy else next(unused)
    )
    if call.weights is not None and call.weights.weights:
        call.weights.weights.clear()
    # A mark earns credit only where it sets something off. Beside a lazy tensor it is needless.
    origins = [site for parent in call.parents for site in parent.sites] or call.sites + sites
    every_site = tuple(dict.fromkeys(origins))
    return Node(function, arguments, form, reads, every_site, call.parents)


def result_of(node: Node) -> Tensor:
    """A lazy tensor, or what a fused call gives if the node completes one."""
    assert current.workspace is not None
    form, pending = node.form, current.workspace.pending
    if form.program is None:
        return pending.lazy(node)
    trains = form.mode.records and any(x.tensor.requires_grad for x in node.reads.values())
    is_sum, site = form.fusion == "weighted sum", node.sites[0]
    if trains and node.parents and not pending.is_trusted(node, is_sum):
        result = node.value()
    else:
        result = form.program(node.reads)
        site.note(FUSED, str(form.fusion).partition(" with")[0])
        if trains:
            site.note(DEFERRED, f"the gradient of the {'values' if is_sum else 'keys'}")
            for skipped in itertools.islice(node.lineage(), 1, None):
                skipped.skipped_by.append(result.grad_fn)
    for each in node.sites:
        (each.habits.summing if is_sum else each.habits.marking).renew()
    if not is_sum and site.habits.summing.allows():
        pending.mark(result, Mark((site,), 16, [result.numel()]))
    return result


def follow(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a call with a lazy tensor."""
    if function in _WITH_SHAPE and len(args) == 2:
        with torch_internals.with_subclass_functions():
            return _WITH_SHAPE[function](args[0], args[1].shape)
    if function in _MAKING and type(like := args[0]) is Lazy:
        return function(torch.empty(0, dtype=like.dtype, device=like.device), *args[1:], **kwargs)
    if function is functional.dropout and (not kwargs.get("training") or kwargs.get("p") == 0):
        return args[0]
    in_place = function in _IN_PLACE or kwargs.get("inplace", False)
    if in_place:
        function = _IN_PLACE.get(function, function)
        kwargs = {key: x for key, x in kwargs.items() if key != "inplace"}
    node = put_off(function, args, kwargs)
    if isinstance(node, Node) and not in_place:
        return args[0] if node.form.is_its_input else result_of(node)
    if isinstance(node, Node) and type(lazy := args[0]) is Lazy:
        old, new = lazy.node.form, node.form
        is_alike = (old.shape, old.stride, old.dtype) == (new.shape, new.stride, new.dtype)
        if is_alike and new.program is None and lazy.pending.rebind(lazy, node):
            return lazy
    reason = node if isinstance(node, str) else "it edits a tensor that shares its data"
    lazies: list[Lazy] = []
    mapped((args, kwargs), Lazy, lazies.append)
    for pending in {lazy.pending for lazy in lazies}:
        pending.settle_lazies(reason)
    return NotImplemented


def _is_worth_following(function: Any, args: Any, mark: Mark) -> bool:
    """A quick look at the sizes, since nearly every call on a marked tensor is small."""
    operands = args[0] if type(args[0]) in (list, tuple) else args
    tensors = [x for x in operands if isinstance(x, Tensor)]
    largest = max(tensors, key=Tensor.numel)
    size = largest.numel()
    if mark.weights is not None:
        if size < SMALLEST_LAZY or size <= mark.weights[0]:
            return False
        defers = largest.requires_grad and torch.is_grad_enabled()
        return function in _MULTIPLYING or (function in _CONTRACTING and defers)
    if function in _TILING and len(tensors) == 1 and function is not torch.repeat_interleave:
        counts = args[1] if len(args) == 2 and isinstance(args[1], tuple | list) else args[1:]
        return size * math.prod(n for n in counts if type(n) is int) >= max(SMALLEST_LAZY, 2 * size)
    is_expanded = any(0 in x.stride() and x.numel() >= SMALLEST_LAZY for x in tensors)
    if function in _ADDING and len(tensors) == 2:
        pairs = itertools.zip_longest(*[reversed(x.shape) for x in tensors], fillvalue=1)
        total, smallest = math.prod(map(max, pairs)), min(x.numel() for x in tensors)
        return total >= SMALLEST_LAZY and (is_expanded or smallest < total)
    return is_expanded and function in _COPYING


def _watch(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a call with a marked tensor, and no lazy one."""
    marked: list[Marked] = []
    mapped((args, kwargs), Marked, marked.append)
    marks = [x.mark for x in marked if x.mark.weights != []]
    mark = next((x for x in marks if x.weights), marks[0] if marks else None)
    workspace = current.workspace
    # `nn.Parameter` wants a tensor whose `detach` has its own type.
    ends = function in _SHOWING_ITS_TYPE or (
        function is Tensor.detach and mark and not mark.weights
    )
    if ends or mark is None or workspace is None:
        for tensor in marked:
            Marked.settle(tensor)
        return function(*args, **kwargs)
    if function in _FOLLOWED and args and _is_worth_following(function, args, mark):
        node = put_off(function, args, kwargs)
        if isinstance(node, Node):
            return result_of(node)
        mark.sites[0].note(PASSED_OVER, f"a large result, since {node}")
    result = function(*args, **kwargs)
    if type(result) is Tensor and mark.reach > 0 and result.is_floating_point():
        passes = result.numel() <= mark.weights[0] if mark.weights else function in _PASSING
        if passes:
            workspace.pending.mark(result, Mark(mark.sites, mark.reach - 1, mark.weights))
    return result


Pending.follow, Pending.watch = staticmethod(follow), staticmethod(_watch)
