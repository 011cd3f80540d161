import pytest
import torch
from torch.testing import assert_close

from attnfast import LocationSensitiveAttention
from tests.layers.common import assert_same


def formula(layer, queries, keys, real):
    previous = summed = torch.zeros(real.shape)
    for query in queries:
        seen = {"both": [previous, summed], "previous": [previous], "cumulative": [summed]}
        kernel = layer.location_conv.weight
        size = kernel.shape[-1]
        padded = torch.nn.functional.pad(torch.stack(seen[layer.history], 1), (size // 2,) * 2)
        features = torch.einsum("bcjs,fcs->bjf", padded.unfold(2, size, 1), kernel)
        hidden = (
            layer.query_proj(query)[:, None] + layer.key_proj(keys) + layer.location_proj(features)
        )
        previous = (hidden.tanh() @ layer.weight).masked_fill(~real, -torch.inf).softmax(-1)
        summed = summed + previous
        yield from (torch.einsum("bj,bjd->bd", previous, keys), previous)


@pytest.mark.parametrize(
    ("history", "filters", "kernel_size"),
    [("both", 4, 5), ("previous", 2, 31), ("cumulative", 1, 1)],
)
@pytest.mark.parametrize("prepared", [False, True])
def test_matches_the_formula(cpu, history, filters, kernel_size, prepared):
    layer = LocationSensitiveAttention(
        3, 4, 8, history=history, filters=filters, kernel_size=kernel_size
    )
    queries, keys = inputs = [torch.randn(s, requires_grad=True) for s in [(4, 2, 3), (2, 7, 4)]]
    real = torch.arange(7) < torch.tensor([[7], [4]])
    source, options = (layer.prepare(keys, mask=real), {}) if prepared else (keys, {"mask": real})
    actual, state = [], None
    for query in queries:
        *outputs, state = layer(query, source, state=state, **options)
        actual += outputs
    assert_same(layer, inputs, actual, list(formula(layer, queries, keys, real)))


def test_each_beam_has_its_own_state(cpu):
    layer = LocationSensitiveAttention(3, 4, 8, kernel_size=3)
    query, keys, state = torch.randn(2, 5, 3), torch.randn(2, 7, 4), torch.rand(2, 5, 2, 7)
    together = layer(query, layer.prepare(keys), state=state)
    assert_close([y[:, 3] for y in together], layer(query[:, 3], keys, state=state[:, 3]))


def test_no_step_makes_anything_as_large_as_the_keys(cpu):
    layer, keys = LocationSensitiveAttention(3, 4, 64, filters=2), torch.randn(2, 50, 4)

    def large_allocations(steps):
        with torch.profiler.profile(profile_memory=True) as profile:
            memory, state, loss = layer.prepare(keys), None, 0
            for query in torch.randn(steps, 2, 3):
                context, _, state = layer(query, memory, state=state)
                loss = loss + context.sum()
            loss.backward()
        return sum(event.self_cpu_memory_usage >= 2 * 50 * 64 * 4 for event in profile.events())

    assert 0 < large_allocations(2) == large_allocations(6)
    assert {kernel for kernel, _, _ in cpu.calls} == {"attend", "attend_backward"}


def test_under_autocast(cpu):
    layer, query, keys = (
        LocationSensitiveAttention(3, 4, 8),
        torch.randn(2, 3),
        torch.randn(2, 7, 4),
    )

    def second_step():
        return layer(query, keys, state=layer(query, keys)[2])[0].float()

    assert_close(torch.autocast("cpu")(second_step)(), second_step(), rtol=0, atol=0.02)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"kernel_size must be odd.* got 4"):
        LocationSensitiveAttention(3, 4, 8, kernel_size=4)
    with pytest.raises(ValueError, match=r"history must be one of .* got 'all'"):
        LocationSensitiveAttention(3, 4, 8, history="all")
    with pytest.raises(ValueError, match=r"state must be shaped \(2, 2, 7\), got \(2, 7\)"):
        LocationSensitiveAttention(3, 4, 8)(
            torch.ones(2, 3), torch.ones(2, 7, 4), state=torch.ones(2, 7)
        )
