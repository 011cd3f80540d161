"""Derivatives that no kernel computes come from the reference, and are never silently zero."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import attnfast
from tests.pytorch.common import on_reference

MASK = torch.tensor([[[True, False, True, True, True]], [[False] * 5]])


def attention(query, key, weight):
    context, weights = attnfast.additive_attention(
        query, key, key, weight, mask=MASK, key_lengths=torch.tensor([4, 5]), need_weights=True
    )
    return context * weights[..., :1]


def steps(query, key, weight):
    memory = attnfast.prepare(key, key, weight, key_lengths=[5, 3])
    first, _ = memory.attend(query, key_bias=key[:, None].cos())
    return memory.attend(first)[0] * memory.scores(query)[..., :1]


def squared(function):
    return lambda *inputs: function(*inputs).square().sum()


def double_backward(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    first = torch.autograd.grad(squared(function)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), leaves)


def dual_numbers(function, inputs):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.cos()) for x in inputs]
        return [forward_ad.unpack_dual(function(*duals)).tangent]


def stacked(inputs):
    return [torch.stack([x, x.sin()]) for x in inputs]


ALL = (0, 1, 2)
TRANSFORMS = {
    "double backward": double_backward,
    "dual numbers": dual_numbers,
    "grad": lambda f, x: func.grad(squared(f), ALL)(*x),
    "vmap": lambda f, x: [func.vmap(f)(*stacked(x))],
    "vmap of grad": lambda f, x: func.vmap(func.grad(squared(f), ALL))(*stacked(x)),
    "jvp": lambda f, x: func.jvp(f, x, x),
    "jacrev": lambda f, x: func.jacrev(f, ALL)(*x),
    "hessian": lambda f, x: [func.hessian(squared(f))(*x)],
    "batched backward": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("function", [attention, attnfast.additive_scores, steps])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(function, transform):
    inputs = torch.randn(2, 3, 4), torch.randn(2, 5, 4), torch.randn(4)
    actual = TRANSFORMS[transform](function, inputs)
    expected = on_reference(TRANSFORMS[transform], function, tuple(x.double() for x in inputs))
    for result, exact in zip(actual, expected, strict=True):
        assert exact.norm() > 1e-3 and (result - exact).norm() <= 1e-5 * exact.norm()


def test_a_memory_made_outside_a_transform():
    query, key, weight = torch.randn(2, 4), torch.randn(2, 5, 4), torch.randn(4)

    def tangent():
        memory = attnfast.prepare(key, key, weight)
        return func.jvp(lambda q: memory.attend(q)[0], (query,), (query,))[1]

    assert tangent().any()
    assert_close(tangent(), on_reference(tangent))


def test_a_bias_on_the_scores_gets_a_zero_gradient_not_none(cpu):
    bias = torch.ones((), requires_grad=True)
    scores = attnfast.additive_scores(torch.randn(2, 3, 4), torch.randn(2, 5, 4), torch.randn(4))
    scores.add_(bias).softmax(-1).square().sum().backward()
    assert_close(bias.grad, torch.zeros(()))
