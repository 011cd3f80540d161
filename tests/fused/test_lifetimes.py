"""A block leaves the model and torch as they were, and holds nothing for longer than eager does."""

import asyncio
import gc
import io
import itertools
import threading
import weakref

import pytest
import torch
from torch import nn

import attnfast
from attnfast.runtime import once_cache
from tests.fused.common import infer, loss_of
from tests.spellings import Decoder, Spelling

pytestmark = pytest.mark.usefixtures("small_problems_count")


def namespaces(model):
    classes = {kind for module in model.modules() for kind in type(module).__mro__}
    return [set(vars(x)) for x in model.modules()], {x: dict(vars(x)) for x in classes}


@pytest.fixture
def copies(monkeypatch):
    """Tells how many private copies and results of `once` still have memory."""
    made, add = [], once_cache.OnceCache.add

    def watched(*arguments):
        entry = add(*arguments)
        made.extend(weakref.ref(x.untyped_storage()) for x in entry.copies)
        return entry

    def with_results(entry, name, value):
        if name == "results" and value is not None:
            tensors = value if isinstance(value, list) else value[0].results
            made.extend(
                weakref.ref(x.untyped_storage())
                for x in tensors
                if x.untyped_storage() not in [y() for y in made]
            )
        vars(entry)[name] = value

    def living():
        assert made
        return sum(x() is not None for x in made)

    monkeypatch.setattr(once_cache.OnceCache, "add", watched)
    monkeypatch.setattr(once_cache.Entry, "__setattr__", with_results)
    gc.disable()  # so that a cycle shows as a leak
    yield living
    gc.enable()


def test_the_model_and_torch_are_left_as_they_were():
    model = Decoder()
    torch.save(model, io.BytesIO())  # which leaves a name on each class
    before, expected = namespaces(model), infer(model)
    with pytest.raises(KeyError), attnfast.fused(model), attnfast.fused(model.attention):
        torch.testing.assert_close(infer(model), expected)
        torch.save(model, file := io.BytesIO())
        raise KeyError
    assert namespaces(model) == before and b"attnfast" not in file.getvalue()


def test_a_method_that_is_replaced_inside_a_block_stays_replaced(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", nn.Linear.forward)
    with attnfast.fused(Decoder()):
        nn.Linear.forward = own = lambda _, x: x
    assert nn.Linear.forward is own


def in_generators(model, order):
    def stream():
        with attnfast.fused(model) as report:
            yield infer(model)
        assert "tanh scores" in str(report)

    streams = [stream() for _ in order]
    for each in streams:
        next(each)
    for at in order:
        thread = threading.Thread(target=list, args=[streams[at]])
        thread.start() if at else thread.run()
        at and thread.join()


def in_tasks(model, order):
    async def request(waits):
        with attnfast.fused(model):
            for _ in range(waits + 1):
                infer(model)
                await asyncio.sleep(0)

    async def serve():
        await asyncio.gather(*map(request, order))

    asyncio.run(serve())


@pytest.mark.parametrize("overlap", [in_generators, in_tasks])
def test_blocks_that_overlap_let_the_model_go(overlap):
    for order in itertools.permutations(range(3)):
        model, forward = Decoder(), nn.Linear.forward
        overlap(model, order)
        gone = [weakref.ref(x) for x in (model, model.encoded, model.attention.of_keys.weight)]
        del model
        gc.collect(1)
        if gone[0]() is not None:
            gc.collect()
        assert [x() for x in gone] == [None] * 3 and nn.Linear.forward is forward


@pytest.mark.parametrize("change", [{"term": "coverage"}, {"again": "shrinking"}])
def test_a_loss_that_is_kept_keeps_no_copies(copies, change):
    model, total = Decoder(Spelling(**change)), 0
    if "again" in change:  # then the first rows have no gradient of their own
        model.encoded.requires_grad_(False)
    with attnfast.fused(model):
        for _ in range(3):
            loss = loss_of(model())
            assert copies()
            loss.backward()
            total += loss
            gc.collect(1)
            assert not copies()


@pytest.mark.parametrize("run", [infer, lambda model: model()])
def test_copies_go_when_the_loop_has_ended(copies, run):
    model = Decoder()
    with attnfast.fused(model):
        run(model)
        gc.collect(1)  # the capture's own garbage
        run(model)
        assert not copies()


@torch.no_grad()
def test_copies_for_a_loop_outside_the_model_go_with_the_block(copies):
    model, history = Decoder(), torch.zeros(3, 12)
    with attnfast.fused(model):
        for values in torch.randn(5, 3, 12, 7):
            for _ in range(3):
                model.step(model.first, values, None, history)
        held = copies()
        model.step(model.first, -values, None, history)
        assert copies() == held
    assert not copies()


def test_threads_have_blocks_of_their_own():
    model, results = Decoder(), []
    expected = infer(model)

    def run():
        for _ in range(10):
            with attnfast.fused(model):
                results.append(infer(model))

    with attnfast.fused(model) as report:
        threads = [threading.Thread(target=run) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    torch.testing.assert_close(results, [expected] * 20)
    assert str(report) == "all ran as written: no call that could gain was repeated enough"
