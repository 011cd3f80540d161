"""What a search's Program holds for each sentence, so that a sentence can leave its batch."""

from collections.abc import Container, Iterable
from typing import Any

from attnfast.program import ir
from attnfast.program.ir import Operation, Operations, Program, View
from attnfast.program.passes.invariants import ROW_WISE
from attnfast.program.sizes import Polynomial, Size, substituted, symbol

# If the sentences are their first dimension, each one's result depends on its own rows alone.
_BY_SENTENCE = ROW_WISE | {
    *("embedding", "int8_lookup", "layer_norm", "sum", "mean", "sigmoid", "exp", "log", "neg"),
    *("eq", "ne", "lt", "le", "gt", "ge", "where", "masked_fill", "logical_not", "bitwise_not"),
}


def name_of(size: Size) -> str | None:
    """The symbol that a size is, if it is one."""
    names = ir.symbols_in(size)
    return next((name for name in names if size == symbol(name)), None)


def with_one_beam(program: Program) -> Program | None:
    """The Program with a single beam's copy of what it never changes, or None if it needs more."""
    beams, shared = name_of(program.inputs[0].shape[1]), program.invariant
    if beams is None:
        return program if program.inputs[0].shape[1] == 1 else None

    def narrowed(view: View) -> View:
        if view.buffer not in shared:
            return view
        strides = [substituted(stride, beams, 1) for stride in view.strides]
        if view == program.inputs[view.buffer]:
            strides[1] = 0
        return view._replace(strides=tuple(strides))

    for view in [narrowed(x) for x in ir.views_in(program.operations) if x.buffer in shared]:
        if beams in ir.symbols_in(view.extent + view.offset):
            return None
    once, step = (tuple([x.with_views(narrowed) for x in y]) for y in (program.once, program.step))
    inputs, results = (tuple(map(narrowed, x)) for x in (program.inputs, program.results))
    return _without_plain_copies(
        program._replace(inputs=inputs, once=once, step=step, results=results)
    )


def _without_plain_copies(program: Program) -> Program:
    """Read an input in place where `once` would copy it as it lies."""
    kept = {x.results[0].buffer for x in program.operations if x.is_in_place}
    kept |= {view.buffer for view in program.results}

    def is_plain(x: Operation) -> bool:
        if x.name != "copy" or x.results[0].buffer in kept:
            return False
        source = x.arguments["source"]
        is_whole = source.buffer < len(program.inputs) and source.offset == 0
        return is_whole and source[1:] == x.results[0][1:]

    same = {x.results[0].buffer: x.arguments["source"].buffer for x in program.once if is_plain(x)}
    once = tuple([x for x in program.once if not is_plain(x)])
    return program._replace(once=once).renumbered(same)


def sentence_stride(views: Iterable[View], batch: str) -> Size | None:
    """How far one sentence lies from the next in a buffer, if all these views agree on that."""
    strides: set[Size | None] = set()
    for view in views:
        pairs = zip(view.shape, view.strides, strict=True)
        reaches = [size * stride for size, stride in pairs if batch in ir.symbols_in(size)]
        stride = substituted(reaches[0], batch, 1) if len(reaches) == 1 else 0
        strides.add(stride if stride != 0 and stride * symbol(batch) == reaches[0] else None)
    return strides.pop() if len(strides) == 1 else None


def _is_by_sentence(operation: Operation, batch: str) -> bool:
    """Whether each sentence's results depend on its own rows alone, and not on their number."""
    numbers = [x for x in ir.leaves(operation) if isinstance(x, Polynomial)]
    others = [(x.shape[1:], x.strides, x.offset) for x in ir.views_in(operation)]
    if batch in ir.symbols_in([numbers, others]):
        return False
    keeps_rows = operation.kind in _BY_SENTENCE and batch in ir.symbols_in(operation.results)
    return keeps_rows or batch not in ir.symbols_in(operation)


def redone_for_fewer(
    once: Operations, batch: str, beams: str, unmovable: set[Any], with_rows: Container[Any]
) -> Operations:
    """The operations of `once` that must run again when sentences leave or beams narrow.

    Of the buffers `with_rows` for each sentence, some are `unmovable`: their layout is unclear.
    """

    def mixes(x: Operation) -> bool:
        views = [view for view in ir.views_in(x) if view.buffer in with_rows]
        reads_one = any(sentence_stride([view], batch) is None for view in views)
        return reads_one or beams in ir.symbols_in(x) or not _is_by_sentence(x, batch)

    stale, redone = set(unmovable), {at for at, x in enumerate(once) if mixes(x)}
    while True:
        own = [once[at] for at in sorted(redone)]
        stale, read = stale.union(ir.written_by(own)), ir.read_by(own)
        # An edit in place must not overtake one that reads the same buffer.
        more = {
            at
            for at, x in enumerate(once)
            if (x.reads | x.writes) & stale or (x.is_in_place and x.writes & read)
        }
        if more <= redone:
            return tuple(own)
        redone |= more
