"""Whole sentences at once."""

import functools

import pytest
import torch

from benchmarks.contenders import PEERS, attention, eager
from benchmarks.workloads import WORKLOADS, Sizes, like_a_trained_model, make_inputs, ragged_mask

each_pass = pytest.mark.parametrize("passes", ["forward", "forward + backward"])


def runner(function, inputs, mask=None):
    query, _, value, _ = inputs
    if not query.requires_grad:
        return lambda: [function(*inputs, mask)]
    generator = torch.Generator().manual_seed(1)
    seed = torch.randn(*query.shape[:2], value.shape[2], generator=generator).to(query)
    return lambda: torch.autograd.grad(function(*inputs, mask), inputs, seed, allow_unused=True)


@functools.lru_cache(maxsize=1)
def expected(sizes, device, dtype, scale, backward, ragged):
    inputs = make_inputs(sizes, device, dtype, scale)
    inputs = [x.float().requires_grad_(backward) for x in inputs]
    return runner(eager, inputs, ragged_mask(sizes, device) if ragged else None)()


@pytest.fixture
def compare(measure, contender, device):
    def compare(name, sizes, passes="forward", dtype=torch.float32, scale=1.0, ragged=False):
        backward = passes != "forward"
        inputs = make_inputs(sizes, device, dtype, scale, backward)
        run = runner(attention(contender), inputs, ragged_mask(sizes, device) if ragged else None)
        wanted = functools.partial(expected, sizes, device, dtype, scale, backward, ragged)
        measure(f"{name}, {passes}", run, wanted)

    return compare


@pytest.mark.against(*PEERS, "sdpa", "one-thread")
@pytest.mark.parametrize("name", ["train", "long"])
@each_pass
def test_workloads(compare, contender, device, name, passes):
    if contender == "one-thread" and device.type != "cpu":
        pytest.skip("threads matter on the CPU only")
    compare(name, WORKLOADS[name], passes)


@pytest.mark.against("eager", "sdpa")
@pytest.mark.parametrize("length", [10, 30, 100, 300, 1000])
@each_pass
def test_sentence_lengths(compare, length, passes):
    compare(f"length {length}", Sizes(1, length, length, 256, 256), passes)


@pytest.mark.against(*PEERS, "sdpa")
@pytest.mark.parametrize("variant", ["bfloat16", "ragged", "saturated"])
def test_variants(compare, variant):
    options = {
        "bfloat16": {"dtype": torch.bfloat16},
        "ragged": {"ragged": True},
        "saturated": {"scale": 30.0},  # far beyond the range of the fastest form
    }
    compare(f"train, {variant}", WORKLOADS["train"], **options[variant])


@pytest.mark.against("eager", "sdpa")
def test_trained_activations(measure, contender, device):
    inputs = like_a_trained_model(make_inputs(WORKLOADS["train"], device))
    run = runner(attention(contender), inputs)
    measure("train, trained activations, forward", run, runner(eager, inputs))


@pytest.mark.against("unmasked")
@pytest.mark.parametrize("kind", ["causal", "band of 64", "random 1 in 32"])
@each_pass
def test_masks(measure, contender, device, kind, passes):
    length = 1024
    sizes = Sizes(2, length, length, 128, 128)
    inputs = make_inputs(sizes, device, requires_grad=passes != "forward")
    behind = torch.arange(length)[:, None] - torch.arange(length)
    chance = torch.rand(length, length, generator=torch.Generator().manual_seed(0))
    masks = {
        "causal": behind >= 0,
        "band of 64": (behind >= -32) & (behind < 32),
        "random 1 in 32": (chance < 1 / 32) | (behind == 0),
    }
    mask = masks[kind][None].to(device)
    run = runner(attention("fused"), inputs, None if contender == "unmasked" else mask)
    measure(f"mask: {kind}, {passes}", run, runner(eager, inputs, mask))


@pytest.mark.against()
@pytest.mark.parametrize("grown", ["nothing", "batch", "queries", "keys"])
@each_pass
def test_ten_times_the_size(compare, grown, passes):
    sizes = Sizes(4, 100, 100, 256, 256)
    if grown != "nothing":
        sizes = sizes._replace(**{grown: 10 * getattr(sizes, grown)})
    compare(f"B {sizes.batch}, n {sizes.queries}, m {sizes.keys}", sizes, passes)
