"""Bad input gets a clear error, and no kernel runs."""

import re
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnfast
from attnfast import backends

ones = torch.ones
GOOD = {"query": ones(3, 3, 4), "key": ones(3, 3, 4), "value": ones(3, 3, 6), "weight": ones(4)}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"query": [1.0]}, TypeError, "query must be a tensor .* got list"),
        ({"value": None}, TypeError, "value must be a tensor .* got NoneType"),
        ({"query": ones(())}, ValueError, r"query must be shaped .* got \(\)"),
        ({"query": ones(4)}, ValueError, r"query must be shaped .* got \(4,\)"),
        ({"key": ones(4)}, ValueError, r"key must be shaped .* got \(4,\)"),
        ({"query": ones(3, 3, 5)}, ValueError, r"query .* width, 4, got shape \(3, 3, 5\)"),
        ({"weight": ones(4, 1)}, ValueError, r"weight .* width, 4, got shape \(4, 1\)"),
        ({"weight": ones(2, 4)}, ValueError, r"weight, shaped \(2, 4\), must broadcast"),
        ({"query": ones(10, 4)}, ValueError, r"query, shaped \(10, 4\).*\(3, 3, 4\)"),
        ({"value": ones(3, 2, 6)}, ValueError, r"value .* 3 keys, got shape \(3, 2, 6\)"),
        ({"key": ones(3, 3, 4).long()}, TypeError, "key must be float32.* got torch.int64"),
        ({"query": ones(3, 3, 4).half()}, TypeError, "query .*float32, got torch.float16"),
        ({"weight": ones(4).double()}, TypeError, "weight .*float32, got torch.float64"),
        ({"value": ones(3, 3, 6, device="meta")}, ValueError, "value .* cpu, got meta"),
        ({"key": ones(3, 3, 4).to_sparse()}, TypeError, "key must be a dense"),
        ({"mask": ones(3, 3).bool()}, ValueError, re.escape("mask[:, None, :]")),
        ({"mask": ones(3, 3, 3)}, TypeError, "mask must be boolean.* got torch.float32"),
        ({"mask": ones(3, 2, 3).bool()}, ValueError, r"mask .*\(3, 3, 3\).* got \(3, 2, 3\)"),
        ({"mask": ones(1, 3, 3, 3).bool()}, ValueError, r"mask .* got \(1, 3, 3, 3\)"),
        ({"key_lengths": [1, 2]}, ValueError, r"key_lengths .* 3 rows .* got shape \(2,\)"),
        ({"key_lengths": [1, 4, 2]}, ValueError, "key_lengths .* 3, got 4 in row 1"),
        ({"key_lengths": torch.tensor([1, 2, -1])}, ValueError, "got -1 in row 2"),
        ({"key_lengths": [1, 2.5, 1]}, TypeError, "key_lengths .* integers, got 2.5"),
        ({"key_lengths": ones(3)}, TypeError, "key_lengths .* integers, got torch.float32"),
        ({"key_lengths": ones(3, 1).long()}, ValueError, r"key_lengths .* got shape \(3, 1\)"),
        ({"key_lengths": 3}, TypeError, "key_lengths .* list or a tensor, got int"),
        ({"activation": "gelu"}, ValueError, "activation .*'tanh'.* got 'gelu'"),
        ({"negative_slope": float("nan")}, ValueError, "negative_slope .* got nan"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p .* 0 to 1, got 1.5"),
        ({"dropout_p": None}, ValueError, "dropout_p .* got None"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_function_arguments(change, error, words):
    with mock.patch.object(backends.load("cpu"), "run") as run, pytest.raises(error, match=words):
        attnfast.additive_attention(**GOOD | change)
    run.assert_not_called()


def low_rank(features, projection):
    return lambda m: m.attend(ones(3, 4), key_features=features, key_projection=projection)


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda m: m.attend(None), TypeError, "query must be a tensor"),
        (lambda m: m.attend(ones(3, 5)), ValueError, "query .* width"),
        (lambda m: m.attend(ones(2, 1, 4)), ValueError, "query.* must broadcast"),
        (lambda m: m.attend(ones(3, 4).double()), TypeError, "query .* dtype"),
        (lambda m: m.attend(ones(3, 4).to_sparse()), TypeError, "query must be a dense"),
        (lambda m: m.attend(ones(3, 4, device="meta")), ValueError, "query .* device"),
        (lambda m: m.attend(ones(3, 3, 4), key_bias=ones(3, 3, 4)), ValueError, "unsqueeze"),
        (lambda m: m.attend(ones(3, 4), key_bias=ones(3, 3, 5)), ValueError, "key_bias"),
        (lambda m: m.scores(ones(3, 4), key_bias=ones(3, 2, 4)), ValueError, "key_bias"),
        (low_rank(ones(3, 3, 2), None), TypeError, "key_projection.* got None"),
        (low_rank(None, ones(4, 2)), TypeError, "key_features.* got None"),
        (low_rank([1.0], ones(4, 2)), TypeError, "key_features must be a tensor"),
        (low_rank(ones(3, 2, 2), ones(4, 2)), ValueError, r"key_features .* got \(3, 2, 2\)"),
        (low_rank(ones(3, 3, 2), ones(2, 4)), ValueError, r"key_projection .* got \(2, 4\)"),
        (low_rank(ones(3, 3, 2), ones(4, 5)), ValueError, r"key_features .* 5, got shape"),
        (low_rank(ones(3, 3, 2).half(), ones(4, 2)), TypeError, "key_features .* dtype"),
        (low_rank(ones(3, 3, 2), ones(4, 2, device="meta")), ValueError, "key_projection .* dev"),
        (lambda m: m[0], TypeError, "takes a slice.* got int"),
        (lambda m: m[::2], ValueError, "step of 1, got 2"),
        (list, TypeError, "not iterable"),
        (lambda m: m.select([0, 3]), IndexError, "index .* 0 to 2, got 3"),
        (lambda m: m.select(torch.tensor([-1])), IndexError, "got -1"),
        (lambda m: m.select([True]), ValueError, "index .* 3 rows, got 1"),
        (lambda m: m.select([0.5]), TypeError, "index .* got torch.float32"),
        (lambda m: m.select([[0]]), ValueError, "index .* one dimension"),
        (lambda m: m.select(0), TypeError, "index .* got int"),
    ],
)
def test_memory_arguments(use, error, words):
    with pytest.raises(error, match=words):
        use(attnfast.prepare(GOOD["key"], GOOD["value"], GOOD["weight"]))


def test_a_memory_without_values_does_not_attend():
    with pytest.raises(ValueError, match="attend needs values, but prepare got None"):
        attnfast.prepare(GOOD["key"], None, GOOD["weight"]).attend(GOOD["query"])


def test_prepare_takes_a_padding_mask_only():
    with pytest.raises(ValueError, match=r"mask .*\(3, 3\).* got \(3, 1, 3\)"):
        attnfast.prepare(GOOD["key"], GOOD["value"], GOOD["weight"], mask=ones(3, 1, 3).bool())


@pytest.mark.parametrize("name", GOOD)
def test_freed_storage(name):
    freed = GOOD[name].clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        attnfast.additive_attention(**GOOD | {name: freed})


shapes = st.lists(st.sampled_from([1, 2, 2, 2, 2, 3]), min_size=1, max_size=4)


@settings(max_examples=400)
@given(shapes, shapes, shapes, shapes, st.none() | shapes, st.booleans())
def test_any_shapes_give_the_reference_or_a_value_error(query, key, value, weight, mask, prepared):
    width = key[-1:]
    value = value[:-2] + key[-2:-1] + value[-1:]
    query, *memory = (torch.randn(s) for s in (query[1:] + width, key, value, weight[1:] + width))
    options = {"mask": None if mask is None else torch.rand(mask) < 0.7, "need_weights": True}

    def outcome(backend):
        try:
            with attnfast.use_backend(backend):
                if prepared:
                    return attnfast.prepare(*memory).attend(query, **options)
                return attnfast.additive_attention(query, *memory, **options)
        except ValueError:
            return None

    torch.testing.assert_close(outcome("cpu"), outcome("reference"))
