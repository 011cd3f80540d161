"""One query, or a few beams, at a time."""

import functools

import pytest
import torch

import attnfast
from attnfast.layers.location import location_terms
from benchmarks.contenders import PEERS, setting_of, stepper
from benchmarks.resident import extra_megabytes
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


@pytest.mark.against("eager")
@pytest.mark.parametrize("name", ["tiny layer step", "tiny layer step, masked"])
@torch.no_grad()
def test_through_the_layer(measure, contender, device, name):
    """B 1, m 12, H 32: all that is timed is the Python between a layer and its kernel."""
    torch.manual_seed(0)
    layer = attnfast.AdditiveAttention(32, 32, 32, device=device)
    query, keys = torch.randn(1, 32, device=device), torch.randn(1, 12, 32, device=device)
    mask = torch.arange(12, device=device)[None] < 9 if "masked" in name else None
    memory, projected = layer.prepare(keys), layer.key_proj(keys)

    def plain():
        scores = torch.tanh(layer.query_proj(query)[:, None] + projected) @ layer.weight
        weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
        return (weights[:, None] @ keys)[:, 0], weights

    measure(name, plain if contender == "eager" else lambda: layer(query, memory, mask=mask), plain)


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


def located(sizes, filters, contender, device):
    """A loop whose keys gain a projected convolution of the earlier weights. filters is (F, C, K).

    The fused contenders take the step of `LocationSensitiveAttention`, without its projections of
    query and keys.
    """
    inputs = make_inputs(sizes, device, requires_grad=True)
    torch.manual_seed(0)
    features, channels, taps = filters
    conv = torch.nn.Conv1d(channels, features, taps, padding=taps // 2, bias=False, device=device)
    project = torch.nn.Linear(features, sizes.width, bias=False, device=device)

    def eager(memory, query, history):
        key, value, weight = memory
        hidden = torch.tanh(query[:, None] + key + project(conv(history).mT))
        weights = (hidden @ weight).softmax(-1)
        return (weights[:, None] @ value)[:, 0], weights

    def as_the_layer(memory, query, history):
        given = location_terms(history, conv, project) | {"query": query}
        return memory._current_plan().run(given, True, 0.0, True)

    def run():
        queries, *memory = inputs
        step = eager if contender == "eager" else as_the_layer
        if contender != "eager":
            memory = attnfast.prepare(*memory)
        weights = summed = queries.new_zeros(sizes.batch, sizes.keys)
        context, loss = queries.new_zeros(sizes.batch, sizes.value_width), 0
        for query in queries.unbind(1):
            history = torch.stack([weights, summed][-channels:], 1)
            context, weights = step(memory, query + context[:, : sizes.width], history)
            summed = summed + weights
            loss = loss + context.square().sum()
        return torch.autograd.grad(loss, [*inputs, conv.weight, project.weight])

    return run


# Tacotron 2's attention for 200 frames: 32 filters read the last and the summed weights.
location_sensitive = functools.partial(located, Sizes(32, 200, 150, 128, 512), (32, 2, 31))
coverage = functools.partial(located, Sizes(8, 40, 400, 512, 512), (1, 1, 1))


@functools.lru_cache(maxsize=1)
def expected(loop, device):
    return loop("eager", device)()


@pytest.mark.against(*PEERS)
def test_recurrent(measure, contender, device):
    wanted = functools.partial(expected, recurrent, device)
    measure("recurrent, forward + backward", recurrent(contender, device), wanted)


@pytest.mark.against("eager")
@pytest.mark.parametrize("name", ["location-sensitive", "coverage"])
def test_location_terms(measure, benchmark, contender, device, name):
    loop = coverage if name == "coverage" else location_sensitive
    wanted = functools.partial(expected, loop, device)
    run = loop(contender, device)
    with setting_of(contender):
        benchmark.extra_info["megabytes"] = extra_megabytes(run, device)
    measure(f"{name}, forward + backward", run, wanted)
