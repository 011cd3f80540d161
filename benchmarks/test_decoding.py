"""One query, or a few beams, at a time."""

import functools

import pytest
import torch

import attnfast
from benchmarks.contenders import PEERS, stepper
from benchmarks.workloads import WORKLOADS, Sizes, make_inputs, ragged_mask


@pytest.mark.against(*PEERS, "one-read")
@pytest.mark.parametrize(
    "name", ["step", "step, bfloat16", "step, ragged", "beam", "tiny", "one long sentence"]
)
def test_prepared(measure, contender, device, name):
    workload, _, variant = name.partition(", ")
    sizes = WORKLOADS[workload]
    inputs = make_inputs(sizes, device, torch.bfloat16 if variant == "bfloat16" else torch.float32)
    mask = ragged_mask(sizes, device) if variant == "ragged" else None

    def runner(contender, query, *memory):
        step = stepper(contender)(*memory, mask)
        return lambda: [step(query)]

    with torch.no_grad():
        wanted = runner("eager", *(x.float() for x in inputs))()
        measure(name, runner(contender, *inputs), lambda: wanted)


def recurrent(contender, device):
    """50 steps, each with a query made from the context before it."""
    sizes = WORKLOADS["recurrent"]
    inputs = make_inputs(sizes, device, requires_grad=True)
    prepare = stepper(contender)

    def run():
        first, *memory = inputs
        step, query = prepare(*memory), first
        for _ in range(50):
            left, right = step(query).chunk(2, -1)
            query = first + left - right
        return torch.autograd.grad(query.square().sum(), inputs)

    return run


def location_sensitive(contender, device):
    """Tacotron 2's attention for 200 frames: 32 filters read the last and the summed weights."""
    sizes = Sizes(32, 200, 150, 128, 512)
    inputs = make_inputs(sizes, device, requires_grad=True)
    torch.manual_seed(0)
    filters = torch.nn.Conv1d(2, 32, 31, padding=15, bias=False, device=device)
    project = torch.nn.Linear(32, sizes.width, bias=False, device=device)

    def eager_step(query, key_bias):
        _, key, value, weight = inputs
        weights = (torch.tanh(query[:, None] + key + key_bias) @ weight).softmax(-1)
        return (weights[:, None] @ value)[:, 0], weights

    def run():
        queries, *memory = inputs
        step = eager_step
        if contender != "eager":
            step = functools.partial(attnfast.prepare(*memory).attend, need_weights=True)
        weights = summed = queries.new_zeros(sizes.batch, sizes.keys)
        context, loss = queries.new_zeros(sizes.batch, sizes.value_width), 0
        for query in queries.unbind(1):
            key_bias = project(filters(torch.stack([weights, summed], 1)).mT)
            context, weights = step(query + context[:, : sizes.width], key_bias=key_bias)
            summed = summed + weights
            loss = loss + context.square().sum()
        return torch.autograd.grad(loss, [*inputs, filters.weight, project.weight])

    return run


@functools.lru_cache(maxsize=1)
def expected(loop, device):
    return loop("eager", device)()


@pytest.mark.against(*PEERS)
def test_recurrent(measure, contender, device):
    wanted = functools.partial(expected, recurrent, device)
    measure("recurrent, forward + backward", recurrent(contender, device), wanted)


@pytest.mark.against("eager")
def test_location_sensitive(measure, contender, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # or outputs would not compare
    wanted = functools.partial(expected, location_sensitive, device)
    measure("location-sensitive, forward + backward", location_sensitive(contender, device), wanted)
