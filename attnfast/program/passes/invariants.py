"""Moves what does not change from step to step to `once`, such as the projection of the keys."""

from collections.abc import Callable, Mapping, Sequence

from attnfast import heuristics
from attnfast.program import ir
from attnfast.program.ir import Operation, Operations, Program, View
from attnfast.program.passes.simplify import needed_by
from attnfast.program.sizes import Polynomial, value_of

PRODUCTS = {"linear", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "convolution"}
# Given the first rows of their arguments, these give the first rows of their results.
ROW_WISE = PRODUCTS.union(
    """add cache_keys copy div gelu group_norm layer_norm leaky_relu masked_fill mul relu sigmoid
    silu sub tanh where""".split()  # noqa: SIM905
)
# How many floats a backend caches for a key, given its name, the key's width and the activation.
CacheWidth = Callable[[str, int, str], int]
Pays = Callable[[Operation], bool]  # whether an invariant operation is worth hoisting


def hoist_invariants(
    program: Program, inputs: set[int], cache_width: CacheWidth, pays: Pays
) -> Program:
    """Move to `once` what pays and does not depend on `inputs`, which change between steps."""
    changing, once, step, number = set(inputs), [], [], program.new_buffer()
    for operation in program.step:
        cached = key_cache(operation, number, cache_width)
        if cached and not cached.reads & changing and pays(cached):
            arguments = operation.arguments | {"key_cache": cached.results[0]}
            operation, number = operation._replace(arguments=arguments), number + 1
            once.append(cached)
        if operation.has_effects or operation.reads & changing or not pays(operation):
            changing |= operation.writes
            step.append(operation)
        else:
            once.append(operation)
    return program._replace(once=tuple(once), step=tuple(step))


def key_cache(attention: Operation, buffer: int, cache_width: CacheWidth) -> Operation | None:
    """The operation that works out beforehand what the backend can about the attention's keys."""
    given = attention.arguments
    if attention.kind not in ("scores", "attend") or given["key_bias"] or given["key_projection"]:
        return None
    key, width = given["key"], given["key"].shape[2]
    floats = isinstance(width, int) and cache_width(given["backend"], width, given["activation"])
    if not floats:
        return None
    cache = View(buffer, (), (), 0, "float32", key.device).laid_out((*key.shape[:2], floats))
    arguments = {name: given[name] for name in ("key", "activation", "slope", "backend")}
    name = "attnfast.cache_keys.default"
    return attention._replace(name=name, arguments=arguments, results=(cache,))


def worth_comparing(program: Program, changing: set[int], values: Mapping[str, int]) -> Pays:
    """A test of what is worth hoisting when each call must compare the inputs of `once`.

    That is a product of many rows or behind the keys, and whatever then needs no further proof.
    """
    whole = hoist_invariants(program, changing, lambda *_: 0, lambda _: True)
    rows = {x.results[0].buffer: _rows(x, values) for x in whole.once if x.kind in PRODUCTS}
    wanted = {buffer for buffer in rows if rows[buffer] >= heuristics.FEWEST_HOISTED_ROWS}
    for attention in [x for x in whole.step if x.kind in ("scores", "attend")]:
        key, vector = (attention.arguments[name].buffer for name in ("key", "score_vector"))
        if any(x.kind in PRODUCTS for x in needed_by({key}, whole.once)):
            wanted.add(key)
        if any(x.dtype == "int8" for x in ir.views_in(needed_by({vector}, whole.once))):
            wanted.add(vector)  # which is unpacked
    needed = needed_by(wanted, whole.once)
    fixed = ir.symbols_in(needed) - {row_symbol(needed, (), ROW_WISE)}

    def pays(operation: Operation) -> bool:
        is_free = operation.kind == "cache_keys" or ir.symbols_in(operation) <= fixed
        reads_an_input = any(buffer < len(program.inputs) for buffer in operation.reads)
        return any(operation is x for x in needed) or (is_free and not reads_an_input)

    return pays


def _rows(product: Operation, values: Mapping[str, int]) -> int:
    shape = list(product.results[0].shape)
    del shape[1 if "conv" in product.kind else -1]
    return value_of(ir.product(shape), values)


def row_symbol(operations: Operations, compared: Sequence[View], row_wise: set[str]) -> str | None:
    """The symbol that counts rows, if a smaller batch can reuse the results' first rows.

    It may only multiply first dimensions, also in the compared views, and no operation mixes rows.
    """
    views = ir.views_in([compared, operations])
    numbers = [x for x in ir.leaves(operations) if isinstance(x, Polynomial)]
    others = ir.symbols_in([numbers, [(x.shape[1:], x.strides, x.offset) for x in views]])
    firsts = ir.sizes_in([x.shape[:1] for x in views])
    for name in sorted(ir.symbols_in(firsts) - others):
        terms = [term for size in firsts if name in size.symbols for term in size.terms]
        users = [x for x in operations if name in ir.symbols_in(x)]
        keep_rows = [x.kind in row_wise and name in ir.symbols_in(x.results) for x in users]
        if all(keep_rows) and all(names.count(name) == 1 for names, _ in terms):
            return name
    return None
