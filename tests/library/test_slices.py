"""memory[a:b] in the modes of torch. The conformance suite has it on every backend."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import attnfast
from tests.pytorch.common import on_reference


def inputs(requires_grad=True):
    shapes = (3, 3, 8), (3, 5, 8), (3, 5, 6), (8,), (3, 5, 2), (8, 2)
    return [torch.randn(shape, requires_grad=requires_grad) for shape in shapes]


def shrinking(query, key, value, weight, features, projection):
    memory, loss = attnfast.prepare(key, value, weight, key_lengths=[5, 4, 2]), 0
    for step, rows in enumerate([3, 2, 1]):
        memory = memory[:rows]
        terms = {"key_features": features[:rows], "key_projection": projection} if step else {}
        loss = loss + memory.attend(query[:rows, step], **terms)[0].square().sum()
    return loss


def gradients(function, tensors):
    return torch.autograd.grad(function(*tensors), tensors)


def test_double_backward(cpu):
    def penalty(*tensors):
        first = torch.autograd.grad(shrinking(*tensors), tensors, create_graph=True)
        return sum(gradient.square().sum() for gradient in first)

    tensors = inputs()
    expected = on_reference(gradients, penalty, tensors)
    assert_close(gradients(penalty, tensors), expected, rtol=1e-4, atol=1e-4)


def test_compiled_in_one_graph(cpu):
    tensors = inputs()
    compiled = torch.compile(shrinking, fullgraph=True, backend="aot_eager")
    assert_close(gradients(compiled, tensors), on_reference(gradients, shrinking, tensors))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(cpu, mode):
    with mode():
        tensors = inputs(requires_grad=False)
        assert_close(shrinking(*tensors), on_reference(shrinking, *tensors))


def test_a_slice_notices_an_edit_to_any_row():
    query, key, value, weight, *_ = inputs(requires_grad=False)
    part = attnfast.prepare(key, value, weight)[:2]
    key[0] += 1
    with pytest.raises(RuntimeError, match="key was edited in place"):
        part.attend(query[:2])


def test_a_key_that_comes_to_need_a_gradient_gets_it_through_slices_of_slices(cpu):
    query, key, value, weight, *_ = inputs(requires_grad=False)
    part = attnfast.prepare(key, value, weight)[1:][1:]
    key.requires_grad_()
    expected = attnfast.additive_attention(query[2:], key[2:], value[2:], weight)[0]
    assert_close(
        *(torch.autograd.grad(y.sum(), key) for y in (part.attend(query[2:])[0], expected))
    )


def test_a_pickled_slice(cpu):
    query, key, value, weight, *_ = inputs(requires_grad=False)
    part = attnfast.prepare(key, value, weight, key_lengths=[5, 4, 2])[1:]
    assert_close(pickle.loads(pickle.dumps(part)).attend(query[1:]), part.attend(query[1:]))


def test_a_slice_that_is_asked_for_again_is_kept_only_for_its_own_mode():
    key, query = torch.randn(4, 5, 8, requires_grad=True), torch.randn(2, 8)
    memory = attnfast.prepare(key, key, torch.randn(8))
    assert memory[:2] is memory[:2] is memory[:2][:2] and memory[1:3] is not memory[:2]
    with torch.no_grad():
        parts = memory[:2], memory[:2][:2]
    assert not any(x.attend(query)[0].requires_grad for x in parts)
    assert memory[:2].attend(query)[0].requires_grad
    with torch.no_grad():
        key.neg_()
    with pytest.raises(RuntimeError, match="key was edited in place"):
        memory[:2]
