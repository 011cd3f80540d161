"""The products and cells around attention, on every build of the CPU kernels."""

import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import attnfast
from attnfast import accuracy, backends
from attnfast.core import cells, kernels, products, sequences
from attnfast.core.operands import DTYPES
from attnfast.runtime import definitions
from tests.engine.operations import run_natively
from tests.targets import cpu
from tests.targets.base import fixture_over

target = fixture_over(cpu.TARGETS + cpu.FOR_PRODUCTS)
quick = settings(max_examples=12)
dtypes = st.sampled_from(DTYPES)
counts = st.sampled_from([1, 2, 3, 5, 6, 7, 13, 16, 26, 29, 40, 50])
sizes = st.sampled_from([1, 3, 4, 15, 16, 17, 33, 64, 70, 130, 300])
each_cell = pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
pytestmark = pytest.mark.usefixtures("any_size_pays")


def misaligned(tensor):
    """The same numbers, at an odd address and with gaps between the rows."""
    room = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 3), math.nan)
    return room[..., 1:-2].copy_(tensor)


def assert_accurate(module, run, *inputs):
    """The accuracy rule without gradients, for run(module, *inputs)."""
    dtype = next(module.parameters()).dtype
    with torch.no_grad():
        actual = run(module, *inputs)
        with attnfast.use_backend("reference"):
            same_dtype = run(module, *inputs)
            exact = run(module.double(), *[x.double() for x in inputs])
    module.to(dtype)
    assert accuracy.violation(actual, exact, same_dtype) is None


@quick
@given(counts, sizes, sizes, dtypes, st.booleans())
@example(110, 700, 600, torch.float32, True)  # several bands of rows, and threads
@example(2, 2100, 520, torch.bfloat16, False)
@example(175, 330, 300, torch.bfloat16, True)  # whole tiles, and a part of one, on every side
@example(40, 301, 35, torch.bfloat16, True)  # no pairs
@example(70, 600, 21, torch.float16, True)
def test_linear(target, rows, inputs, outputs, dtype, has_bias):
    given = {
        "rows": target.randn(rows, inputs, dtype=dtype),
        "weight": misaligned(target.randn(outputs, inputs, scale=inputs**-0.5, dtype=dtype)),
        **({"bias": target.randn(outputs, dtype=dtype)} if has_bias else {}),
    }
    target.check(products.linear, given)
    assert target.kernels_run - {"weight_gradient"} == {"linear", "linear_backward"}


def test_a_long_sum_over_outputs_keeps_its_digits(target):
    given = {"rows": target.randn(1, 3), "weight": 1 + target.randn(100_000, 3, scale=0.01)}
    target.check(lambda **x: products.linear(**x).mean(), given)


def cell_step(kind):
    def step(rows, hidden, cell=None, **weights):
        module = kind(rows.shape[-1], hidden.shape[-1], "bias_ih" in weights, device="meta")
        module._parameters.update(weights)
        return cells.call_cell(module, rows, (hidden,) if cell is None else (hidden, cell))

    return step


def cell_inputs(target, kind, rows, inputs, units, dtype=torch.float32, bias=True, scale=1.0):
    given = {name: x.detach() for name, x in kind(inputs, units, bias).to(dtype).named_parameters()}
    given["rows"] = target.randn(*rows, inputs, scale=scale, dtype=dtype)
    for name in ["hidden", "cell"][: 1 + (kind is nn.LSTMCell)]:
        given[name] = target.randn(*rows, units, dtype=dtype)
    return given


@each_cell
@quick
@given(counts, sizes, sizes, dtypes, st.booleans(), st.sampled_from([1e-3, 1, 100]))
@example(100, 400, 300, torch.float32, True, 1)
def test_cells(target, kind, rows, inputs, units, dtype, bias, scale):
    given = cell_inputs(target, kind, [rows], inputs, units, dtype, bias, scale)
    target.check(cell_step(kind), given)
    assert target.kernels_run - {"weight_gradient"} == {"cell", "cell_backward"}


@each_cell
def test_a_cell_takes_beams_and_has_a_second_derivative(target, kind):
    def gradient(**given):
        with torch.enable_grad():
            rows = given["rows"] if given["rows"].requires_grad else given["rows"].clone()
            new = cell_step(kind)(**given | {"rows": rows.requires_grad_()})
            return torch.autograd.grad(new[0].square().sum(), rows, create_graph=True)

    target.check(gradient, cell_inputs(target, kind, [2, 3], 5, 7))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@quick
@given(st.lists(st.integers(1, 6), min_size=1, max_size=8), sizes, dtypes, st.booleans())
def test_whole_sequences(target, kind, lengths, units, dtype, deep):
    network = kind(9, units, 1 + deep, batch_first=True, bidirectional=deep).to(dtype)
    lengths = torch.tensor(lengths)

    def run(network, rows):
        if (states := sequences.run_network(network, rows, lengths)) is not None:
            return states
        packed = pack_padded_sequence(rows, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(network(packed)[0], batch_first=True)[0]

    assert_accurate(network, run, target.randn(len(lengths), int(lengths.max()), 9, dtype=dtype))
    assert "sequence" in target.kernels_run


def product(layer, parts, activation=None):
    """The kernel, or under the reference the definition, as a Program would run it."""
    is_int8 = hasattr(layer, "kernel_operands")
    weight = layer.kernel_operands(parts[0].dtype) if is_int8 else dict(layer.named_parameters())
    layers = [weight | ({"activation": activation} if activation else {})]
    if not kernels.can_read(*parts):
        return definitions.linear(parts, layers)[0]
    return run_natively("linear", inputs=list(parts), layers=layers)[0]


@pytest.mark.parametrize("activation", [None, *definitions.ACTIVATIONS])
@quick
@given(counts, st.lists(sizes, min_size=1, max_size=3), sizes, dtypes)
def test_an_input_in_parts(target, activation, rows, widths, outputs, dtype):
    layer = nn.Linear(sum(widths), 2 * outputs).to(dtype)
    parts = [target.randn(rows, width, dtype=dtype) for width in widths]
    assert_accurate(layer, lambda layer, *parts: product(layer, parts, activation), *parts)
    assert target.kernels_run == {"program"}


def assert_as_defined(module, *inputs):
    """An int8 module against its definition in torch, whose sums are exact too."""
    with torch.no_grad():
        actual = module(*inputs)
        with attnfast.use_backend("reference"):
            expected = module(*inputs)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    return actual


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRUCell, nn.LSTMCell])
@quick
@given(counts, sizes, sizes, dtypes, st.booleans())
@example(100, 400, 300, torch.float32, True)
def test_int8(target, kind, rows, inputs, outputs, dtype, bias):
    module = attnfast.quantize(kind(inputs, outputs, bias).to(dtype))
    state = [target.randn(rows, outputs, dtype=dtype) for _ in range(2)]
    others = {nn.Linear: [], nn.GRUCell: state[:1], nn.LSTMCell: [state]}[kind]
    assert_as_defined(module, target.randn(rows, inputs, dtype=dtype), *others)


@quick
@given(counts, sizes, sizes, st.sampled_from([1, 30, 1000]))
@example(175, 330, 300, 100)
@example(17, 70_000, 20, 1000)  # two runs of sums
@torch.no_grad()
def test_int8_has_the_definitions_bits(target, rows, inputs, outputs, outlier):
    """So they are the same on every CPU, and in any batch. Half the rows have a large feature."""
    layer, x = attnfast.quantize(nn.Linear(inputs, outputs + 1)), target.randn(rows, inputs)
    x[::2, 0] *= outlier
    result = layer(x)
    assert torch.equal(result, torch.cat([layer(part) for part in x.split(11)]))
    with attnfast.use_backend("reference"):
        exactly = {"rtol": 0, "atol": 0} if inputs <= 1 << 16 else {}
        torch.testing.assert_close(result, layer(x), **exactly)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@quick
@given(st.lists(st.integers(1, 4), min_size=1, max_size=20), sizes)
@torch.no_grad()
def test_an_int8_sequence_is_its_steps(target, kind, lengths, units):
    network, x = attnfast.quantize(kind(9, units)), target.randn(4, len(lengths), 9)
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    states, state = pad_packed_sequence(network(packed)[0])[0], None
    for t, expected in enumerate(states):
        stepped, state = network(x[t : t + 1], state)
        assert torch.equal(stepped[0] * (t < torch.tensor(lengths))[:, None], expected)
    assert {"sequence", "cell"} <= target.kernels_run


@quick
@given(counts, sizes, sizes, dtypes)
def test_int8_lookup(target, rows, entries, width, dtype):
    table, layer = nn.Embedding(entries, width).to(dtype), nn.Linear(width, entries).to(dtype)
    layer.weight = table.weight
    table = attnfast.quantize(nn.Sequential(table, layer))[0]
    indices = torch.randint(entries, (2, rows))
    assert torch.equal(assert_as_defined(table, indices), table.weight[indices])
    assert target.kernels_run == {"int8_lookup"}


@pytest.mark.parametrize(("precision", "fewest"), [("int8", 16), ("bfloat16", 6)])
@torch.no_grad()
def test_amx_takes_many_rows(target, precision, fewest):
    remote = backends.loaded["cpu"].module
    if target.name != "cpu-amx-emulated" or remote.count_amx_products() < 0:
        target.skip("only the emulator counts instructions")
    layer = nn.Linear(64, 32).bfloat16()
    layer = attnfast.quantize(layer) if precision == "int8" else layer
    for rows in (fewest - 1, fewest):
        before = remote.count_amx_products()
        products.call_linear(layer, target.randn(rows, 64, dtype=torch.bfloat16))
        assert (remote.count_amx_products() > before) == (rows == fewest)


@torch.no_grad()
def test_int8_maxout(target):
    layer, features = attnfast.quantize(nn.Linear(50, 600)), target.randn(2, 3, 50)
    maxima = product(layer, features[0].split(20, -1), "maxout")
    assert torch.equal(maxima, torch.maximum(*layer(features[0]).chunk(2, -1)))


@pytest.mark.parametrize("inputs", [2, 4, 300, 140_000])
def test_int8_never_saturates(target, inputs):
    """Every product is as large as can be. The longest sums would overflow 32 bits."""
    signs = torch.ones(4, inputs)
    signs[1], signs[2, ::2], signs[3, inputs // 2 :] = -1, -1, -1
    rows = signs.repeat(4, 1)  # enough for AMX
    layer = nn.Linear(inputs, 4, bias=False).requires_grad_(False)
    layer.weight.copy_(signs)
    for scale in (1e-31, 1, 1e30):
        result = attnfast.quantize(layer)(scale * rows)
        torch.testing.assert_close(result / scale / inputs, rows @ signs.T / inputs)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("place", ["input", "weight"])
@pytest.mark.parametrize(("count", "width"), [(7, 21), (45, 22)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_nan_shows_in_its_own_row_or_column(target, int8, place, count, width, dtype):
    layer, rows = nn.Linear(width, 40).to(dtype), target.randn(count, width, dtype=dtype)
    (rows if place == "input" else layer.weight)[3, 20] = math.nan
    expected = rows.isnan().any(1)[:, None] | layer.weight.isnan().any(1)
    layer = attnfast.quantize(layer) if int8 else layer
    assert torch.equal(product(layer, [rows]).isnan(), expected)
    assert torch.equal(product(layer, [rows], "maxout").isnan(), expected[:, :20])


@each_cell
@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_nan_passes_through_a_cell(target, kind, int8):
    cell, rows = kind(5, 20), target.randn(3, 5)
    rows[1, 4] = math.nan
    state = (torch.zeros(3, 20),) * (1 + (kind is nn.LSTMCell))
    for new in cells.call_cell(attnfast.quantize(cell) if int8 else cell, rows, state):
        assert new.isnan().sum(1).tolist() == [0, 20, 0]
