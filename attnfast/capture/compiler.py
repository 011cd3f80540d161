"""The pipeline: from one call of a step's Python to a `Capture`, for `fused` and for `generate`."""

from collections.abc import Collection, Sequence

from torch import Tensor

from attnfast import backends
from attnfast.capture import dynamo, verification
from attnfast.capture.attention.step import fuse_attention
from attnfast.capture.base import Capture, Lowered
from attnfast.capture.cache import Resize
from attnfast.capture.calls import CallCapture
from attnfast.capture.guards import Guards
from attnfast.capture.steps import StepCapture
from attnfast.program.ir import Program
from attnfast.program.passes import fusions
from attnfast.program.passes.invariants import CacheWidth, hoist_invariants, worth_comparing
from attnfast.program.passes.simplify import drop_unused, merge_duplicates
from attnfast.runtime.refusal import Refusal, log


def compile_capture(
    local: dynamo.Local, again: Sequence[Tensor] = (), floats: Collection[str] = ()
) -> Capture:
    """Compile one call of a step, or raise a `Refusal` that says why it cannot be.

    again has those of the call's tensors whose contents the last call had too. floats has the
    sources of the Python floats that it is to take as inputs.
    """
    kind = StepCapture if "given" in local else CallCapture
    with dynamo.tracing(kind.frame, local, floats) as trace:
        capture = kind(trace, again)
        capture.notes = fuse_attention(trace.graph, capture.trains)
        try:
            capture.take_program(trace, optimise(capture.lower(trace)))
        except Refusal as refusal:  # as in training
            capture.take_graph(trace, refusal)
        capture.guards = Guards(trace, capture.may_be_one)
    if not capture.serves(local):
        raise Refusal("what it reads changes whenever it is read, or sympy misreads its arithmetic")
    if capture.can_run_twice:
        verification.check_agrees(capture, local)
    return capture


def compile_for_all_sizes(local: dynamo.Local, resize: Resize) -> Capture:
    """Compile a search's step for any number of sentences and beams, or else for this call's.

    Dynamo makes a constant of a size of 1. So the step is traced with more, and checked with one.
    """
    batch, beams = local["given"][0].shape
    if 1 not in (batch, beams):
        return _checked_at_one(compile_capture(local), local, resize)
    try:
        larger = resize(local, max(batch, 2), max(beams, 3))
        capture = _checked_at_one(compile_capture(larger), larger, resize)
        if capture.serves(local):
            verification.check_agrees(capture, local)
            return capture
    except Exception:  # the step may be written for one sentence, or for one beam
        log.debug("the step has no capture for all sizes", exc_info=True)
    return compile_capture(local)


def _checked_at_one(capture: Capture, local: dynamo.Local, resize: Resize) -> Capture:
    assert isinstance(capture, StepCapture)
    if capture.may_be_one and capture.can_run_twice:
        try:
            for call in [resize(local, *shape) for shape in ((1, 1), (1, 2), (2, 1))]:
                if not capture.guards.hold(call):
                    raise Refusal("its guards do not hold there")
                verification.check_agrees(capture, call, must_run=True)
            capture.serves_one = True
        except Exception:  # what the step raises there, it will raise as written
            log.debug("the capture does not serve one sentence or one beam", exc_info=True)
    return capture


def _cache_width(backend: str, width: int, activation: str) -> int:
    return backends.load(backend).cache_width(width, activation)


def optimise(lowered: Lowered, cache_width: CacheWidth = _cache_width) -> Program:
    program, changing, sizes = lowered
    program = drop_unused(merge_duplicates(program))
    pays = (lambda _: True) if sizes is None else worth_comparing(program, changing, sizes)
    program = hoist_invariants(program, changing, cache_width, pays)
    program = fusions.join_concatenations(program)
    if program.inputs[0].device.startswith("cuda"):
        program = fusions.join_scaled_embeddings(program)
    return fusions.merge_products(fusions.join_activations(drop_unused(program)))
