"""Whatever the code inside a block does, it gets what it would get outside."""

import copy
import gc
import io
import threading
import warnings

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import attnfast
from attnfast.core.deferred import matrices
from attnfast.integrations.block import held
from tests.block.generated import (
    PLACES,
    STEPS,
    Decoder,
    Spelling,
    assert_as_eager,
    gradients,
    infer,
    infer_strictly,
    loss_of,
    spellings,
    train,
)
from tests.pytorch.common import assert_two_processes_agree


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class HalvedInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.div_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def in_a_thread(function, x):
    results, modes = [], (torch.is_inference_mode_enabled(), torch.is_grad_enabled())

    def run():
        with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
            results.append(function(x))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return results[0]


def without_gradients(function, x):
    with torch.no_grad():
        return function(x)


def edit_earlier(decoder, x):
    for earlier in decoder.seen[-3:-1]:
        earlier.mul_(0.9)


def edit_weights(decoder, x):
    for parameter in decoder.attention.parameters():
        parameter.data.mul_(0.9)


def scripted(x):
    if not hasattr(torch.jit, "CompilationUnit"):
        return x.sin()
    return torch.jit.CompilationUnit("def f(x):\n  return x.sin()\n").f(x)


def pickled(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())).detach()


def nested(decoder, x):
    with attnfast.fused(decoder.attention):
        return x * 1


# Each takes the decoder and a tensor, and gives what is used in its place or None.
MISCHIEF = {
    "edits it": lambda _, x: x.mul_(0.9),
    "edits a view": lambda _, x: x[0].neg_() is None or None,
    "edits a reshaped view": lambda _, x: x.unsqueeze(0).add_(1) is None or None,
    "edits a row": lambda _, x: x.__setitem__(-1, 0.5),
    "edits its data": lambda _, x: x.data.mul_(0.9) is None or None,
    "edits it in numpy": lambda _, x: x.detach().numpy().__imul__(0.9) is None or None,
    "edits earlier ones": edit_earlier,
    "edits the weights": edit_weights,
    "adds to it": lambda decoder, x: x.add_(decoder.first[0, 0] * 0),
    "keeps it": lambda decoder, x: decoder.kept.append(x),
    "keeps a view": lambda decoder, x: decoder.kept.append(x.transpose(0, -1)),
    "keeps a pickle": lambda decoder, x: decoder.kept.append(pickled(x)),
    "prints it": lambda _, x: None if repr(x).startswith("tensor(") else 1 / 0,
    "reads it": lambda _, x: x * x.max().item(),
    "makes a tensor of it": lambda _, x: torch.as_tensor(x, dtype=torch.float64).to(x.dtype),
    "makes one like it": lambda _, x: x + x.new_ones(()),
    "detaches it": lambda _, x: x.detach(),
    "doubles it": lambda _, x: x + x,
    "squares it": lambda _, x: x * x,
    "drops out": lambda _, x: x * functional.dropout(torch.ones(x.shape)).to(x.dtype),
    "hooks it": lambda _, x: (x.requires_grad and x.register_hook(lambda g: -g) and None) or None,
    "reverses its gradient": lambda _, x: Reversed.apply(x) * 1,
    "saves it in a function": lambda _, x: Squared.apply(x),
    "edits it in a function": lambda _, x: HalvedInPlace.apply(x),
    "scripts": lambda _, x: scripted(x),
    "checkpoints": lambda _, x: checkpoint(torch.sin, x, use_reentrant=False),
    "changes the grad mode": lambda _, x: x + without_gradients(torch.tanh, x),
    "uses a thread": lambda _, x: in_a_thread(torch.tanh, x),
    "uses vmap": lambda _, x: torch.func.vmap(torch.sin)(x),
    "nests a block": nested,
}


def interfering(name, place, steps):
    def interfere(decoder, where, step, x):
        if name == "edits earlier ones":
            decoder.seen = (
                [*getattr(decoder, "seen", [])[-2:], x] if step or where != "values" else [x]
            )
        result = MISCHIEF[name](decoder, x) if where == place and step in steps else None
        return x if result is None else result

    return interfere


def check(spelling, name, place, steps, run):
    """False if the eager code fails too."""
    model = Decoder(spelling)
    model.interfere = interfering(name, place, steps)
    try:
        run(copy.deepcopy(model))
    except RuntimeError:
        return False
    assert_as_eager(model, run)
    return True


def runs_for(name):
    # Eager's own gradients are wrong after an edit that autograd does not see.
    unseen = name in ("edits its data", "edits it in numpy", "edits the weights")
    return [infer, infer_strictly] + [train] * (not unseen)


@pytest.mark.slow
@pytest.mark.parametrize("name", MISCHIEF)
def test_each_mischief_at_each_place(name):
    cases = [(place, run) for place in PLACES for run in runs_for(name)[1:]]
    assert sum(check(Spelling(), name, place, {3}, run) for place, run in cases) >= len(PLACES) - 1


@settings(max_examples=200)
@given(
    spellings,
    st.sampled_from(list(MISCHIEF)),
    st.sampled_from(PLACES),
    st.sets(st.integers(0, STEPS - 1), min_size=1),
    st.booleans(),
    st.data(),
)
def test_any_mischief_in_any_decoder(monkeypatch, spelling, name, place, steps, like_a_gpu, data):
    # Where bytes are not compared, an edit must be one that torch counts.
    compares = not like_a_gpu or len(runs_for(name)) == 2
    monkeypatch.setattr(held, "can_compare", lambda _: compares)
    assume(check(spelling, name, place, steps, data.draw(st.sampled_from(runs_for(name)))))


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


def thawing(model):
    model.attention.requires_grad_(not model.attention.v.requires_grad)
    return train(model)


def after_a_failure(model):
    def fail(decoder, place, step, x):
        return x if (place, step) != ("activation", 2) else x.view(7)

    model.interfere, before = fail, model.interfere
    with pytest.raises(RuntimeError, match="invalid for input"):
        model()
    model.interfere = before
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
        def step(state, values, keys, history, at):
            def attend(*tensors):
                return type(model.attention).forward(model.attention, *tensors, keys, history, at)

            return checkpoint(attend, state, values, use_reentrant=reentrant)

        def forward(state, values, keys, history, at):
            return step(state, values, keys, history.detach(), at)

        model.attention.forward = forward
        return train(model)

    return run


PROGRAMS = {
    "sgd": stepping(lambda model: torch.optim.SGD(model.parameters(), 0.01)),
    "fused sgd": stepping(lambda model: torch.optim.SGD(model.parameters(), 0.01, fused=True)),
    "checkpointed": checkpointed(False),
    "reentrant": checkpointed(True),
    **{
        run.__name__: run
        for run in [
            *(by_hand, two_backwards, retained, twice_differentiated, batched),
            *(mixed_modes, thawing, from_another_thread),
        ]
    },
    "after a failure": after_a_failure,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("leaf", [False, True])
@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_programs_around_the_model(monkeypatch, name, leaf, like_a_gpu):
    monkeypatch.setattr(held, "can_compare", lambda _: not like_a_gpu or name == "by_hand")
    term, total = (None, "bmm") if leaf else ("coverage", "product")
    # Straight under a softmax, the score's bias has no gradient but rounding noise.
    then = "clipped" if name == "twice_differentiated" else "softmax"
    model = Decoder(Spelling(term=term, then=then, total=total))
    if leaf:  # then the keys are the same from call to call too
        model.interfere = lambda own, at, _, x: (
            own.encoded.permute(1, 0, 2) if at == "values" else x
        )
    assert_as_eager(model, PROGRAMS[name], calls=3)


def tie(model):
    model.attention.of_query.weight = nn.Parameter(model.attention.of_query.weight.detach())
    model.attention.score.weight = model.attention.v = nn.Parameter(torch.randn(1, 10))
    model.attention.of_query.bias = model.attention.of_keys.bias


CHANGES = {
    "hook": lambda part: part.register_forward_hook(lambda _, __, output: output * 0.9),
    "pre-hook": lambda part: part.register_forward_pre_hook(lambda _, x: (x[0] * 0.9, *x[1:])),
    "backward hook": lambda part: part.register_full_backward_hook(
        lambda _, gradients, __: tuple(None if x is None else -x for x in gradients)
    ),
    "weight norm": lambda part: parametrizations.weight_norm(
        part, next(part.named_parameters())[0]
    ),
    "spectral norm": lambda x: parametrizations.spectral_norm(x, next(x.named_parameters())[0]),
    "pruning": lambda part: prune.l1_unstructured(part, next(part.named_parameters())[0], 0.3),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("part", ["attention.of_keys", "attention.score", "cell"])
def test_modified_parts(change, part):
    def run(model):
        if not hasattr(model, "is_changed"):
            dtype, model.is_changed = model.first.dtype, True
            CHANGES[change](model.float().get_submodule(part))
            model.to(dtype)
        return train(model)

    report = assert_as_eager(Decoder(), run)
    assert "norm" in change or f"passed over: {part}: it has hooks" in report


def test_tied_weights():
    model = Decoder()
    tie(model)
    assert "tanh scores" in assert_as_eager(model, train)


@pytest.mark.parametrize("place", ["keys", "sum", "activation", "product"])
def test_a_kept_tensor_has_its_gradient(place):
    def run(model):
        outputs = model()
        for kept in model.kept:
            kept.retain_grad()
        loss_of(outputs[: 2 * STEPS]).backward()
        return [kept.grad for kept in model.kept]

    model = Decoder()
    model.interfere = interfering("keeps it", place, range(STEPS))
    assert "it is kept or returned" in assert_as_eager(model, run)


def test_one_that_is_kept_only_later_cannot_have_it_and_says_so():
    model = Decoder()
    model.interfere = interfering("keeps it", "activation", {4})
    with attnfast.fused(model):
        outputs = model()
    model.kept[0].retain_grad()
    with pytest.raises(RuntimeError, match="call the model again"):
        loss_of(outputs).backward()


def test_the_backward_may_come_after_the_block():
    model = Decoder()
    expected = train(copy.deepcopy(model))
    with attnfast.fused(model):
        outputs = model()
    loss_of(outputs).backward()
    torch.testing.assert_close(outputs + gradients(model), expected)


def test_the_model_and_torch_are_left_as_they_were():
    model, call = Decoder(), dict(vars(nn.Module))
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises(KeyError), attnfast.fused(model), attnfast.fused(model.attention):
        expected = infer(model)
        assert [set(vars(module)) for module in model.modules()] == before
        torch.save(model, file := io.BytesIO())
        # Outside any call of the model, a layer's result may be lazy until the block ends.
        loose = [model.attention.of_keys(model.encoded) for _ in range(3)]
        assert type(loose[-1]) is not torch.Tensor
        raise KeyError
    assert dict(vars(nn.Module)) == call and b"attnfast" not in file.getvalue()
    assert all(type(x) is torch.Tensor and torch.equal(x, loose[0]) for x in loose)
    torch.testing.assert_close(infer(model), expected)


def test_two_threads_may_have_blocks_on_one_model():
    model, results = Decoder(), []
    expected = infer(model)

    def run():
        for _ in range(10):
            with attnfast.fused(model):
                results.append(infer(model))

    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [expected] * 20)


@pytest.mark.parametrize("run", [train, infer, lambda model: model()])
def test_memory_stays_flat(run, monkeypatch):
    def living():
        with warnings.catch_warnings(action="ignore"):
            return sum(type(x) in (torch.Tensor, held.Held) for x in gc.get_objects())

    monkeypatch.setattr("tests.block.generated.STEPS", 3)
    model, counts = Decoder(Spelling(term="coverage")), []
    gc.collect()
    gc.disable()  # so that a cycle shows as a leak
    try:
        with attnfast.fused(model):
            for call in range(241):
                model.encoded.data.add_(0.001)
                run(model)
                if call in (80, 240):
                    counts.append(living())
    finally:
        gc.enable()
    assert counts[1] <= counts[0] + 10


def test_what_is_filed_has_a_bound(monkeypatch):
    filed, add_up = [], matrices.PassBuffer.add_up
    monkeypatch.setattr(matrices, "MOST_SAVED_BYTES", 400)
    monkeypatch.setattr(
        matrices.PassBuffer, "add_up", lambda x, *y: filed.append(len(x.pairs)) or add_up(x, *y)
    )
    assert_as_eager(Decoder(Spelling(again="shrinking")), train)
    assert 1 < max(filed) < STEPS


def test_a_function_mode_sees_every_linear():
    class Halving(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result / 2 if function is functional.linear else result

    def run(model):
        with Halving():
            return infer(model)

    assert "Halving may change" in assert_as_eager(Decoder(), run)


@pytest.mark.parametrize("what", ["model", "method", "part", "function", "block inside"])
def test_it_steps_aside_for_the_compiler(what):
    torch.compiler.reset()
    model, graphs = Decoder(), []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    expected, run = infer(model), model
    if what == "model":
        run = torch.compile(model, **options)
    elif what == "method":
        model.compile(**options)
    elif what == "part":
        model.attention.score = torch.compile(
            model.attention.score, **options | {"fullgraph": False}
        )
    elif what == "function":
        same = torch.compile(lambda x: x * 1, **options | {"fullgraph": False})
        model.interfere = lambda _, place, __, x: same(x) if place in ("query", "sum") else x
    else:

        @torch.compile(**options)
        def run():
            with attnfast.fused(model):
                return model()

    with attnfast.fused(model):
        for _ in range(2):
            torch.testing.assert_close(infer(run), expected)
    assert graphs and (len(graphs) == 1 or what in ("part", "function"))


def test_a_wrong_argument_is_named():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got function"):
        attnfast.fused(train)


def test_two_processes_with_ddp_and_fsdp():
    assert_two_processes_agree("tests.block.distributed_worker")
