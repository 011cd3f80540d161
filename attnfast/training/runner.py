"""Runs a call's fx graph in torch, with our autograd functions in place of its large operators.

A Program has forgotten which tensors are views, detached or edited, and autograd must know. So with
gradients the graph itself runs, as it does wherever no backend runs a Program.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from attnfast import heuristics
from attnfast.core import cells, kernels, products
from attnfast.core.copies import keys_to_keep
from attnfast.core.deferred import weights as deferred_weights
from attnfast.core.deferred.matrices import DeferredGradient
from attnfast.core.deferred.tokens import Grads
from attnfast.core.operands import DTYPES
from attnfast.core.plan import Plan
from attnfast.memory import Memory
from attnfast.runtime import fused_operators as fused
from attnfast.runtime.fused_operators import scoring_dtype, without_autocast
from attnfast.runtime.fx_graphs import example, owner_of, placeholders, seen
from attnfast.runtime.refusal import failure_from
from attnfast.runtime.state import DEFERRED, ON_KERNELS, CaptureState, Note, Symbols
from attnfast.training.graph_function import GraphFunction
from attnfast.training.hoisting import Once
from attnfast.training.sharing import Computation


class TorchRunner:
    def __init__(self, graph: fx.Graph, once: Once | None, trains: bool, can_retry: bool) -> None:
        """Rewrite the graph in place. `gains` says whether anything was hoisted or replaced."""
        self._once, self._can_retry, self.gains = once, can_retry, once is not None
        with graph.inserting_before(next(iter(graph.nodes))):
            state = graph.placeholder("state")
        for node in list(graph.nodes):
            if replacement := _replacement(node, trains):
                function, *arguments = replacement
                node.target, node.args, node.kwargs = function, (state, *arguments), {}
                self.gains = True
        for result in [x for x in placeholders(graph) if "cached" in x.meta and trains]:
            for user in [x for x in result.users if x.target not in (_scores, _weighted_sum)]:
                with graph.inserting_before(user):
                    user.replace_input_with(result, graph.call_function(_anchored, (state, result)))
        self._function = GraphFunction(graph)

    def run(self, state: CaptureState, arguments: Sequence[Any], symbols: Symbols) -> Sequence[Any]:
        records, can_retry = torch.is_grad_enabled(), True
        try:
            cached = _results_of(self._once, state, arguments, symbols) if self._once else ()
            can_retry = self._can_retry
            with deferred_weights.deferring(state.tokens):
                return self._function(state, *arguments, *cached)
        except BaseException as error:
            torch.set_grad_enabled(records)
            if can_retry and isinstance(error, Exception):
                raise failure_from(error, "it") from error
            raise
        finally:
            state.prepared = None


def _results_of(once: Once, state: CaptureState, arguments: Sequence[Any], symbols: Symbols) -> Any:
    """Find or compute the hoisted results. Their attachment becomes `state.prepared`."""
    inputs, (symbols, sizes) = [arguments[at] for at in once.inputs], once.sizes(*symbols)
    rows = once.cache.rows_in(symbols)
    needs = [x.requires_grad and torch.is_grad_enabled() for x in inputs]
    entry = once.cache.find(state, inputs, symbols)
    if entry and (attachment := entry.results[0].attached_to(inputs, rows == entry.rows)):
        state.notes += once.cache.notes
    else:
        del entry
        entry = once.cache.add(state, inputs, symbols)
        computation = Computation(lambda *x: once.function(*sizes, *x), entry.copies, needs)
        attachment = computation.attached_to(inputs, True)
    # The cache must not keep the caller's autograd graph alive.
    entry.results, state.prepared = (attachment.computation, any(needs) or attachment), attachment
    if rows != entry.rows and rows not in attachment.derived:
        pairs = zip(attachment.results, once.has_rows, strict=True)
        attachment.derived[rows] = [x[: len(x) // entry.rows * rows] if y else x for x, y in pairs]
    return attachment.derived.get(rows, attachment.results)


def _replacement(node: fx.Node, trains: bool) -> tuple[Any, ...] | None:
    """One of the functions below, and its arguments after the state."""
    given: Any = node.args
    places = [x.meta.get("cached") if isinstance(x, fx.Node) else None for x in given]
    if node.kwargs or node.op != "call_function":
        return None
    if trains and node.target is fused.fused_scores and None not in places[1:3]:
        return _scores, *given[:2], (places[1], places[2]), *given[3:]
    if trains and node.target is fused.weighted_sum and places[1] is not None:
        return _weighted_sum, *given, places[1]
    if node.target is functional.linear and _gains(given[0], given[1:2], trains):
        return _linear, owner_of(given[1]), *given
    if node.target in (torch.gru_cell, torch.lstm_cell) and _gains(given[0], given[2:4], trains):
        return _cell, owner_of(given[2]), *given
    is_network = node.target in (torch.gru, torch.lstm) and fused.is_stack_of_cells(*given[2:])
    if is_network and _gains(given[0], given[2][:2], trains):
        return _network, owner_of(given[2][0]), *given
    if trains and node.target is functional.embedding and given[3:] == (None, 2.0, False, False):
        is_large = seen(given[1]).numel() >= heuristics.SMALLEST_DEFERRED_WEIGHT
        return (_embedding, owner_of(given[1]), *given[:3]) if is_large else None
    return None


def _gains(rows: fx.Node, weights: Sequence[fx.Node], trains: bool) -> bool:
    """Whether our product gains in the captured call. Each later call chooses its own path."""
    own, first, tensor = seen(rows), seen(weights[0]), example(weights[0])
    if first.dim() != 2 or not own.numel() or tensor.dtype not in DTYPES:
        return False
    if trains and tensor.requires_grad and deferred_weights.pays(own, first):
        return True
    size = sum([seen(x).numel() for x in weights])
    count = own.numel() // own.shape[-1]
    if not tensor.is_cpu:
        return False
    repays_call = trains and count * size >= heuristics.SMALLEST_SERVED_WORK_TO_OUTRUN_BLAS
    if repays_call and kernels.are_usable() and kernels.outrun_blas(own.to(tensor.dtype), size):
        return True
    is_large = size >= heuristics.SMALLEST_WEIGHT_IN_TRAINING
    return is_large and count <= heuristics.MOST_ROWS_IN_TRAINING


def _note(state: CaptureState, owner: str, path: products.Path, what: str) -> None:
    if path.on_kernel:
        state.notes.append(Note(ON_KERNELS, owner, what))
    if path.defers:
        state.notes.append(Note(DEFERRED, owner, "gradient of its weight"))


def _linear(
    state: CaptureState, owner: str, rows: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    path = products.path_of(rows, weight, bias)
    _note(state, owner, path, "product")
    return products.linear_by(path, rows, weight, bias)


def _cell(state: CaptureState, owner: str, rows: Tensor, hidden: Any, *weights: Any) -> Any:
    old = (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)
    weights = (*weights, None, None)[:4]
    path = cells.path_of(rows, old, weights)
    _note(state, owner, path, "cell")
    new = cells.step_by(path, rows, old, weights)
    return new[0] if isinstance(hidden, Tensor) else new


def _network(state: CaptureState, owner: str, rows: Tensor, hidden: Any, *others: Any) -> Any:
    if torch.is_autocast_enabled(rows.device.type):  # which treats cells in another way
        whole: Any = torch.gru if isinstance(hidden, Tensor) else torch.lstm
        return whole(rows, hidden, *others)
    weights, _, layers, *_, batch_first = others
    if layers == 1 and rows.is_cpu:
        # A kernel takes the axis of the layers as it comes, which spares autograd four nodes.
        old = (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)
        turns, weights = batch_first and len(rows) > 1, (*weights, None, None)[:4]
        path = cells.path_of(own := rows.transpose(0, 1) if turns else rows, old, weights)
        if path.on_kernel:
            _note(state, owner, path, "cell")
            new = cells.step_by(path, own, old, weights)
            return (new[0].view(len(rows), 1, -1) if turns else new[0]).clone(), *new
    return fused.stack_of_cells(lambda *x: _cell(state, owner, *x), rows, hidden, *others)


def _embedding(
    state: CaptureState, owner: str, words: Tensor, table: Tensor, padding: int | None
) -> Tensor:
    rows = deferred_weights.look_up(words, table, padding) if torch.is_grad_enabled() else None
    if rows is None:
        return functional.embedding(words, table, padding)
    state.notes.append(Note(DEFERRED, owner, "gradient of its weight"))
    return rows


def _anchored(state: CaptureState, result: Tensor) -> Tensor:
    return state.prepared.anchored(result)


@without_autocast
def _scores(state: CaptureState, query: Tensor, key: Tensor, *settings: Any) -> Tensor:
    """`fused_scores`, on a memory that the steps share. Its key and weight are hoisted results."""
    (places, activation, slope, least, *term), attachment = settings, state.prepared
    dtype, derived = scoring_dtype(query, key, least), attachment.derived
    name = places, activation, slope, dtype, torch.is_grad_enabled()
    whole, weight = (attachment.results[at] for at in places)
    if name not in derived:
        own = [(x if torch.is_grad_enabled() else x.detach()).to(dtype) for x in (whole, weight)]
        keys = keys_to_keep(own[0], None, own[1], activation, slope)
        is_first = attachment.computation.attachments == 1
        derived[name] = memory = Memory(Plan(keys, cache=is_first and not term).bound())
        # It would hold the keys for as long as a step's node lives, and so a loss that is kept.
        if (deferred := memory._plan.deferred) is not None:
            weakref.finalize(memory, setattr, deferred.shared, "whole", None)
    if len(key) != len(whole):
        if (name, len(key)) not in derived:
            derived[name, len(key)] = derived[name][: len(key)]
        name = name, len(key)  # type: ignore[assignment]
    if key.requires_grad:
        state.notes.append(Note(DEFERRED, "", "gradient of the keys"))
    terms = dict(zip(("key_features", "key_projection"), [x.to(dtype) for x in term], strict=False))
    return attachment.anchored(derived[name].scores(query.to(dtype), **terms))


@without_autocast
def _weighted_sum(
    state: CaptureState, weights: Tensor, values: Tensor, least: torch.dtype, place: int
) -> Tensor:
    attachment, dtype = state.prepared, scoring_dtype(weights, values, least)
    if not (values.requires_grad and torch.is_grad_enabled()):
        return fused.weighted_sum(weights, values, least)
    if (place, dtype) not in attachment.derived:
        whole = attachment.results[place].to(dtype)
        attachment.derived[place, dtype] = whole, *DeferredGradient.with_token(whole)
    whole, deferred, token = attachment.derived[place, dtype]
    state.notes.append(Note(DEFERRED, "", "gradient of the values"))
    own = whole if len(values) == len(whole) else whole[: len(values)]
    return attachment.anchored(_WeightedSum.apply(weights.to(dtype), own, token, deferred))


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor, _: Tensor, deferred: Any) -> Tensor:
        ctx.deferred = deferred
        ctx.save_for_backward(weights, values)
        return torch.bmm(weights, values)

    @staticmethod
    def backward(ctx: Any, *gradient: Tensor) -> Grads:
        (weights, values), grad_sum = ctx.saved_tensors, gradient[0].contiguous()
        with torch.autocast(values.device.type, enabled=False):
            grad_weights = torch.bmm(grad_sum, values.mT) if ctx.needs_input_grad[0] else None
            token = ctx.deferred.save(weights, grad_sum)
            grad_values = torch.bmm(weights.mT, grad_sum) if token is None else None
        return grad_weights, grad_values, token, None
