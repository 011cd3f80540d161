"""Calls of the kernels for the rest of a step, which reach each of their variants."""

import itertools
import os
from typing import NamedTuple

import torch

from attnfast import backends
from attnfast.backends.base import NO_OPTIONS
from attnfast.core.operands import DTYPES
from attnfast.decoding import bookkeeping
from attnfast.decoding.beams import Beams
from attnfast.decoding.choices import Chooser
from attnfast.decoding.rules import Rules, Sentences
from benchmarks.machine_code.offline import CHIPS

KERNELS = {
    *("linear", "cell", "embed", "refresh"),
    *("shortlist", "top_tokens", "draw_tokens", "advance"),
}


class StepCase(NamedTuple):
    dtype: torch.dtype
    rows: int  # and slots
    width: int
    activation: str
    gates: int

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}-rows{self.rows}-H{self.width}-{self.activation or 'plain'}-{self.gates}"

    def run(self) -> None:
        backend, (dtype, rows, width, activation, gates) = backends.load("triton"), self

        def launch(kernel: str, function: str = "", **tensors: torch.Tensor) -> None:
            backend.run_decoding(kernel, NO_OPTIONS, tensors, function)

        x, many = torch.zeros(rows, width, dtype=dtype), torch.zeros(99, width, dtype=dtype)
        weight, stale = x.new_zeros(gates * width, width), torch.zeros(1, dtype=torch.int32)
        if activation == "maxout":
            launch("maxout", input=x, weight=weight[: 2 * width], maxima=x)
        else:
            launch("linear", activation, input=x, weight=weight[:width], output=x)
        launch("linear", input=many, weight=weight[:width], output=many, stale=stale)
        state = dict.fromkeys(["hidden", "new_hidden", "cell", "new_cell"][: 2 * gates - 4], x)
        launch("cell", input=x, weight=weight, hidden_weight=weight, **state)
        launch("embed", table=weight, picks=torch.zeros(rows, dtype=torch.int64), picked=x)
        launch("refresh", source=many, copy=many, stale=stale)

        for temperature in (0, 1):
            rules = Rules.checked(0, rows, rows, temperature=temperature)
            beams = Beams.start(Sentences([1], [9], None), rules, torch.arange(1), x.device)
            beams, chooser = beams.on(x.device), Chooser(rules, x.device, backend)
            if not temperature:
                chooser.on_kernel({"input": x, "weight": weight}, rows, beams, None)
            choices = chooser.from_logits(x[None], beams, None)
            bookkeeping.advance(beams, choices, chooser)


def cases(chip: str) -> list[StepCase]:
    """As for attention: in rotation, or all with ATTNFAST_ALL_VARIANTS=1."""
    activations = ("maxout", "tanh", "sigmoid", "relu", "")
    if os.environ.get("ATTNFAST_ALL_VARIANTS") == "1":
        axes = itertools.product(DTYPES, (1, 5, 16), (1000, 37), enumerate(activations))
        return [StepCase(*own, name, 3 + at % 2) for *own, (at, name) in axes]
    turn = list(CHIPS).index(chip)
    rows, width = (16, 5, 1, 5)[turn], (37, 1000, 1000, 1000)[turn]
    return [StepCase(DTYPES[(turn - 1) % 3], rows, width, activations[turn - 1], 3 + turn // 2)]
