"""An embedding takes in the number that it is multiplied by, which saves a GPU a launch."""

from attnfast.program.ir import Operation, Program
from attnfast.runtime import gpu


def join_scaled_embeddings(program: Program) -> Program:
    lookups = {x.results[0].buffer: x for x in program.step if x.kind == "embedding"}

    def joined(operation: Operation) -> Operation:
        if operation.name != "aten.mul.Tensor" or not gpu.has_graphs(operation.results[0].device):
            return operation
        (rows, factor), (result,) = operation.arguments.values(), operation.results
        if type(factor) is not float or getattr(rows, "buffer", None) not in lookups:
            return operation
        lookup = lookups[rows.buffer]
        is_whole = rows.is_contiguous and rows.extent == lookup.results[0].extent
        if not (is_whole and result.is_contiguous and result.dtype == rows.dtype):
            return operation
        given = {name: lookup.arguments[name] for name in ("weight", "indices")}
        result = result.laid_out(lookup.results[0].shape)
        return Operation("scaled_embedding", given | {"factor": factor}, (result,))

    return program._replace(step=tuple(map(joined, program.step)))
