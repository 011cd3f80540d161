"""Products that share an input become one operation, which threads split between them once.

Their weights stay where they are. What only leads to the first result goes to the end of the step,
and stays apart, so that a search can rank the last product's results without storing them.
"""

from attnfast.program.ir import Operation, Program, views_in
from attnfast.program.passes.simplify import needed_by


def merge_products(program: Program) -> Program:
    first = needed_by({view.buffer for view in program.results[1:]}, program.step)
    last = [x for x in program.step if not any(x is other for other in first)]
    made = set[int]().union(*[x.writes for x in program.step])
    return program._replace(step=(*_merged(first, made), *last))


def _merged(operations: tuple[Operation, ...], made: set[int]) -> list[Operation]:
    result: list[Operation] = []
    places: dict[tuple[object, ...], int] = {}  # of the first product of each input
    for operation in operations:
        if not _may_merge(operation, made):
            result.append(operation)
            continue
        at = places.setdefault(tuple(operation.arguments["inputs"]), len(result))
        if at == len(result):
            result.append(operation)
            continue
        layers = [*result[at].arguments["layers"], *operation.arguments["layers"]]
        arguments = operation.arguments | {"layers": layers}
        result[at] = Operation("linear", arguments, result[at].results + operation.results)
    return result


def _may_merge(operation: Operation, made: set[int]) -> bool:
    """It may then run earlier, so its weights must not be made by the step."""
    if operation.name != "linear":
        return False
    (layer,) = operation.arguments["layers"]
    is_maxout = layer.get("activation") == "maxout"
    return not is_maxout and not any(view.buffer in made for view in views_in(layer))
