"""Joins products, cells and embeddings with the operations around them."""

from typing import Any

from attnfast.program.ir import Operation, Program, View, views_in, written_by
from attnfast.program.passes.simplify import needed_by

_MOST_INPUTS = 3


def join_concatenations(program: Program) -> Program:
    """Let products and cells read the pieces of a `cat` in place."""
    cats = {x.results[0].buffer: x for x in program.step if x.kind == "cat"}

    def joined(operation: Operation) -> Operation:
        (rows,) = operation.arguments["inputs"] if operation.name in ("linear", "cell") else [None]
        if rows is None or (cat := cats.get(rows.buffer)) is None:
            return operation
        (result,), inputs = cat.results, [piece.as_rows() for piece in cat.arguments["tensors"]]
        is_side_by_side = cat.arguments["dim"] in (-1, len(result.shape) - 1)
        if not is_side_by_side or result.as_rows() != rows.as_rows() or len(inputs) > _MOST_INPUTS:
            return operation
        if any(x is None or x.dtype != rows.dtype or 0 in x.shape for x in inputs):
            return operation
        return operation._replace(arguments=operation.arguments | {"inputs": inputs})

    return program._replace(step=tuple(map(joined, program.step)))


def join_scaled_embeddings(program: Program) -> Program:
    """Fold a constant factor into its embedding, which saves a GPU a launch."""
    lookups = {x.results[0].buffer: x for x in program.step if x.kind == "embedding"}

    def joined(operation: Operation) -> Operation:
        if operation.name != "aten.mul.Tensor":
            return operation
        (rows, factor), (result,) = operation.arguments.values(), operation.results
        if type(factor) is not float or not (lookup := lookups.get(getattr(rows, "buffer", None))):
            return operation
        is_whole = rows.is_contiguous and rows.extent == lookup.results[0].extent
        if not (is_whole and result.is_contiguous and result.dtype == rows.dtype):
            return operation
        table, indices, *_ = lookup.arguments.values()
        given = {"weight": table, "indices": indices, "factor": factor}
        result = result.laid_out(lookup.results[0].shape)
        return lookup._replace(name="scaled_embedding", arguments=given, results=(result,))

    return program._replace(step=tuple(map(joined, program.step)))


def join_activations(program: Program) -> Program:
    """Fold an activation into the product before it, whose results are still in cache."""
    step = dict(enumerate(program.step))
    products = {x.results[0].buffer: at for at, x in step.items() if x.name == "linear"}
    uses = [*[y for x in program.step for y in x.reads], *[x.buffer for x in program.results]]
    for at, operation in enumerate(program.step):
        if len(operation.reads) != 1 or (buffer := min(operation.reads)) not in products:
            continue
        product = step[products[buffer]]
        activation = "whole" not in operation.arguments and _activation(operation, *product.results)
        if activation and uses.count(buffer) == 1 and operation.results[0].is_contiguous:
            (layer,), (rows, width) = product.arguments["layers"], product.results[0].shape
            arguments = product.arguments | {"layers": [layer | {"activation": activation}]}
            assert isinstance(width, int)  # or there would be no activation
            width //= 2 if activation == "maxout" else 1
            result = operation.results[0].laid_out((rows, width))
            step[products[buffer]] = product._replace(arguments=arguments, results=(result,))
            del step[at]
    return program._replace(step=tuple(step.values()))


def _activation(operation: Operation, whole: View) -> str | None:
    """The name of the activation that the operation applies to the whole of a product's result."""
    rows, width = whole.shape
    if not isinstance(width, int):
        return None
    if operation.kind in ("tanh", "sigmoid", "relu"):
        read = operation.arguments["self"]
        return operation.kind if read.is_contiguous and read.extent == whole.extent else None
    if operation.kind != "maximum" or width % 2 or not operation.results[0].shape:
        return None
    first = whole.laid_out((rows, width // 2), (width // 2 if rows == 1 else width, 1))
    halves = {view.as_rows() for view in operation.arguments.values() if view.shape}
    same_shape = all(x.shape == operation.results[0].shape for x in operation.arguments.values())
    return "maxout" if same_shape and halves == {first, first._replace(offset=width // 2)} else None


def merge_products(program: Program) -> Program:
    """Merge products that share an input, so that threads split the work only once.

    What only leads to the first result goes to the end of the step, and stays apart, so that a
    search can rank the last product's results without storing them.
    """
    edited = {x.arguments["whole"].buffer for x in program.step if "whole" in x.arguments}
    early = written_by([x for x in program.step if x.reads & edited])  # or an edit would copy
    first = needed_by({*early, *[view.buffer for view in program.results[1:]]}, program.step)
    merged: dict[object, Operation] = {}
    made = written_by(program.step)
    for operation in first:
        (layer,) = operation.arguments["layers"] if operation.name == "linear" else [None]
        # It may run earlier when it is merged, so its weights must not be made by the step.
        is_apart = not layer or layer.get("activation") == "maxout"
        stays = is_apart or any(view.buffer in made for view in views_in(layer))
        key = id(operation) if stays else tuple(operation.arguments["inputs"])
        if (other := merged.setdefault(key, operation)) is not operation:
            arguments = other.arguments | {"layers": [*other.arguments["layers"], layer]}
            results = other.results + operation.results
            module = " + ".join(filter(None, [other.module, operation.module]))
            origin: Any = {"module": module, "sources": other.sources + operation.sources}
            merged[key] = other._replace(arguments=arguments, results=results, **origin)
    last = [x for x in program.step if not any(x is other for other in first)]
    return program._replace(step=(*merged.values(), *last))
