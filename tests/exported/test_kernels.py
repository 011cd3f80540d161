"""Every operation of the decoders that people run has a CPU kernel."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from attnfast.program.ir import Operation, View
from attnfast.program.kernel_calls import calls_for, torch_is_faster
from attnfast.program.sizes import symbol
from tests.engine.common import check_search, program_of
from tests.exported.decoders import DECODERS


@pytest.mark.parametrize("name", DECODERS)
def test_every_operation_has_a_kernel(captures_at_once, name):
    decoder = DECODERS[name]()
    check_search(decoder.step, decoder.first_state(3, 7), decoder.output, **decoder.options)
    operations = program_of(decoder.step).operations
    assert [x for x in operations if not calls_for(x) or torch_is_faster(x)] == []


def convolution(positions, *weight):
    def view(*shape):
        return View(0, (), (), 0, "float32", "cpu").laid_out(shape)

    arguments = {"input": view(1, weight[1], positions), "weight": view(*weight), "groups": 1}
    return Operation("aten.conv1d.default", arguments, (view(1, weight[0], positions),))


def test_only_a_large_and_deep_convolution_is_left_to_torch():
    assert torch_is_faster(convolution(1000, 512, 512, 3))
    assert not torch_is_faster(convolution(1000, 512, 512, 1))
    assert not torch_is_faster(convolution(100_000, 10, 1, 201))
    of_any_length = convolution(symbol("keys"), 64, 64, 3)
    assert torch_is_faster(of_any_length, {"keys": 10_000}) and not torch_is_faster(of_any_length)


def test_the_rarer_operators_have_kernels_as_they_are_captured(captures_at_once):
    embed, norm, output = nn.Embedding(9, 6), nn.BatchNorm1d(6).eval(), nn.Linear(6, 9)
    convolve = nn.Conv1d(6, 6, 3, padding="same", groups=2)

    def step(tokens, state):
        hidden, encoded, mask = (x.flatten(0, 1) for x in state)
        rows, keys, width = encoded.shape
        lengths = mask.sum(1).clamp(min=1)
        last = encoded.gather(1, (lengths - 1)[:, None, None].expand(-1, 1, width))[:, 0]
        near = functional.gelu(norm(convolve(encoded.mT + hidden[..., None]))).mT
        bias = torch.arange(keys - 1, -1, -1) / keys
        scores = torch.baddbmm(bias[:, None], near, hidden[..., None], beta=0.5, alpha=2)[..., 0]
        best, place = functional.softplus(scores).cumsum(1).sqrt().max(1, keepdim=True)
        seen = torch.full_like(scores, 0.5)
        seen[:, 1:].scatter_add_(1, place * 0, best.pow(1.5))
        seen[:, :2].clamp_(max=2.0).sub_(hidden.new_ones(rows, 2), alpha=0.5)
        shifted = functional.pad(hidden, (1, -1)) + embed.weight.index_select(0, tokens.flatten())
        hidden = functional.silu(shifted + last) - seen.logsumexp(1, keepdim=True).abs().rsqrt()
        hidden = torch.where(hidden.isfinite(), hidden, 0.0) + near.mean((1, 2))[:, None]
        hidden = functional.layer_norm(hidden, (6,)).unflatten(0, tokens.shape)
        return hidden, (hidden, *state[1:])

    check_search(step, (torch.randn(3, 6), torch.randn(3, 7, 6), torch.rand(3, 7) > 0.3), output)
    assert [x for x in program_of(step).operations if not calls_for(x)] == []


def test_integers_divide_as_in_python(captures_at_once):
    def step(tokens, counts):
        counts = counts - 7 * tokens[..., None]
        parts = [counts // 3, counts % 3, counts.div(4, rounding_mode="floor"), counts % 1]
        return torch.cat(parts, -1).float().tanh(), sum(parts)

    check_search(step, torch.arange(-6, 6).view(3, 4), nn.Linear(16, 9))
    assert [x for x in program_of(step).operations if not calls_for(x)] == []
