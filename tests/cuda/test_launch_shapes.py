"""What is particular to these kernels: chunks of keys, split launches and 16-byte packs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnfast
from attnfast.accuracy import results
from attnfast.core.operands import ACTIVATIONS, DTYPES
from tests.conformance.common import attention, each_dtype, random_mask
from tests.targets import cuda
from tests.targets.base import fixture_over
from tests.targets.cuda import H100, NARROW, WIDE, Chip, host_target

# The conformance suite has TSan on small inputs only, which an H100 would not split.
TARGETS = [
    *(target for target in cuda.TARGETS if not target.slow),
    host_target("cuda-tsan-narrow", "tsan", NARROW),
    host_target("cuda-tsan-wide", "tsan", WIDE),
]

# For each number of queries, more keys than shared memory holds scores for.
each_chunked = pytest.mark.parametrize(("queries", "keys"), [(1, 2051), (5, 515), (17, 259)])

target = fixture_over(TARGETS)
pytestmark = pytest.mark.slow


@each_chunked
def test_chunks_with_masks_and_dropout(target, queries, keys):
    mask = random_mask(target, 1, queries, keys)
    mask[:, 0, :-2] = False  # its first key comes in the last chunk
    mask[:, 1:2] = False
    mask[:, 2:3, 9:] = False  # and its last in the first
    mask[:, 0, -1] = True

    def run(**inputs):
        torch.manual_seed(1)
        return attention(mask=mask, dropout_p=0.2)(**inputs)

    target.check(run, target.inputs(1, queries, keys, 8, 70))


@each_chunked
def test_chunks_without_weights_and_with_a_rising_peak(target, queries, keys):
    inputs = target.inputs(1, queries, keys, 1, 9)
    inputs["key"] += target.tensor(torch.linspace(0, 40, keys))[:, None]
    inputs["weight"].fill_(1)
    target.check(lambda **x: attnfast.additive_attention(**x, activation="relu"), inputs)


@each_dtype
@pytest.mark.parametrize(
    "sizes",
    [(3, 1, 8, 8), (2, 21, 136, 0), (1, 9, 2056, 2064), (1, 300, 8, 16), (1, 1100, 8, 40)],
    ids=str,
)
def test_single_queries_in_whole_pieces(target, dtype, sizes):
    batch, keys, width, value_width = sizes
    mask = random_mask(target, batch, 1, keys)
    mask[..., 8:16], mask[1:2] = False, False  # an empty run, and an empty row
    inputs = target.inputs(batch, 1, keys, width, value_width, scale=2, dtype=dtype)

    def run(query, key, value, weight):
        torch.manual_seed(1)
        key, value = (x.masked_fill(~mask.mT, torch.nan) for x in (key, value))
        return attention(mask=mask, dropout_p=0.2)(query, key, value, weight)

    target.check(run, inputs)


@pytest.mark.parametrize("keys", [5, 600])
def test_nan_in_a_single_querys_run_shows(target, keys):
    inputs = target.inputs(2, 1, keys, 4, 4)
    inputs["key"][0, :256] = torch.nan
    context, weights = attention(key_lengths=[keys - 1] * 2)(**inputs)
    assert context[0].isnan().all() and weights[0, :, :-1].isnan().all()
    assert context[1].isfinite().all() and not weights[..., -1].any()


def test_nan_in_an_early_chunk_shows(target):
    inputs = target.inputs(1, 9, 260, 4, 4)
    inputs["key"][0, :256] = torch.nan
    context, weights = attention(key_lengths=[259])(**inputs)
    assert context.isnan().all() and weights[..., :259].isnan().all()
    assert not weights[..., 259].any()


@each_dtype
@pytest.mark.parametrize("queries", [2, 17])
def test_whole_packs_over_several_slabs(target, dtype, queries):
    inputs = target.inputs(1, queries, 5, 264, 72, dtype=dtype)
    inputs["query"][0, 1, 260] = 50  # the guard turns one query away, in one slab
    target.check(attention(), inputs)


def test_weights_in_half_precision_over_chunks(target):
    target.check(attention(), target.inputs(1, 9, 260, 8, 8, dtype=torch.float16))


@pytest.mark.parametrize("queries", [1, 2])
def test_split_sums_give_the_same_bits_in_any_block_order(target, queries):
    inputs = target.inputs(1, queries, 200, 40, 132)
    first, second = (results(attention(), inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@settings(max_examples=15)
@given(
    st.builds(Chip, st.integers(1, 200), st.sampled_from([1, 1 << 16]), st.integers(1, 50)),
    st.tuples(*(st.integers(1, most) for most in (2, 20, 300, 40, 140))),
    st.sampled_from(DTYPES),
    st.sampled_from(ACTIVATIONS),
    st.booleans(),
)
def test_any_chip_gives_the_right_answer(chip, sizes, dtype, activation, biased):
    torch.manual_seed(sum(sizes))

    def run(query, key, value, weight, bias=None):
        memory = attnfast.prepare(key, value, weight, key_lengths=lengths, activation=activation)
        return memory.attend(query, key_bias=bias, need_weights=True)

    lengths = torch.randint(1, sizes[2] + 1, sizes[:1])
    with host_target("cuda-asan", "asan", chip).running() as target:
        inputs = target.inputs(*sizes, dtype=dtype)
        if biased:
            inputs["bias"] = target.randn(*sizes[:4], dtype=dtype)
        target.check(run, inputs)


@pytest.mark.parametrize("queries", [1, 2, 17])
def test_offsets_beyond_32_bits(queries):
    with host_target("cuda-asan", "asan", H100, "spread").running() as target:
        target.check(attention(), target.inputs(2, queries, 5, 12, 12))


def _forward_on_an_h100(*sizes):
    """The launches of one call without weights, and the floats of its workspace."""
    with host_target("cuda-asan", "asan", H100).running() as target:
        attnfast.additive_attention(**target.inputs(*sizes))
        module = attnfast.backends.loaded["cuda"].module
    return module.launches, module.workspace_floats


@pytest.mark.parametrize(
    ("sizes", "launches"),
    [
        pytest.param((1, 1, 30, 256, 512), 1, id="too short to split"),
        pytest.param((132, 2, 64, 8, 1024), 1, id="rows fill the chip"),
        pytest.param((2, 2, 64, 8, 1024), 2, id="split"),
        pytest.param((2, 12, 50, 128, 128), 2, id="split beams"),
    ],
)
def test_a_step_takes_one_launch_unless_it_is_split(sizes, launches):
    batch, queries, keys, _, _ = sizes
    floats = 0 if launches == 1 else batch * queries * keys
    assert _forward_on_an_h100(*sizes) == (launches, floats)


def test_a_single_query_is_split_into_runs_of_keys():
    assert _forward_on_an_h100(2, 1, 64, 8, 1024) == (2, 2 * 8 * (1024 + 2))


def test_many_queries_take_one_launch_and_store_no_scores():
    assert _forward_on_an_h100(1, 2200, 260, 1, 8) == (1, 2200 * 8)
