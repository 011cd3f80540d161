"""A product applies the activation that follows it, while its results are still in cache."""

from attnfast.program.ir import Operation, Program, View, simplified
from attnfast.runtime.definitions import ACTIVATIONS


def join_activations(program: Program) -> Program:
    step = list(program.step)
    products = {x.results[0].buffer: at for at, x in enumerate(step) if x.name == "linear"}
    joined = set()
    for at, operation in enumerate(program.step):
        if len(operation.reads) != 1 or (buffer := min(operation.reads)) not in products:
            continue
        product = step[products[buffer]]
        activation = _activation(operation, product.results[0])
        if activation and program.readers(buffer) == 1 and operation.results[0].is_contiguous:
            (layer,), rows = product.arguments["layers"], product.results[0].shape[0]
            width = product.results[0].shape[1] // (2 if activation == "maxout" else 1)
            arguments = product.arguments | {"layers": [layer | {"activation": activation}]}
            result = operation.results[0].laid_out((rows, width))
            step[products[buffer]] = Operation("linear", arguments, (result,))
            joined.add(at)
    return program._replace(step=tuple([x for at, x in enumerate(step) if at not in joined]))


def _activation(operation: Operation, whole: View) -> str | None:
    """Its name, if that is what the operation does to the whole of a product's result."""
    rows, width = whole.shape
    if not isinstance(width, int):
        return None
    if operation.kind in ACTIVATIONS:
        read = operation.arguments["self"]
        return operation.kind if read.is_contiguous and read.extent == whole.extent else None
    if operation.kind != "maximum" or width % 2 or not operation.results[0].shape:
        return None
    spacing = width // 2 if rows == 1 else width
    first = whole.laid_out((simplified(rows), width // 2), (spacing, 1))
    halves = {view.as_rows() for view in operation.arguments.values() if view.shape}
    same_shape = all(x.shape == operation.results[0].shape for x in operation.arguments.values())
    return "maxout" if same_shape and halves == {first, first._replace(offset=width // 2)} else None
