"""What a release quantized loads, is as near to float as it was, and can be stored again."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import attnfast
from tests.released import int8


def pickled(stored):
    return stored["model"]


def loaded(stored, **options):
    fresh = int8.model().requires_grad_(False)
    for weight in fresh.parameters():
        weight.mul_(torch.rand(weight.shape[-1]))  # so that no number of its own will do
    small = attnfast.quantize(fresh)
    small.load_state_dict(stored["state"], **options)
    return small


def assigned(stored):
    return loaded(stored, assign=True)


def assigned_on_meta(stored):
    small = attnfast.quantize(int8.model()).to("meta")
    small.load_state_dict(stored["state"], assign=True)
    return small


def loaded_twice(stored):
    return loaded({"state": loaded(stored).state_dict()})


@pytest.mark.parametrize("load", [pickled, loaded, assigned, assigned_on_meta, loaded_twice])
@pytest.mark.parametrize("again", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_it_is_as_near_to_float_as_it_was(cpu, load, again):
    stored = torch.load(int8.PATH, weights_only=False)
    small = again(load(stored))
    for name, result in int8.use(small).items():
        then, exact = stored["results"][name], stored["float"][name]
        if name in ("score", "other_output"):  # they no longer round their input
            assert (result - exact).norm() < 0.01 * exact.norm()
        else:
            assert_close(result, then, msg=name)
    assert small.lstm_cell.weight_hh.shape == (24, 6)


@pytest.mark.parametrize("load", [pickled, loaded, assigned, assigned_on_meta, loaded_twice])
def test_a_copy_with_balanced_weights_gives_its_results(cpu, load):
    stored = torch.load(int8.PATH.with_stem("int8_balanced"), weights_only=False)
    assert_close(int8.use(pickle.loads(pickle.dumps(load(stored)))), stored["results"])


@pytest.mark.parametrize("derive", [prune.identity, parametrizations.weight_norm])
def test_a_network_with_a_derived_weight_keeps_the_names_that_were_stored(derive):
    derive(network := nn.GRU(3, 3), "weight_hh_l0")
    assert_close(attnfast.quantize(network).state_dict(), network.state_dict())
