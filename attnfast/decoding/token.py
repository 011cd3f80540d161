"""The function that is captured for a search, and the calls of it that a capture is made from."""

from typing import Any

import torch
from torch import Tensor

from attnfast.capture import cache
from attnfast.decoding import nests
from attnfast.decoding.choices import Output, check_logits
from attnfast.decoding.search import Step, checked
from attnfast.decoding.state import with_memories_of
from attnfast.runtime.refusal import refuse
from attnfast.runtime.state import Local


def token(given: list[Tensor], structure: Any, step: Step, output: Output) -> list[Tensor]:
    """What the engine captures: [tokens, *state] -> [logits, *new state, *outputs], all tensors."""
    tokens = given[0]
    for tensor in given[1:]:
        _check_rows(tensor, tokens)  # which also gives them the same symbols
    features, new, outputs = checked(step(tokens, nests.filled(structure, given[1:])), tokens.shape)
    logits = output(features)
    check_logits(logits, features)
    if not nests.has_structure(new, structure):
        refuse("its new state has another nest, or other memories, than it was given")
    structure_of_outputs = nests.structure_of(nests.mapped(outputs, _check_output))
    # Dynamo may not see the attributes of such a dict as they are.
    if nests.has_dict_subclass(structure_of_outputs):
        refuse("its outputs are in a subclass of dict")
    cache.describe_results(structure_of_outputs)
    tensors = nests.tensors_in([new, outputs])
    for tensor in tensors:
        _check_rows(tensor, tokens)
    return [logits, *tensors]


def _check_output(output: Any) -> Any:
    return output if isinstance(output, Tensor) else refuse("one of its outputs is no tensor")


def _check_rows(tensor: Tensor, tokens: Tensor) -> None:
    if tensor.dim() < 2 or tensor.shape[0] != tokens.shape[0] or tensor.shape[1] != tokens.shape[1]:
        refuse("a result does not start with the (B, beams) of its tokens")


def call_of(given: list[Tensor], state: Any, step: Step, output: Output) -> Local:
    """The arguments of `token`, for the tokens and the tensors of a state."""
    context = nests.structure_of(state), step, output
    return {"function": token, "given": given, "context": context}


def resized(call: Local, batch: int, beams: int) -> Local:
    """A call like this one with fewer sentences and beams, or with some of them repeated."""
    (structure, step, output), (own_batch, own_beams) = call["context"], call["given"][0].shape
    rows, slots = [x % own_batch for x in range(batch)], [x % own_beams for x in range(beams)]
    given = [x[rows][:, slots].clone(memory_format=torch.contiguous_format) for x in call["given"]]
    state = nests.filled(structure, given[1:])
    return call_of(
        given, state if batch == own_batch else with_memories_of(state, rows), step, output
    )
