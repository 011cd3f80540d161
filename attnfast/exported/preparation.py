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
    """A decoder's plans, each with its twin in C++, and their weights by buffer."""

    def __init__(self, exported: Exported, kernels: tuple[Any, str], threads: int) -> None:
        module, instruction_set = kernels
        taken = [x.buffer for x in ir.views_in([exported.program, exported.encoder])]
        multiply = functools.partial(module.multiply, instruction_set, threads)
        weights = Weights({at: x for at, (_, x) in exported.weights.items()}, taken, multiply)
        program = unshared(exported.program, weights.new_buffer)
        plain = premultiplied.with_tables(_with_key_caches(program, weights, module), weights)
        multiplied, self._sums = premultiplied.with_multiplied_values(plain, weights)
        encoder = _packed(exported.encoder, weights)
        self._plans, used = [], ir.read_by(encoder)
        for own in [plain, multiplied] if self._sums else [plain]:
            own = own._replace(once=_packed(own.once, weights), step=_packed(own.step, weights))
            plan = LoopPlan(share_buffers(own), may_follow=True, encoder=encoder)
            if not plan.follows:
                raise ValueError("its step cannot go on with fewer sentences or beams")
            self._plans.append((plan, module.Plan(plan.native)))
            used |= ir.read_by(own.operations) | {x.buffer for x in own.results}
        self.weights, self.recorded = weights.among(used), plan.recorded
        self._rows = program.given[0].shape

    def plan_for(self, values: Mapping[str, int], limit: int) -> tuple[LoopPlan, Any]:
        """The one that suits these sizes. A search seldom takes more than half of its limit."""
        size = functools.partial(value_of, values=values)
        batch, beams = map(size, self._rows)
        return self._plans[premultiplied.pays(self._sums, size, batch, beams, limit // 2 + 1)]


def _with_key_caches(program: Program, weights: Weights, module: Any) -> Program:
    def width_of(_: str, width: int, activation: str) -> int:
        return module.cache_width(width) if activation == "tanh" else 0

    changing = {*range(len(program.given)), *ir.written_by(program.step)} - program.invariant
    once, step = list(program.once), list(program.step)
    for at, operation in enumerate(step):
        cached = key_cache(operation, weights.new_buffer(), width_of)
        if cached and not cached.reads & changing:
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
