"""Decides where results lie: edits happen in place, and temporaries share their buffers."""

from collections.abc import Callable, Mapping

from attnfast.program.ir import Operation, Program, View, copy_of, read_by, views_in, written_by


def edit_in_place(program: Program, homes: Mapping[int, int]) -> Program:
    """Make each edit write into its tensor's buffer, or into a copy if that is still needed.

    homes has the inputs that may be edited, each with the place of the result that may then lie
    in its buffer.
    """
    for at in range(len(program.operations)):
        edit = program.operations[at]
        if "whole" in edit.arguments and _may_overwrite(program, at, homes):
            program = program.renumbered({edit.results[0].buffer: edit.arguments["whole"].buffer})
    once, step = ([y for x in part for y in _in_place(x)] for part in (program.once, program.step))
    is_past_retry = False
    for at, x in enumerate(step):
        is_past_retry |= x.draws or not x.writes.isdisjoint(homes)
        step[at] = x._replace(is_past_retry=is_past_retry)
    return program._replace(once=tuple(once), step=tuple(step))


def _may_overwrite(program: Program, at: int, homes: Mapping[int, int]) -> bool:
    edit, later = program.operations[at], program.operations[at + 1 :]
    whole, (new,) = edit.arguments["whole"], edit.results
    others = views_in([x for name, x in edit.arguments.items() if name not in ("whole", "self")])
    if whole.buffer in read_by(later) | {x.buffer for x in (*others, *program.results)}:
        return False
    if whole.buffer in homes:
        returned = [pair for pair in enumerate(program.results) if pair[1].buffer == new.buffer]
        is_home = returned in ([], [(homes[whole.buffer], new)])
        return is_home and whole == program.inputs[whole.buffer]
    owner = written_by(program.once if at < len(program.once) else program.step).get(whole.buffer)
    return owner is not None and owner.extent == whole.extent


def _in_place(operation: Operation) -> list[Operation]:
    if "whole" not in operation.arguments:
        return [operation]
    arguments, (new,) = dict(operation.arguments), operation.results
    whole, part = arguments.pop("whole"), arguments["self"]
    arguments["self"] = part = part._replace(buffer=new.buffer, offset=part.offset - whole.offset)
    if operation.name == "copy":
        del arguments["self"]
    edit = operation._replace(arguments=arguments, results=(part,), is_in_place=True)
    copy = copy_of(whole, new).with_origin_of(edit)
    return [edit] if new.buffer == whole.buffer else [copy, edit]


def unshared(program: Program, new_buffer: Callable[[], int]) -> Program:
    """Undo `share_buffers`: each of the step's results gets a buffer of its own."""
    numbers: dict[int, int] = {}

    def renumbered(view: View) -> View:
        return view._replace(buffer=numbers.get(view.buffer, view.buffer))

    step = []
    for operation in program.step:
        arguments = operation.with_views(renumbered).arguments
        if not operation.is_in_place:
            numbers |= {buffer: new_buffer() for buffer in operation.writes}
        results = tuple(map(renumbered, operation.results))
        step.append(operation._replace(arguments=arguments, results=results))
    return program._replace(step=tuple(step), results=tuple(map(renumbered, program.results)))


def share_buffers(program: Program) -> Program:
    """Give each temporary the buffer of one that is no longer needed, and still in cache."""
    last_use = {buffer: at for at, x in enumerate(program.step) for buffer in x.reads | x.writes}
    lasting = {view.buffer for view in (*program.inputs, *program.results)}
    temporaries = {b: x for b, x in written_by(program.step).items() if b not in lasting}
    kinds = {buffer: (x.extent, x.dtype, x.device) for buffer, x in temporaries.items()}
    shared: dict[int, int] = {}
    free: dict[object, list[int]] = {}
    for at, operation in enumerate(program.step):
        for buffer in sorted(operation.writes & kinds.keys() - shared.keys()):
            shared[buffer] = free[kinds[buffer]].pop() if free.get(kinds[buffer]) else buffer
        for buffer in sorted((operation.reads | operation.writes) & kinds.keys()):
            if last_use[buffer] == at:
                free.setdefault(kinds[buffer], []).append(shared[buffer])
    return program.renumbered(shared)
