import contextlib
import copy
import io
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves

import attnfast
from attnfast import heuristics
from attnfast.int8 import Int8Cell, Int8Linear

each_kind = pytest.mark.parametrize("kind", [nn.Linear, nn.GRUCell, nn.LSTMCell, nn.GRU, nn.LSTM])


def size_of(stored):
    torch.save(stored, file := io.BytesIO())
    return file.tell()


def assert_near(actual, expected):
    assert 0 < (actual - expected).norm() < 0.02 * expected.norm()


def test_the_copy_is_int8_and_the_model_is_left_alone(cpu):
    shared = nn.Linear(40, 40)
    model = nn.Sequential(shared, nn.Dropout(), shared, nn.GRUCell(40, 20))
    before, rows = copy.deepcopy(model.state_dict()), torch.randn(3, 40)
    small = attnfast.quantize(model)
    assert all(map(isinstance, small, [Int8Linear, nn.Dropout, Int8Linear, Int8Cell]))
    assert small[0] is small[2] and not small.training
    assert model.training and all(x.requires_grad for x in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_near(small(rows), model.eval()(rows))

    result = small(rows)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    assert torch.equal(small(rows), result)
    assert torch.equal(attnfast.quantize(small)(rows), result)


@pytest.mark.parametrize("inputs", [1, 3, 4, 70])
def test_a_layer_with_one_output_rounds_only_its_weight(inputs):
    small, rows = attnfast.quantize(nn.Linear(inputs, 1)), torch.randn(2, 5, inputs)
    torch.testing.assert_close(small(rows), rows @ small.weight.T + small.bias)
    with pytest.raises(RuntimeError, match="a quantized model is for inference"):
        small(rows.requires_grad_()).sum().backward()


@each_kind
def test_results_are_plain_and_a_backward_through_it_is_refused(kind):
    small, rows = attnfast.quantize(kind(4, 4)).train(), torch.randn(3, 4)
    assert not any(x.requires_grad for x in tree_leaves(small(rows)))
    before = nn.Linear(4, 4)
    after = nn.Linear(4, 1)
    after(tree_leaves(small(rows))[0]).sum().backward()
    assert after.weight.grad is not None
    for result in tree_leaves(small(before(rows))):
        with pytest.raises(RuntimeError, match="a quantized model is for inference"):
            (result.sum() + before(rows).sum()).backward()
    with pytest.raises(RuntimeError, match="a quantized model is for inference"):
        tree_leaves(small.requires_grad_()(rows))[0].sum().backward()


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRUCell])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_no_transform_gets_a_derivative_of_zero(kind):
    small, rows = attnfast.quantize(kind(4, 4)), torch.randn(3, 4)
    torch.testing.assert_close(torch.vmap(small)(rows), small(rows))
    for transform in (torch.func.jacfwd, torch.func.jacrev):
        with pytest.raises(RuntimeError, match="a quantized model is for inference"):
            transform(small)(rows)


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRUCell])
def test_a_compiled_backward_is_refused_too(kind):
    small, rows = attnfast.quantize(kind(4, 4)), torch.randn(3, 4, requires_grad=True)
    result = torch.compile(lambda x: small(x) + x, backend="aot_eager", fullgraph=True)(rows)
    torch.testing.assert_close(result, small(rows) + rows)
    with pytest.raises(RuntimeError, match="a quantized model is for inference"):
        result.sum().backward()


@settings(max_examples=40)
@given(
    st.sampled_from([64, 512, 3000]),
    st.integers(1, 10),
    st.sampled_from([1e-3, 1, 10, 30, 100, 300, 1e4]),
    st.sampled_from([0, 0.5, 1]),
)
@torch.no_grad()
def test_features_of_any_size_stay_near_float(cpu, width, count, factor, compensated):
    """Their weights are as large as the others, or small enough to make up for them."""
    layer, rows = nn.Linear(width, 64, bias=False), torch.randn(4, width)
    rows[:, :count] *= factor
    layer.weight[:, :count] /= factor**compensated
    errors = (attnfast.quantize(layer)(rows) - layer(rows)).norm(dim=1)
    assert (errors < 0.03 * layer(rows).norm(dim=1)).all()


@pytest.mark.parametrize(("small", "is_split"), [(14.3, True), (14.6, False)])
@torch.no_grad()
def test_a_row_is_split_where_rounding_would_cost_it_two_percent(cpu, small, is_split):
    layer, rows = nn.Linear(2000, 2, bias=False), torch.full((1, 2000), small)
    layer.weight.fill_(1)
    rows[0, 0] = 127
    error = (attnfast.quantize(layer)(rows) / layer(rows) - 1).abs().max()
    assert (error < 1e-3) == is_split


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cast", [nn.Module.to, nn.Module.type])
def test_a_cast_leaves_the_scales_alone(kind, dtype, cast):
    model = nn.Sequential(kind(20, 20, bias=False)).requires_grad_(False)
    for weight in model.parameters():
        weight *= 1e-4
    small = attnfast.quantize(model)
    before, rows = copy.deepcopy(small.state_dict()), 100 * torch.randn(3, 20)
    torch.testing.assert_close(cast(small, dtype).state_dict(), before, rtol=0, atol=0)
    result = tree_leaves(small(rows.to(dtype)))[0]
    assert result.dtype == dtype
    assert_near(result, tree_leaves(model(rows))[0])


@each_kind
@pytest.mark.parametrize("bias", [False, True])
def test_its_weights_can_be_read(kind, bias):
    model = kind(12, 8, bias=bias)
    small = attnfast.quantize(model)
    for name, weight in model.named_parameters():
        own = getattr(small, name)
        assert type(own) in (torch.Tensor, nn.Parameter) and own is getattr(small, name)
        assert (own - weight).norm() < 0.01 * weight.norm()
        assert getattr(copy.deepcopy(small).half(), name).dtype == torch.float16
    assert size_of(small) == size_of(attnfast.quantize(model))  # none is stored


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda small, other: small.load_state_dict(other.state_dict()),
        lambda small, other: small.load_state_dict(other.state_dict(), assign=True),
        lambda small, _: small.state_dict()["scales"].mul_(2),
        lambda small, _: small.state_dict()["weight_int8"].neg_(),
        lambda small, other: [
            x.data.copy_(y) for x, y in zip(small.buffers(), other.buffers(), strict=True)
        ],
    ],
)
def test_a_weight_that_was_read_does_not_go_stale(change, mode):
    with mode():
        small, other = (attnfast.quantize(nn.Linear(5, 7, bias=False)) for _ in range(2))
        assert small.weight.shape == (7, 5)
        change(small, other)
        torch.testing.assert_close(small.weight, small(torch.eye(5)).T)


def test_a_weight_that_was_read_goes_with_its_model():
    small = attnfast.quantize(nn.Linear(5, 7))
    weight = weakref.ref(small.weight)
    del small
    assert weight() is None


@pytest.mark.parametrize("tie", ["parameter", "memory"])
@pytest.mark.parametrize("first", [lambda: nn.Embedding(900, 64), lambda: nn.Linear(64, 900)])
def test_tied_weights_stay_tied(cpu, first, tie):
    model = nn.ModuleList([first(), nn.Linear(64, 900), nn.Embedding(3, 64)])
    model[1].weight = model[0].weight if tie == "parameter" else nn.Parameter(model[0].weight.data)
    small = attnfast.quantize(model)
    assert size_of(small.state_dict()) < size_of(model.state_dict()) / 2.5
    assert type(small[2]) is nn.Embedding
    for same in (small, copy.deepcopy(small), pickle.loads(pickle.dumps(small)).half().float()):
        assert same[0].weight is same[1].weight
    given = torch.tensor([[0, 899]]) if isinstance(model[0], nn.Embedding) else torch.randn(64)
    assert_near(small[0](given), model[0](given))


def test_a_layer_that_is_tied_to_floats_stays_float():
    model = nn.ModuleList([type("Scaled", (nn.Embedding,), {})(9, 4), nn.Linear(4, 9)])
    model[1].weight = model[0].weight
    small = attnfast.quantize(model)
    assert type(small[1]) is nn.Linear and small[0].weight is small[1].weight is not model[0].weight


@each_kind
@pytest.mark.parametrize(
    "export",
    [
        lambda model, x: torch.export.export(model, (x,), strict=False),
        *([lambda model, x: torch.jit.trace(model, x)] * hasattr(torch.jit, "trace")),
        *([lambda model, _: torch.jit.script(model)] * hasattr(torch.jit, "script")),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_export_is_refused_with_the_reason(kind, export):
    with pytest.raises(RuntimeError, match="other runtimes lack attnfast's int8 kernels"):
        export(nn.Sequential(attnfast.quantize(kind(4, 4))), torch.randn(2, 4))


@pytest.mark.parametrize(
    "change", [lambda x: prune.l1_unstructured(x, "weight", 0.5), parametrizations.weight_norm]
)
def test_a_derived_weight_is_taken_as_it_is_now(change):
    layer, rows = nn.Linear(40, 30), torch.randn(3, 40)
    change(layer)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(-2)
    small = attnfast.quantize(layer)
    assert type(small) is Int8Linear
    assert_near(small(rows), layer(rows))


def test_a_layer_that_does_more_keeps_doing_it():
    layer, rows = nn.Linear(4, 4), torch.randn(2, 4)
    layer.register_forward_hook(lambda _, __, output: output + 1)
    assert torch.equal(attnfast.quantize(layer)(rows), layer(rows))


@pytest.mark.parametrize(
    "make",
    [
        lambda: attnfast.AdditiveAttention(32, 32, 32),
        lambda: attnfast.LuongAttention(32, 32, score="concat"),
        lambda: nn.TransformerDecoderLayer(32, 2, 64, batch_first=True),
        lambda: nn.Sequential(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)),
    ],
)
@torch.no_grad()
def test_it_works_inside_layers_that_read_their_parts_weights(make):
    model = make().eval()
    inputs = torch.randn(1 if isinstance(model, nn.Sequential) else 2, 3, 5, 32)
    assert_near(attnfast.quantize(model)(*inputs)[0], model(*inputs)[0])


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_a_wide_encoder_layer_runs_in_int8(cpu, is_wide):
    width = heuristics.SMALLEST_WEIGHT_OF_AN_ENCODER_LAYER // 32 - 1 + is_wide
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, width, batch_first=True), 2)
    small, x = attnfast.quantize(model.eval()), torch.randn(2, 5, 32)
    for padding in (None, torch.arange(5) >= torch.tensor([[5], [2]])):
        assert_near(small(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))
    assert len(cpu.calls) == 8 * is_wide
    small.layers[0].linear1(x)


def test_it_can_be_saved_cast_and_compiled():
    def make():
        return attnfast.quantize(nn.Sequential(nn.Linear(9, 8), nn.GRUCell(8, 5)))

    small, other, rows, file = make(), make(), torch.randn(2, 9), io.BytesIO()
    other.load_state_dict(small.state_dict())
    torch.save(small, file)
    for same in (other, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(same(rows), small(rows))
    compiled = torch.compile(small, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(rows), small(rows))
    for dtype in (torch.float64, torch.bfloat16):
        result = copy.deepcopy(small).to(dtype)(rows.to(dtype))
        assert result.dtype == dtype
        assert (result - small(rows)).abs().max() < 0.02


def tied_table():
    table, layer = nn.Embedding(5, 3), nn.Linear(3, 5)
    layer.weight = table.weight
    return attnfast.quantize(nn.Sequential(table, layer))[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attnfast.quantize({}), "model must be an nn.Module, got dict"),
        (lambda: attnfast.quantize(nn.Linear(2, 2, device="meta")), "on the meta device"),
        (lambda: attnfast.quantize(nn.Linear(3, 2))(torch.ones(4)), r"end in 3, got shape \(4,\)"),
        (lambda: attnfast.quantize(nn.Linear(1, 2))(torch.tensor([1])), "got torch.int64"),
        (lambda: attnfast.quantize(nn.Linear(1, 2))(torch.ones(1, device="meta")), "CPU only"),
        (lambda: tied_table()(torch.tensor([0, 5])), "indices from 0 to 4, got 0 to 5"),
        (lambda: tied_table()(torch.tensor([-1])), "indices from 0 to 4, got -1"),
        (lambda: tied_table().double()(torch.tensor([5])), "indices from 0 to 4"),
        (lambda: tied_table()(torch.ones(2)), "int64 or int32, got torch.float32"),
        (lambda: attnfast.quantize(nn.GRU(1, 1))(torch.ones(1)), "2 or 3 dimensions"),
        (lambda: attnfast.quantize(nn.GRU(1, 1))(torch.ones(0, 2, 1)), "and a position"),
        (lambda: attnfast.quantize(nn.GRU(1, 1))(*torch.ones(2, 2, 2, 1)), r"\(1, 2, 1\), got"),
        (lambda: attnfast.quantize(nn.LSTMCell(1, 1))(*torch.ones(2, 1, 1)), "a pair of tensors"),
        (
            lambda: attnfast.quantize(nn.GRUCell(1, 1))(torch.ones(2, 1), torch.ones(3, 1)),
            "hx must have the input's rows",
        ),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()


@pytest.mark.parametrize(
    ("layers", "is_int8"),
    [
        ([nn.Linear(128, 127)], False),
        ([nn.Linear(128, 128)], True),
        ([nn.Linear(64, 128), nn.Linear(128, 64)], True),
        ([nn.LSTM(8, 8), nn.Linear(8, 8)], False),
        ([nn.GRUCell(8, 8), nn.Linear(8, 8)], True),
    ],
)
def test_a_model_too_small_to_gain_stays_float(smallest_as_shipped, layers, is_int8):
    assert isinstance(attnfast.quantize(nn.ModuleList(layers))[-1], Int8Linear) == is_int8


@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTM])
def test_a_small_model_that_was_stored_in_int8_loads_as_floats(request, kind):
    stored = attnfast.quantize(kind(8, 6))
    request.getfixturevalue("smallest_as_shipped")
    small, rows = attnfast.quantize(kind(8, 6)), torch.randn(5, 8)
    small.load_state_dict(stored.state_dict())
    assert type(small) is kind
    assert_near(tree_leaves(small(rows))[0], tree_leaves(stored(rows))[0])
