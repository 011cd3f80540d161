"""A call that is like an earlier one skips its checks, and must do just what the first did."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import attnfast
from attnfast import heuristics
from attnfast.accuracy import results
from attnfast.core import arguments, signatures
from tests.layers.common import assert_same
from tests.layers.kinds import LAYERS, call, each_layer, inputs, make, prepare

REAL = torch.arange(5) < torch.tensor([[5], [3]])


@st.composite
def laid_out(draw, shape, trailing):
    """A tensor that broadcasts to this shape, with its dimensions in any order in memory."""
    leading = [draw(st.sampled_from([1, size])) for size in shape[: len(shape) - trailing]]
    shape = (*leading, *shape[len(leading) :])
    order = draw(st.permutations(range(len(shape))))
    return torch.randn([shape[at] for at in order]).permute(*map(order.index, range(len(shape))))


@settings(max_examples=150)
@given(st.data(), st.sampled_from([(2,), (2, 3), (3, 2, 2)]), st.sampled_from([(), (1,), (4,)]))
def test_any_broadcast_and_strides(data, batch, queries):
    shapes = {
        "query": ((*batch, *queries, 6), 1 + len(queries)),
        "key": ((*batch, 5, 6), 2),
        "value": ((*batch, 5, 3), 2),
        "weight": ((*batch, 6), 1),
    }
    tensors = {name: data.draw(laid_out(*shape)) for name, shape in shapes.items()}
    whole = torch.broadcast_shapes(*[x.shape[: len(batch)] for x in tensors.values()])
    mask = data.draw(laid_out((*whole, *queries, 5), 0)) > -0.5

    def once(query, key, value, weight):
        return attnfast.additive_attention(query, key, value, weight, mask=mask, need_weights=True)

    def step(query, key, value, weight):
        return attnfast.prepare(key, value, weight).attend(query, mask=mask, need_weights=True)

    with attnfast.use_backend("reference"):
        expected = results(once, tensors)
    with attnfast.use_backend("cpu"):
        for run in (once, once, step, step):
            assert_close(results(run, tensors), expected, rtol=1e-4, atol=1e-4)


@each_layer
@pytest.mark.parametrize("prepares", [False, True])
def test_a_second_batch_is_not_decided_again(cpu, kind, prepares):
    def run(query, keys):
        return call(layer, query, *([prepare(layer, keys, REAL)] if prepares else [keys, REAL]))

    layer, batch = make(kind), [x.requires_grad_() for x in inputs()]
    run(*inputs())
    with attnfast.use_backend("reference"):
        expected = run(*batch)
    with mock.patch.object(arguments, "check_call", side_effect=AssertionError):
        assert_same(layer, batch, [run(*batch)], [expected])


@settings(max_examples=100)
@given(st.data(), st.sampled_from([(4,), (4, 3)]), st.sampled_from([torch.float32, torch.half]))
def test_any_chain_of_slices_and_selections(data, batch, dtype):
    key = torch.randn(4, *data.draw(st.sampled_from([batch[1:], (1,) * len(batch[1:])])), 5, 6)
    others = (data.draw(laid_out(*x)) for x in [((*batch, 5, 3), 2), ((*batch, 6), 1)])
    key, value, weight, query = (x.to(dtype) for x in (key, *others, torch.randn(*batch, 6)))
    expected, _ = attnfast.additive_attention(query, key, value, weight)
    memory, rows = attnfast.prepare(key, value, weight), torch.arange(4)
    for _ in range(3):
        start = data.draw(st.integers(0, len(rows) - 1))
        pick = data.draw(st.sampled_from([slice(start, None), slice(start + 1), [start, 0, start]]))
        memory, rows = memory[pick] if type(pick) is slice else memory.select(pick), rows[pick]
        for _ in range(data.draw(st.integers(0, 2))):
            assert_close(memory.attend(query[rows])[0], expected[rows])


def test_only_so_many_decisions_are_kept(cpu, monkeypatch):
    monkeypatch.setattr(signatures, "MOST_DECISIONS", 3)
    for keys in range(1, 9):
        attnfast.additive_attention(**cpu.inputs(1, 1, keys, 4, 4))
        assert 0 < len(signatures.decisions) <= 3


def nodes_behind(tensor):
    found, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [x for x, _ in node.next_functions]
    return len(found)


@pytest.mark.parametrize("kind", ["additive", "luong dot", "luong general", "luong concat"])
@pytest.mark.parametrize("step_mask", [None, REAL])
def test_a_training_step_is_one_node(cpu, kind, step_mask):
    layer, state = make(kind), torch.randn(2, 4, requires_grad=True)
    memory, counts = prepare(layer, inputs()[1], REAL), []
    for _ in range(3):
        state, _ = layer(state, memory, mask=step_mask)
        counts.append(nodes_behind(state))
    assert counts[2] - counts[1] == counts[1] - counts[0] == 1


@pytest.mark.parametrize("width", [4, 300], ids=["at each step", "deferred"])
@pytest.mark.parametrize("how", ["padding", "step mask", "beams broadcast", "twice"])
def test_a_query_without_keys_may_hold_nan(cpu, width, how):
    layer, real = (
        attnfast.AdditiveAttention(width, 4, width),
        REAL & torch.tensor([[True], [False]]),
    )
    query, keys = torch.randn(2, width, requires_grad=True), inputs()[1]

    def gradients(query):
        memory = layer.prepare(keys, mask=None if how == "step mask" else real)
        rows = query.expand(3, 1, 2, width).transpose(1, 2) if how == "beams broadcast" else query
        steps = [layer(rows, memory, mask=real if how == "step mask" else None) for _ in range(2)]
        loss, wanted = sum(x.sin().sum() for x, _ in steps), list(layer.parameters())
        if how == "twice":
            loss = sum(
                x.square().sum() for x in torch.autograd.grad(loss, wanted, create_graph=True)
            )
        return torch.autograd.grad(loss, wanted)

    with attnfast.use_backend("reference"):
        expected = gradients(query)
    dirty = query + torch.tensor([[0], [torch.nan]])
    assert_close(gradients(dirty), expected, rtol=1e-3, atol=1e-5)


@each_layer
@pytest.mark.parametrize("prepares", [False, True])
@pytest.mark.parametrize("in_torch", [False, True], ids=["on kernels", "dot scores in torch"])
def test_nan_in_the_padding_reaches_no_gradient(monkeypatch, kind, prepares, in_torch):
    for name in ("MOST_QUERIES_OF_A_DOT_KERNEL", "MOST_PAIRS_OF_A_DOT_KERNEL") * in_torch:
        monkeypatch.setattr(heuristics, name, 0)
    layer, (query, keys) = make(kind), (x.requires_grad_() for x in inputs())

    def run(keys):
        return call(layer, query, *([prepare(layer, keys, REAL)] if prepares else [keys, REAL]))

    dirty = keys + torch.where(REAL, 0, torch.nan)[..., None]
    assert_same(layer, [query, keys], [run(dirty)], [run(keys)])


@pytest.mark.parametrize(
    ("queries", "keys", "on_kernel"), [(64, 200, True), (65, 9, True), (65, 200, False)]
)
def test_many_queries_stay_with_torch(cpu, queries, keys, on_kernel):
    layer = make("luong scaled_dot")
    cpu.calls.append(("ran",))
    query, rows = inputs(2, queries, keys)
    expected = torch.nn.functional.scaled_dot_product_attention(query, rows, rows)
    assert_close(layer(query, rows, need_weights=False)[0], expected)
    assert ("attend" in cpu.kernels_run) == on_kernel


@pytest.mark.parametrize(("keys", "defers"), [(255, False), (256, True)])
def test_small_keys_get_their_gradients_from_each_step(cpu, smallest_as_shipped, keys, defers):
    def run(query, key, value, weight):
        memory = attnfast.prepare(key, value, weight, key_lengths=[keys, 3])
        return *memory.attend(query[:, 0], need_weights=True), memory[:1].attend(query[:1])[0]

    cpu.check(run, cpu.inputs(2, 2, keys, 64, 64))
    assert ("scores_backward" in cpu.kernels_run) == defers


def test_a_selection_is_cached_from_its_second_step(cpu):
    query, *keys = cpu.inputs(2, 1, 5, 8, 6).values()
    memory = attnfast.prepare(*keys).select([1, 0])
    cpu.calls.clear()
    first, *later = (memory.attend(query)[0] for _ in range(3))
    assert [x[0] for x in cpu.calls] == ["attend", "cache_keys", "attend", "attend"]
    assert all(torch.equal(first, x) for x in later)


@pytest.mark.parametrize("checkpointed", [(0,), (1,), (0, 1, 2)], ids=str)
def test_steps_on_a_selection_may_be_checkpointed(cpu, checkpointed):
    layer, (query, keys) = make("additive"), (x.requires_grad_() for x in inputs())

    def run(checkpointed):
        memory, state = prepare(layer, keys, REAL).select([1, 0]), query
        for at in range(3):
            given = layer, state, memory
            state, _ = (
                checkpoint(*given, use_reentrant=False) if at in checkpointed else layer(*given[1:])
            )
        return [state]

    assert_same(layer, [query, keys], run(checkpointed), run(()))


@pytest.mark.parametrize("kind", [x for x in LAYERS if x.startswith("multihead")])
def test_a_memory_keeps_no_projection_for_another_layer_or_mode(kind):
    layer, (query, keys) = make(kind), inputs()
    other = copy.deepcopy(layer)
    with torch.no_grad():
        other.in_proj_weight[:4].neg_()
        memory = prepare(layer, keys)
    assert_close(call(other, query, memory), call(other, query, keys))
    (gradient,) = torch.autograd.grad(call(layer, query, memory).sin().sum(), layer.in_proj_weight)
    assert gradient[:4].any() and not gradient[4:].any()


@pytest.mark.parametrize("kind", [x for x in LAYERS if x.startswith(("additive", "luong"))])
@pytest.mark.parametrize("in_torch", [False, True], ids=["on kernels", "dot scores in torch"])
@pytest.mark.parametrize(
    ("rows", "batch"),
    [((1,), (2,)), ((2,), (1,)), ((1, 3), (2,)), ((2, 3), (2, 1)), ((3,), (2, 2)), ((), ())],
    ids=str,
)
def test_a_query_that_broadcasts(monkeypatch, kind, in_torch, rows, batch):
    for name in ("MOST_QUERIES_OF_A_DOT_KERNEL", "MOST_PAIRS_OF_A_DOT_KERNEL") * in_torch:
        monkeypatch.setattr(heuristics, name, 0)
    given = [torch.randn(*shape, 4, requires_grad=True) for shape in (rows, (*batch, 5))]
    layer, (query, keys) = make(kind), given
    is_step = len(rows) == len(batch)
    whole = torch.broadcast_shapes(rows if is_step else rows[:-1], batch)
    for _ in range(2):
        expanded = query.expand(*whole, *query.shape[-1 if is_step else -2 :])
        with attnfast.use_backend("reference"):
            expected = layer(expanded, keys.expand(*whole, 5, 4))
        assert_same(layer, given, layer(query, layer.prepare(keys)), expected)


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def shared_heads(query, keys):
    return attnfast.additive_attention(query, keys[:, None], keys[:, None], query[0].cos())[0]


def with_a_float_mask(query, keys):
    torch.manual_seed(0)
    return make("multihead dot")(query, keys, attn_mask=query[0, :, :1] * keys[0, :, 0])[0]


@pytest.mark.parametrize("kind", [*LAYERS, shared_heads, with_a_float_mask])
@pytest.mark.parametrize("watched", [False, True])
def test_second_derivatives_and_dispatch_modes(cpu, kind, watched):
    layer, given = kind if callable(kind) else make(kind), [x.requires_grad_() for x in inputs()]

    def run():
        query, keys = given
        y = layer(*given) if callable(kind) else call(layer, query, prepare(layer, keys, REAL))
        first = torch.autograd.grad(y.sin().sum(), given, create_graph=not watched)
        return first if watched else torch.autograd.grad(sum(x.sin().sum() for x in first), given)

    with Watcher() if watched else contextlib.nullcontext():
        actual = run()
    with attnfast.use_backend("reference"):
        assert_close(actual, run(), rtol=1e-4, atol=1e-5)


def doubled(*given):
    return given[-1] * 2


# Each gives the options of the next step, after changing what it likes.
BETWEEN_STEPS = {
    "nothing": lambda *_: {},
    "no weights": lambda *_: {"need_weights": False},
    "a mask": lambda *_: {"mask": ~REAL},
    "beams": lambda *_: {"query": torch.randn(2, 3, 4)},
    "other strides": lambda *_: {"query": torch.randn(4, 2).T},
    "a hook": lambda layer, _: layer.query_proj.register_forward_hook(doubled) and {},
    "a global hook": lambda layer, stack: (
        stack.enter_context(
            torch.nn.modules.module.register_module_forward_hook(
                lambda module, _, y: y * 2 if module is layer.query_proj else y
            )
        )
        and {}
    ),
    "another forward": lambda layer, _: (
        setattr(layer.query_proj, "forward", lambda x: x.repeat(1, 2)[:, :6]) or {}
    ),
    "dropout": lambda layer, _: setattr(layer, "dropout", 1.0) or {},
    "autocast": lambda _, stack: stack.enter_context(torch.autocast("cpu")) and {},
    "gradients": lambda _, stack: stack.enter_context(torch.enable_grad()) or {},
    "the reference": lambda _, stack: stack.enter_context(attnfast.use_backend("reference")) or {},
}


@pytest.mark.parametrize("change", BETWEEN_STEPS)
@torch.no_grad()
def test_a_step_after_many_like_it_notices_what_has_changed(cpu, change):
    layer, query, keys = make("additive"), torch.randn(2, 4), inputs()[1]
    used, fresh = prepare(layer, keys, REAL), prepare(layer, keys, REAL)
    expected = [layer(query, used) for _ in range(2)][-1]
    with mock.patch.object(layer, "_read", side_effect=AssertionError):
        assert_close(layer(query, used), expected, rtol=0, atol=0)
    with contextlib.ExitStack() as stack:
        options = {"query": query} | BETWEEN_STEPS[change](layer, stack)
        expected = layer(keys=fresh, **options)
        for _ in range(3):
            assert_close(actual := layer(keys=used, **options), expected, rtol=0, atol=0)
            assert actual[0].requires_grad == expected[0].requires_grad


@pytest.mark.parametrize("kind", [x for x in LAYERS if x.startswith(("additive", "luong"))])
@torch.no_grad()
def test_a_step_after_many_like_it_still_raises(kind):
    layer, query, keys = make(kind), torch.randn(2, 4), inputs()[1]
    memory = prepare(layer, keys, REAL)
    for _ in range(3):
        assert_close(layer(query, memory), layer(query, keys, mask=REAL))
    for bad in (query.double(), query.to_sparse(), query[:, :3], None):
        with pytest.raises((TypeError, ValueError), match="query"):
            layer(bad, memory)
    keys.neg_()
    with pytest.raises(RuntimeError, match="keys was edited in place"):
        layer(query, memory)
