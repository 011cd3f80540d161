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


def through_numpy(edit, tensor):
    edit(torch.from_numpy(tensor.numpy()))


UNSEEN = {
    "data": (torch.no_grad, lambda edit, tensor: edit(tensor.data)),
    "numpy": (torch.no_grad, through_numpy),
    "inference mode": (torch.inference_mode, lambda edit, tensor: edit(tensor)),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("way", UNSEEN)
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_that_torch_does_not_count_leaves_a_memory_as_it_was(backend, way, name):
    mode, apply = UNSEEN[way]
    with mode(), attnfast.use_backend(backend):
        given, query = inputs(), torch.randn(2, 8)
        if name != "key_lengths":
            del given["key_lengths"]
        memory, expected = attnfast.prepare(**given), attnfast.additive_attention(query, **given)
        apply(EDITS[name], given[name])
        for same in (memory, memory[:2], memory.select([0, 1])):
            torch.testing.assert_close(same.attend(query), expected)


LAYERS = {
    "additive": lambda: attnfast.AdditiveAttention(8, 8, 4),
    "location": lambda: attnfast.LocationSensitiveAttention(8, 8, 4),
    "dot": lambda: attnfast.LuongAttention(8, 8, score="dot"),
    "pointer": lambda: attnfast.PointerAttention(8, 8, 4, glimpses=1),
}


@pytest.mark.parametrize("way", UNSEEN)
@pytest.mark.parametrize("name", ["key", "mask"])
@pytest.mark.parametrize("kind", LAYERS)
def test_nor_does_it_reach_a_layers_memory(kind, name, way):
    (mode, apply), layer = UNSEEN[way], LAYERS[kind]()
    with mode():
        given, query = inputs(), torch.randn(2, 8)
        memory = layer.prepare(given["key"], mask=given["mask"])
        expected = layer(query, given["key"], mask=given["mask"])
        apply(EDITS[name], given[name])
        torch.testing.assert_close(layer(query, memory), expected)


def test_a_memory_is_not_made_again_from_edited_inputs():
    given = inputs()
    memory = attnfast.prepare(**given)
    given["value"].data.neg_()
    given["key"].requires_grad_()
    with pytest.raises(RuntimeError, match=r"^value was edited in place after prepare"):
        memory.attend(torch.randn(2, 8))


def test_expanded_keys_are_copied_once():
    key = torch.randn(1, 5, 8).expand(1000, -1, -1)
    kept = attnfast.prepare(key, key, torch.randn(8))._keys
    assert kept.value is kept.key and kept.key.untyped_storage().nbytes() == 5 * 8 * 4


@pytest.mark.parametrize("name", ["key", "value", "weight"])
@pytest.mark.parametrize("in_a_hook", [False, True])
def test_an_edit_after_the_last_step_does_not_reach_the_gradients(name, in_a_hook):
    def gradients(edits):
        torch.manual_seed(0)
        given, query = inputs(), torch.randn(2, 8, requires_grad=True)
        wanted = [query, *[given[x].requires_grad_() for x in ("key", "value", "weight")]]
        context, _ = attnfast.prepare(**given).attend(query)
        if edits and in_a_hook:
            query.register_hook(lambda _: given[name].detach().neg_() is None or None)
        elif edits:
            given[name].detach().neg_()
        return torch.autograd.grad(context.square().sum(), wanted)

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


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
