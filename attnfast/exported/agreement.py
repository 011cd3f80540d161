"""Compares an exported decoder with the code as written, on the example and at sizes of 1."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnfast.capture import verification
from attnfast.decoding import generation, nests
from attnfast.decoding.search import checked
from attnfast.exported.decoder import Decoder, cpu_kernels
from attnfast.exported.example import Example
from attnfast.exported.inputs import UnservedSizesError
from attnfast.exported.storage import Exported
from attnfast.exported.tracing import Source, Traced, symbols_in
from attnfast.program import ir
from attnfast.runtime.refusal import Refusal

_TOKENS = 4  # a search takes only the first few, since an embedding may lack a row for an end
_MOST_SIZES_OF_ONE = 5  # every combination of them is checked


def check_and_find_conditions(
    exported: Exported, traced: Traced, source: Source, example: Example
) -> list[str]:
    """Refuse a decoder that disagrees. Returns conditions that bar sizes of 1 where it may.

    Dynamo takes each symbol for 2 or more, so only a check can tell whether 1 is served.
    """
    batch, beams = exported.row_symbols
    for symbol, what in ((batch, "sentence"), (beams, "beam")):
        if symbol in traced.may_branch_at_one:
            raise Refusal(f"its Python may take another branch for a single {what}")
    with _as_refusals("on the example"):
        comparison = _Comparison(exported, source, example, traced.values)
        comparison.check([])
    with _as_refusals("on one sentence"):
        comparison.check([batch])
    read = ir.symbols_in(exported.arguments) - exported.definitions.keys() - {batch}
    free = sorted(read - traced.may_branch_at_one)[:_MOST_SIZES_OF_ONE]
    derived = {x for x in exported.definitions if symbols_in(x) == {x}}
    conditions = [f"{x} >= 2" for x in sorted((read | derived).difference(free))]
    failed: list[set[str]] = []
    for ones in [x for n in range(len(free)) for x in itertools.combinations(free, n + 1)]:
        if any(x.issubset(ones) for x in failed):
            continue
        barred = [f"{x} >= 2" for x in ones]
        try:
            with _as_refusals("at a size of 1"):
                comparison.check(ones)
                comparison.check([*ones, batch])
        except Refusal as refusal:
            if isinstance(refusal.__cause__, UnservedSizesError):  # but may be, beside more ones
                barred += [f"{x} == 1" for x in free if x not in ones]
            else:
                failed.append(set(ones))
            conditions.append(" or ".join(barred))
    return conditions


@contextlib.contextmanager
def _as_refusals(where: str) -> Iterator[None]:
    kinds = ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"{where}, {refusal}") from None
    except kinds as error:
        raise Refusal(f"{where}, it raised {error!r:.300}") from error


class _Comparison:
    """Gives each side the logits and the whole new state as outputs, and the same tokens."""

    def __init__(
        self, exported: Exported, source: Source, example: Example, values: dict[str, Any]
    ) -> None:
        self._exported, self._source, self._example = exported, source, example
        program, self._values = exported.program, values
        self._moved = [at for at in range(1, len(program.given)) if at not in program.invariant]
        shown = [program.results[at] for at in (0, *self._moved)] + list(program.outputs)
        results = (*program.results[: len(program.given)], *shown)
        program = program._replace(results=results, output_count=len(shown))
        outputs = ["list", [["array"]] * len(shown)]
        self._decoder = Decoder(exported._replace(program=program, outputs=outputs), cpu_kernels())
        is_rounded = any(x.dtype in (np.int8, np.float16) for _, x in exported.weights.values())
        tolerances = verification.TOLERANCE, verification.TOLERANCE_OF_FEW_BITS
        self._tolerance = tolerances[is_rounded]

    def _step(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any, list[Tensor]]:
        features, new, outputs = checked(self._source.step(tokens, state), tokens.shape)
        logits, tensors = self._source.output(features), nests.tensors_in(new)
        moved = [tensors[at - 1] for at in self._moved]
        return logits, new, [logits, *moved, *nests.tensors_in(outputs)]

    def check(self, ones: Sequence[str]) -> None:
        """Raise a `Refusal` if the sides differ on the example, cut to 1 in these symbols."""
        values, (batch, _) = self._values | dict.fromkeys(ones, 1), self._exported.row_symbols
        inputs = self._example.cut(self._exported.arguments, values, bool({*ones} - {batch}))
        limits = [1 + 2 * at % 3 for at in range(values[batch])]  # the first sentence leaves first
        options: dict[str, Any] = {"start": 0, "end": 0, "length_penalty": 10}
        options["forbidden"] = self._needless_tokens(inputs, options)
        for beam in (1, 3):
            found = self._decoder.generate(
                inputs, max_length=limits, beam=beam, n_best=beam, **options
            )
            # The worst of the longest has moved between the beams.
            ours = [max(x[::-1], key=lambda y: len(y.tokens), default=None) for x in found]
            prefix = [[] if x is None else x.tokens for x in ours]
            forced: Any = {"prefix": prefix, "max_length": list(map(len, prefix)), "beam": beam}
            state = self._example.encoded(inputs)
            written = generation.search(self._step, state, lambda x: x, False, **options | forced)
            for own, others in zip(ours, written, strict=True):
                if own is not None and not (others and self._agree(own.outputs, others[0].outputs)):
                    raise Refusal("it gave other results than the code as written")

    def _needless_tokens(self, inputs: Any, options: dict[str, Any]) -> list[int]:
        """All but token 0, and the first few that each sentence may begin with."""
        firsts = self._decoder.generate(inputs, max_length=0, **options)
        if not (logits := [x[0].outputs[0][0] for x in firsts if x]):
            raise Refusal("its first logits bar every token")
        kept = np.concatenate([[0], *[np.flatnonzero(x > -np.inf)[:_TOKENS] for x in logits]])
        return np.setdiff1d(np.arange(min(len(logits[0]), 10**6)), kept).tolist()

    def _agree(self, arrays: Sequence[np.ndarray], tensors: Sequence[Tensor]) -> bool:
        return all(
            a.shape == b.shape and verification.is_close(a, b, self._tolerance)
            for a, b in zip(map(torch.from_numpy, arrays), tensors, strict=True)
        )
