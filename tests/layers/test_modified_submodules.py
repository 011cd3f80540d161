"""Pruning, norms, adapters and quantisation, on any submodule of any layer."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from attnfast.rnnsearch import ModelConfig, RNNsearch, beam_search
from tests.layers.kinds import call, each_layer_with_parameters, inputs, make, prepare

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|quantiz)")
each_way_in = pytest.mark.parametrize("prepared", [False, True], ids=["keys", "memory"])

# How to rewrite a parameter, and how to fold the result back into a plain one.
REWRITES = {
    "pruning": (lambda x, name: prune.l1_unstructured(x, name, 0.4), prune.remove),
    "weight norm, by a hook": (
        lambda x, name: nn.utils.weight_norm(x, name, None),
        nn.utils.remove_weight_norm,
    ),
    "spectral norm, by a hook": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "weight norm": (
        lambda x, name: parametrizations.weight_norm(x, name, None),
        nn.utils.parametrize.remove_parametrizations,
    ),
    "spectral norm": (parametrizations.spectral_norm, nn.utils.parametrize.remove_parametrizations),
}


def run(layer, query, keys, prepared):
    return call(layer, query, prepare(layer, keys) if prepared else keys)


def weights_of(layer):
    return [name.rpartition(".")[::2] for name, _ in layer.named_parameters() if "weight" in name]


@each_layer_with_parameters
@each_way_in
@pytest.mark.parametrize("how", REWRITES)
def test_a_rewritten_weight_is_computed_afresh(kind, prepared, how):
    rewrite, fold_back = REWRITES[how]
    query, keys = inputs()
    for path, name in weights_of(make(kind)):
        layer, source = make(kind).eval(), make(kind).eval()
        for each in (layer, source):
            rewrite(each.get_submodule(path), name)
        layer.load_state_dict(source.state_dict())
        fold_back(source.get_submodule(path), name)
        for _ in range(2):  # a weight that was computed once has a graph for one backward only
            actual = run(layer, query, keys, prepared)
            assert_close(actual, run(source, query, keys, prepared), msg=f"{path}.{name}")
            actual.square().sum().backward()
        assert all(x.grad is not None for x in layer.parameters())


class Adapter(nn.Module):
    """It has no `weight`, and its own term is not linear."""

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(base.in_features, base.out_features)

    def forward(self, x):
        return self.base(x) + self.extra(x).tanh()


def linears_of(layer):
    return [name for name, submodule in layer.named_modules() if isinstance(submodule, nn.Linear)]


@each_layer_with_parameters
@each_way_in
def test_an_adapter_is_called_and_trained(kind, prepared):
    query, keys = inputs()
    for path in linears_of(make(kind)):
        layer = make(kind)
        hooked, adapter = copy.deepcopy(layer), Adapter(layer.get_submodule(path))
        before = run(layer, query, keys, prepared)
        layer.set_submodule(path, adapter)
        hooked.get_submodule(path).register_forward_hook(
            lambda _, x, y, extra=adapter.extra: y + extra(x[0]).tanh()
        )
        actual = run(layer, query, keys, prepared)
        assert not torch.allclose(actual, before), path
        assert_close(actual, run(hooked, query, keys, not prepared))
        actual.square().sum().backward()
        assert adapter.extra.weight.grad.any(), path


def test_luongs_location_scores_are_its_modules_output():
    layer, (query, keys) = make("luong location"), inputs()
    layer.location = Adapter(layer.location)
    scores = layer.location(query)[..., :5]
    assert_close(layer(query, keys), (scores.softmax(-1) @ keys, scores.softmax(-1)))
    assert_close(layer(query, layer.prepare(keys))[1], scores.softmax(-1))
    with pytest.raises(ValueError, match="max_length, 9, got 10"):
        layer(*inputs(keys=10))


def quantised(model):
    quantization = pytest.importorskip("torch.ao.quantization")
    with warnings.catch_warnings(action="ignore"):
        return quantization.quantize_dynamic(model.eval(), {nn.Linear, nn.GRUCell})


@each_layer_with_parameters
@each_way_in
@torch.no_grad()
def test_quantised_linears(kind, prepared):
    layer, (query, keys) = make(kind), inputs()
    expected = run(layer, query, keys, prepared)
    assert_close(run(quantised(layer), query, keys, prepared), expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("attention", ["additive", "location", "concat", "none"])
@torch.no_grad()
def test_a_quantised_translator(attention):
    model = RNNsearch(ModelConfig(9, 9, 8, 8, 8, attention=attention)).eval()
    small, tokens = quantised(model), torch.tensor([[4, 5, 6, 3]])
    assert_close(small(tokens, tokens), model(tokens, tokens), rtol=0, atol=0.05)
    assert len(beam_search(small, tokens.tolist())) == 1
