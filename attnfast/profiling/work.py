"""The bytes that an operation must read and its multiply-adds, from the shapes of its operands."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from attnfast.core.events import Sizes
from attnfast.program.ir import Operation, View

Shape = Sequence[int]


class Work(NamedTuple):
    bytes: int = 0
    multiply_adds: int = 0

    def plus(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.multiply_adds + other.multiply_adds)


class Operand(NamedTuple):
    name: str
    shape: Shape
    nbytes: int

    @classmethod
    def of(cls, name: str, shape: Shape, strides: Shape, itemsize: int) -> "Operand":
        """An expanded axis is read only once."""
        distinct = [size for size, step in zip(shape, strides or shape, strict=True) if step]
        return cls(name, shape, math.prod(distinct) * itemsize)


_WEIGHT = re.compile(r"(hidden_)?weight(_int8|_packed)?")
_ROWS = ("input", "inputs", "rows", "input_gates", "gates", "grad_output", "grad_states")
_WRITTEN = re.compile(
    r"(float_)?output|maxima|context|scores|weights|picked|embedded|states|new_.*"
    r"|grad_(input|hidden|cell|weight|query|key|value|.*gates)"
)
_LOOKUPS = ("embedding", "scaled_embedding", "embed", "int8_lookup", "index_select", "gather")
_OF_TWO_MATRICES = (
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "addmm_",
    "_addmm_activation",
    "mv",
    "addmv",
    "dot",
)
_READS_NOTHING = re.compile(r"new_.*|.*_like|fill_?|zero_?|resize_|.*size|is_.*|result_type")
# Torch's operators that do their own multiplying, and do not call another for it.
_INNERMOST = re.compile(
    rf"{'|'.join(_OF_TWO_MATRICES)}|convolution(_backward)?|(mkldnn_rnn_layer|_cudnn_rnn)(_backward)?"
    r"|_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?"
)
_ITEMSIZES = {"double": 8, "long int": 8, "c10::Half": 2, "c10::BFloat16": 2, "bool": 1}


def of_kernel(kernel: str, tensors: Mapping[str, Tensor]) -> Work:
    read = {name: x for name, x in tensors.items() if not _WRITTEN.fullmatch(name)}
    operands = [Operand.of(name, x.shape, x.stride(), x.itemsize) for name, x in read.items()]
    return Work(_bytes(kernel, operands), _multiply_adds(kernel, operands))


def of_operation(operation: Operation, sizes: Sizes) -> Work:
    operands = []

    def collect(name: str, x: Any) -> None:
        if isinstance(x, View):
            shape, strides = list(map(sizes, x.shape)), list(map(sizes, x.strides))
            operands.append(Operand.of(name, shape, strides, getattr(torch, x.dtype).itemsize))
        elif isinstance(x, dict | list | tuple):
            for key, part in x.items() if isinstance(x, dict) else [(name, y) for y in x]:
                collect(key, part)

    collect("", operation.arguments)
    kind, nbytes = operation.kind, _bytes(operation.kind, operands)
    if not re.fullmatch(r"conv(_transpose)?\dd|convolution", kind):
        return Work(nbytes, _multiply_adds(kind, operands))
    is_transposed = "transpose" in kind or operation.arguments.get("transposed")
    spread = operands[0].shape if is_transposed else map(sizes, operation.results[0].shape)
    return Work(nbytes, math.prod(spread) * math.prod(operands[1].shape[1:]))


def positions_in(network: nn.RNNBase, sequences: Any) -> int:
    if isinstance(sequences, PackedSequence):
        return len(sequences.batch_sizes)
    return sequences.shape[network.batch_first and sequences.dim() == 3]


def of_network(network: nn.RNNBase, sequences: Any) -> Work:
    """The weights of its inputs are read once, and those of its states at each position."""
    rows = sequences.data if isinstance(sequences, PackedSequence) else sequences
    weights = {name: x for name, x in network.named_parameters() if x.dim() == 2}
    reads = [1 if "_ih" in name else positions_in(network, sequences) for name in weights]
    nbytes = sum([x.nbytes * count for x, count in zip(weights.values(), reads, strict=True)])
    each = sum(map(Tensor.numel, weights.values()))
    return Work(rows.nbytes + nbytes, math.prod(rows.shape[:-1]) * each)


def by_part(events: Iterable[tuple[Any, str]]) -> dict[str, Work]:
    """Add up the work of a trace with shapes, whose events come in order, each with its part."""
    totals: dict[str, Work] = collections.defaultdict(Work)
    bytes_end = multiply_adds_end = 0  # of the latest events that have counted those
    for event, part in events:
        if event.start_ns() < multiply_adds_end:
            continue
        if (name := event.name()).startswith("aten::"):
            counts_bytes = event.start_ns() >= bytes_end and not _only_views(name)
            done = _of_operator(event, counts_bytes)
            bytes_end = event.end_ns() if counts_bytes else bytes_end
            multiply_adds_end = event.end_ns() if done.multiply_adds else multiply_adds_end
        elif (counted := event.kwinputs()).keys() == set(Work._fields):
            done, multiply_adds_end = Work(**counted), event.end_ns()
        else:
            continue
        totals[part] = totals[part].plus(done)
    return dict(totals)


def _of_operator(event: Any, counts_bytes: bool) -> Work:
    """Of one of torch's operators, without the operators that it calls."""
    kind, operands = event.name().removeprefix("aten::"), []
    if not (counts_bytes or _INNERMOST.fullmatch(kind)):
        return Work()
    # Older torches do not give the tensors in a list, nor any strides.
    shapes = getattr(event, "structured_input_shapes", event.shapes)()
    strides: Any = getattr(event, "structured_input_strides", lambda: [[]] * len(shapes))()
    for shape, steps, dtype in zip(shapes, strides, event.dtypes(), strict=False):
        is_list = bool(shape) and isinstance(shape[0], list)
        for own in [(x, []) for x in shape] if is_list else [(shape, steps)] * bool(shape):
            operands.append(Operand.of("list" * is_list, *own, _ITEMSIZES.get(dtype, 4)))
    nbytes = _bytes(kind, operands[kind == "copy_" :]) if counts_bytes else 0
    if not _INNERMOST.fullmatch(kind):
        return Work(nbytes)
    if kind.startswith("convolution"):
        return Work(nbytes, _of_a_convolution(kind, shapes, event.concrete_inputs()))
    return Work(nbytes, _multiply_adds(kind, [x for x in operands if not x.name]))


def _of_a_convolution(kind: str, shapes: Sequence[Shape], given: Sequence[Any]) -> int:
    """Each output takes one filter. In a transposed one, each input does."""
    if kind == "convolution_backward":
        outputs, inputs, weight = shapes[:3]
        return 2 * math.prod(inputs if given[7] else outputs) * math.prod(weight[1:])
    (inputs, weight), (*settings, is_transposed) = shapes[:2], given[3:7]
    if is_transposed:
        return math.prod(inputs) * math.prod(weight[1:])
    axes = zip(inputs[2:], weight[2:], *map(itertools.cycle, settings), strict=False)
    places = [(n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes]
    return inputs[0] * math.prod(places) * math.prod(weight)


@functools.cache
def _only_views(operator: str) -> bool:
    """Whether one of torch's operators reads nothing itself, though it may call one that copies."""
    packet = getattr(torch.ops.aten, operator.removeprefix("aten::"), None)
    return packet is None or any(getattr(packet, x).is_view for x in packet.overloads()[:1])


def _bytes(kind: str, operands: list[Operand]) -> int:
    if _READS_NOTHING.fullmatch(kind):
        return 0
    operands = operands[:2] if "embedding_bag" in kind else operands  # without its offsets
    if kind in (*_LOOKUPS, "embedding_bag", "index") and operands:
        table, picks = max(operands, key=lambda x: x.nbytes), min(operands, key=lambda x: x.nbytes)
        rows = min(math.prod(picks.shape), table.shape[0]) if picks is not table else 0
        return table.nbytes * rows // max(table.shape[0], 1)
    has_cache = any(x.name == "key_cache" for x in operands) and kind != "cache_keys"
    return sum([x.nbytes for x in operands if not (has_cache and x.name == "key")])


def _multiply_adds(kind: str, operands: list[Operand]) -> int:
    named, shapes = {x.name: x.shape for x in operands}, [x.shape for x in operands]
    passes = 2 if kind.endswith("_backward") else 1
    if kind.startswith("_scaled_dot_product"):
        named = dict(zip(("query", "key", "value"), shapes, strict=False))
    if "query" in named and "key" in named:
        *_, keys, width = named["key"]
        features = named.get("key_projection", (0,))[-1]
        each = width * (1 + features) + named.get("value", (0,))[-1]
        return passes * math.prod(named["query"][:-1]) * keys * each
    if kind in (*_OF_TWO_MATRICES, "matmul") and len(shapes) > 1:
        first, second = shapes[-2:]
        batch = max(math.prod(first[:-2]), math.prod(second[:-2]))
        return batch * math.prod(first[-2:]) * (second[-1] if len(second) > 1 else 1)
    if "_rnn" in kind:
        weights = shapes[1:2] if "cudnn" in kind else shapes[1:3]
        return passes * math.prod(shapes[0][:-1]) * sum(map(math.prod, weights))
    rows = next((math.prod(named[x][:-1]) for x in _ROWS if x in named), 0)
    if kind == "weight_gradient":
        return rows * named["input"][-1] * named["grad_output"][-1]
    return rows * sum([math.prod(x.shape) for x in operands if _WEIGHT.fullmatch(x.name)])
