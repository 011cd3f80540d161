"""From an fx graph to a Program: run the graph on fake tensors, and record its operators.

A fake tensor knows its storage and its symbolic strides, so a view needs no operation. An edit in
place becomes an operation that writes a new buffer, for which the storage stands from then on.
"""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx

from attnfast.capture import decompositions
from attnfast.capture.dynamo import SET_GRAD_MODE, STEP_RESULTS
from attnfast.core import compiler_internals
from attnfast.core.compiler_internals import is_fake, tree_leaves
from attnfast.core.torch_internals import edited_arguments, storage_of
from attnfast.program.ir import Operation, Program, View, copy_of, mapped, symbols_in
from attnfast.runtime import definitions, fx_graphs
from attnfast.runtime.fx_graphs import example, name_of, seen_shape, size_of, view_of
from attnfast.runtime.refusal import Refusal, place_of

Named = dict[str, Any]  # an operator's arguments
# These reach beyond a tensor's own elements.
_UNSAFE = ("as_strided", "as_strided_", "resize_", "resize_as_", "set_")
_ABOUT_METADATA = """
    can_cast dim is_complex is_contiguous is_floating_point is_non_overlapping_and_dense
    is_same_size is_signed is_strides_like_format numel promote_types result_type size
    storage_offset stride
    """.split()  # noqa: SIM905


@contextlib.contextmanager
def recorded(
    graph: fx.Graph, inputs: Sequence[fx.Node], editable: int
) -> Iterator[tuple["Recorder", list[Tensor]]]:
    """Yield a recording of the graph, and its fake results. It may edit `editable` inputs."""
    first = example(inputs[0])
    # Only in inference mode does a recorder see a composite operator, such as a cell, as a whole.
    # Autocast works on its parts, though.
    whole = not torch.is_autocast_enabled(first.device.type)
    with torch.inference_mode(whole), torch.no_grad(), compiler_internals.with_fakes_like(first):
        values = {node: example(node) for node in fx_graphs.placeholders(graph)}
        values |= {node: _fresh(example(node)) for node in inputs}
        recorder = Recorder({node.meta["source"]: values[node] for node in inputs}, editable)
        for node in [x for x in graph.nodes if x not in values and x.target is not SET_GRAD_MODE]:
            if node.target is STEP_RESULTS or node.op == "output":
                break
            recorder.origin = fx_graphs.origin_of(node)
            try:
                if "nesting" in node.meta:
                    raise Refusal("it switches autocast on or off")
                with recorder:
                    values[node] = fx_graphs.evaluate(node, values.__getitem__)
            except Refusal as refusal:
                raise Refusal(str(refusal), place_of(node)) from None
        for own in filter(fx_graphs.is_tensor, values):
            if seen_shape(values[own]) != seen_shape(example(own)):
                raise Refusal(f"torch infers two shapes for its {name_of(own)}", place_of(own))
        yield recorder, [values[x] for x in tree_leaves(list(node.args[0]))]


def _fresh(tensor: Tensor) -> Tensor:
    if not is_fake(tensor) or tensor.layout != torch.strided or tensor.is_complex():
        raise Refusal("it uses a tensor that is sparse, complex or of a subclass")
    return fx_graphs.fresh_like(tensor)


class Recorder(compiler_internals.DispatchMode):
    def __init__(self, inputs: dict[str, Tensor], editable: int) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.constants: dict[View, Any] = {}
        # By storage: the view of a buffer that now holds it, and a tensor with that view's layout.
        self.contents: dict[int | None, tuple[View, Tensor]] = {}
        self.overwritten: set[int] = set()  # the inputs that one edit has written wholly
        self.origin: dict[str, Any] = {}  # of the present node
        self._numbers, self.names, self.stand_ins = count(), tuple(inputs), list(inputs.values())
        self.inputs, self._editable = tuple(map(self._in_new_buffer, self.stand_ins)), editable
        self._places = {storage_of(x): at for at, x in enumerate(self.stand_ins)}

    def program(self, results: Sequence[View]) -> Program:
        symbols = sorted(symbols_in([self.inputs, results, self.operations]))
        inputs = self.inputs, self.names, self.constants
        return Program(tuple(symbols), *inputs, (), tuple(self.operations), tuple(results))

    def edited_inputs(self) -> dict[int, View]:
        """Map each input that was edited to the view that holds its last value."""
        last = [self.contents[storage_of(x)][0] for x in self.stand_ins]
        return {at: view for at, view in enumerate(last) if view != self.inputs[at]}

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
        named = compiler_internals.named_arguments(op, args, kwargs)
        updates = definitions.updated_statistics(named)
        if name in _UNSAFE or updates or op.namespace not in ("aten", "attnfast"):
            raise Refusal(f"its {name} may reach beyond its own arguments and results")
        if name == "lift_fresh" and not is_fake(args[0]):
            result = _fresh(op(*args))
            self.constants[self._in_new_buffer(result)] = compiler_internals.numbers_in(args[0])
            return result
        arguments = mapped(named, lambda x: self.view(x) if isinstance(x, Tensor) else size_of(x))
        result = op(*args, **kwargs)
        self._record(op, named, arguments, [x for x in tree_leaves(result) if x is not None])
        return result

    def _record(self, op: Any, named: Named, arguments: Named, results: list[Any]) -> None:
        has_effects = definitions.draws(op, named) or not results
        operation = Operation(str(op), arguments, (), has_effects, **self.origin)
        if not all(isinstance(x, Tensor) for x in results):
            raise Refusal(f"its {operation.kind} reads a tensor into Python")
        if torch.Tag.inplace_view in op.tags:
            return
        if edited := edited_arguments(op):
            if edited != ["self"] or not isinstance(named["self"], Tensor):
                raise Refusal(f"its {operation.kind} writes into another argument than its first")
            return self._edit(named["self"], operation)
        old = [storage_of(x) in self.contents for x in results]
        if results and all(old):
            return  # views
        if any(old) or len(set(map(storage_of, results))) < len(results):
            raise Refusal(f"the results of its {operation.kind} share their memory")
        if operation.kind in ("clone", "_to_copy"):
            source, wanted = arguments["self"], view_of(-1, results[0])
            # No buffer is ever edited, so a copy with the same layout need not be made.
            is_alike = source._replace(buffer=-1, offset=0) == wanted
            held = source if is_alike else self.copy(source, wanted)
            self.contents[storage_of(results[0])] = held, results[0].detach()
            return
        views = tuple(map(self._in_new_buffer, results))
        self.operations.append(definitions.canonical(operation._replace(results=views)))

    def _edit(self, tensor: Tensor, operation: Operation) -> None:
        place = self._places.get(storage := storage_of(tensor), -1)
        if place >= self._editable:
            raise Refusal(f"its {operation.kind} edits a tensor that is no part of the state")
        (whole, layout), part = self.contents[storage], self.view(tensor)
        if operation.kind == "copy":
            operation = copy_of(operation.arguments["src"], part)._replace(**self.origin)
        is_whole = part == whole or (part.is_contiguous and part.extent == whole.extent)
        is_dense = definitions.writes_every_element(operation.name)
        if is_whole and (is_dense or place < 0):
            new = self._renumbered(part)
            self.overwritten.add(place)
        else:
            new, own = self._renumbered(whole), {"self": part, "whole": whole}
            operation = operation._replace(arguments=operation.arguments | own)
        self.operations.append(operation._replace(results=(new,)))
        self.contents[storage] = whole._replace(buffer=new.buffer, offset=0), layout

    def view(self, tensor: Tensor) -> View:
        if storage_of(tensor) not in self.contents:
            raise Refusal("it uses a tensor that Dynamo did not see")
        held, layout = self.contents[storage_of(tensor)]
        if tensor.dtype != layout.dtype:
            raise Refusal("it views a tensor as another dtype")
        offset = size_of(tensor.storage_offset()) - size_of(layout.storage_offset()) + held.offset
        return view_of(held.buffer, tensor, offset)

    def _renumbered(self, view: View) -> View:
        return view._replace(buffer=next(self._numbers), offset=0)

    def _in_new_buffer(self, tensor: Tensor) -> View:
        view = self._renumbered(view_of(-1, tensor))
        # The alias keeps the storage's identity taken, and outlasts a reshape in place.
        self.contents[storage_of(tensor)] = view, tensor.detach()
        return view

    def copy(self, source: View, layout: View) -> View:
        result = self._renumbered(layout)
        self.operations.append(copy_of(source, result)._replace(**self.origin))
        return result
