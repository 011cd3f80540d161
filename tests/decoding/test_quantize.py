import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import attnfast
from attnfast.decoding.int8 import Int8Cell, Int8Linear


def assert_near(actual, expected):
    assert 0 < (actual - expected).norm() < 0.02 * expected.norm()


def test_the_copy_is_int8_and_the_model_is_left_alone(cpu):
    shared = nn.Linear(40, 40)
    model = nn.Sequential(shared, nn.Dropout(), shared, nn.GRUCell(40, 20))
    before, rows = copy.deepcopy(model.state_dict()), torch.randn(3, 40)
    small = attnfast.quantize(model)
    assert [type(part) for part in small] == [Int8Linear, nn.Dropout, Int8Linear, Int8Cell]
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
        small(rows).sum().backward()


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRUCell, nn.LSTMCell])
def test_training_it_is_refused_in_words(kind):
    result = attnfast.quantize(kind(4, 4)).train()(torch.randn(4))
    with pytest.raises(RuntimeError, match="a quantized model is for inference"):
        result[0].sum().backward()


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


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attnfast.quantize({}), "model must be an nn.Module, got dict"),
        (lambda: attnfast.quantize(nn.Linear(2, 2, device="meta")), "on the meta device"),
        (lambda: attnfast.quantize(nn.Linear(3, 2))(torch.ones(4)), r"end in 3, got shape \(4,\)"),
        (lambda: attnfast.quantize(nn.Linear(1, 2))(torch.tensor([1])), "got torch.int64"),
        (lambda: attnfast.quantize(nn.Linear(1, 2))(torch.ones(1, device="meta")), "CPU only"),
        (lambda: attnfast.quantize(nn.LSTMCell(1, 1))(*torch.ones(2, 1, 1)), "a pair of tensors"),
        (
            lambda: attnfast.quantize(nn.GRUCell(1, 1))(torch.ones(2, 1), torch.ones(3, 1)),
            "hx must have the input's rows",
        ),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
