"""Removes common subexpressions and dead code."""

from attnfast.program.ir import Operation, Operations, Program, View, mapped


def merge_duplicates(program: Program) -> Program:
    same_as: dict[int, int] = {}
    known: dict[str, Operation] = {}

    def spelled(x: object) -> object:
        return (same_as.get(x.buffer, x.buffer), *x[1:]) if isinstance(x, View) else x

    for operation in program.step:
        layouts = [view[1:] for view in operation.results]
        # As text, in which 1, 1.0 and True differ.
        spelling = repr((operation.name, mapped(operation.arguments, spelled), layouts))
        if not operation.has_effects and (first := known.setdefault(spelling, operation)):
            pairs = zip(operation.results, first.results, strict=True)
            same_as |= {own.buffer: other.buffer for own, other in pairs if first is not operation}
    step = tuple([x for x in program.step if not x.writes & same_as.keys()])
    return program._replace(step=step).renumbered(same_as)


def drop_unused(program: Program) -> Program:
    needed = {view.buffer for view in program.results}
    step, once = (needed_by(needed, part) for part in (program.step, program.once))
    return program._replace(once=once, step=step)


def needed_by(buffers: set[int], operations: Operations) -> Operations:
    """The operations that these buffers need, or with effects. It adds their reads to the set."""
    kept = []
    for operation in reversed(operations):
        if operation.has_effects or operation.writes & buffers:
            buffers |= operation.reads
            kept.append(operation)
    return tuple(reversed(kept))
