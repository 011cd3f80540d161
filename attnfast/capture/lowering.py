"""From Dynamo's graph to a Program: run the graph on fake tensors, and record its operators.

A fake tensor knows its storage and its symbolic strides, so a view needs no operation. An edit in
place becomes an operation that writes a new buffer, for which the storage stands from then on.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from attnfast.capture import decompositions
from attnfast.capture.attention.replay import example, is_ordinary, name_of, tensors_of
from attnfast.capture.dynamo import STEP_RESULTS
from attnfast.core import torch_internals
from attnfast.core.torch_internals import storage_of, tree_leaves
from attnfast.program.ir import Operation, Program, Size, View, mapped, simplified
from attnfast.runtime import definitions
from attnfast.runtime.refusal import Refusal, place_of

# These reach beyond a tensor's own elements.
_UNSAFE = ("as_strided", "as_strided_", "resize_", "resize_as_", "set_")
_ABOUT_METADATA = """
    can_cast dim is_complex is_contiguous is_floating_point is_non_overlapping_and_dense
    is_same_size is_signed is_strides_like_format numel promote_types result_type size
    storage_offset stride
    """.split()  # noqa: SIM905


def lower(graph: fx.Graph, inputs: Sequence[fx.Node], given: int) -> Program:
    """inputs are the graph's tensors, of which the first `given` belong to the step."""
    with recorded(graph, inputs, given) as (recorder, results):
        views = [recorder.view(x) for x in results]
        for at, view in enumerate(views):
            # The next step's state is gathered from these, into the buffers of this step's.
            is_in_the_way = view.buffer < len(inputs) or not view.is_contiguous
            if is_in_the_way and (not 0 < at < given or view != recorder.inputs[at]):
                views[at] = recorder.copy(view, view.laid_out(view.shape))
        return recorder.program(views)._replace(output_count=max(len(views) - given, 0))


@contextlib.contextmanager
def recorded(
    graph: fx.Graph, inputs: Sequence[fx.Node], editable: int
) -> Iterator[tuple["Recorder", list[Any]]]:
    """The graph's operations and its fake results. It may edit the first few of its inputs."""
    first = example(inputs[0])
    # Only in inference mode does a recorder see a composite operator, such as a cell, as a whole.
    # Autocast works on its parts, though.
    whole = not torch.is_autocast_enabled(first.device.type)
    with torch.inference_mode(whole), torch.no_grad(), torch_internals.with_fakes_like(first):
        values: dict[fx.Node, Any] = {node: _fresh(example(node)) for node in inputs}
        recorder = Recorder([values[node] for node in inputs], editable)
        for node in graph.nodes:
            if node.target is STEP_RESULTS or node.op == "output":
                yield recorder, [values[x] for x in tree_leaves(list(node.args[0]))]
                return
            if node.op == "placeholder":
                if not isinstance(values.setdefault(node, example(node)), Tensor | torch.SymInt):
                    raise Refusal("it hands torch an object that is no tensor, such as a generator")
                continue
            check_is_plain(node)
            try:
                with recorder:
                    values[node] = evaluate(node, values.__getitem__)
            except Refusal as refusal:
                raise Refusal(str(refusal), place_of(node)) from None


def _fresh(tensor: Tensor) -> Tensor:
    if not torch_internals.is_fake(tensor) or tensor.layout != torch.strided or tensor.is_complex():
        raise Refusal("it uses a tensor that is sparse, complex or of a subclass")
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def check_is_plain(node: fx.Node) -> None:
    """Python that Dynamo has not looked into would run once here, and never again."""
    name, module = name_of(node), getattr(node.target, "__module__", None) or ""
    is_ours = module.partition(".")[0] == "attnfast" or module.endswith(".attnfast")
    is_attribute = node.target in (getattr, torch_internals.DATA_ATTRIBUTE)
    if not (is_ordinary(node) or is_ours or module == "math" or is_attribute):
        raise Refusal(f"it calls {name}, which is no plain operator of torch", place_of(node))
    if free_unbacked_symbols([*tensors_of(node), *_numbers_of(node)]):
        reason = f"its {name} gives a size or a number that depends on the data"
        raise Refusal(reason, place_of(node))


def _numbers_of(node: fx.Node) -> list[Any]:
    symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
    return [x for x in tree_leaves(example(node)) if isinstance(x, symbolic)]


def evaluate(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    arguments, options = fx.node.map_arg((node.args, node.kwargs), value_of)
    if isinstance(node.target, str):
        return getattr(arguments[0], node.target)(*arguments[1:], **options)
    return node.target(*arguments, **options)


def size_of(size: Any) -> Size:
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    node: Any = size.node
    return simplified(node.shape_env.simplify(node.expr))


def _laid_out(buffer: int, tensor: Tensor, offset: Size = 0) -> View:
    shape = tuple(map(size_of, tensor.shape))
    # The stride of a single element means nothing, and would keep equal views from being equal.
    strides = [1 if a == 1 else size_of(b) for a, b in zip(shape, tensor.stride(), strict=True)]
    return View(buffer, shape, tuple(strides), offset, tensor.dtype, tensor.device)


class Recorder(torch_internals.DispatchMode):
    def __init__(self, inputs: Sequence[Tensor], editable: int) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.constants: dict[int, Tensor] = {}
        # By storage: the view of a buffer that now holds it, and a tensor with that view's layout.
        self.contents: dict[int | None, tuple[View, Tensor]] = {}
        self.buffers = 0
        self.inputs = tuple(map(self._in_new_buffer, inputs))
        self.stand_ins = inputs
        self.outside = {storage_of(x) for x in inputs[editable:]}

    def program(self, views: Sequence[View]) -> Program:
        program = Program((), self.inputs, self.constants, (), tuple(self.operations), tuple(views))
        symbols = {symbol for size in program.sizes() for symbol in size.free_symbols}
        return program._replace(symbols=tuple(sorted(symbols, key=str)))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace == "prim" or name.startswith("sym_") or name in _ABOUT_METADATA:
            return op(*args, **kwargs)
        with self:
            result: Any = NotImplemented
            if op in decompositions.OURS:
                result = decompositions.OURS[op](*args, **kwargs)
            elif name in decompositions.BY_TORCH:
                result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        named = torch_internals.named_arguments(op, args, kwargs)
        # A batch norm updates its statistics without declaring it.
        updates = named.get("running_mean") is not None and (
            named.get("training") or named.get("use_input_stats")
        )
        if name in _UNSAFE or updates or op.namespace not in ("aten", "attnfast"):
            raise Refusal(f"its {name} may reach beyond its own arguments and results")
        if name == "lift_fresh" and not torch_internals.is_fake(args[0]):
            result = _fresh(op(*args))
            self.constants[self._in_new_buffer(result).buffer] = args[0]
            return result
        arguments = mapped(named, lambda x: self.view(x) if isinstance(x, Tensor) else size_of(x))
        result = op(*args, **kwargs)
        self._record(op, named, arguments, [x for x in tree_leaves(result) if x is not None])
        return result

    def _record(self, op: Any, named: Any, arguments: Any, results: list[Any]) -> None:
        is_random = torch.Tag.nondeterministic_seeded in op.tags and named.get("dropout_p") != 0
        has_effects = is_random or not results
        operation = Operation(str(op), arguments, (), has_effects)
        if not all(isinstance(x, Tensor) for x in results):
            raise Refusal(f"its {operation.kind} reads a tensor into Python")
        if torch.Tag.inplace_view in op.tags:
            return
        if edited := torch_internals.edited_arguments(op):
            if edited != ["self"] or not isinstance(named["self"], Tensor):
                raise Refusal(f"its {operation.kind} writes into another argument than its first")
            return self._edit(named["self"], operation)
        old = [storage_of(x) in self.contents for x in results]
        if results and all(old):
            return  # views
        if any(old) or len(set(map(storage_of, results))) < len(results):
            raise Refusal(f"the results of its {operation.kind} share their memory")
        if operation.kind in ("clone", "_to_copy"):
            source, wanted = arguments["self"], _laid_out(-1, results[0])
            # No buffer is ever edited, so a copy with the same layout need not be made.
            is_alike = source._replace(buffer=-1, offset=0) == wanted
            held = source if is_alike else self.copy(source, wanted)
            self.contents[storage_of(results[0])] = held, results[0].detach()
            return
        views = tuple(map(self._in_new_buffer, results))
        self.operations.append(definitions.canonical(operation._replace(results=views)))

    def _edit(self, tensor: Tensor, operation: Operation) -> None:
        storage = storage_of(tensor)
        if storage in self.outside:
            raise Refusal(f"its {operation.kind} edits a tensor that is no part of the state")
        (whole, layout), part = self.contents[storage], self.view(tensor)
        is_whole = part == whole or (part.is_contiguous and part.extent == whole.extent)
        if operation.kind == "copy":
            new = self.copy(operation.arguments["src"], part)
        else:
            new = self._renumbered(part)
            self.operations.append(operation._replace(results=(new,)))
        updated = whole._replace(buffer=new.buffer, offset=0)
        if not is_whole:
            updated = self._renumbered(whole)
            arguments = {
                "whole": whole,
                "part": new,
                "offset": simplified(part.offset - whole.offset),
            }
            self.operations.append(Operation("update", arguments, (updated,)))
        self.contents[storage] = updated, layout

    def view(self, tensor: Tensor) -> View:
        if storage_of(tensor) not in self.contents:
            raise Refusal("it uses a tensor that Dynamo did not see")
        held, layout = self.contents[storage_of(tensor)]
        if tensor.dtype != held.dtype:
            raise Refusal("it views a tensor as another dtype")
        offset = size_of(tensor.storage_offset()) - size_of(layout.storage_offset()) + held.offset
        return _laid_out(held.buffer, tensor, simplified(offset))

    def _renumbered(self, view: View) -> View:
        self.buffers += 1
        return view._replace(buffer=self.buffers - 1, offset=0)

    def _in_new_buffer(self, tensor: Tensor) -> View:
        view = self._renumbered(_laid_out(-1, tensor))
        # The alias keeps the storage's identity taken, and outlasts a reshape in place.
        self.contents[storage_of(tensor)] = view, tensor.detach()
        return view

    def copy(self, source: View, layout: View) -> View:
        result = self._renumbered(layout)
        self.operations.append(Operation("copy", {"source": source}, (result,)))
        return result
