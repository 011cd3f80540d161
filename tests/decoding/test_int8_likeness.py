"""A quantized copy is the same model to the code around its layers, or says why it is not."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import attnfast
from attnfast.int8.storage import Int8Module
from tests.engine.common import search

each_kind = pytest.mark.parametrize("kind", [nn.Linear, nn.GRUCell, nn.LSTMCell, nn.GRU, nn.LSTM])


def first_weight(kind):
    return next(kind(1, 1).named_parameters())[0]


def is_near(actual, expected):
    return (actual - expected).norm() < 0.03 * expected.norm()


@each_kind
def test_it_keeps_its_kind_and_what_was_added(kind):
    model = nn.Sequential(layer := kind(8, 8), nn.Linear(8, 8))
    layer.scale, layer.sibling, layer.adapter = 2.0, [model[1]], nn.Linear(8, 2)
    layer.gain, layer.steps = (
        nn.Parameter(torch.ones(8)),
        nn.Buffer(torch.ones(1), persistent=False),
    )
    small = attnfast.quantize(model)
    for own in (small, pickle.loads(pickle.dumps(small))):
        assert isinstance(own[0], kind) and isinstance(own[0], Int8Module)
        assert own[0].scale == 2 and own[0].sibling == [own[1]] and own[0].steps == 1
        assert isinstance(own[0].adapter, Int8Module) and own[0].gain is not layer.gain
        assert "0.gain" in own.state_dict() and "0.steps" not in own.state_dict()
    # What a release stored has none of those.
    earlier = attnfast.quantize(nn.Sequential(kind(8, 8), nn.Linear(8, 8)))
    small.load_state_dict(earlier.state_dict())
    torch.testing.assert_close(small[0](x := torch.ones(2, 8)), earlier[0](x))


@each_kind
def test_it_has_a_parameter_and_stores_no_more_for_that(kind):
    small = attnfast.quantize(kind(4, 4, bias=False)).half()
    assert next(small.parameters()).dtype == torch.float16
    assert all(x.numel() for x in small.state_dict().values())
    small.load_state_dict(small.state_dict(), assign=True)


class ByExactType(nn.Sequential):
    def forward(self, x):
        return x + self[0](x) if type(self[0]) is nn.Linear else x


class ByExactTypeInAHelper(nn.Sequential):
    def linear_layers(self):
        return [x for x in self if x.__class__ == nn.Linear]

    def forward(self, x):
        return x + sum(layer(x) for layer in self.linear_layers())


class ByExactTypeToInitialise(nn.Sequential):
    def init_weights(self):
        [nn.init.zeros_(x.bias) for x in self if type(x) is nn.Linear]


def test_asking_for_a_type_to_initialise_keeps_no_layer_float():
    assert isinstance(attnfast.quantize(ByExactTypeToInitialise(nn.Linear(8, 8)))[0], Int8Module)


@pytest.mark.parametrize("change", [lambda x: x.register_forward_hook(lambda *_: None), id])
@pytest.mark.parametrize("kind", [ByExactType, ByExactTypeInAHelper])
def test_a_layer_whose_exact_type_is_asked_for_stays_float(kind, change):
    model, rows = kind(nn.Linear(8, 8)), torch.randn(3, 8)
    small = attnfast.quantize(model)
    assert torch.equal(small(rows), model(rows))
    earlier = attnfast.quantize(nn.Sequential(nn.Linear(8, 8)))
    change(small[0])
    small.load_state_dict(earlier.state_dict())
    assert is_near(small[0](rows), earlier(rows))


@each_kind
def test_a_weight_that_is_set_at_each_call(kind):
    layer, name, rows = kind(8, 8), first_weight(kind), torch.randn(3, 8)
    rounded, new = attnfast.quantize(layer), getattr(layer, name).detach() * -2
    for weight in (new, nn.Parameter(new)):
        with pytest.raises(TypeError, match=f"{name} cannot be replaced"):
            setattr(rounded, name, weight)
    delattr(layer, name), setattr(layer, name, new.flip(0))
    small = attnfast.quantize(layer)
    setattr(layer, name, new), setattr(small, name, new)
    torch.testing.assert_close(small(rows), layer(rows))
    small.load_state_dict(rounded.state_dict())


EDITS = {
    "in place": lambda x: x.mul_(2),
    "one element through data": lambda x: x.data[1, 1].add_(1),
    "through NumPy": lambda x: x.numpy().fill(0),
    "new data": lambda x: setattr(x, "data", x * 2),
}


@each_kind
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_its_weight_raises(kind, edit):
    small, rows = attnfast.quantize(kind(8, 8)), torch.randn(3, 8)
    before = tree_leaves(small(rows))
    for use in (lambda: small(rows), small.state_dict, lambda: copy.deepcopy(small)):
        getattr(small, first_weight(kind)).numpy()  # a read through which it could be edited
        use()
        EDITS[edit](getattr(small, first_weight(kind)))
        with pytest.raises(RuntimeError, match="weight was edited"):
            use()
    torch.testing.assert_close(tree_leaves(small(rows)), before)


@pytest.mark.parametrize("way", ["torch.compile", "generate"])
def test_an_edit_raises_in_compiled_code_too(cpu, captures_at_once, way):
    small, rows = attnfast.quantize(nn.Linear(8, 8)), torch.randn(3, 8)
    compiled = torch.compile(small, backend="eager", fullgraph=True)

    def use():
        return (
            search(lambda _, x: (x, small(x)), rows, nn.Identity())
            if way == "generate"
            else compiled(rows)
        )

    use(), use(), small.weight.data.zero_()
    with pytest.raises(RuntimeError, match="weight was edited"):
        use()
