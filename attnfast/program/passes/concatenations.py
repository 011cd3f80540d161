"""A product or a cell reads the pieces of a `cat` where they lie."""

from attnfast.program.ir import Operation, Program

_MOST_INPUTS = 3


def join_concatenations(program: Program) -> Program:
    cats = {x.results[0].buffer: x for x in program.step if x.kind == "cat"}

    def joined(operation: Operation) -> Operation:
        if operation.name not in ("linear", "cell"):
            return operation
        (rows,) = operation.arguments["inputs"]
        if (cat := cats.get(rows.buffer)) is None:
            return operation
        (result,), pieces = cat.results, cat.arguments["tensors"]
        inputs = [piece.as_rows() for piece in pieces]
        is_side_by_side = cat.arguments["dim"] in (-1, len(result.shape) - 1)
        if not is_side_by_side or result.as_rows() != rows.as_rows() or len(inputs) > _MOST_INPUTS:
            return operation
        if any(x is None or x.dtype != rows.dtype or 0 in x.shape for x in inputs):
            return operation
        return operation._replace(arguments=operation.arguments | {"inputs": inputs})

    return program._replace(step=tuple(map(joined, program.step)))
