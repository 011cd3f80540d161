"""Follows a graph's tensors in order, and replaces each reduction that ends additive scores."""

import collections
from collections.abc import Set
from typing import NamedTuple

import torch
from torch import Tensor, fx

from attnfast import backends
from attnfast.capture.attention import replay, values
from attnfast.capture.attention.recipe import Leaf, Miss, Writer
from attnfast.capture.attention.replay import NodeTrace, Opaque, is_ordinary, reads_no_elements
from attnfast.capture.attention.rules import RULES
from attnfast.capture.attention.values import Value
from attnfast.core.compiler_internals import tree_leaves
from attnfast.core.torch_internals import storage_of
from attnfast.runtime.fx_graphs import SYMBOLIC, example, is_edited, name_of, storages, tensors_of
from attnfast.runtime.refusal import log, place_of

Nodes = tuple[fx.Node, ...]


def fuse(module: fx.GraphModule) -> int:
    """Rewrite a graph that torch.compile captured, and its subgraphs. Returns the fusion count."""
    count = 0
    for part in module.modules():
        if isinstance(part, fx.GraphModule) and (fusions := Rewriter(part.graph).run()):
            part.graph.lint()
            part.recompile()
            count += fusions
    return count


class _Followed(NamedTuple):
    value: Value
    storages: frozenset[int | None]  # its own, and those that its terms read
    activated: Nodes  # the nodes from the activation on
    lost: str | None = None  # why the value no longer describes the tensor


class Rewriter:
    """Fuses a graph's scores. It knows a tensor by its example, which edits in place keep."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.writer = graph, Writer(graph)
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.followed: dict[int, _Followed] = {}
        self.holders: dict[int, list[fx.Node]] = collections.defaultdict(list)
        # An example shows its last shape, which is wrong until its last in-place reshape.
        self.settled: dict[int, int] = {}
        self.parameters: set[int] = set()
        self.edited_inputs: set[int] = set()
        self.read: dict[fx.Node, set[int]] = {}  # the inputs whose elements a replayed node reads
        self.pure: list[fx.Node] = []
        self.fusions: list[str] = []
        self.near_misses: list[str] = []
        for node, index in self.order.items():
            self.holders[id(example(node))].append(node)
            if replay.reshapes_in_place(node) and node.all_input_nodes:
                self.settled[id(example(node.all_input_nodes[0]))] = index
            if isinstance(example(node), torch.nn.Parameter):
                self.parameters |= storages([node])
            if node.op in ("placeholder", "get_attr") and any(map(is_edited, tensors_of(node))):
                self.edited_inputs |= storages([node])

    def run(self) -> int:
        for node in self.order:
            if node.op not in ("placeholder", "get_attr") and not reads_no_elements(node):
                node = self._visit(node)
            if id(example(node)) not in self.followed and id(example(node)) not in self.settled:
                self.writer.note_sizes(node)
        for node in reversed(self.pure if self.fusions else []):
            if not node.users:
                self.graph.erase_node(node)
        return len(self.fusions)

    def _visit(self, node: fx.Node) -> fx.Node:
        """Follow one node, and return it or the fused call that replaced it."""
        sources = node.all_input_nodes
        if name_of(node) == "getitem" and isinstance(example(sources[0]), (tuple, list)):
            return node
        followed = [self.followed[i] for x in sources if (i := id(example(x))) in self.followed]
        for entry in followed:
            if entry.lost:
                self._pass_over(node, [entry], Miss(entry.lost), unary=False)
        followed = [entry for entry in followed if not entry.lost]
        try:
            if any(self.settled.get(id(example(x)), -1) >= self.order[node] for x in sources):
                raise Opaque
            run = replay.replay(node)
        except Opaque:
            reason = f"it goes to {name_of(node)}"
            if node.op == "output":
                reason = "it leaves the graph, as a result or at a graph break"
            self._pass_over(node, followed, Miss(reason), unary=False)
            self._lose_to(node)
            return node

        used = {id(x) for step in run.steps for x in tree_leaves(step.arguments)}
        used |= set(map(id, run.outputs))
        self.read[node] = {id(example(x)) for x in run.inputs if id(run.inputs[x]) in used}
        followed = [self.followed[i] for i in self.read[node] if self._value(i) is not None]
        activated = tuple(earlier for entry in followed for earlier in entry.activated)
        try:
            results = self._interpret(node, run)
            if any(recipe.fusion for recipe in results[0].recipes) and not run.edited:
                return self._replace(node, results[0], run.outputs[0], activated)
        except Miss as miss:
            unary = len(run.inputs) == 1 and any(x.rule not in RULES for x in run.steps)
            self._pass_over(node, followed, miss, unary)
            results = []
        edited = storages(run.edited)
        self._lose(edited, f"{name_of(node)} edits it or a term of it in place")
        if not edited and results:
            self.pure.append(node)
        for tensor, value in zip(tensors_of(node), results, strict=False):
            self._follow(tensor, value, (*activated, node) if value.activation else (), edited)
        return node

    def _follow(self, tensor: Tensor, value: Value, activated: Nodes, edited: Set[int]) -> None:
        reads = frozenset().union(*(recipe.reads for recipe in value.recipes))
        if self._is_promising(value) and not reads & edited:
            self.followed[id(tensor)] = _Followed(value, reads | {storage_of(tensor)}, activated)

    def _is_promising(self, value: Value) -> bool:
        return bool(value.activation) or value.is_broadcast_sum or value.outgrows_its_terms

    def _value(self, tensor: int) -> Value | None:
        entry = self.followed.get(tensor)
        return None if entry is None or entry.lost else entry.value

    def _as_written(self, node: fx.Node, edited_by: fx.Node | None = None) -> Value:
        leaf = Leaf(node, storage_of(example(node)) in self.parameters, edited_by)
        return values.plain(leaf, tuple(example(node).shape))

    def _interpret(self, node: fx.Node, run: NodeTrace) -> list[Value]:
        known: dict[int, Value] = {}
        dtype = tensors_of(node)[0].dtype
        for source, stand_in in run.inputs.items():
            tensor = example(source)
            editor = node if source in run.edited else None
            known[id(stand_in)] = self._value(id(tensor)) or self._as_written(source, editor)
            replay.check_rounding(run.steps, stand_in, run.outputs[0], tensor.dtype, dtype)
        return self._apply(node, run, known)

    def _apply(self, node: fx.Node, run: NodeTrace, known: dict[int, Value]) -> list[Value]:
        """The values of the node's outputs, from those of its stand-ins by id."""
        return replay.interpret(node, run, known)

    def _replace(self, node: fx.Node, value: Value, stand_in: Tensor, activated: Nodes) -> fx.Node:
        result = example(node)
        if other := self._other_reader(activated, node):
            use = "returned" if other.op == "output" else f"used by {name_of(other)}"
            raise Miss(f"the activation is also {use}, so it has to be built anyway")
        recipe = values.finish(value, result.dtype, replay.dim_order(stand_in))
        # Inductor would drop our copy, and give the backward the input as it is after the edit.
        if result.requires_grad and recipe.sources & self.edited_inputs:
            raise Miss("it reads an input of the graph that the graph also edits in place")
        if backends.choose(result.device, result.dtype, backends.forced.name) is None:
            raise Miss(f"no fused kernel serves {result.dtype} on {result.device}")
        fused = self.writer.write(recipe, node)
        fused.meta["example_value"] = result
        node.replace_all_uses_with(fused)
        self.pure.append(node)
        self.fusions.append(str(recipe.fusion))
        log.info("fused %s at %s", recipe.fusion, place_of(node) or node.name)
        return fused

    def _other_reader(self, activated: Nodes, reduction: fx.Node) -> fx.Node | None:
        for node in activated:
            tensor = id(example(node))
            for user in (user for holder in self.holders[tensor] for user in holder.users):
                ours = user is reduction or user in activated
                later = self.order.get(user, -1) > self.order[node]
                reads = not reads_no_elements(user) and tensor in self.read.get(user, [tensor])
                if later and reads and not ours:
                    return user
        return None

    def _lose_to(self, node: fx.Node) -> None:
        """Give up whatever an unknown node might change."""
        touched = storages(node.all_input_nodes)
        self._lose(touched, f"{name_of(node)} comes between its steps and may edit a term")
        if not touched and not is_ordinary(node) and not isinstance(example(node), SYMBOLIC):
            everything = {storage for x in self.followed.values() for storage in x.storages}
            self._lose(everything, f"{name_of(node)} comes between its steps")

    def _lose(self, changed: Set[int | None], reason: str) -> None:
        for tensor, entry in self.followed.items() if changed else ():
            if not entry.lost and entry.storages & changed:
                self.followed[tensor] = entry._replace(lost=reason)

    def _pass_over(self, node: fx.Node, followed: list[_Followed], miss: Miss, unary: bool) -> None:
        for value in (entry.value for entry in followed):
            # Masks and embeddings are broadcast sums too, and no near miss.
            near = value.activation or unary or value.outgrows_its_terms
            if (near and value.is_broadcast_sum) or (miss.is_worth_logging and value.activation):
                what = f"a {value.activation[0]}" if value.activation else "a broadcast sum"
                self.near_misses.append(f"{what} at {place_of(node) or node.name}: {miss}")
                log.info("passed over %s", self.near_misses[-1])
                return
