"""Checks what a file describes. The kernels check every size, and rely on this for the rest."""

import itertools

from attnfast.exported import nesting
from attnfast.exported.storage import Exported
from attnfast.program import ir
from attnfast.program.passes.sentences import name_of
from attnfast.program.sizes import terms_of

_LARGEST_FACTOR, _MOST_SYMBOLS_OF_A_TERM = 2**28, 16


def check(exported: Exported) -> None:
    """Raise a ValueError that says what `export` would never have written."""
    _check_state(exported.program)
    _check_writes(exported)
    _check_buffers(exported)
    for what, nest, views in (
        ("inputs", exported.inputs, exported.arguments),
        ("outputs", exported.outputs, exported.program.outputs),
    ):
        nesting.filled(nest, free := itertools.count())
        if next(free) != len(views):
            raise ValueError(f"its {what} are not those of their nest")


def _check_state(program: ir.Program) -> None:
    given = program.given
    if not 0 <= program.output_count < len(program.results):
        raise ValueError("it has no logits")
    if [x.buffer for x in given] != list(range(len(program.results) - program.output_count)):
        raise ValueError("its state is not numbered in order")
    rows = given[0].shape
    if given[0].dtype != "int64" or len(rows) != 2 or len({*map(name_of, rows)} - {None}) != 2:
        raise ValueError("its tokens are not integers for each sentence and beam")
    if any(x.shape[:2] != rows for x in program.results) or len(program.results[0].shape) != 3:
        raise ValueError("a result has no row for each sentence and beam")


def _check_writes(exported: Exported) -> None:
    program, operations = exported.program, exported.encoder + exported.program.operations
    brought = [*exported.weights, *[x.buffer for x in exported.arguments]]
    written = {*ir.written_by(operations), *range(len(program.given))}
    if len(set(brought)) < len(brought) or not written.isdisjoint(brought):
        raise ValueError("it writes to a weight or to an input")
    read = ir.read_by(operations) | {x.buffer for x in program.results if x.extent != 0}
    if not read <= written.union(brought):
        raise ValueError("it reads what nothing writes")
    for x in operations:
        others = {name: y for name, y in x.arguments.items() if name != "self" or not x.is_in_place}
        if x.writes & x._replace(arguments=others).reads:
            raise ValueError(f"its {x.kind} writes to what it reads")


def _check_buffers(exported: Exported) -> None:
    """A buffer has one dtype, for which it is aligned, and a size that a model could need."""
    dtypes = {buffer: str(x.dtype) for buffer, (_, x) in exported.weights.items()}
    for view in (views := ir.views_in([exported.program, exported.encoder])):
        if dtypes.setdefault(view.buffer, view.dtype) != view.dtype:
            raise ValueError(f"it reads {dtypes[view.buffer]} as {view.dtype}")
    made = [x for y in exported.encoder + exported.program.operations for x in y.results]
    sizes = {size for view in views for size in view.shape}
    for size in [*sizes, *[x.extent for x in (*exported.program.given, *made)]]:
        for names, factor in terms_of(size):
            if abs(factor) >= _LARGEST_FACTOR or len(names) > _MOST_SYMBOLS_OF_A_TERM:
                raise ValueError(f"it has a tensor of {size} elements")
