"""Runs one node of a captured graph on fake tensors, to see the ATen operators behind it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from attnfast.capture.attention.recipe import Miss
from attnfast.capture.attention.rules import RULES, ResultInfo
from attnfast.capture.attention.values import Sizes, Value, same
from attnfast.core import compiler_internals
from attnfast.core.compiler_internals import tree_leaves, tree_map_only
from attnfast.core.operands import DTYPES
from attnfast.core.torch_internals import edited_arguments
from attnfast.runtime.fx_graphs import SYMBOLIC, evaluate, example, name_of, tensors_of

# A function from elsewhere may have a derivative of its own, which its operators do not show.
_ORDINARY_MODULES = {"_operator", "torch", "torch.functional", "torch.nn.functional"}
_ORDINARY_MODULES.update(compiler_internals.OPERATOR_MODULES)


class AtenCall(NamedTuple):
    rule: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    result: Tensor
    shape: Sizes  # of the result then; a later step may change it in place


class NodeTrace(NamedTuple):
    inputs: dict[fx.Node, Tensor]  # the stand-in for each tensor
    steps: list[AtenCall]
    outputs: list[Tensor]
    edited: list[fx.Node]


class Opaque(Exception):
    """The node does something unknown, so it may also edit its inputs."""


def is_ordinary(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("T", "mT")
    module = getattr(node.target, "__module__", None)
    return node.op == "call_method" or (node.op == "call_function" and module in _ORDINARY_MODULES)


def reads_no_elements(node: fx.Node) -> bool:
    if node.target is getattr:
        return not tensors_of(node)
    return name_of(node) in ("size", "sym_size", "dim", "stride", "sym_stride", "numel")


def reshapes_in_place(node: fx.Node) -> bool:
    name = name_of(node)
    packet: Any = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(torch.Tag.inplace_view in getattr(packet, x).tags for x in overloads)


def can_follow(tensor: Any) -> bool:
    return (
        compiler_internals.is_fake(tensor)
        and tensor.layout == torch.strided
        and tensor.dtype in (*DTYPES, torch.float64)
        and not free_unbacked_symbols(tensor)
        and not same(tensor.numel(), 0)
    )


class _NodeRecorder(compiler_internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[AtenCall] = []
        self.edited: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if func.namespace == "prim" or name.startswith(("sym_", "is_")):
            return func(*args, **kwargs)
        rule = name.removesuffix("_")
        # Running the simple operators that have no rule shows that they edit nothing.
        simple = torch.Tag.pointwise in func.tags or torch.Tag.reduction in func.tags
        unusual = func.namespace != "aten" or "out" in kwargs or func is torch.ops.aten.view.dtype
        if unusual or not (simple or rule in RULES):
            raise Opaque
        result = func(*args, **kwargs)
        if not can_follow(result):
            raise Opaque
        if edited_arguments(func):
            self.edited.append(args[0])
        self.steps.append(AtenCall(rule, args, kwargs, result, tuple(result.shape)))
        return result


def _stand_in(tensor: Tensor) -> Tensor:
    # One dtype, since the graph may have run under an autocast that is not active now.
    dtype = torch.float32 if tensor.dtype in DTYPES else tensor.dtype
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=tensor.device)


def replay(node: fx.Node) -> NodeTrace:
    sources = [x for x in node.all_input_nodes if not isinstance(example(x), SYMBOLIC)]
    sources = [x for x in sources if not isinstance(example(x), (int, float, torch.Size))]
    tensors = [example(x) for x in sources] + tensors_of(node)
    if not (is_ordinary(node) and sources and tensors_of(node) and all(map(can_follow, tensors))):
        raise Opaque
    if len({tensor.device for tensor in tensors}) > 1:
        raise Opaque
    with torch.inference_mode(False), torch.no_grad(), compiler_internals.as_captured(tensors[0]):
        inputs = {x: _stand_in(example(x)) for x in sources}
        try:
            with _NodeRecorder() as recorder:
                output = evaluate(node, lambda x: inputs.get(x, example(x)))
        except RuntimeError as error:
            raise Opaque from error  # it refuses the stand-ins, as for their dtype
    edited = [x for x in inputs if any(inputs[x] is tensor for tensor in recorder.edited)]
    if name_of(node).endswith("_") and not name_of(node).endswith("__") and not edited:
        raise Opaque  # such as requires_grad_
    return NodeTrace(inputs, recorder.steps, tree_leaves(output), edited)


def interpret(node: fx.Node, run: NodeTrace, known: dict[int, Value]) -> list[Value]:
    """The values of the node's outputs, given those of its stand-ins by their ids."""
    name, dtype = name_of(node), tensors_of(node)[0].dtype

    def look_up(tensor: Tensor) -> Value:
        if id(tensor) not in known:
            raise Miss(f"it goes to {name}")
        return known[id(tensor)]

    for step in run.steps:
        arguments: Any = tree_map_only(Tensor, look_up, step.arguments)
        if step.rule not in RULES or not isinstance(arguments[0], (Value, list)):
            raise Miss(f"it goes to {name}")
        result = ResultInfo(step.shape, dtype)
        known[id(step.result)] = RULES[step.rule](result, *arguments, **step.options)
    return [look_up(output) for output in run.outputs]


def check_rounding(
    steps: list[AtenCall], stand_in: Tensor, output: Tensor, old: torch.dtype, new: torch.dtype
) -> None:
    casts = any(x.rule == "_to_copy" and x.arguments[0] is stand_in for x in steps)
    if (casts or stand_in is output) and torch.promote_types(old, new) != new:
        raise Miss(f"it is rounded to {new}")


def dim_order(tensor: Tensor) -> list[int]:
    strides = [x.node.hint if isinstance(x, torch.SymInt) else x for x in tensor.stride()]
    order = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
    long = [dim for dim in order if not same(tensor.shape[dim], 1)]
    return sorted(order) if long == sorted(long) else order
