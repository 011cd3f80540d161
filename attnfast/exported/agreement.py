"""Compares an exported decoder's search with its step as written."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.capture import verification
from attnfast.decoding import generation, nests
from attnfast.decoding.search import checked
from attnfast.exported.decoder import Decoder, cpu_kernels
from attnfast.exported.storage import Exported
from attnfast.runtime.refusal import Refusal

_TOKENS = 4  # a search takes only the first few, which any step knows


class Source(NamedTuple):
    """The user's code."""

    encode: Any
    step: Any
    output: Any


class Comparison:
    """Gives each side the logits and the whole new state as outputs, and the same tokens."""

    def __init__(self, exported: Exported, source: Source) -> None:
        program, self._source = exported.program, source
        self._moved = [at for at in range(1, len(program.given)) if at not in program.invariant]
        shown = [program.results[at] for at in (0, *self._moved)] + list(program.outputs)
        results = (*program.results[: len(program.given)], *shown)
        program = program._replace(results=results, output_count=len(shown))
        outputs = ["list", [["array"]] * len(shown)]
        self._decoder = Decoder(exported._replace(program=program, outputs=outputs), cpu_kernels())
        has_few_bits = any(x.dtype.itemsize < 4 for _, x in exported.weights.values())
        tolerances = verification.TOLERANCE, verification.TOLERANCE_OF_FEW_BITS
        self._tolerance = tolerances[has_few_bits]

    def _step(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any, list[Tensor]]:
        features, new, outputs = checked(self._source.step(tokens, state), tokens.shape)
        logits, tensors = self._source.output(features), nests.tensors_in(new)
        moved = [tensors[at - 1] for at in self._moved]
        return logits, new, [logits, *moved, *nests.tensors_in(outputs)]

    def check(self, inputs: Any, arguments: tuple[Any, ...], batch: int) -> None:
        """Raise a `Refusal` if they differ on these inputs, which `encode` takes as `arguments`."""
        limits = [1 + 2 * at % 3 for at in range(batch)]  # so that sentences leave, the first too
        options: dict[str, Any] = {"start": 0, "end": 0, "length_penalty": 10}
        ((first, *_), *_) = self._decoder.generate(inputs, max_length=0, **options)
        others = range(_TOKENS, min(first.outputs[0].shape[-1], 10**6))
        for beam in (1, 3):
            options |= {"beam": beam, "n_best": beam, "forbidden": others}
            ours = [x[-1] for x in self._decoder.generate(inputs, max_length=limits, **options)]
            prefix = [x.tokens for x in ours]
            forced: Any = {"prefix": prefix, "max_length": list(map(len, prefix)), "n_best": 1}
            state = self._source.encode(*nests.mapped(arguments, _copied))
            written = generation.search(self._step, state, _as_is, False, **options | forced)
            for own, (other,) in zip(ours, written, strict=True):
                for a, b in zip(map(torch.from_numpy, own.outputs), other.outputs, strict=True):
                    if a.shape != b.shape or not verification.is_close(a, b, self._tolerance):
                        raise Refusal("it gave other results than the code as written")


def _copied(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _as_is(logits: Tensor) -> Tensor:
    return logits
