"""A memory's gradients wait for the end of the backward pass, however that pass goes."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import attnfast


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

        found = run()
        with attnfast.use_backend("reference"):
            torch.testing.assert_close(found, run(), rtol=1e-4, atol=1e-5)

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
