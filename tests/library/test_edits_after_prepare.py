"""A memory gives the right result or an error, never a stale one."""

import copy
import pickle

import pytest
import torch

import attnfast

EDITS = {
    "key": torch.Tensor.neg_,
    "value": torch.Tensor.neg_,
    "weight": torch.Tensor.neg_,
    "mask": torch.Tensor.logical_not_,
    "key_lengths": lambda lengths: lengths.sub_(2),
}


def inputs(dtype=torch.float32):
    return {
        "key": torch.randn(2, 5, 8, dtype=dtype),
        "value": torch.randn(2, 5, 6, dtype=dtype),
        "weight": torch.randn(8, dtype=dtype),
        "mask": torch.tensor([[True, False, True, False, True]] * 2),
        "key_lengths": torch.tensor([5, 4]),
    }


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_an_error(backend, name):
    given, query = inputs(), torch.randn(2, 8)
    with attnfast.use_backend(backend):
        memory = attnfast.prepare(**given)
        EDITS[name](given[name][:1])
        for use in (memory.attend, memory.scores, lambda _: memory.select([0])):
            with pytest.raises(RuntimeError, match=f"^{name} was edited in place after prepare"):
                use(query)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_in_inference_mode_takes_effect(backend, dtype, name):
    with torch.inference_mode(), attnfast.use_backend(backend):
        given, query = inputs(dtype), torch.randn(2, 8, dtype=dtype)
        if name != "key_lengths":
            del given["key_lengths"]
        memory = attnfast.prepare(**given)
        before, _ = memory.attend(query)
        EDITS[name](given[name])
        after, _ = memory.attend(query)
        assert not torch.equal(after, before)
        torch.testing.assert_close(after, attnfast.additive_attention(query, **given)[0])


@pytest.mark.parametrize("name", ["key", "value", "weight"])
def test_an_edit_before_the_backward_is_an_error(name):
    given = inputs()
    context, _ = attnfast.prepare(**given).attend(torch.randn(2, 8, requires_grad=True))
    given[name].neg_()
    with pytest.raises(RuntimeError, match="modified"):
        context.sum().backward()


def test_an_optimiser_step_outdates_a_layers_memory():
    layer, query = attnfast.AdditiveAttention(3, 4, 5), torch.randn(2, 3)
    memory = layer.prepare(torch.randn(2, 6, 4))
    layer(query, memory)[0].sum().backward()
    torch.optim.SGD(layer.key_proj.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match=r"key_proj\.weight was edited in place"):
        layer(query, memory)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stands_alone(duplicate):
    given, query = inputs(), torch.randn(2, 8)
    memory = attnfast.prepare(**given)
    expected, other = memory.attend(query), duplicate(memory)
    given["value"].neg_()
    torch.testing.assert_close(other.attend(query), expected)
