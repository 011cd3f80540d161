"""The one record in which the tensors of a call travel.

Operator schemas, saved tensors, gradients and the handling of batch dimensions all derive from it.
docs/internals/architecture.md says how to add an operand.
"""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

ACTIVATIONS = ("tanh", "relu", "leaky_relu")
# In the place of an activation: scores are slope * (query . key), and there is no score vector.
DOT = "dot"
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# What a quantized layer gives the decoding kernels in place of "weight" and "bias".
INT8_WEIGHT = ("weight_int8", "scales", "balance", "bias")
HIDDEN_INT8_WEIGHT = tuple([f"hidden_{name}" for name in INT8_WEIGHT])


class Role(enum.Enum):
    INPUT = "it has a gradient"
    CONSTANT = "the backward reads it, but it has no gradient"
    MASK = "the backward does not read it, so callers may edit theirs"


class Kind(NamedTuple):
    # B batch, n queries, m keys, H width, V the values' width, F features, C channels, K taps,
    # G groups of queries, and ? for what is the backend's own.
    axes: str
    role: Role = Role.INPUT
    dense: bool = False  # kernels need it contiguous, and not just in its last axis
    optional: bool = True  # a backend must declare that it reads it


KINDS = {
    "query": Kind("BnH", optional=False),
    "key": Kind("BmH", optional=False),
    # Absent where only the scores are wanted.
    "value": Kind("BmV", optional=False),
    # The public `weight`, in float32.
    "score_vector": Kind("BH", optional=False),
    # What the backend's `cache_keys` kernel made.
    "key_cache": Kind("Bm?", Role.CONSTANT),
    # The keys that are not padding.
    "live": Kind("Bm", Role.MASK),
    "mask": Kind("Bnm", Role.MASK),
    # Multiplies the weights in the weighted sum.
    "dropout": Kind("Bnm", Role.CONSTANT, dense=True),
    "key_bias": Kind("BnmH"),
    # These two stand for a key bias of key_features @ key_projection.T, and never come beside one.
    "key_features": Kind("BnmF"),
    "key_projection": Kind("HF"),
    # These two stand for key features: the centred convolution of one with the other.
    "history": Kind("BnCm"),
    "filters": Kind("FCK"),
    # In the place of the score vector: one for each of G equal runs of queries.
    "group_vectors": Kind("BGH"),
    # Added to the scores before the softmax. Where it is -inf, the key is masked.
    "score_bias": Kind("Bnm"),
}

# The record: those of KINDS that a call has, by name. Views are slow to make, so a single
# step's operands have no axis n, and a score vector that all rows share has no axis B.
Operands = dict[str, Tensor]
Tensors = dict[str, Tensor]
Outputs = tuple[Tensor | None, Tensor | None]  # the context, and the weights or the scores


class Setting(NamedTuple):
    """What a call has besides its tensors."""

    activation: str
    slope: float  # of "leaky_relu" below zero, or of a dot score
    backend: str


INPUTS = tuple(name for name, kind in KINDS.items() if kind.role is Role.INPUT)
# What is added to the keys for one call.
KEY_TERMS = ("key_bias", "key_features", "key_projection", "history", "filters")

# All that a kernel reads or writes. A gradient has the axes of its tensor.
_FORWARD = KINDS | {
    "context": Kind("BnV"),
    "scores": Kind("Bnm", dense=True),
    "weights": Kind("Bnm", dense=True),
    # A low-rank term's backward adds the key's gradient to this, in float32.
    "key_sums": Kind("BmH", dense=True),
    # Only its gradient exists: each group's share of the key's.
    "group_keys": Kind("BGmH"),
}
KERNEL_KINDS = _FORWARD | {f"grad_{name}": kind for name, kind in _FORWARD.items()}


def with_all_axes(tensors: Tensors) -> Tensors:
    """The tensors of one call, each with the axis that it may lack."""
    complete = dict(tensors)
    for name, tensor in tensors.items():
        axes = KERNEL_KINDS[name].axes if name in KERNEL_KINDS else ""
        if tensor.dim() < len(axes) and "n" in axes:
            complete[name] = tensor.unsqueeze(1)
        elif tensor.dim() < len(axes):
            complete[name] = tensor.expand(tensors["key"].shape[0], *tensor.shape)
    return complete


def new_gradient(name: str, operands: Operands) -> Tensor:
    """It has an axis B even if its operand has none: autograd sums over that."""
    # Huge pages would save up to 15% of a large backward, but change how the whole heap is paged.
    operand, axes = operands[name], KINDS[name].axes
    if operand.dim() < len(axes) and "n" not in axes:
        return operand.new_empty(operands["key"].shape[0], *operand.shape)
    return operand.new_empty(*operand.shape)
