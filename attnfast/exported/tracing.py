"""Traces a decoder with its encoder, in one go, and divides the result into what a file holds."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
from torch import Tensor

from attnfast.capture import compiler, dynamo, sizes
from attnfast.capture.attention.step import fuse_attention
from attnfast.capture.guards import Guards
from attnfast.capture.steps import StepCapture
from attnfast.core.compiler_internals import as_python
from attnfast.decoding import nests, token
from attnfast.exported.inputs import readings_of
from attnfast.program import ir
from attnfast.program.ir import Program
from attnfast.program.passes.buffers import edit_in_place, share_buffers
from attnfast.runtime.fx_graphs import example, placeholders
from attnfast.runtime.refusal import Refusal, refuse

Inputs = tuple[tuple[Any, ...], list[Tensor]]  # encode's arguments, and the tensors in them
_OF_THE_CALL = "L['given']", "L['context'][0]"  # the sources of the state and of the inputs


class Source(NamedTuple):
    """The user's code."""

    encode: Callable[..., Any]
    step: Callable[..., Any]
    output: Callable[..., Any]


class Traced(NamedTuple):
    """One Program for the encoder and the step, and what it assumes."""

    # Its last outputs are the first state's tensors, without beams. `once` has the encoder.
    program: Program
    tensors: list[Tensor]  # its inputs
    structure_of_outputs: Any
    values: dict[str, Any]  # of its symbols
    conditions: list[str]  # what it assumes about them, besides that each size is at least 2
    equations: list[tuple[str, str]]  # those of the conditions that say what a symbol is
    may_branch_at_one: set[str]


def _first_token(
    given: list[Tensor], inputs: Inputs, encode: Any, step: Any, output: Any
) -> list[Tensor]:
    """`token.token` for the state that the inputs are encoded as, and then that state's tensors."""
    arguments, their_tensors = inputs
    for tensor in their_tensors:
        tensor.clone()  # or the graph would lack an input of which only the shape is read
    first = encode(*arguments)
    tensors = nests.tensors_in(first)
    for own, other in zip(tensors, given[1:], strict=True):
        # Comparing them also gives them the same symbols.
        if own.shape[0] != other.shape[0] or own.shape[1:] != other.shape[2:]:
            refuse("its first state has other shapes each time")
    results = token.token(given, nests.structure_of(first), step, output)
    for old, new in zip(given[1:], results[1:], strict=False):
        if old.shape != new.shape or old.dtype != new.dtype:
            refuse("its state changes in shape or in dtype from step to step")
    return [*results, *tensors]


def traced(given: list[Tensor], arguments: tuple[Any, ...], source: Source) -> Traced:
    """`given` has tokens, and a state like `encode(*arguments)` with their beams. May refuse."""
    inputs = arguments, nests.tensors_in(arguments)
    call = {"function": _first_token, "given": given, "context": (inputs, *source)}
    with dynamo.tracing(dynamo.step_frame, call) as trace:
        for node in placeholders(trace.graph):  # the model's own sizes are a part of the snapshot
            own, where = example(node), node.meta["source"]
            if isinstance(own, Tensor) and not where.startswith(_OF_THE_CALL):
                list(map(int, [*own.shape, *own.stride()]))
            elif not isinstance(own, Tensor) and not _may_vary(where):
                int(own)
        if sizes.decides_by_floats(trace):
            raise Refusal("it rounds or compares a float that it has computed from a size")
        capture = StepCapture(trace, ())
        fuse_attention(trace.graph, False)
        program = compiler.optimise(capture.lower(trace), lambda *_: 0)
        program = share_buffers(edit_in_place(program, {}))
        Guards(trace)  # which refuse what Dynamo imitates inexactly
        assumed = _without_consequences(_assumptions_of(trace))
        equations = [x.args for x in assumed if isinstance(x, sympy.Eq)]
        equations += [(b, a) for a, b in equations]
        names = sorted({*program.symbols, *[str(y) for x in assumed for y in x.free_symbols]})
        names += {y for x in names for y in symbols_in(x)}.difference(names)
        return Traced(
            program,
            trace.reader(program.names)(call),
            capture.description,
            dict(zip(names, trace.reader(map(trace.source_of_size, names))(call), strict=True)),
            list(map(as_python, assumed)),
            [(str(a), as_python(b)) for a, b in equations if a.is_Symbol],
            sizes.symbols_that_may_branch_at_one(trace),
        )


def _may_vary(source: str) -> bool:
    """Whether an integer is a size of the state or of an input. Any other is exported as it is."""
    return source.startswith(_OF_THE_CALL) and bool(re.search(r"\.(size|stride)\(\)\[", source))


def _assumptions_of(trace: dynamo.Trace) -> list[Any]:
    """The trace's assumptions, with the value of each constant that only a branch has read."""
    assumed = sizes.assumptions(trace)
    sources = {y: trace.source_of_size(str(y)) for x in assumed for y in x.free_symbols}
    fixed = {symbol: source for symbol, source in sources.items() if not _may_vary(source)}
    values = zip(fixed, trace.reader(fixed.values())(trace.local), strict=True)
    numbers = {symbol: sympy.Integer(value) for symbol, value in values}
    return [x for x in [x.xreplace(numbers) for x in assumed] if x is not sympy.true]


def _without_consequences(assumed: list[Any]) -> list[Any]:
    """Drop the assumptions that follow from one which says what a symbol is."""
    for equation in [x for x in assumed if isinstance(x, sympy.Eq)]:
        for symbol, value in (equation.args, equation.args[::-1]):
            if symbol.is_Symbol and not value.has(symbol) and equation in assumed:
                follow = [x for x in assumed if x.xreplace({symbol: value}).expand() is sympy.true]
                assumed = [x for x in assumed if x is equation or x not in follow]
    return assumed


def symbols_in(text: str) -> set[str]:
    """The symbols of Dynamo's in an expression."""
    return set(re.findall(r"\bs\d+\b", text))


def definitions_in(traced: Traced, arguments: list[ir.View]) -> dict[str, str]:
    """The arithmetic that gives each symbol which is not read from an input's shape."""
    beams = str(traced.program.given[0].shape[1])
    known = {beams, *[symbol for symbol, _, _ in readings_of(arguments, beams)]}
    # A symbol that stands for more than a polynomial is named by its arithmetic.
    rules = [*traced.equations, *[(x, x) for x in traced.values if symbols_in(x) != {x}]]
    definitions: dict[str, str] = {}
    for _ in rules:
        for name, text in rules:
            if name not in known and symbols_in(text) <= known:
                definitions[name] = text
                known.add(name)
    if not known >= traced.values.keys():
        raise Refusal("it has a size that does not follow from the shapes of its inputs")
    return definitions
