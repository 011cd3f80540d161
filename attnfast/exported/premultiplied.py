"""Multiplies a weight into what a step only looks up or sums, as Devlin (2017) does.

A product of `[word, context, state]` has a part for each. The word's part is a row of a table that
is made once. The context's is a weighted sum of values that are multiplied once for each search.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from attnfast import heuristics
from attnfast.exported.weights import Weights
from attnfast.program import ir
from attnfast.program.ir import Operation, Program, View
from attnfast.program.passes.simplify import drop_unused
from attnfast.program.sizes import Size

_ADDENDS = ("addend", "addend_2")


class WeightedSum(NamedTuple):
    keys: Size
    width: int  # of its values
    outputs: int  # of all the products that read it


class _Use(NamedTuple):
    """A product that reads a result as one part of its input."""

    place: int  # in the step
    part: int
    columns: list[np.ndarray]  # of each of its weights, which that part meets


class Table(NamedTuple):
    """The products of an embedding's rows, which a step computes until they are stored."""

    buffer: int  # of those products
    embedding: View
    indices: View


def with_lookups_apart(program: Program, weights: Weights) -> tuple[Program, list[Table]]:
    """Give each embedding a product of its own. That of a one-hot row is a lookup already."""
    tables = []
    for buffer in list(ir.written_by(program.step)):
        found, uses = _lookup_behind(program, buffer, weights), _uses_of(program, buffer, weights)
        if found is None or not uses:
            continue
        (lookup, factor), matrix = found, np.concatenate([x for use in uses for x in use.columns])
        indices = lookup.arguments["indices" if lookup.kind == "embedding" else "self"]
        result = weights.new_view((ir.product(indices.shape), len(matrix)))
        if lookup.kind == "embedding":
            embedding, rows = lookup.arguments["weight"], lookup.results[0].as_rows()
            is_packed = len(matrix) >= heuristics.FEWEST_PACKED_OUTPUTS
            if not is_packed or embedding.shape[0] * len(matrix) * 4 > heuristics.LARGEST_TABLE:
                continue
            tables.append(Table(result.buffer, embedding, indices))
            layer = {"weight": weights.add(matrix * np.float32(factor))}
            new = lookup._replace(name="linear", arguments={"inputs": [rows], "layers": [layer]})
        else:
            new = _lookup(lookup, weights.add(matrix.T), indices)
        step = _with_addends(program, uses, result, weights)
        step.insert(uses[0].place, new._replace(results=(result,)))
        program = drop_unused(program._replace(step=tuple(step)))
    return program, tables


def with_tables_stored(program: Program, tables: list[Table], weights: Weights) -> Program:
    """Look those products up. A packed product gives a row the same bits in any batch."""
    step, by_buffer = list(program.step), {x.buffer: x for x in tables}
    for at, x in enumerate(step):
        if x.results and (table := by_buffer.get(x.results[0].buffer)):
            packed = x.arguments["layers"][0]["weight_packed"]
            stored = weights.product(table.embedding, packed, x.results[0].shape[-1])
            step[at] = _lookup(x, stored, table.indices)
    return drop_unused(program._replace(step=tuple(step)))


def _lookup(origin: Operation, table: View, indices: View) -> Operation:
    arguments = {"weight": table, "indices": indices}
    return origin._replace(name="aten.embedding.default", arguments=arguments)


def _lookup_behind(
    program: Program, buffer: int, weights: Weights
) -> tuple[Operation, float] | None:
    """The lookup of the tokens that fills a buffer, and the factor by which it is multiplied."""
    writer, factor = _only_writer(program, buffer), 1.0
    if writer is not None and writer.name in ("aten.mul.Tensor", "copy"):
        source, factor, *_ = *writer.arguments.values(), 1.0
        if type(factor) not in (int, float) or source[1:4] != writer.results[0][1:4]:
            return None
        writer = _only_writer(program, source.buffer)
        if writer is not None and writer.results[0].extent != source.extent:
            return None
    if writer is None or not writer.results[0].is_contiguous:
        return None
    indices = writer.arguments.get("indices") or writer.arguments.get("self")
    if not isinstance(indices, View) or not indices.is_contiguous or indices.buffer != 0:
        return None
    if writer.kind == "embedding" and weights.matrix_of(writer.arguments["weight"]) is not None:
        return writer, factor
    return (writer, factor) if writer.kind == "one_hot" and factor == 1 else None


def with_multiplied_values(program: Program, weights: Weights) -> tuple[Program, list[WeightedSum]]:
    """Move the products of each weighted sum to its values, in `once`."""
    sums = []
    changing = program.changing
    for buffer in list(ir.written_by(program.step)):
        writer = _only_writer(program, buffer)
        name = writer and {"attend": "value", "bmm": "mat2"}.get(writer.kind)
        if not writer or not name or writer.results[0].buffer != buffer:
            continue
        values, context = writer.arguments[name], writer.results[0]
        uses, rows = _uses_of(program, buffer, weights), values.as_rows()
        read = ir.views_in([[x.arguments for x in program.step], program.results])
        has_other_readers = [x.buffer for x in read].count(buffer) > len(uses)
        if not uses or has_other_readers or rows is None or values.buffer in changing:
            continue
        matrix = np.concatenate([x for use in uses for x in use.columns])
        multiplied = weights.new_view((rows.shape[0], len(matrix)))
        arguments: Any = {"inputs": [rows], "layers": [{"weight": weights.add(matrix)}]}
        product = writer._replace(name="linear", arguments=arguments, results=(multiplied,))
        result = weights.new_view((*context.shape[:-1], len(matrix)))
        changed = {name: multiplied.laid_out((*values.shape[:-1], len(matrix)))}
        results = result, *writer.results[1:]
        new = writer._replace(arguments=writer.arguments | changed, results=results)
        step = [new if x is writer else x for x in _with_addends(program, uses, result, weights)]
        program = program._replace(once=(*program.once, product), step=tuple(step))
        sums.append(WeightedSum(values.shape[-2], matrix.shape[1], len(matrix)))
    return program, sums


def pays(
    sums: list[WeightedSum], value_of: Callable[[Size], int], batch: int, beams: int, steps: int
) -> bool:
    """Whether a search of this many steps gains by multiplying its values first."""
    gain = 0
    for size, width, outputs in sums:
        keys = value_of(size)
        # Reading a number costs about as much as using it for four rows. Sentences share weights.
        saved = (beams + 4 // batch) * width * outputs - (beams + 4) * keys * (outputs - width)
        gain += steps * saved - keys * width * outputs
    return gain > 0


def _only_writer(program: Program, buffer: int) -> Operation | None:
    writers = [x for x in program.step if buffer in x.writes]
    return writers[0] if len(writers) == 1 and not writers[0].is_in_place else None


def _layers_of(product: Operation) -> list[dict[str, Any]]:
    return product.arguments.get("layers") or [product.arguments["weights"]]


def _uses_of(program: Program, buffer: int, weights: Weights) -> list[_Use]:
    """The products with float weights that read all of a buffer, and can do without it."""
    rows, uses = ir.written_by(program.step).get(buffer), []
    for place, x in enumerate(program.step):
        if rows is None or not rows.is_contiguous or x.name not in ("linear", "cell"):
            continue
        inputs, layers = x.arguments["inputs"], _layers_of(x)
        parts = [at for at, part in enumerate(inputs) if part.as_rows() == rows.as_rows()]
        matrices = [weights.matrix_of(layer.get("weight")) for layer in layers]
        can_spare = (x.name == "cell" or len(inputs) > 1) and _ADDENDS[-1] not in layers[0]
        if len(parts) == 1 and can_spare and all(matrix is not None for matrix in matrices):
            own = _columns_of(inputs, parts[0])
            uses.append(_Use(place, parts[0], [matrix[:, own] for matrix in matrices]))  # type: ignore[index]
    return uses


def _columns_of(inputs: list[View], part: int) -> slice:
    widths: Any = [x.shape[-1] for x in inputs]
    return slice(sum(widths[:part]), sum(widths[: part + 1]))


def _with_addends(
    program: Program, uses: list[_Use], sums: View, weights: Weights
) -> list[Operation]:
    """The step, in which these products add their columns of `sums` in their part's place."""
    step, first, rows = list(program.step), 0, ir.product(sums.shape[:-1])
    for place, part, _ in uses:
        product, layers = step[place], []
        inputs = list(product.arguments["inputs"])
        for layer in map(dict, _layers_of(product)):
            matrix: Any = weights.matrix_of(layer.pop("weight"))
            if len(inputs) > 1:
                layer["weight"] = weights.add(np.delete(matrix, _columns_of(inputs, part), 1))
            own = sums.laid_out((rows, len(matrix)), (sums.shape[-1], 1))._replace(offset=first)
            layers.append(layer | {_ADDENDS[_ADDENDS[0] in layer]: own})
            first += len(matrix)
        del inputs[part]
        changed = {"layers": layers} if product.name == "linear" else {"weights": layers[0]}
        step[place] = product._replace(arguments=product.arguments | {"inputs": inputs} | changed)
    return step
