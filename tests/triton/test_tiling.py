"""Sizes that cross the kernels' own tiles, splits and 32-bit offsets, in the interpreter."""

import mmap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnfast
from attnfast import accuracy, use_backend
from attnfast.backends.base import problem_of
from attnfast.backends.triton import TritonBackend
from attnfast.core.operands import Setting
from tests.conformance.common import attention, random_mask
from tests.targets.triton import interpreter, require_triton
from tests.triton import worker


def check_forward(target, inputs, **options):
    """The backward, which has no splits, would take most of the time."""
    actual = attention(**options)(**inputs)
    with use_backend("reference"):
        plain = attention(**options)(**inputs)
        exact = attention(**options)(**{name: x.double() for name, x in inputs.items()})
    assert list(map(accuracy.violation, actual, exact, plain)) == [None, None]
    assert target.calls


@settings(max_examples=10)
@given(st.sampled_from([1, 3, 8, 12, 20, 33]), st.integers(1, 130), st.sampled_from([1, 2, 5, 256]))
def test_any_split_of_the_keys(queries, keys, programs):
    torch.manual_seed(keys)
    with interpreter(programs).running() as target:
        # Runs of masked keys leave whole tiles and splits empty, for some queries or for all.
        runs = random_mask(target, 1, queries, 9) & random_mask(target, 1, 1, 9)
        mask = runs.repeat_interleave(16, -1)[..., :keys]
        check_forward(target, target.inputs(1, queries, keys, 8, 70, scale=2), mask=mask)


def test_more_splits_than_the_merge_holds_at_once():
    with interpreter(256).running() as target:
        target.check(attention(), target.inputs(1, 1, 1060, 8, 4))


@pytest.mark.parametrize("queries", [1, 17])
def test_the_widest_inputs(queries):
    with interpreter(1).running() as target:
        check_forward(target, target.inputs(1, queries, 3, 4096, 4097))


@pytest.mark.parametrize("programs", [1, 256])
def test_many_queries_without_weights_go_in_bands(programs):
    with interpreter(programs).running() as target:
        inputs = target.inputs(2, 35, 40, 8, 8)
        actual, _ = attnfast.additive_attention(**inputs, key_lengths=[40, 7])
        torch.testing.assert_close(actual, attention(key_lengths=[40, 7])(**inputs)[0])


def test_gradients_across_blocks_of_units():
    with interpreter(1).running() as target:
        target.check(attention(), target.inputs(1, 3, 3, 260, 130))


def _spread(tensor, axis):
    """The same numbers, with a stride that fits 32 bits and offsets that do not."""
    strides = list(tensor.stride())
    strides[axis] = 2**31 // (tensor.shape[axis] - 1) + 8
    elements = 2**31 + 1024 + tensor.numel()
    # Only the pages that are touched take memory.
    pages = mmap.mmap(-1, elements * tensor.element_size(), flags=mmap.MAP_PRIVATE)
    storage = torch.frombuffer(pages, dtype=tensor.dtype)
    return storage.as_strided(tensor.shape, strides).copy_(tensor)


def compare_spread_with_dense(queries, axis, biased):
    """Runs in the worker, so that the tensors need not travel."""
    backend = TritonBackend(interpreted=True)
    torch.manual_seed(0)
    shapes = [(3, queries, 8), (3, 3, 8), (3, 3, 8), (3, queries, 8), (3, queries, 3, 8)]
    dense = [*(torch.randn(shape).half() for shape in shapes), torch.rand(3, queries, 3) < 0.8]
    weight, live = torch.randn(3, 8), torch.ones(3, 3, dtype=torch.bool)

    def run(query, key, value, grad_context, bias, mask):
        operands = {"query": query, "key": key, "value": value, "score_vector": weight}
        operands |= {"key_bias": bias} if biased else {}
        setting, masked = Setting("tanh", 0.0, "triton"), operands | {"live": live, "mask": mask}
        context, weights = backend.forward(
            dict(masked), problem_of(operands, setting), torch.float32
        )
        given = {"weights": weights, "grad_context": grad_context}
        return context, backend.backward(
            operands, problem_of(operands, setting), given, ["query", "key"]
        )

    torch.testing.assert_close(run(*(_spread(x, axis) for x in dense)), run(*dense), rtol=0, atol=0)


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "rows"])
@pytest.mark.parametrize(("queries", "biased"), [(3, True), (17, False)])
def test_offsets_beyond_32_bits(queries, biased, axis):
    require_triton()
    worker.call(__name__, "compare_spread_with_dense", queries, axis, biased)
