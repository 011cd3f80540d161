"""Whether a Program can be a CUDA graph, and the random numbers that such a graph cannot draw.

Those are drawn before each replay, by the step's own operators on tensors of ones. So they are the
numbers that the step would have drawn, and the generator never learns of a graph.
"""

import itertools
from collections.abc import Sequence

import torch

from attnfast.backends.base import Backend
from attnfast.program.ir import Operation, Program, sizes_in, views_in
from attnfast.runtime import definitions
from attnfast.runtime.refusal import Refusal
from attnfast.runtime.triton import TritonExecutable

# Their results are their inputs times what they give for ones.
_MULTIPLYING = ("dropout", "feature_dropout", "native_dropout")
# These take only a shape from their tensor.
_FILLING = ("rand_like", "randn_like", "randint_like", "uniform", "exponential", "geometric")
_FILLING_OVERLOADS = ("aten.normal_.default", "aten.bernoulli_.float", "aten.bernoulli.p")
_MASKS = ("bool", "uint8")
_DEPEND_ON_DATA = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class GraphExecutable(TritonExecutable):
    """A Program that a CUDA graph can record, or a `Refusal`. Its `draws` run outside."""

    def __init__(
        self, program: Program, device: torch.device, backend: Backend | None, tokens: int = 0
    ) -> None:
        self.device, self.draws, step = device, list[Operation](), []
        numbers = itertools.count(program.new_buffer())
        for operation in program.step:
            if operation.draws:
                self.draws.append(operation.with_views(lambda x: x._replace(buffer=next(numbers))))
            step += _reading(operation, self.draws[-1]) if operation.draws else [operation]
        check_can_be_recorded(step, device)
        super().__init__(program._replace(step=tuple(step)), backend, tokens)
        for size in sizes_in(self.draws):
            self.table.place_of(size)


def _reading(random: Operation, draw: Operation) -> list[Operation]:
    """The operations that give a random operation's results from those of its draw."""
    read, multiplies = views_in(random.arguments), random.kind in _MULTIPLYING
    if len(read) > (multiplies or random.kind in _FILLING or random.name in _FILLING_OVERLOADS):
        raise Refusal(f"its {random.kind} draws random numbers that depend on a tensor")
    pairs = zip(draw.results, random.results, strict=True)
    own = [random._replace(name="copy", arguments={"source": a}, results=(b,)) for a, b in pairs]
    if multiplies:
        factors = {"self": read[0], "other": draw.results[0]}
        own[0] = own[0]._replace(name="aten.mul.Tensor", arguments=factors)
    return own


def check_can_be_recorded(operations: Sequence[Operation], device: torch.device) -> None:
    for operation in operations:
        if any(x.device != str(device) for x in views_in(operation)):
            raise Refusal(f"its {operation.kind} uses a tensor that is not on {device}")
        if operation.kind in ("index", "index_put"):
            waits = any(x.dtype in _MASKS for x in views_in(operation.arguments["indices"]))
        else:
            # Given its number of classes, as in any capture, one_hot reads nothing on a GPU.
            tags = () if operation.kind == "one_hot" else definitions.tags_of(operation.name)
            waits = any(tag in tags for tag in _DEPEND_ON_DATA)
        if waits:
            raise Refusal(f"its {operation.kind} waits for the device")
