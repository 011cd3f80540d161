"""However PyTorch changes a layer's parameter, a memory from before says that it is out of date."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import attnfast
from tests.layers.kinds import call, each_layer_with_parameters, inputs, make, prepare

STALE = "after prepare, so this memory is out of date"


def owner_of_last(layer):
    path, _, name = [name for name, _ in layer.named_parameters()][-1].rpartition(".")
    return layer.get_submodule(path), name


def optimiser_step(kind, hook=None, closure=False, **options):
    def change(layer):
        def set_gradients():
            for parameter in layer.parameters():
                parameter.grad = torch.ones_like(parameter)

        optimiser = kind(layer.parameters(), lr=0.1, **options)
        if hook:
            optimiser.register_step_post_hook(hook)
        optimiser.step(set_gradients) if closure else (set_gradients(), optimiser.step())

    return change


def other_state(layer):
    return {name: x + 1 for name, x in layer.state_dict().items()}


def swap(layer):
    parameter = getattr(*owner_of_last(layer))
    torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach() + 1))


def replace_submodule(layer):
    name, submodule = next(layer.named_children())
    setattr(layer, name, copy.deepcopy(submodule))


CHANGES = {
    "AdamW": optimiser_step(torch.optim.AdamW),
    "foreach Adam": optimiser_step(torch.optim.Adam, foreach=True),
    "fused AdamW": optimiser_step(torch.optim.AdamW, fused=True),
    "fused SGD, with a closure": optimiser_step(torch.optim.SGD, closure=True, fused=True),
    "fused Adagrad, dropping gradients": optimiser_step(
        torch.optim.Adagrad, hook=lambda optimiser, *_: optimiser.zero_grad(), fused=True
    ),
    "load_state_dict": lambda layer: layer.load_state_dict(other_state(layer)),
    "assign": lambda layer: layer.load_state_dict(other_state(layer), assign=True),
    "vector_to_parameters": lambda layer: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(layer.parameters()) + 1, layer.parameters()
    ),
    "half and back": lambda layer: layer.half().float(),
    "swap_tensors": swap,
    "a new parameter": lambda layer: setattr(
        *owner_of_last(layer), nn.Parameter(getattr(*owner_of_last(layer)) + 1)
    ),
    "a new submodule": replace_submodule,
    "pruning": lambda layer: prune.l1_unstructured(*owner_of_last(layer), 0.5),
    "a parametrization": lambda layer: parametrize.register_parametrization(
        *owner_of_last(layer), nn.Tanh()
    ),
}


def through_a_file(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = {
    "select": lambda memory: memory.select([0, 1]),
    "select twice": lambda memory: memory.select([1, 0]).select([1, 0]),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda memory: pickle.loads(pickle.dumps(memory)),
    "select of a saved copy": lambda memory: through_a_file(memory).select([0, 1]),
}


@each_layer_with_parameters
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_outdates_the_memory(kind, change):
    layer, (query, keys) = make(kind), inputs()
    memory = prepare(layer, keys)
    call(layer, query, memory)
    CHANGES[change](layer)
    with pytest.raises(RuntimeError, match=STALE):
        call(layer, query, memory)
    torch.testing.assert_close(call(layer, query, prepare(layer, keys)), call(layer, query, keys))


@each_layer_with_parameters
@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("used_first", [False, True])
@torch.no_grad()
def test_a_change_outdates_every_copy(kind, duplicate, used_first):
    layer, (query, keys) = make(kind), inputs()
    memory = COPIES[duplicate](prepare(layer, keys))
    if used_first:
        torch.testing.assert_close(call(layer, query, memory), call(layer, query, keys))
    CHANGES["fused AdamW"](layer)
    with pytest.raises(RuntimeError, match=STALE):
        call(layer, query, memory)


@torch.no_grad()
def test_pruning_again_outdates_the_memory():
    layer, (query, keys) = make("additive"), inputs()
    prune.l1_unstructured(layer.key_proj, "weight", 0.2)
    memory = layer.prepare(keys)
    prune.l1_unstructured(layer.key_proj, "weight", 0.2)
    with pytest.raises(RuntimeError, match=r"key_proj\.weight_mask was replaced"):
        layer(query, memory)


@pytest.mark.parametrize("seen_as", [lambda x: x, lambda x: x[:], torch.Tensor.detach])
def test_a_fused_optimiser_outdates_a_memory_of_learned_keys(seen_as):
    key, weight = nn.Parameter(torch.randn(2, 5, 4)), torch.randn(4)
    memory = attnfast.prepare(seen_as(key), torch.randn(2, 5, 3), weight)
    key.grad = torch.ones_like(key)
    torch.optim.AdamW([key], fused=True).step()
    with pytest.raises(RuntimeError, match=f"^key was edited in place {STALE}"):
        memory.attend(torch.randn(2, 4))


@torch.no_grad()
def test_what_changes_no_parameter_leaves_the_memory_alone():
    layer, other, (query, keys) = make("additive"), make("additive"), inputs()
    memory, expected = layer.prepare(keys), layer(query, keys)
    CHANGES["fused AdamW"](other)
    torch.optim.AdamW(layer.parameters(), fused=True).step()  # it has no gradients
    layer.float().to("cpu").share_memory().eval().requires_grad_(False).zero_grad()
    torch.testing.assert_close(layer(query, memory), expected)
    layer, memory = copy.deepcopy((layer, memory))
    torch.testing.assert_close(layer(query, memory), expected)


def test_compiled_code_takes_part():
    torch.compiler.reset()
    layer, (query, keys) = make("additive"), inputs()
    compiled = {"backend": "aot_eager", "fullgraph": True}
    memory = torch.compile(layer.prepare, **compiled)(keys)
    layer(query, memory)[0].sum().backward()
    torch.compile(torch.optim.AdamW(layer.parameters(), fused=True).step, backend="aot_eager")()
    with pytest.raises(RuntimeError, match=STALE):
        layer(query, memory)

    memory, step = layer.prepare(keys), torch.compile(layer, backend="aot_eager")
    step(query, memory)
    CHANGES["fused AdamW"](layer)
    with pytest.raises(RuntimeError, match=STALE):
        step(query, memory)
