"""A step's Program as the native loop of a search takes it: see csrc/cpu/search/loop.h."""

import functools
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from attnfast.program import ir
from attnfast.program.bytecode import encode
from attnfast.program.ir import Operation, Operations, Program, View, product
from attnfast.program.kernel_calls import KernelCall, Scalar, calls_for
from attnfast.program.observer import Stages, behind_each_call
from attnfast.program.passes.sentences import name_of, redone_for_fewer, sentence_stride
from attnfast.program.sizes import Polynomial, Size, SizeTable, terms_of, value_of

# DLPack's code for each dtype, and its bits.
DTYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{"uint8": (1, 8), "bfloat16": (4, 16), "bool": (6, 8)},
}
GOES_ON, IS_OVER, MET_BAD_INDEX = range(3)  # what the loop's `run` returns
_NONE = -1


class NativePlan(NamedTuple):
    """All is bytecode, or a place among the sizes, the buffers or the symbols."""

    sizes: list[list[tuple[list[int], int]]]  # each term's symbols and coefficient
    # A dtype, an extent, and the stride of a sentence whose rows move. The tokens come first.
    buffers: list[tuple[int, int, int, int]]
    once: bytes  # before the first step
    for_each_shape: bytes  # and again whenever sentences have left or beams have narrowed
    step: bytes
    ranking: bytes  # one call, with the logits or their product
    new_state: bytes  # this and `outputs` have a call for each tensor, which names its rows
    outputs: bytes
    state: list[int]  # the buffer that each new one moves to
    batch_symbol: int
    beam_symbol: int
    follows: bool  # whether the loop goes on when sentences leave or beams narrow


class LoopPlan:
    """Plans the loop over a Program whose shared state has one beam: see `with_one_beam`."""

    def __init__(
        self,
        program: Program,
        may_follow: bool,
        encoder: Operations = (),
        left_out: Container[str] = (),
    ) -> None:
        """An encoder writes the inputs that the caller does not bring.

        The caller runs the parts that are `left_out`, "once" and "step", and brings their buffers.
        """
        self.moved = [old.buffer for _, old in moved_state(program)]
        self.recorded = [at for at, view in enumerate(program.outputs) if view.extent != 0]
        new_state = [_rows_of(new) for new, _ in moved_state(program)]
        outputs = [_rows_of(program.outputs[at]) for at in self.recorded]
        changing = program.changing
        all_of_the_step, (program, ranking) = program.step, without_ranking(program)
        whole = ir.written_by(encoder + program.operations) | {x.buffer: x for x in program.inputs}
        lasting = {buffer: view for buffer, view in whole.items() if buffer not in changing}
        step = () if "step" in left_out else program.step
        each_step = _calls_of(step), [ranking], new_state, outputs
        rows = _Rows(program, lasting, ir.views_in(each_step))
        self._row_symbols = rows.symbols
        self.follows = may_follow and rows.can_change and not ("once" in left_out and rows.redone)
        redone, strides = (rows.redone, rows.strides) if self.follows else ((), {})
        once = [
            x for x in program.once if "once" not in left_out and not any(x is y for y in redone)
        ]
        self._stages, self._ranked = (
            ([*encoder, *once], redone, step),
            all_of_the_step[len(program.step) :],
        )
        parts = [_calls_of([*encoder, *once]), _calls_of(redone), *each_step]
        self._numbers: dict[Hashable, int] = {x: at for at, x in enumerate([0, *self.moved])}
        table = SizeTable(())
        codes = [encode(calls, table, self._numbers).code for calls in parts]
        dtypes = {x.buffer: x.dtype for x in [*program.given, *ir.views_in(parts)]}

        def place_of(size: Size | None) -> int:
            return _NONE if size is None else table.place_of(size)

        buffers = []
        for x in self._numbers:
            extent, stride = whole[x].extent if x in whole else None, strides.get(x)
            buffers.append((*DTYPES[dtypes[x]], place_of(extent), place_of(stride)))
        self.symbols = sorted(ir.symbols_in(list(table.places)))
        numbers: dict[str | None, int] = {name: at for at, name in enumerate(self.symbols)}
        sizes = [
            [([*map(numbers.__getitem__, x)], k) for x, k in terms_of(y)] for y in table.places
        ]
        places = (
            [self._numbers[x] for x in self.moved],
            *[numbers.get(x, _NONE) for x in rows.symbols],
        )
        self.native = NativePlan._make([sizes, buffers, *codes, *places, self.follows])
        scalars = [x for x in self._numbers if isinstance(x, Scalar)]
        self._symbolic = [x for x in scalars if isinstance(x.value, Polynomial)]
        self._scalars = {x: np.array(*x) for x in scalars if x not in self._symbolic}

    @functools.cached_property
    def stages(self) -> Stages:
        """The operations behind the calls of each of the loop's stages, for an `Observer`."""
        ranking = Operation("top_tokens", {}, ())
        if self._ranked:
            ranking = self._ranked[0]._replace(name=ranking.name, module="output")
        return [*map(behind_each_call, self._stages), [ranking], [Operation("move_beams", {}, ())]]

    def sizes_in(self, search: Any, values: Mapping[Any, Any]) -> Callable[[Size], int]:
        """A function that gives a size's value, for the sentences and beams that are left then."""

        def present(size: Size) -> int:
            rows: Any = dict(zip(self._row_symbols, search.progress()[1:], strict=True))
            return value_of(size, {**values, **rows})

        return present

    def arguments(
        self, values: Mapping[str, Any], arrays: Mapping[Any, Any]
    ) -> tuple[list[int], tuple[Any, ...]]:
        """The symbols and the buffers of one loop. It allocates those that `arrays` lacks."""
        own = {x: np.array(value_of(x.value, values), x.dtype) for x in self._symbolic}  # type: ignore[arg-type]
        known = {**self._scalars, **own, **arrays}
        return [values[name] for name in self.symbols], tuple(map(known.get, self._numbers))


def _calls_of(operations: Sequence[Operation]) -> list[KernelCall]:
    calls = []
    for operation in operations:
        if (own := calls_for(operation)) is None:
            raise ValueError(f"no kernel serves this {operation.kind}")
        calls += own
    return calls


def _rows_of(view: View) -> KernelCall:
    if not view.is_contiguous:
        raise ValueError("a result of the step is not contiguous")
    rows = view.laid_out((product(view.shape[:2]), product(view.shape[2:])))
    return KernelCall("gather", {"table": rows})


class _Rows:
    """What a Program needs when its sentences and beams get fewer."""

    def __init__(self, program: Program, lasting: Mapping[Any, View], stepped: list[View]) -> None:
        """lasting spans each buffer that outlasts a step, and a step reads the views `stepped`."""
        self.symbols = tuple(map(name_of, program.given[0].shape))
        batch, beams = map(str, self.symbols)
        hoisted, inputs = ir.written_by(program.once), {x.buffer for x in program.inputs}
        views, strides = stepped + ir.views_in(program.once), dict[Any, Size | None]()
        for buffer in {x.buffer for x in views} & lasting.keys():
            if batch in ir.symbols_in((own := lasting[buffer]).extent):
                dense = product([n for n, step in zip(*own[1:3], strict=True) if step != 0])
                # An input is declared with its sentences. Of a result, only its readers tell.
                seen = [own] if buffer in inputs else [x for x in views if x.buffer == buffer]
                strides[buffer] = sentence_stride(seen, batch) if own.extent == dense else None
        unmovable = {buffer for buffer, stride in strides.items() if stride is None}
        self.redone = redone_for_fewer(program.once, batch, beams, unmovable, strides)
        later = stepped + ir.views_in([calls_for(x) or x for x in self.redone])
        kept = {x.buffer for x in later}.difference(ir.written_by(self.redone))
        # Of each buffer that loses a sentence's rows when that one leaves.
        self.strides = {buffer: stride for buffer, stride in strides.items() if buffer in kept}
        numbers = [x.buffer.value for x in later if isinstance(x.buffer, Scalar)]
        counts_rows = not ir.symbols_in(numbers).isdisjoint(self.symbols)
        self.can_change = None not in self.symbols and unmovable <= {*hoisted} and not counts_rows


def moved_state(program: Program) -> list[tuple[View, View]]:
    """For each part of the state that moves with its beam: its new rows, and where they go."""
    places = sorted(set(range(1, len(program.given))) - program.invariant)
    return [(program.results[x], program.given[x]) for x in places if program.given[x].extent != 0]


def without_ranking(program: Program) -> tuple[Program, KernelCall]:
    """The step without what the ranking does itself, and the call that does that."""
    logits, step, epilogue = program.results[0], list(program.step), ""
    states = {view.buffer for view in program.results[1:]}

    def last_gives_only_logits(kind: str) -> bool:
        if not step or step[-1].kind != kind or logits.buffer in states:
            return False
        return [x.as_rows() for x in step[-1].results] == [logits.as_rows()]

    if last_gives_only_logits("_log_softmax"):
        source, dim, _ = step[-1].arguments.values()
        if dim in (-1, len(source.shape) - 1) and source.as_rows():
            logits, epilogue, _ = source, "log_softmax", step.pop()
    operands: dict[str, View] = {"logits": logits.as_rows() or logits}
    if last_gives_only_logits("linear") and "activation" not in step[-1].arguments["layers"][0]:
        for call in calls_for(step[-1]) or ():
            operands = {name: x for name, x in call.operands.items() if name != "output"}
            step.pop()
    return program._replace(step=tuple(step)), KernelCall("top_tokens", operands, epilogue)
