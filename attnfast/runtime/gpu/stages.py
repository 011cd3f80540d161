"""Whether a Program's operations can be a graph, and the random numbers that one cannot draw.

Those are drawn before each replay, by the step's own operators on tensors of ones. So they are the
numbers that the step would have drawn, and the generator never learns of a graph.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.program.ir import Operation, Program, View, mapped, views_in
from attnfast.runtime import definitions
from attnfast.runtime.gpu.buckets import Bucket
from attnfast.runtime.interpreter import Frame
from attnfast.runtime.refusal import Refusal

# Their results are their inputs times what they give for ones.
_MULTIPLYING = ("dropout", "feature_dropout", "native_dropout")
# These take only a shape from their tensor.
_FILLING = ("rand_like", "randn_like", "randint_like", "uniform", "exponential", "geometric")
_FILLING_OVERLOADS = ("aten.normal_.default", "aten.bernoulli_.float", "aten.bernoulli.p")
_DEPEND_ON_DATA = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Stages(NamedTuple):
    draws: tuple[Operation, ...]
    program: Program  # whose step reads their results


def staged(program: Program, device: torch.device) -> Stages:
    """Raises a `Refusal` if its step can be no graph."""
    draws, step, numbers = [], [], itertools.count(program.new_buffer())

    def renumbered(view: Any) -> Any:
        return view._replace(buffer=next(numbers)) if isinstance(view, View) else view

    for operation in program.step:
        if not _is_random(operation):
            step.append(operation)
            continue
        read, results = list(views_in(operation.arguments)), operation.results
        is_filling = operation.kind in _FILLING or operation.name in _FILLING_OVERLOADS
        if len(read) > (is_filling or operation.kind in _MULTIPLYING):
            raise Refusal(f"its {operation.kind} draws random numbers that depend on a tensor")
        drawn = tuple(map(renumbered, results))
        draws.append(Operation(operation.name, mapped(operation.arguments, renumbered), drawn))
        own = [Operation("copy", {"source": a}, (b,)) for a, b in zip(drawn, results, strict=True)]
        if operation.kind in _MULTIPLYING:
            own[0] = Operation("aten.mul.Tensor", {"self": read[0], "other": drawn[0]}, results[:1])
        step += own
    if reason := obstacle_in(step, device):
        raise Refusal(reason)
    return Stages(tuple(draws), program._replace(step=tuple(step)))


def obstacle_in(operations: Sequence[Operation], device: torch.device) -> str | None:
    for operation in operations:
        read = list(views_in(operation.arguments))
        if any(x.device != device for x in (*read, *operation.results)):
            return f"its {operation.kind} uses a tensor that is not on {device}"
        if operation.kind in ("index", "index_put"):
            masks = torch.bool, torch.uint8
            waits = any(x.dtype in masks for x in views_in(operation.arguments["indices"]))
        else:
            # Given its number of classes, as in any capture, one_hot reads nothing on a GPU.
            tags = () if operation.kind == "one_hot" else definitions.tags_of(operation.name)
            waits = any(tag in tags for tag in _DEPEND_ON_DATA)
        if waits:
            return f"its {operation.kind} waits for the device"
    return None


def _is_random(operation: Operation) -> bool:
    """Torch also marks recurrent networks as random, for their dropout."""
    given = operation.arguments
    is_off = given.get("train", given.get("training")) is False or given.get("dropout") == 0
    return operation.has_effects and bool(operation.results) and not is_off


class Draws:
    """It puts the bucket's tensors for their results into `buffers`."""

    def __init__(self, draws: Sequence[Operation], frame: Frame, bucket: Bucket) -> None:
        self.buffers: dict[int, Tensor] = {}
        self._calls = []
        for draw in draws:
            for view in (*views_in(draw.arguments), *draw.results):
                length = frame.size(view.offset) + frame.extent(view)
                self.buffers[view.buffer] = bucket.new([length], view.dtype).fill_(1)
            frame.buffers |= self.buffers
            results = list(map(frame.tensor, draw.results))
            self._calls.append((definitions.function_of(draw.name), frame.arguments(draw), results))

    def run(self) -> None:
        for function, arguments, results in self._calls:
            for result, drawn in zip(results, function(results[0].clone, arguments), strict=True):
                result.copy_(drawn)
