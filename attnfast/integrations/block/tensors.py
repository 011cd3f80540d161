"""The two kinds of tensor that a block hands to the user's code, and how they turn plain again.

A `Marked` tensor is real, and only reports what is done with it. A `Lazy` one has no data. Any use
that the algebra cannot follow computes it, by the user's own operators in their order, and the
same Python object becomes an ordinary tensor.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.core import torch_internals
from attnfast.core.routing import Provisional
from attnfast.core.torch_internals import storage_of, tree_map_only, without_subclass_functions
from attnfast.engine.passes.attention.recipe import Recipe
from attnfast.engine.passes.attention.sums import WEIGHTS
from attnfast.integrations.block.forms import Form
from attnfast.integrations.block.gradients import Recomputed
from attnfast.integrations.block.held import Read
from attnfast.integrations.block.report import PASSED_OVER, Site

# These read no element, and change nothing.
_PROPERTIES = "shape dtype device ndim is_cuda is_cpu layout is_nested is_sparse requires_grad"
_METHODS = "size dim numel stride __len__ is_contiguous is_floating_point"
_DESCRIBING = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_DESCRIBING |= {getattr(Tensor, name) for name in _METHODS.split()}


def mapped(x: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(x, kind):
        return change(x)
    if type(x) is dict:
        return {key: mapped(part, kind, change) for key, part in x.items()} if x else x
    if type(x) in (tuple, list):
        return type(x)([change(y) if isinstance(y, kind) else mapped(y, kind, change) for y in x])
    return x


class Fate:
    """What became of a node's lazy tensor. It outlives the node, and holds no data."""

    lazy: "weakref.ref[Lazy] | None" = None
    was_needed = False

    @property
    def is_kept(self) -> bool:
        return self.was_needed or (self.lazy is not None and self.lazy() is not None)


class Node:
    """One operation that is put off. Its arguments hold `Node`s and `Read`s for tensors."""

    def __init__(
        self,
        function: Any,
        arguments: Any,
        form: Form,
        reads: Mapping[Recipe, Read],
        sites: tuple[Site, ...],
        parents: list["Node"],
    ) -> None:
        self.function, self.arguments, self.form = function, arguments, form
        self.reads, self.sites, self.parents = reads, sites, parents
        self.depth: int = 1 + max([parent.depth for parent in parents], default=0)
        self.base: Node | None = (parents[0].base or parents[0]) if form.is_view else None
        self.fate = Fate()
        self.real: Tensor | None = None
        self.skipped_by: list[Any] = []  # the backward nodes of fused calls that went round it

    def lineage(self) -> Iterator["Node"]:
        yield self
        for parent in self.parents:
            yield from parent.lineage()

    def compute(
        self, of_node: Callable[["Node"], Tensor], of_read: Callable[..., Tensor]
    ) -> Tensor:
        private = set()

        def real(x: Node | Read) -> Tensor:
            if isinstance(x, Node):
                return of_node(x)
            private.add(storage_of(tensor := of_read(x)))
            return tensor.expand(x.shape)

        arguments, options = mapped(self.arguments, Node | Read, real)
        result, form = self.function(*arguments, **options), self.form
        if storage_of(result) in private or (result.stride() != form.stride and not form.is_view):
            return result.new_empty_strided(form.shape, form.stride).copy_(result)
        return result

    def value(self) -> Tensor:
        """As eager code would have it, with its place in autograd's graph."""
        if self.real is None:
            with self.form.mode.restored():
                result = self.compute(Node.alias, lambda read: read.tensor)
                self.real = result[...]
        return self.real

    def alias(self) -> Tensor:
        """What others compute from. If they held the value itself, it could not change hands."""
        return self.value()[...]

    def recomputed(self, *tensors: Tensor) -> Tensor:
        given = dict(zip(map(id, self.reads.values()), tensors, strict=True))

        def of_node(node: Node) -> Tensor:
            return node.compute(of_node, lambda read: given[id(read)])

        return of_node(self)


class Lazy(Provisional):
    node: Node
    pending: "Pending"
    history: Any  # its own backward node

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            if function in _DESCRIBING:
                return function(*args, **kwargs or {})
            result = Pending.follow(function, args, kwargs or {})
        if result is not NotImplemented:
            return result
        own_args, own_kwargs = tree_map_only(Lazy, _real, (args, kwargs or {}))
        result = function(*own_args, **own_kwargs)
        # An edit in place returns the tensor it was given, even one that could not turn plain.
        return args[0] if args and result is own_args[0] else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached by native code, such as TorchScript. Autograd has seen the call already."""

        def data(lazy: Lazy) -> Tensor:
            lazy.pending.settle_lazies(f"it goes to {operator}", swap=False)
            return lazy.node.value().detach()

        with without_subclass_functions():
            own_args, own_kwargs = tree_map_only(Lazy, data, (args, kwargs or {}))
            result = operator(*own_args, **own_kwargs)
        return args[0] if torch_internals.edited_arguments(operator) else result

    def settle(self) -> None:
        with without_subclass_functions():
            self.pending.settle_lazies("it goes to a kernel")


def _real(lazy: Lazy) -> Tensor:
    if type(lazy) is Lazy:
        lazy.settle()
    return lazy.node.value() if type(lazy) is Lazy else lazy


class Mark(NamedTuple):
    sites: tuple[Site, ...]
    reach: int  # through how many more operations it passes
    # For attention weights: how many there are, in a list that is emptied by their weighted sum.
    weights: list[int] | None = None


class Marked(Provisional):
    mark: Mark

    @classmethod
    def __torch_function__(
        cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with without_subclass_functions():
            if torch.compiler.is_compiling() or function in _DESCRIBING:
                return function(*args, **kwargs or {})
            if not all(kind in (Marked, Lazy, Tensor) for kind in kinds):
                tree_map_only(Marked, Marked.settle, (args, kwargs))
            elif Lazy in kinds:
                return NotImplemented
            else:
                return Pending.watch(function, args, kwargs or {})
        return function(*args, **kwargs or {})

    def settle(self) -> None:
        vars(self).pop("mark", None)
        self.__class__ = Tensor  # type: ignore[assignment]


class Pending:
    """The tensors of one block that are not plain yet."""

    # `operations` sets these. The first gives NotImplemented for a call that it cannot put off.
    follow: Callable[..., Any]
    watch: Callable[..., Any]

    def __init__(self) -> None:
        self._nodes: dict[Node, None] = {}
        self._marked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def mark(self, tensor: Tensor, mark: Mark) -> None:
        if type(tensor) is Tensor:
            tensor.__class__ = Marked
            tensor.mark, self._marked[id(tensor)] = mark, tensor  # type: ignore[attr-defined]

    def lazy(self, node: Node) -> Lazy:
        form = node.form
        layout = form.shape, form.stride, form.dtype, form.device
        make = functools.partial(torch_internals.tensor_without_data, Lazy, *layout)
        tensors = [read.tensor for read in node.reads.values()] if form.mode.records else []
        # An autograd.Function of the user's takes no notice of a subclass, only of its history.
        needs_history = any(x.requires_grad for x in tensors)
        lazy = (
            Recomputed.apply(make, node.recomputed, form.mode, *tensors)
            if needs_history
            else make()
        )
        with without_subclass_functions():
            lazy.node, lazy.pending, lazy.history = node, self, lazy.grad_fn
        self._track(lazy)
        return lazy

    def rebind(self, lazy: Lazy, node: Node) -> bool:
        """For an edit in place: make lazy stand for this node, unless a view shares its data."""
        old = lazy.node
        base = old.base or old
        if any((x.base or x) is base and x is not old for x in list(self._nodes)):
            return False
        new = self.lazy(node)
        self._untrack(old)
        self._untrack(node)
        swapped = _swap(lazy, new)
        self._track(lazy)
        return swapped

    def has(self, node: Node) -> bool:
        return node in self._nodes

    def is_trusted(self, node: Node, is_sum: bool) -> bool:
        """Whether a fused call may go round node in training.

        It must not if the user's code keeps the tensors on the way, and asks for their gradients.
        So the first call runs plainly, and the next one looks whether those tensors are gone.
        """
        site = node.sites[0]
        trusted, earlier = site.habits.trusted, site.habits.on_trial.pop(is_sum, None)
        if earlier is not None and not any(x.is_kept for x in earlier):
            trusted.add(is_sum)
        if is_sum not in trusted:
            site.habits.on_trial[is_sum] = [x.fate for x in node.lineage() if x is not node]
        return is_sum in trusted

    def settle(self, reason: str) -> None:
        if self._nodes:
            with without_subclass_functions():
                self.settle_lazies(reason)
        if self._marked:
            for tensor in list(self._marked.values()):
                if type(tensor) is Marked:
                    tensor.settle()
            self._marked.clear()

    def settle_lazies(self, reason: str, swap: bool = True) -> None:
        """All at once, so that none is computed from another after the user has edited that."""
        references = [x.fate.lazy() for x in list(self._nodes) if x.fate.lazy is not None]
        living = [lazy for lazy in references if lazy is not None]
        for node in [lazy.node for lazy in living if not lazy.node.fate.was_needed]:
            node.value()
            node.fate.was_needed = True
            for site in node.sites:
                (site.habits.summing if _is_sum(node) else site.habits.marking).withdraw()
                site.habits.trusted.clear()
            node.sites[0].note(PASSED_OVER, f"{_described(node)}, since {reason}")
        for lazy in living if swap else ():
            self._turn_plain(lazy)

    def _turn_plain(self, lazy: Lazy) -> None:
        node = lazy.node
        if lazy.grad_fn is not lazy.history:
            with node.form.mode.restored():  # an autograd.Function has edited it in place
                node.real, lazy.history = lazy.clone(), lazy.grad_fn
        self._untrack(node)
        if _swap(lazy, node.value()):
            node.real = None
            for backward in node.skipped_by:
                backward.register_prehook(functools.partial(_refuse_hooks, weakref.ref(lazy)))
        else:  # native code holds it, so for now it passes each call on to its value
            self._track(lazy)

    def _track(self, lazy: Lazy) -> None:
        nodes, node = self._nodes, lazy.node
        nodes[node] = None
        node.fate.lazy = weakref.ref(lazy, functools.partial(_forget, nodes, weakref.ref(node)))

    def _untrack(self, node: Node) -> None:
        self._nodes.pop(node, None)
        node.fate.lazy = None


def _forget(nodes: dict[Any, None], node: Callable[[], Node | None], _: object) -> None:
    nodes.pop(node(), None)


def _swap(first: Tensor, second: Tensor) -> bool:
    try:
        torch.utils.swap_tensors(first, second)
    except RuntimeError:
        return False
    return True


def _described(node: Node) -> str:
    activation = node.form.value.activation
    if activation is None:
        return "a large sum or projection"
    return "a weighted sum" if _is_sum(node) else f"a {activation[0]}"


def _is_sum(node: Node) -> bool:
    return node.form.value.activation == WEIGHTS


def _refuse_hooks(reference: Callable[[], Tensor | None], _: object) -> None:
    tensor = reference()
    if tensor is not None and (tensor.retains_grad or torch_internals.has_gradient_hooks(tensor)):
        raise RuntimeError(
            "the gradient of an attention activation is asked for, but attnfast.fused had computed "
            "the scores without it; call the model again, which now runs that part as written"
        )
