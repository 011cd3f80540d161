"""Runs a call's graph in torch, with our autograd functions in place of its large operators.

A Program has forgotten which tensors are views, detached or edited, and autograd must know. So with
gradients the graph itself runs, as it does wherever no backend runs Programs.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from attnfast import heuristics
from attnfast.capture.attention.replay import example
from attnfast.capture.attention.scores import fused_scores, scoring_dtype
from attnfast.capture.attention.sums import weighted_sum
from attnfast.core import cells, products
from attnfast.core.deferred import weights as deferred_weights
from attnfast.core.deferred.matrices import DeferredGradient
from attnfast.core.deferred.tokens import Grads
from attnfast.core.operands import DTYPES
from attnfast.memory import Memory, checked_keys
from attnfast.runtime import fx_graphs
from attnfast.runtime.state import DEFERRED, ON_KERNELS, CaptureState, Note


class TorchRunner:
    def __init__(self, graph: fx.Graph, trains: bool) -> None:
        """It changes the graph. `gains` says whether any operator was replaced."""
        with graph.inserting_before(next(iter(graph.nodes))):
            state = graph.placeholder("state")
        self.gains = False
        for node in list(graph.nodes):
            if replacement := _replacement(node, trains):
                function, *arguments = replacement
                node.target, node.args, node.kwargs = function, (state, *arguments), {}
                self.gains = True
        for result in [x for x in fx_graphs.placeholders(graph) if "cached" in x.meta and trains]:
            for user in [x for x in result.users if x.target not in (_scores, _weighted_sum)]:
                with graph.inserting_before(user):
                    user.replace_input_with(result, graph.call_function(_anchored, (state, result)))
        self._function = fx_graphs.as_function(graph)

    def run(self, state: CaptureState, arguments: Sequence[Any], _: Sequence[int]) -> Sequence[Any]:
        records = torch.is_grad_enabled()
        try:
            with deferred_weights.deferring(state.tokens):
                return self._function(state, *arguments)
        except BaseException:
            torch.set_grad_enabled(records)
            raise


def _replacement(node: fx.Node, trains: bool) -> tuple[Any, ...] | None:
    """One of the functions below, and its arguments after the state."""
    given: Any = node.args
    places = [x.meta.get("cached") if isinstance(x, fx.Node) else None for x in given]
    if node.kwargs or node.op != "call_function":
        return None
    if trains and node.target is fused_scores and None not in places[1:3]:
        return _scores, (places[1], places[2]), *given
    if trains and node.target is weighted_sum and places[1] is not None:
        return _weighted_sum, places[1], *given
    if node.target is functional.linear and _gains(given[0], given[1:2], trains):
        return _linear, fx_graphs.submodule_of(given[1]), *given
    if node.target in (torch.gru_cell, torch.lstm_cell) and _gains(given[0], given[2:4], trains):
        return _cell, fx_graphs.submodule_of(given[2]), *given
    is_network = node.target in (torch.gru, torch.lstm) and _is_stack_of_cells(*given[2:8])
    if is_network and _gains(given[0], given[2][:2], trains):
        return _network, fx_graphs.submodule_of(given[2][0]), *given
    if trains and node.target is functional.embedding and given[3:] == (None, 2.0, False, False):
        is_large = fx_graphs.seen(given[1]).numel() >= heuristics.SMALLEST_DEFERRED_WEIGHT
        return (_embedding, fx_graphs.submodule_of(given[1]), *given[:3]) if is_large else None
    return None


def _gains(rows: fx.Node, weights: Sequence[fx.Node], trains: bool) -> bool:
    """In the call that was captured. Each later one chooses its own path."""
    own, first, tensor = fx_graphs.seen(rows), fx_graphs.seen(weights[0]), example(weights[0])
    if first.dim() != 2 or not own.numel() or tensor.dtype not in DTYPES:
        return False
    if trains and tensor.requires_grad and deferred_weights.pays(own, first):
        return True
    is_large = (
        sum(fx_graphs.seen(x).numel() for x in weights) >= heuristics.SMALLEST_WEIGHT_IN_TRAINING
    )
    has_few_rows = own.numel() // own.shape[-1] <= heuristics.MOST_ROWS_IN_TRAINING
    return tensor.device.type == "cpu" and is_large and has_few_rows


def _is_stack_of_cells(
    weights: Any, has_biases: bool, layers: int, dropout: float, train: bool, bidirectional: bool
) -> bool:
    """A capture has networks on one position only."""
    is_plain = not bidirectional and len(weights) == layers * (4 if has_biases else 2)
    return is_plain and not (train and dropout and layers > 1)


def _note(state: CaptureState, submodule: str, path: products.Path, what: str) -> None:
    if path.on_kernel:
        state.notes.append(Note(ON_KERNELS, submodule, what))
    if path.defers:
        state.notes.append(Note(DEFERRED, submodule, "gradient of its weight"))


def _linear(
    state: CaptureState, submodule: str, rows: Tensor, weight: Tensor, bias: Any = None
) -> Tensor:
    path = products.path_of(rows, weight, bias)
    _note(state, submodule, path, "product")
    return products.linear_by(path, rows, weight, bias)


def _cell(state: CaptureState, submodule: str, rows: Tensor, hidden: Any, *weights: Any) -> Any:
    old = (hidden,) if isinstance(hidden, Tensor) else tuple(hidden)
    weights = (*weights, None, None)[:4]
    path = cells.path_of(rows, old, weights)
    _note(state, submodule, path, "cell")
    new = cells.step_by(path, rows, old, weights)
    return new[0] if isinstance(hidden, Tensor) else new


def _network(
    state: CaptureState, submodule: str, rows: Tensor, hidden: Any, weights: Any, *settings: Any
) -> tuple[Tensor, ...]:
    """On one position, a GRU or an LSTM is a stack of cells."""
    if torch.is_autocast_enabled(rows.device.type):  # which treats the two differently
        whole: Any = torch.gru if isinstance(hidden, Tensor) else torch.lstm
        return whole(rows, hidden, weights, *settings)
    parts, time = [hidden] if isinstance(hidden, Tensor) else hidden, int(settings[-1])
    rows, each, new = rows.squeeze(time), 4 if settings[0] else 2, []
    for layer in range(settings[1]):
        own = weights[layer * each : (layer + 1) * each]
        new.append(_cell(state, submodule, rows, [x[layer] for x in parts], *own))
        rows = new[-1][0]
    return rows.unsqueeze(time).clone(), *[torch.stack(x) for x in zip(*new, strict=True)]


def _embedding(
    state: CaptureState, submodule: str, words: Tensor, table: Tensor, padding: Any
) -> Tensor:
    rows = deferred_weights.look_up(words, table, padding) if torch.is_grad_enabled() else None
    if rows is None:
        return functional.embedding(words, table, padding)
    state.notes.append(Note(DEFERRED, submodule, "gradient of its weight"))
    return rows


def _anchored(state: CaptureState, result: Tensor) -> Tensor:
    return state.cached.attachment.anchored(result)


def _without_autocast(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def run(state: CaptureState, places: Any, first: Tensor, *others: Any) -> Tensor:
        device = first.device.type
        if not torch.is_autocast_enabled(device):
            return function(state, places, first, *others)
        with torch.autocast(device, enabled=False):
            return function(state, places, first, *others)

    return run


@_without_autocast
def _scores(
    state: CaptureState, places: tuple[int, int], query: Tensor, key: Tensor, _: Tensor, *rest: Any
) -> Tensor:
    """`fused_scores`, on a memory that the steps share."""
    (activation, slope, least, *term), attachment = rest, state.cached.attachment
    dtype, derived = scoring_dtype(query, key, least), attachment.derived
    name = places, activation, slope, dtype, torch.is_grad_enabled()
    whole, weight = (attachment.results[at] for at in places)
    if name not in derived:
        keys = checked_keys(whole.to(dtype), None, weight.to(dtype), activation, slope)
        derived[name] = memory = Memory(keys, cache=attachment.is_first and not term)
        # It would hold the keys for as long as a step's node lives, and so a loss that is kept.
        if (binding := memory._plan.binding) is not None and binding.deferred is not None:
            weakref.finalize(memory, setattr, binding.deferred, "whole", None)
    if len(key) != len(whole):
        if (name, len(key)) not in derived:
            derived[name, len(key)] = derived[name][: len(key)]
        name = name, len(key)  # type: ignore[assignment]
    if key.requires_grad:
        state.notes.append(Note(DEFERRED, "", "gradient of the keys"))
    terms = dict(zip(("key_features", "key_projection"), [x.to(dtype) for x in term], strict=False))
    return attachment.anchored(derived[name].scores(query.to(dtype), **terms))


@_without_autocast
def _weighted_sum(
    state: CaptureState, place: int, weights: Tensor, values: Tensor, least: Any
) -> Tensor:
    attachment, dtype = state.cached.attachment, scoring_dtype(weights, values, least)
    if not (values.requires_grad and torch.is_grad_enabled()):
        return weighted_sum(weights, values, least)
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
