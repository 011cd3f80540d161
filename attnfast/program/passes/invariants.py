"""Splits off what does not change from step to step, such as the projection of the keys."""

import torch

from attnfast import backends
from attnfast.core.operands import KEY_TERMS
from attnfast.program.ir import Operation, Program


def hoist_invariants(program: Program, changing_inputs: set[int]) -> Program:
    changing = set(changing_inputs)
    once, step = [], []
    for operation in program.step:
        if operation.has_effects or operation.reads & changing:
            changing |= operation.writes
            step.append(operation)
        else:
            once.append(operation)
    program = program._replace(once=tuple(once), step=tuple(step))
    for at, operation in enumerate(step):
        if (
            operation.kind in ("scores", "attend")
            and operation.arguments["key"].buffer not in changing
        ):
            program = _with_key_cache(program, at)
    return program


def _with_key_cache(program: Program, at: int) -> Program:
    """Attention to keys that last gets what its backend can work out about them beforehand."""
    given = program.step[at].arguments
    key = given["key"]
    if any(given[name] is not None for name in KEY_TERMS) or not isinstance(key.shape[2], int):
        return program
    floats = backends.load(given["backend"]).cache_width(key.shape[2], given["activation"])
    if not floats:
        return program
    cache = key.laid_out((*key.shape[:2], floats))
    cache = cache._replace(buffer=program.new_buffer(), offset=0, dtype=torch.float32)
    arguments = {name: given[name] for name in ("key", "activation", "negative_slope", "backend")}
    step = list(program.step)
    step[at] = step[at]._replace(arguments=given | {"key_cache": cache})
    made = Operation("attnfast.cache_keys.default", arguments, (cache,))
    return program._replace(once=(*program.once, made), step=tuple(step))
