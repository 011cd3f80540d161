"""The kernels that only training uses, on every build of the CPU kernels."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from attnfast import accuracy, backends, heuristics
from attnfast.core import kernels, products, recurrence
from attnfast.core.operands import DTYPES
from tests.targets import cpu
from tests.targets.base import fixture_over

target = fixture_over(cpu.TARGETS)
sizes = st.sampled_from([1, 3, 16, 17, 70, 130])


@settings(max_examples=10)
@given(sizes, sizes, sizes, st.sampled_from(DTYPES))
@example(531, 270, 400, torch.bfloat16)  # several runs, parts and bands
@example(300, 270, 400, torch.float32)
def test_weight_gradient(target, rows, inputs, outputs, dtype):
    left, right = (target.randn(rows, x, dtype=dtype) for x in (outputs, inputs))
    gradient, exact = left.new_empty(outputs, inputs), left.double().T @ right.double()
    kernels.launch(
        "weight_gradient", {"grad_output": left, "input": right, "grad_weight": gradient}
    )
    assert accuracy.violation(gradient, exact, left.T @ right) is None


# Each size of tile, several tiles, several runs of a sum, and outputs beyond the last whole tile.
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(7, 512, 37), (9, 1040, 300), (13, 528, 16), (27, 512, 29), (32, 50, 2100), (33, 50, 170)],
)
def test_products_of_some_rows(target, rows, inputs, outputs):
    weight = target.randn(outputs, inputs + 3, scale=inputs**-0.5)[:, :inputs]
    x, grad_output = target.randn(rows, inputs), target.randn(rows, outputs)
    output = products.multiply(x, {"weight": weight}, outputs)
    with torch.no_grad():
        gradient = products.input_gradient(grad_output, weight, True)
    assert accuracy.violation(output, x.double() @ weight.double().T, x @ weight.T) is None
    exact = grad_output.double() @ weight.double()
    assert accuracy.violation(gradient, exact, grad_output @ weight) is None
    assert {"linear", "linear_backward"} <= set(target.kernels_run)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@settings(max_examples=5)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=12), sizes, st.booleans(), st.booleans())
@example([3, 1, 4] * 4, 130, True, False)
@example([2, 1, 3], 3, True, True)
def test_sequences_train_as_in_torch(target, kind, lengths, units, deep, twice):
    network = kind(9, units, 1 + deep, deep, dropout=0.3 * deep, bidirectional=deep)
    rows = target.randn(max(lengths), len(lengths), 9).requires_grad_()

    def results(run):
        torch.manual_seed(1)
        states = run(pack_padded_sequence(rows, lengths, enforce_sorted=False)).data
        leaves = [rows, *network.parameters()]
        gradients = torch.autograd.grad(states.sin().sum(), leaves, create_graph=twice)
        if twice:
            gradients = torch.autograd.grad(gradients[0].square().sum(), leaves)
        return states, *gradients

    actual = results(lambda x: recurrence.train_packed(network, x))
    torch.testing.assert_close(actual, results(lambda x: network(x)[0]), rtol=1e-4, atol=1e-5)
    assert ("sequence" if twice else "sequence_backward") in target.kernels_run


@pytest.mark.parametrize("is_intel", [False, True])
def test_many_rows_train_on_kernels_where_blas_is_slow(target, monkeypatch, is_intel):
    monkeypatch.setattr(backend := backends.loaded["cpu"], "is_intel", is_intel)
    weight = target.randn(heuristics.SMALLEST_WEIGHT_TO_OUTRUN_BLAS // 256, 256, scale=0.06)
    products.linear(target.randn(8, 256), weight)
    rows = target.randn(heuristics.FEWEST_ROWS_TO_OUTRUN_BLAS, 256)
    target.check(products.linear, {"rows": rows, "weight": weight})
    outruns = backend.instruction_set.startswith("avx512") and not is_intel
    assert ("weight_gradient" in target.kernels_run) == outruns


@pytest.mark.parametrize("kernel", ["weight_gradient", "sequence_backward"])
def test_a_call_that_lacks_operands_is_refused(kernel):
    assert kernels.are_usable()
    with pytest.raises(ValueError, match="needs"):
        kernels.launch(kernel, {"input": torch.ones(2, 3), "grad_output": torch.ones(2, 4)})
