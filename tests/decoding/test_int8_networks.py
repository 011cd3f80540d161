"""A quantized `nn.GRU` or `nn.LSTM` is called like its original."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves

import attnfast

each_kind = pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
flags = st.booleans()


def assert_near(actual, expected):
    for own, exact in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if exact is None or not exact.is_floating_point():
            torch.testing.assert_close(own, exact)
        else:
            assert own.shape == exact.shape and own.dtype == exact.dtype
            assert (own - exact).norm() <= 0.03 * exact.norm()


@each_kind
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.sampled_from(["dense", "unbatched", "packed", "sorted"]),
    st.fixed_dictionaries({"bias": flags, "batch_first": flags, "bidirectional": flags}),
    st.integers(1, 2),
    flags,
)
def test_every_way_to_call_it(kind, backend, lengths, layout, options, layers, has_state):
    network = kind(24, 32, layers, **options)
    x = torch.randn(max(lengths), len(lengths), 24)
    state = torch.randn(2, layers * (1 + network.bidirectional), len(lengths), 32)
    if layout == "unbatched":
        x, state = x[:, 0], state[:, :, 0]
    elif layout == "dense":
        x = x.transpose(0, 1) if network.batch_first else x
    else:
        lengths = sorted(lengths, reverse=True) if layout == "sorted" else lengths
        x = pack_padded_sequence(x, lengths, enforce_sorted=layout == "sorted")
    hx = None if not has_state else tuple(state) if kind is nn.LSTM else state[0]
    with attnfast.use_backend(backend):
        result = attnfast.quantize(network)(x, hx)
    assert isinstance(result[0], PackedSequence) == isinstance(x, PackedSequence)
    assert_near(result, network(x, hx))


@each_kind
def test_it_is_small_and_still_of_its_kind(cpu, kind):
    network, x = kind(64, 64, 2, dropout=0.5).eval(), torch.randn(3, 2, 64)
    small = attnfast.quantize(network)
    small.flatten_parameters()
    assert isinstance(small, kind) and repr(small).endswith(repr(network)[len(kind.__name__) :])
    assert len(pickle.dumps(small)) < len(pickle.dumps(network)) / 2.5
    other = attnfast.quantize(kind(64, 64, 2))
    other.load_state_dict(small.state_dict())
    for same in (other, pickle.loads(pickle.dumps(small))):
        torch.testing.assert_close(same(x), small(x), rtol=0, atol=0)
    assert_near(small(x[:, :0]), network(x[:, :0]))
    assert not torch.equal(small(x)[0], small.train()(x)[0])


def test_an_lstm_with_projections_stays_float():
    assert type(attnfast.quantize(nn.LSTM(4, 4, proj_size=2))) is nn.LSTM
