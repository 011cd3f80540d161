"""Suits a loaded decoder to this build's kernels. The file holds none of this, so it may change."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from attnfast import heuristics
from attnfast.exported import premultiplied
from attnfast.exported.storage import Exported
from attnfast.exported.weights import Weights
from attnfast.program import ir
from attnfast.program.ir import Operation, Operations, Program
from attnfast.program.loop_plan import LoopPlan
from attnfast.program.passes.buffers import share_buffers, unshared
from attnfast.program.passes.invariants import key_cache
from attnfast.program.sizes import value_of


class Prepared:
    """A decoder's weights by buffer, and its plans, which are made when a search first needs them.

    Two threads may make the same one at once. That wastes a little, and needs no lock in a fork.
    """

    def __init__(self, exported: Exported, kernels: tuple[Any, str], threads: int) -> None:
        self._module, instruction_set = kernels
        taken = [x.buffer for x in ir.views_in([exported.program, exported.encoder])]
        multiply = functools.partial(self._module.multiply, instruction_set, threads)
        weights = Weights({at: x for at, (_, x) in exported.weights.items()}, taken, multiply)
        program = unshared(exported.program, weights.new_buffer)
        program = _with_key_caches(program, weights, self._module)
        plain, self._tables = premultiplied.with_lookups_apart(program, weights)
        multiplied, self._sums = premultiplied.with_multiplied_values(plain, weights)
        self._encoder, self._weights = _packed(exported.encoder, weights), weights
        self._programs = [
            x._replace(once=_packed(x.once, weights), step=_packed(x.step, weights))
            for x in (plain, multiplied)
        ]
        operations = [*self._encoder, *[x for own in self._programs for x in own.operations]]
        used = ir.read_by(operations) | {x.buffer for x in program.results}
        weights.keep_only(used, ir.read_by([x for x in operations if x.kind != "embedding"]))
        # A table repays its making once searches have had about as many rows as it has.
        self._rows_before_tables: Any = sum([x.embedding.shape[0] for x in self._tables])
        self._plans: dict[tuple[bool, bool], tuple[LoopPlan, Any]] = {}
        self.recorded = self._plan(bool(self._sums), False)[0].recorded

    @property
    def weights(self) -> dict[int, np.ndarray]:
        return self._weights.arrays

    def plan_for(self, values: Mapping[str, int], limit: int) -> tuple[LoopPlan, Any]:
        """The plan that suits these sizes, and its twin in C++."""
        size = functools.partial(value_of, values=values)
        batch, beams = map(size, self._programs[0].given[0].shape)
        steps = limit // 2 + 1  # a search seldom takes more
        self._rows_before_tables -= batch * beams * steps
        has_tables = bool(self._tables) and self._rows_before_tables < 0
        return self._plan(premultiplied.pays(self._sums, size, batch, beams, steps), has_tables)

    def _plan(self, multiplies_values: bool, has_tables: bool) -> tuple[LoopPlan, Any]:
        if (key := (multiplies_values, has_tables)) not in self._plans:
            program = self._programs[multiplies_values]
            if has_tables:
                program = premultiplied.with_tables_stored(program, self._tables, self._weights)
            plan = LoopPlan(share_buffers(program), may_follow=True, encoder=self._encoder)
            if not plan.follows:
                raise ValueError("its step cannot go on with fewer sentences or beams")
            self._plans[key] = plan, self._module.Plan(plan.native)
        return self._plans[key]


def _with_key_caches(program: Program, weights: Weights, module: Any) -> Program:
    def width_of(_: str, width: int, activation: str) -> int:
        return module.cache_width(width) if activation == "tanh" else 0

    once, step = list(program.once), list(program.step)
    for at, operation in enumerate(step):
        cached = key_cache(operation, weights.new_buffer(), width_of)
        if cached and not cached.reads & program.changing:
            once.append(cached)
            arguments = operation.arguments | {"key_cache": cached.results[0]}
            step[at] = operation._replace(arguments=arguments)
    return program._replace(once=tuple(once), step=tuple(step))


def _packed(operations: Operations, weights: Weights) -> Operations:
    """With the float weights of products and cells packed, where they have enough outputs."""

    def of_layer(layer: dict[str, Any]) -> dict[str, Any]:
        layer = dict(layer)
        for name in ("weight", "hidden_weight"):
            matrix = weights.matrix_of(layer.get(name))
            if matrix is not None and len(matrix) >= heuristics.FEWEST_PACKED_OUTPUTS:
                layer[f"{name}_packed"], layer[name] = weights.packed(layer[name]), None
                bias = name.replace("weight", "bias")  # which also tells the number of outputs
                layer[bias] = layer.get(bias) or weights.add(np.zeros(len(matrix), np.float32))
        return layer

    def of_operation(x: Operation) -> Operation:
        if x.name == "linear":
            changed: Any = {"layers": list(map(of_layer, x.arguments["layers"]))}
        elif x.name == "cell":
            changed = {"weights": of_layer(x.arguments["weights"])}
        else:
            changed = of_layer(x.arguments) if x.kind in ("input_gates", "sequence") else {}
        return x._replace(arguments=x.arguments | changed)

    return tuple(map(of_operation, operations))
