"""The pipeline: from one call of a step's Python to a `Capture`, for `fused` and for `generate`."""

from collections.abc import Sequence

from torch import Tensor

from attnfast import backends
from attnfast.capture import dynamo, verification
from attnfast.capture.attention.step import fuse_attention
from attnfast.capture.base import Capture, Lowered
from attnfast.capture.calls import CallCapture
from attnfast.capture.guards import Guards
from attnfast.capture.steps import StepCapture
from attnfast.program.ir import Program
from attnfast.program.passes import fusions
from attnfast.program.passes.invariants import hoist_invariants, worth_comparing
from attnfast.program.passes.simplify import drop_unused, merge_duplicates
from attnfast.runtime.refusal import Refusal


def compile_capture(local: dynamo.Local, again: Sequence[Tensor] = ()) -> Capture:
    """Compile one call of a step, or raise a `Refusal` that says why it cannot be.

    again has those of the call's tensors whose contents the last call had too.
    """
    kind = StepCapture if "given" in local else CallCapture
    with dynamo.tracing(kind.frame, local) as trace:
        capture = kind(trace, again)
        capture.notes = fuse_attention(trace.graph, capture.trains)
        try:
            capture.take_program(trace, optimise(capture.lower(trace)))
        except Refusal as refusal:  # as in training
            capture.take_graph(trace, refusal)
        capture.guards = Guards(trace)
    if not capture.serves(local):
        raise Refusal("what it reads changes whenever it is read, or sympy misreads its arithmetic")
    if capture.can_run_twice:
        verification.check_agrees(capture, local)
    return capture


def optimise(lowered: Lowered) -> Program:
    program, changing, sizes = lowered
    program = drop_unused(merge_duplicates(program))
    pays = (lambda _: True) if sizes is None else worth_comparing(program, changing, sizes)
    program = hoist_invariants(program, changing, backends.load, pays)
    program = fusions.join_concatenations(program)
    if program.inputs[0].device.startswith("cuda"):
        program = fusions.join_scaled_embeddings(program)
    return fusions.merge_products(fusions.join_activations(drop_unused(program)))
