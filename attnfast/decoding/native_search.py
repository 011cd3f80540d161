"""A search on a CPU, where all but the step is native."""

from typing import Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.core import events, products
from attnfast.core.modules import weights_of_linear
from attnfast.core.operands import Tensors
from attnfast.decoding.choices import check_logits, is_plain
from attnfast.decoding.hypothesis import Hypothesis
from attnfast.decoding.native_beams import hypotheses_of, start_beams
from attnfast.decoding.search import Job, Search
from attnfast.decoding.state import with_memories_of


def _signature_of(features: Tensor, weight: Tensor) -> tuple[object, ...]:
    """The dtypes and shapes that decide whether the kernel can compute an output layer."""
    shapes = features.shape[2], weight.shape, weight.stride()
    return features.dtype, weight.dtype, features.is_cpu, shapes


class NativeSearch(Search):
    """Sentences leave the batch, and beams narrow, at the step at which they can."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        backend: Any = backends.loaded["cpu"]
        self.backend, native = backend, (backend.module, backend.instruction_set)
        self.beams = start_beams(*native, self.rules, self.sentences, self.seeds)
        # The (B, beams) of the next step, and whether each row goes on from the same of the last.
        self._next, self._rows_stay = self.stepped, True
        # The output layer's float operands, and the dtypes and shapes for which they were checked.
        self._product: tuple[Tensors, object] | None = None

    @property
    def tokens(self) -> Tensor:
        return torch.from_numpy(self.beams.tokens())

    def align(self) -> None:
        if self.is_aligned:
            return
        if self._next[0] != self.stepped[0]:
            self.state = with_memories_of(self.state, self.beams.places())
        self.follow(None if self._rows_stay else torch.from_numpy(self.beams.origins()), self._next)

    def choose(self, features: Tensor) -> Any:
        # Telling whether the kernel may stand in for a layer takes longer than a small product.
        if self._product is not None and type(features) is Tensor:
            operands, signature = self._product
            weight, bias = weights_of_linear(self.output) or (None, None)  # type: ignore[arg-type]
            is_same = weight is operands["weight"] and bias is operands.get("bias")
            if is_same and _signature_of(features, operands["weight"]) == signature:
                operands["input"] = features.contiguous()
                return self._extend_beams(operands)
        if (product := products.operands_of_layer(self.output, features)) is None:
            check_logits(logits := self.output(features), features)
            return self.choose_from(logits)
        operands, vocabulary = product
        self.check_vocabulary(vocabulary)
        if (weight := operands.get("weight")) is not None:
            self._product = operands, _signature_of(features, weight)
        operands["input"] = features.contiguous()
        return self._extend_beams(operands)

    def choose_from(self, logits: Tensor) -> Any:
        self.check_vocabulary(logits.shape[-1])
        if not is_plain(logits, self.device):
            if self.rules.log_softmax:  # before float32 blurs what tells large logits apart
                logits = logits - logits.amax(-1, keepdim=True).nan_to_num(0, 0, 0)
            logits = torch.empty(logits.shape, dtype=torch.float32, device="cpu").copy_(logits)
        return self._extend_beams({"logits": logits.contiguous()})

    def _extend_beams(self, operands: Tensors) -> Any:
        if not events.is_profiling():
            return self.backend.conclude(self.beams, operands)
        with events.current.kernel("top_tokens", operands):
            return self.backend.conclude(self.beams, operands)

    def conclude(self, choices: Any, state: Any, shared: frozenset[int], outputs: Any) -> None:
        batch, beams, self._rows_stay = choices
        self.outputs.note(outputs, self.stepped)
        self._next = batch, beams
        self.move_on(1, state, shared)
        if batch == 0:
            self.last_step = self.steps - 1

    def catch_up(self) -> tuple[int, int]:
        """Count the steps that a native loop has made, and return the next one's (B, beams)."""
        self.steps, batch, beams = self.beams.progress()
        if batch == 0:
            self.last_step = self.steps - 1
        return batch, beams

    def hypotheses(self) -> list[list[Hypothesis]]:
        has_outputs = self.outputs.structure is not None
        return hypotheses_of(self.beams, self.outputs.picked if has_outputs else None)
