"""Products with a packed weight and with addends, on every build of the CPU kernels."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from attnfast.core import kernels
from attnfast.exported.weights import _packed
from tests.conformance.test_decoding_kernels import counts, misaligned, quick, sizes
from tests.targets import cpu
from tests.targets.base import fixture_over

target = fixture_over(cpu.TARGETS)
CLOSE = {"atol": 2e-5, "rtol": 2e-5, "check_dtype": False}


def packed(weight):
    return torch.from_numpy(_packed(weight.numpy()))


@quick
@given(counts, sizes, sizes, st.integers(0, 2), st.booleans())
@example(110, 700, 300, 2, True)  # several bands of rows, runs of inputs and threads
@example(7, 129, 17, 1, False)
def test_linear_and_maxout(target, rows, inputs, half, addends, is_packed):
    x, weight = target.randn(rows, inputs), target.randn(2 * half, inputs, scale=inputs**-0.5)
    added = {
        name: misaligned(target.randn(rows, 2 * half)) for name in ("addend", "addend_2")[:addends]
    }
    operands = {"input": x, "bias": target.randn(2 * half), **added}
    operands |= {"weight_packed": packed(weight)} if is_packed else {"weight": weight}
    exact = x.double() @ weight.double().T + operands["bias"] + sum(added.values())
    output, maxima = torch.empty(rows, 2 * half), torch.empty(rows, half)
    kernels.launch("linear", operands | {"output": output})
    kernels.launch("maxout", operands | {"maxima": maxima})
    torch.testing.assert_close(output, exact, **CLOSE)
    torch.testing.assert_close(maxima, torch.maximum(*exact.chunk(2, -1)), **CLOSE)


def test_a_row_does_not_depend_on_its_batch(target):
    x, weight = target.randn(50, 300), packed(target.randn(70, 300))
    outputs = [torch.empty(rows, 70) for rows in (50, 1)]
    for output in outputs:
        kernels.launch(
            "linear", {"input": x[-len(output) :], "weight_packed": weight, "output": output}
        )
    assert torch.equal(outputs[0][-1:], outputs[1])


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
@quick
@given(counts, sizes, sizes, st.booleans())
@torch.no_grad()
def test_a_cell(target, kind, rows, inputs, units, has_input):
    cell, x = kind(inputs, units), target.randn(rows, inputs)
    state = [target.randn(rows, units) for _ in range(1 + (kind is nn.LSTMCell))]
    new = [torch.empty_like(x) for x in state]
    operands = {"bias": cell.bias_ih, "hidden_bias": cell.bias_hh}
    operands |= {"hidden_weight_packed": packed(cell.weight_hh.detach())}
    operands |= dict(zip(("hidden", "cell"), state, strict=False))
    operands |= dict(zip(("new_hidden", "new_cell"), new, strict=False))
    if has_input:
        operands |= {"input": x, "weight_packed": packed(cell.weight_ih.detach())}
    else:
        operands |= {"addend": misaligned(x @ cell.weight_ih.T)}
    kernels.launch("cell", operands)
    expected = cell(x, tuple(state)) if kind is nn.LSTMCell else [cell(x, *state)]
    torch.testing.assert_close(new, list(expected), **CLOSE)


@pytest.mark.parametrize(
    "weight",
    [
        torch.ones(2, 5, 16),
        torch.ones(1, 5, 8),
        torch.ones(1, 4, 16),
        torch.ones(1, 5, 32)[..., :16],
    ],
    ids=["lines", "outputs of a line", "inputs", "gaps"],
)
def test_a_weight_that_does_not_fit_is_refused(weight):
    operands = {"input": torch.ones(2, 5), "weight_packed": weight, "output": torch.empty(2, 16)}
    with cpu.TARGETS[0].running(), pytest.raises(ValueError, match="a decoding kernel needs"):
        kernels.launch("linear", operands)
