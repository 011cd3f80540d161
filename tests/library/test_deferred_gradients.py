"""A memory's gradients wait for the end of the backward pass, however that pass goes."""

import contextlib
import gc
import itertools
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnfast
from attnfast.core.deferred import keys as deferred


def steps(memory, query, count=3):
    contexts = []
    for _ in range(count):
        context, weights = memory.attend(query, need_weights=True)
        contexts.append(context * weights[:, :1])
        query = query + context
    return contexts


def loss(memory, query):
    return sum(context.square().sum() for context in steps(memory, query))


@pytest.fixture
def same(cpu):
    """same(story): story(query, key, value, weight) gives the reference's gradients."""

    def same(story):
        given = cpu.inputs(2, 1, 5, 8, 8)
        given["query"] = given["query"][:, 0]

        def run():
            leaves = [x.clone().requires_grad_() for x in given.values()]
            return story(*leaves), [x.grad for x in leaves]

        actual = run()
        with attnfast.use_backend("reference"):
            torch.testing.assert_close(actual, run(), rtol=1e-4, atol=1e-5)

    return same


def test_retain_graph(same):
    def story(query, *inputs):
        first, second, third = steps(attnfast.prepare(*inputs), query)
        third.sum().backward(retain_graph=True)
        first.sum().backward(retain_graph=True)
        (second + third).sum().backward()

    same(story)


def test_any_series_of_partial_passes(same):
    subsets = st.sets(st.integers(0, 3), min_size=1)

    @given(st.lists(st.tuples(subsets, subsets), min_size=1, max_size=3))
    def run(passes):
        def story(*leaves):
            contexts = steps(attnfast.prepare(*leaves[1:]), leaves[0], 4)
            return [
                torch.autograd.grad(
                    sum(contexts[i].sum() for i in reached),
                    [leaves[i] for i in wanted],
                    retain_graph=True,
                )
                for reached, wanted in passes
            ]

        same(story)

    run()


@pytest.mark.parametrize("trained", range(4))
def test_only_one_input_is_trained(same, trained):
    def story(*leaves):
        query, *inputs = (x if i == trained else x.detach() for i, x in enumerate(leaves))
        loss(attnfast.prepare(*inputs), query).backward()

    same(story)


def test_two_memories_in_one_graph(same):
    def story(query, key, value, weight):
        first = attnfast.prepare(key, value, weight)
        hint = steps(first, query)[-1]
        second = attnfast.prepare(value + hint[:, None], key, weight)
        (loss(second, hint) + loss(first, steps(second, query)[0])).backward()

    same(story)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["steps", "prepare too"])
def test_activation_checkpointing(same, reentrant, inside):
    def story(query, *inputs):
        memory = attnfast.prepare(*inputs)

        def segment(query, *inputs):
            return steps(attnfast.prepare(*inputs) if inputs else memory, query, 2)[-1]

        for _ in range(2):
            given = () if inside == "steps" else inputs
            query = query + checkpoint(segment, query, *given, use_reentrant=reentrant)
        loss(memory, query).backward()

    same(story)


def fail_once(tensor):
    def fail(_):
        handle.remove()
        raise ZeroDivisionError

    handle = tensor.register_hook(fail)


def test_after_a_backward_that_raised(same):
    def story(query, *inputs):
        first, _, last = steps(attnfast.prepare(*inputs), query)
        fail_once(first)
        with pytest.raises(ZeroDivisionError):
            (first + last).sum().backward(retain_graph=True)
        last.sum().backward()

    same(story)


def test_second_derivatives(same):
    def story(query, *inputs):
        memory = attnfast.prepare(*inputs, key_lengths=[5, 3])
        total = loss(memory, query) + memory.scores(query).sin().sum()
        gradients = torch.autograd.grad(total, (query, *inputs), create_graph=True)
        (total + sum(g.square().mean() for g in gradients)).backward()

    same(story)


def test_a_memory_prepared_without_gradients_passes_none(same):
    def story(query, *inputs):
        with torch.no_grad():
            memory = attnfast.prepare(*inputs)
        loss(memory, query).backward()

    same(story)


def test_gradients_of_key_and_bias_share_no_storage(cpu):
    query, key, value, weight = cpu.inputs(2, 1, 5, 8, 8).values()
    bias = torch.ones_like(key.requires_grad_(), requires_grad=True)
    attnfast.prepare(key, value, weight).attend(query[:, 0], key_bias=bias)[0].sum().backward()
    assert torch.equal(key.grad, bias.grad) and key.grad.data_ptr() != bias.grad.data_ptr()


def test_a_seed_gradient_reused_by_the_caller(same):
    def story(query, *inputs):
        memory, seed = attnfast.prepare(*inputs), torch.ones(2, 8)
        for _ in range(2):
            memory.attend(query)[0].backward(seed)
            seed.mul_(3)

    same(story)


@pytest.mark.parametrize("ending", ["backward", "query only", "raises", "no backward"])
def test_nothing_outlives_an_iteration(cpu, ending):
    query, *inputs = (x.requires_grad_() for x in cpu.inputs(2, 1, 5, 8, 8).values())
    kept = attnfast.prepare(*inputs)

    def iteration():
        first = query[:, 0] * 1
        total = loss(attnfast.prepare(*inputs), first) + kept.attend(first)[0].sum()
        if ending == "backward":
            total.backward()
        elif ending == "query only":
            torch.autograd.grad(total, query)
        elif ending == "raises":
            fail_once(first)
            try:  # noqa: SIM105 (suppress would keep the traceback in a cycle)
                total.backward()
            except ZeroDivisionError:
                pass
        # Every buffer that a kernel saw, other than those that last the whole test.
        seen = [x for _, _, given in cpu.calls for x in given.values() if x is not None]
        cpu.calls[:] = [("ran", None, {})]
        return [weakref.ref(x.untyped_storage()) for x in seen]

    gc.disable()
    try:
        lasting = sum(ref() is not None for ref in iteration() + iteration())
        buffers = [ref for _ in range(1000 if ending == "backward" else 20) for ref in iteration()]
        alive = {id(ref()) for ref in buffers if ref() is not None}
    finally:
        gc.enable()
    assert lasting > 0 and len(alive) <= 6  # the four inputs, the kept cache, and a last gradient


@pytest.mark.parametrize("late", [1, 2, 3], ids=["key", "value", "weight"])
@pytest.mark.parametrize("lengths", [None, [5, 3]])
def test_an_input_that_needs_a_gradient_only_after_prepare(cpu, late, lengths):
    query, *inputs = leaves = list(cpu.inputs(2, 1, 5, 8, 8).values())
    memory = attnfast.prepare(*inputs, key_lengths=lengths)
    copy = memory.select([0, 1])
    copies = copy.select([1, 0]), copy[:2]
    leaves[late].requires_grad_()
    actual = torch.autograd.grad(loss(memory, query[:, 0]), leaves[late])
    with attnfast.use_backend("reference"):
        expected = loss(attnfast.prepare(*inputs, key_lengths=lengths), query[:, 0])
    torch.testing.assert_close(actual, torch.autograd.grad(expected, leaves[late]))
    for selected in (copy, *copies):
        with pytest.raises(RuntimeError, match="began to require a gradient after prepare"):
            loss(selected, query[:, 0])


def test_a_layer_that_is_unfrozen_after_prepare(cpu):
    layer, keys = attnfast.AdditiveAttention(8, 8, 4).requires_grad_(False), torch.randn(2, 5, 8)
    with torch.autocast("cpu"):
        memory = layer.prepare(keys)
    copy, query = memory.select([0, 1]), torch.randn(2, 8)
    layer.requires_grad_()
    with torch.autocast("cpu"):
        losses = [layer(query, source)[0].square().sum() for source in (memory, keys)]
        with pytest.raises(RuntimeError, match="began to require a gradient after prepare"):
            layer(query, copy)
    torch.testing.assert_close(*(torch.autograd.grad(x, list(layer.parameters())) for x in losses))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("use", ["attend", "scores"])
def test_an_optimiser_that_steps_inside_the_backward(same, fused, use):
    def story(*leaves):
        for leaf in leaves:
            optimiser = torch.optim.SGD([leaf], 1.0, fused=fused)
            leaf.register_post_accumulate_grad_hook(lambda _, step=optimiser.step: step())
        memory = attnfast.prepare(*leaves[1:])
        output = memory.attend(leaves[0])[0] if use == "attend" else memory.scores(leaves[0])
        output.square().sum().backward()
        return leaves

    same(story)


def test_hooks_that_edit_what_a_step_has_filed(same):
    def story(query, *inputs):
        memory, early = attnfast.prepare(*inputs), query * 1
        context, weights = memory.attend(early, need_weights=True)
        outputs = [context, memory.scores(early)]
        seeds = [torch.ones_like(y) for y in outputs]

        def edit(_):
            for tensor in (early, weights, *seeds):
                tensor.detach().zero_()

        early.register_hook(edit)
        torch.autograd.backward(outputs, seeds)

    same(story)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("use", ["scores", "weights", "weights of one call"])
def test_no_hook_receives_none(cpu, use, create_graph):
    query, *inputs = leaves = [x.requires_grad_() for x in cpu.inputs(2, 1, 5, 8, 8).values()]
    seen = {}
    for name, tensor in zip(("key", "value", "weight"), inputs, strict=True):
        tensor.register_hook(lambda gradient, name=name: seen.update({name: gradient}))
    if use == "scores":
        output = attnfast.prepare(*inputs).scores(query)
    elif use == "weights":
        output = attnfast.prepare(*inputs).attend(query, need_weights=True)[1]
    else:
        output = attnfast.additive_attention(*leaves, need_weights=True)[1]
    torch.autograd.grad(output.square().sum(), leaves, create_graph=create_graph, allow_unused=True)
    assert seen["key"].any() and seen["weight"].any()
    assert "value" not in seen if use == "scores" else not seen["value"].any()


RESTRIDE = {
    "reversed": lambda x: (
        x.permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1])
    ),
    "spaced": lambda x: torch.stack([x, x], -1)[..., 0],
    "dense": lambda x: x.contiguous().clone(),
}


@pytest.mark.parametrize("strides", RESTRIDE)
def test_saved_tensors_that_come_back_with_other_strides(same, strides):
    def story(query, key, value, weight):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, RESTRIDE[strides]):
            memory = attnfast.prepare(key, value, weight, key_lengths=[5, 3])
            torch.manual_seed(0)
            total = memory.attend(query, key_bias=value, dropout_p=0.3)[0].square().sum()
            total = total + loss(memory, query) + memory.scores(query).sin().sum()
        total.backward()

    same(story)


def test_saved_tensors_that_come_back_as_something_else_are_refused(cpu):
    query, *inputs = (x.requires_grad_() for x in cpu.inputs(2, 1, 5, 8, 8).values())
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda x: x):
        context, _ = attnfast.prepare(*inputs).attend(query)
    with pytest.raises(ValueError, match="has the wrong dtype"):
        context.sum().backward()


@pytest.mark.parametrize("inside", ["steps", "prepare too"])
@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpoint_with_only_one_pass_under_a_dispatch_mode(same, inside, counted):
    def mode(name):
        return FlopCounterMode(display=False) if name == counted else contextlib.nullcontext()

    def story(query, *inputs):
        memory = attnfast.prepare(*inputs)

        def segment(query):
            return loss(memory if inside == "steps" else attnfast.prepare(*inputs), query)

        with mode("forward"):
            total = checkpoint(segment, query, use_reentrant=False)
        with mode("backward"):
            total.backward()

    same(story)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_autograd(same, fullgraph):
    def story(query, *inputs):
        torch.compiler.reset()
        memory = attnfast.prepare(*inputs, key_lengths=[5, 3])
        total = loss(memory, query) + memory.scores(query).sin().sum()
        total = total + attnfast.additive_attention(query, *inputs)[0].sum()
        compiler = torch.compile(backend="aot_eager", fullgraph=fullgraph)
        with torch._dynamo.compiled_autograd._enable(compiler):
            total.backward()

    same(story)


def test_what_was_saved_is_handed_over_to_the_collecting_stream(cpu, monkeypatch):
    handed_over, streams = set(), itertools.cycle([1, 2])
    monkeypatch.setattr(deferred, "_stream_of", lambda _: next(streams))
    monkeypatch.setattr(
        deferred, "used_on_this_stream", lambda x: handed_over.add(x.data_ptr()) or x
    )
    saved, clear = set(), deferred.KeyPassBuffer.key_gradients

    def key_gradients(buffer, setting):
        tensors = [
            *(x for step in buffer.scored for x in step[1:]),
            *buffer.grad_key.values(),
            buffer.key_side["score_vector"],
        ]
        saved.update(x.data_ptr() for x in tensors)
        assert len(buffer.grad_key) == 2  # one sum for each stream
        return clear(buffer, setting)

    monkeypatch.setattr(deferred.KeyPassBuffer, "key_gradients", key_gradients)
    query, key, value, weight = (x.requires_grad_() for x in cpu.inputs(2, 1, 5, 8, 8).values())
    memory = attnfast.prepare(key, value, weight)
    biased = sum(memory.attend(query[:, 0], key_bias=value)[0].sum() for _ in range(3))
    (loss(memory, query[:, 0]) + biased).backward()
    assert len(saved) == 9 and saved <= handed_over
