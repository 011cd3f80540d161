"""Refuses traced code that a capture would not run exactly as Python does."""

import collections
import dis
import functools
import itertools
from collections.abc import Container
from types import CodeType

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from attnfast.capture import dynamo
from attnfast.capture.attention.replay import is_ordinary
from attnfast.capture.dynamo import Trace
from attnfast.core.compiler_internals import DATA_ATTRIBUTE, tree_leaves
from attnfast.core.modules import names_in
from attnfast.runtime.fx_graphs import SYMBOLIC, example, name_of, placeholders, tensors_of
from attnfast.runtime.refusal import Refusal, is_users, is_users_function, place_of

_CACHED_FUNCTION = type(functools.cache(abs))


def settle_modes(graph: fx.Graph) -> bool:
    """Mark the nodes that switch a mode, and return whether the graph records gradients."""
    outside = records = torch.is_grad_enabled()
    trains = False
    for node in list(graph.nodes):
        if node.target is dynamo.SET_GRAD_MODE:
            if node.args[0] == records:
                graph.erase_node(node)
            records = node.args[0]
            node.meta["nesting"] = 1 if records != outside else -1
        elif node.target in dynamo.AUTOCAST:
            node.meta["nesting"] = 1 if node.target is dynamo.AUTOCAST[0] else -1
        elif records and node.op not in ("placeholder", "output"):
            nodes = node.all_input_nodes if example(node) is None else [node]  # as in x[i] = y
            trains |= any(x.requires_grad for y in nodes for x in tensors_of(y))
    if records != outside or (trains and not outside):
        raise Refusal("it switches gradients on, or leaves them off")
    if not trains and not outside:
        dynamo.erase_calls(graph, [dynamo.SET_GRAD_MODE])
    return trains


def check_is_plain(trace: Trace) -> None:
    """Refuse tensors and functions whose Python Dynamo has not traced, as it would be skipped."""
    for node, x in zip(placeholders(trace.graph), trace.arguments, strict=True):
        is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        if not (isinstance(example(node), SYMBOLIC) or (is_plain and not x.is_meta)):
            raise Refusal(f"it hands torch a {type(x).__name__} that is no plain, dense tensor")
    for node in trace.graph.nodes:
        if node.op in ("placeholder", "output") or "nesting" in node.meta:
            continue
        name, module = name_of(node), getattr(node.target, "__module__", None) or ""
        is_known = module.partition(".")[0] in ("attnfast", "math") or module.endswith(".attnfast")
        if not (is_ordinary(node) or is_known or node.target in (getattr, DATA_ATTRIBUTE)):
            raise Refusal(f"it calls {name}, which is no plain operator of torch", place_of(node))
        values = [x for x in tree_leaves(example(node)) if isinstance(x, (Tensor, *SYMBOLIC))]
        if free_unbacked_symbols(values):
            reason = f"its {name} gives a size or a number that depends on the data"
            raise Refusal(reason, place_of(node))


def handler_in(trace: Trace) -> str | None:
    """The place of a function of the user's that catches exceptions, which no graph does."""
    for code in [x for x in trace.codes if is_users(x.co_filename)]:
        names = [x.opname for x in dis.get_instructions(code)]
        if "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(names):
            return _at(code)
    return None


def check_is_imitated_exactly(trace: Trace, read: dict[str, object], data: Container[str]) -> None:
    """Refuse objects that Dynamo imitates badly. `data` has the sources of the user's own."""
    for source, value in read.items():
        # Dynamo forgets a deque's `maxlen`, and the order of a set.
        is_set = isinstance(value, set | frozenset) and len(value) > 1 and source in data
        if is_set or isinstance(value, collections.deque):
            raise Refusal(f"it uses a {type(value).__name__}, which Dynamo imitates inexactly")
        if isinstance(value, _CACHED_FUNCTION) and is_users_function(value.__wrapped__):
            place = _at(value.__wrapped__.__code__)
            raise Refusal("it calls a cached function, which Dynamo would run anew", place)
    for code in trace.codes:
        if is_users(code.co_filename) and not dynamo.OF_VIEWS.isdisjoint(names_in(code)):
            raise Refusal("it asks where a tensor lies in its storage", _at(code))


def _at(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"
