"""A step's result takes the buffer of one that is no longer needed, which is still in cache."""

from attnfast.program.ir import Program


def plan_buffers(program: Program) -> Program:
    last_use = {buffer: at for at, x in enumerate(program.step) for buffer in x.reads | x.writes}
    returned = {view.buffer for view in program.results}
    shared: dict[int, int] = {}
    kinds: dict[int, tuple[object, ...]] = {}
    free: dict[tuple[object, ...], list[int]] = {}
    for at, operation in enumerate(program.step):
        for view in operation.results:
            kinds[view.buffer] = kind = view.extent, view.dtype, view.device
            shared[view.buffer] = free[kind].pop() if free.get(kind) else view.buffer
        for buffer in sorted((operation.reads | operation.writes) & kinds.keys() - returned):
            if last_use[buffer] == at:
                free.setdefault(kinds[buffer], []).append(shared[buffer])
    return program.with_views(lambda x: x._replace(buffer=shared.get(x.buffer, x.buffer)))
