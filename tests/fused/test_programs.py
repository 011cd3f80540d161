"""Whatever a program does around its model, it gets what it would get outside a block."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import attnfast
from attnfast.core.deferred import matrices
from tests.fused.common import (
    assert_as_eager,
    gradients,
    in_a_thread,
    infer,
    infer_strictly,
    loss_of,
    train,
)
from tests.pytorch.common import assert_two_processes_agree
from tests.spellings import STEPS, Decoder, Spelling, nothing

pytestmark = pytest.mark.usefixtures("small_problems_count")


def stepping(make_optimiser):
    def run(model):
        model.zero_grad()
        results = train(model)
        make_optimiser(model).step()
        return results

    return run


def by_hand(model):
    results = train(model)
    for parameter in model.attention.parameters():
        parameter.data.mul_(0.9)
    return results


def two_backwards(model):
    first, second = model(), model()
    for outputs in (second, first):
        loss_of(outputs).backward()
    return gradients(model)


def retained(model):
    loss = loss_of(model())
    partly = torch.autograd.grad(loss, [model.cell.weight_hh, model.first], retain_graph=True)
    loss.backward()
    return [*partly, *gradients(model)]


def twice_differentiated(model):
    used = [model.encoded, model.cell.weight_ih, model.attention.of_keys.weight]
    first = torch.autograd.grad(loss_of(model()), used, create_graph=True)
    sum(x.square().sum() for x in first).backward()
    return gradients(model)


def batched(model):
    state = model()[-2]
    seeds = torch.eye(state.numel()).to(state)[:3].view(-1, *state.shape)
    wanted = [model.encoded, model.cell.weight_ih, model.attention.of_keys.weight]
    return torch.autograd.grad(state, wanted, seeds, is_grads_batched=True)


def mixed_modes(model):
    return [*infer(model), *train(model), *infer_strictly(model), *train(model)]


def unfreezing(model):
    model.attention.requires_grad_(not model.attention.v.requires_grad)
    return train(model)


def after_a_failure(model):
    model.between = lambda _, step, x: x if step != 4 else x[..., 1:]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model()
    model.between = nothing
    outputs = model()
    hook = model.first.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(loss_of(outputs), model.first, retain_graph=True)
    hook.remove()
    loss_of(outputs).backward()
    return gradients(model)


def from_another_thread(model):
    return [*in_a_thread(train, model), *train(model)]


def checkpointed(reentrant):
    def run(model):
        def step(*tensors):
            return checkpoint(type(model).step, model, *tensors, use_reentrant=reentrant)

        model.step = step
        return train(model)

    return run


def a_backward_for_each_step(model):
    """The steps share nothing that eager would have freed."""
    values, history = model.encoded.detach().permute(1, 0, 2), model.first.new_zeros(3, 12)
    states = [model.step(model.first * step, values, None, history)[0] for step in range(STEPS)]
    for state in states:
        state.sin().sum().backward()
    return gradients(model)


def two_copies_of_the_keys(model):
    """Equal tensors, each with a gradient and a hook of its own."""
    whole, history = model.encoded.permute(1, 0, 2), model.first.new_zeros(3, 12)
    copies, state = [whole.clone(), whole.clone(), whole[:], whole[:]], model.first * 1
    for values in [x for x in copies for _ in range(3)]:
        state = model.step(state, values, None, history)[0]
    copies[2].register_hook(torch.neg)
    return torch.autograd.grad(state.sin().sum(), [*copies, model.encoded])


PROGRAMS = {
    "sgd": stepping(lambda model: torch.optim.SGD(model.parameters(), 0.01)),
    "fused sgd": stepping(lambda model: torch.optim.SGD(model.parameters(), 0.01, fused=True)),
    "checkpointed": checkpointed(False),
    "reentrant": checkpointed(True),
    **{
        run.__name__: run
        for run in [
            *(by_hand, two_backwards, retained, twice_differentiated, batched),
            *(mixed_modes, unfreezing, from_another_thread),
            *(a_backward_for_each_step, two_copies_of_the_keys),
        ]
    },
    "after a failure": after_a_failure,
}


@pytest.mark.parametrize("leaf", [pytest.param(False, marks=pytest.mark.slow), True])
def test_programs_around_the_model(leaf):
    """In one test, so that they share their captures."""
    term, total = (None, "bmm") if leaf else ("coverage", "product")
    # Straight under a softmax, the score's bias has no gradient but rounding noise.
    model = Decoder(Spelling(term=term, then="clipped", total=total))
    if leaf:  # then the keys are the same from call to call too
        model.between = lambda own, _, __: own.encoded.permute(1, 0, 2)
    for name, run in PROGRAMS.items():
        report = assert_as_eager(model, run, calls=3)
        assert "tanh scores" in report or "under a checkpoint" in report, name


def tie(model):
    model.attention.of_query.weight = nn.Parameter(model.attention.of_query.weight.detach())
    model.attention.score.weight = model.attention.v = nn.Parameter(torch.randn(1, 10))
    model.attention.of_query.bias = model.attention.of_keys.bias


CHANGES = {
    "hook": lambda submodule: submodule.register_forward_hook(lambda _, __, output: output * 0.9),
    "pre-hook": lambda submodule: submodule.register_forward_pre_hook(
        lambda _, x: (x[0] * 0.9, *x[1:])
    ),
    "backward hook": lambda submodule: submodule.register_full_backward_hook(
        lambda _, gradients, __: tuple(None if x is None else -x for x in gradients)
    ),
    "weight norm": lambda submodule: parametrizations.weight_norm(
        submodule, next(submodule.named_parameters())[0]
    ),
    "spectral norm": lambda x: parametrizations.spectral_norm(x, next(x.named_parameters())[0]),
    "pruning": lambda submodule: prune.l1_unstructured(
        submodule, next(submodule.named_parameters())[0], 0.3
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_submodules_that_are_modified_after_the_capture(change):
    def run(model):
        model.calls = getattr(model, "calls", 0) + 1
        if model.calls == 2:
            dtype = model.first.dtype
            for submodule in ("attention.of_keys", "attention.score", "cell"):
                CHANGES[change](model.float().get_submodule(submodule))
            model.to(dtype)
        return train(model)

    assert "tanh scores" in assert_as_eager(Decoder(), run, calls=3)


class Shifted(nn.Linear):
    weight = property(lambda self: self.own + 0.1)


def shift(layer, _):
    layer.own = layer.weight
    del layer.weight
    layer.__class__ = Shifted


OVERRIDES = {
    "forward on the class": lambda _, patch: patch.setattr(
        nn.Linear, "forward", lambda x, y, plain=nn.Linear.forward: plain(x, y) * 1.5
    ),
    "forward on the layer": lambda layer, _: setattr(
        layer, "forward", lambda x: functional.linear(x, layer.weight / 2)
    ),
    "the function": lambda _, patch: patch.setattr(
        functional, "linear", lambda x, weight, bias=None: x @ weight.T / 2
    ),
    "a shadowed weight": lambda layer, _: vars(layer).update(weight=-layer.weight),
    "a property": shift,
}


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_shows(name):
    def run(model):
        results = infer(model)
        with pytest.MonkeyPatch.context() as patch:
            OVERRIDES[name](model.attention.of_keys, patch)
            return results + infer(model)

    assert "hoisted" in assert_as_eager(Decoder(), run, calls=1)


def test_tied_weights():
    model = Decoder()
    tie(model)
    assert "tanh scores" in assert_as_eager(model, train)


@pytest.mark.parametrize("place", ["keys", "sum", "activation", "product"])
def test_a_kept_tensor_has_its_gradient(place):
    def keep(decoder, where, x):
        if where == place:
            decoder.last = x
        return x

    def run(model):
        outputs = model()
        return torch.autograd.grad(loss_of(outputs), [model.last, model.encoded])

    model = Decoder()
    model.interfere = keep
    assert "hoisted" in assert_as_eager(model, run)


def test_the_backward_may_come_after_the_block():
    model = Decoder()
    expected = train(copy.deepcopy(model))
    with attnfast.fused(model):
        outputs = model()
    loss_of(outputs).backward()
    torch.testing.assert_close(outputs + gradients(model), expected)


def test_what_is_saved_has_a_bound(monkeypatch):
    saved, add_up = [], matrices.PassBuffer.add_up
    monkeypatch.setattr(matrices, "MOST_SAVED_BYTES", 400)
    monkeypatch.setattr(
        matrices.PassBuffer, "add_up", lambda x, *y: saved.append(len(x.pairs)) or add_up(x, *y)
    )
    assert_as_eager(Decoder(Spelling(again="shrinking")), train)
    assert 1 < max(saved) < STEPS


def test_a_function_mode_sees_every_linear():
    class Halving(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result / 2 if function is functional.linear else result

    def run(model):
        with Halving():
            return infer(model)

    assert "Halving may change" in assert_as_eager(Decoder(), run)


@pytest.mark.parametrize(
    "what",
    ["model", "submodule", "function"]
    + [pytest.param(x, marks=pytest.mark.slow) for x in ("method", "block inside")],
)
def test_it_steps_aside_for_the_compiler(what):
    torch.compiler.reset()
    model, graphs = Decoder(), []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    expected, run = infer(model), model
    if what == "model":
        run = torch.compile(model, **options)
    elif what == "method":
        model.compile(**options)
    elif what == "submodule":
        model.attention.score = torch.compile(
            model.attention.score, **options | {"fullgraph": False}
        )
    elif what == "function":
        same = torch.compile(lambda x: x * 1, **options | {"fullgraph": False})
        model.interfere = lambda _, place, x: same(x) if place in ("query", "sum") else x
    else:

        @torch.compile(**options)
        def run():
            with attnfast.fused(model):
                return model()

    with attnfast.fused(model):
        for _ in range(2):
            torch.testing.assert_close(infer(run), expected)
    assert graphs and (len(graphs) == 1 or what in ("submodule", "function"))


def test_a_wrong_argument_is_named():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got function"):
        attnfast.fused(train)


@pytest.mark.slow
def test_two_processes_with_ddp_and_fsdp():
    assert_two_processes_agree("tests.fused.distributed_worker")
