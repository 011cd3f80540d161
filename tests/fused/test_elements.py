"""A compiled step writes the elements that its code writes, and keeps those that it reads."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast import backends
from attnfast.capture import cache
from attnfast.program.ir import views_in, written_by
from attnfast.runtime import once_cache
from tests.engine.common import check_search, native_steps, program_of
from tests.fused.small import WIDTH, Decoder, check_same, new_keys

pytestmark = pytest.mark.usefixtures("small_problems_count")

# Each edits rows of a buffer (rows, batch, width) near t, and may return something.
EDITS = {
    "assign": lambda buffer, t, x: buffer.__setitem__(t, x),
    "add": lambda buffer, t, x: buffer[t].add_(x),
    "half a row": lambda buffer, t, x: buffer[t, :, ::2].copy_(x[:, 1::2]),
    "transposed": lambda buffer, t, x: buffer.transpose(0, 1)[:, t].mul_(x),
    "two rows": lambda buffer, t, x: buffer[t : t + 2].copy_(x),
    "from the last row": lambda buffer, t, x: buffer[t].copy_(buffer[t - 1] + x),
    "the last row itself": lambda buffer, t, x: buffer[t].copy_(buffer[t - 1]),
    "masked": lambda buffer, t, x: buffer[t].masked_fill_(x > 0, 7),
    "by an index": lambda buffer, t, x: buffer.index_copy_(0, torch.full((1,), t), x[None]),
    "through data": lambda buffer, t, x: buffer.data[t].sub_(x),
    "an earlier copy": lambda buffer, t, x: (buffer[t].clone(), buffer[t].zero_())[0],
    "a copy": lambda buffer, t, x: buffer.clone()[t].add_(x),
    "all": lambda buffer, t, x: buffer.mul_(0.5),
}


def writer(edits):
    class Writer(Decoder):
        def write(self, state, keys, buffer, t):
            state = self.step(state, keys)
            returned = [edit(buffer, t, state) for edit in edits]
            return state, [x for x in returned if x is not None]

    return Writer


def with_every_edit(test):
    for first in range(4):
        test = example(list(EDITS)[first::4], first % 2 == 0, first > 1)(test)
    return test


@settings(max_examples=6)
@given(st.lists(st.sampled_from(list(EDITS)), min_size=1, max_size=3), st.booleans(), st.booleans())
@with_every_edit
def test_edits_in_place(cpu, names, is_a_slice, is_frozen):
    def use(model):
        whole, state, keys, seen = torch.randn(12, 5, WIDTH), torch.ones(3, WIDTH), new_keys(), []
        buffer = whole[:, 1:4] if is_a_slice else whole[:, :3].clone()
        for t in range(2, 9):
            state, returned = model.write(state, keys, buffer, t)
            aliases = [x.untyped_storage() is buffer.untyped_storage() for x in returned]
            seen.append([[x.clone() for x in returned], aliases])
        return whole, buffer, seen, buffer._version > 0

    cache._of_code.clear()
    kind, mode = (
        writer([EDITS[x] for x in names]),
        torch.enable_grad if is_frozen else torch.no_grad,
    )
    assert "tanh scores" in check_same(lambda: kind().requires_grad_(False), use, mode)


@pytest.mark.parametrize("name", ["assign", "add", "masked", "by an index"])
@torch.no_grad()
def test_an_edit_leaves_other_rows_to_other_threads(cpu, monkeypatch, name):
    model, buffer, state, keys = (
        writer([EDITS[name]])(),
        torch.zeros(9, 3, WIDTH),
        torch.ones(3, WIDTH),
        new_keys(),
    )
    backend = backends.loaded["cpu"]
    run, calls = backend.run_program, []

    def with_another_writer(*arguments):
        result = run(*arguments)
        calls.append(buffer.data[0].add_(1))
        return result

    with attnfast.fused(model):
        for t in range(2, 6):
            model.write(state, keys, buffer, t)
        monkeypatch.setattr(backend, "run_program", with_another_writer)
        model.write(state, keys, buffer, 6)
    assert calls and (buffer[0] == len(calls)).all()


@pytest.mark.parametrize("name", ["assign", "by an index"])
@torch.no_grad()
def test_an_edit_of_a_row_makes_no_copy_of_the_buffer(cpu, name):
    model, buffer, keys = writer([EDITS[name]])(), torch.zeros(9, 3, WIDTH), new_keys()
    with attnfast.fused(model):
        for t in range(2, 8):
            model.write(keys[:, 0], keys, buffer, t)
    (capture,) = cache.captures_of(model.write, in_search=False).kept
    program = capture.runner.executable.program
    whole = program.inputs[-1]
    assert len(whole.shape) == 3 and whole.buffer in written_by(program.step)
    assert all(x == whole for x in views_in(program.operations) if x.extent == whole.extent)


@pytest.mark.parametrize("spelling", ["item", "slice", "add"])
def test_a_gradient_through_an_edit_in_a_frozen_step(cpu, spelling):
    class Noting(Decoder):
        def note(self, state, keys, history, x):
            if spelling == "add":
                history[1] += x
            else:
                history[1 if spelling == "item" else slice(1, 2)] = x
            return self.step(state, keys)

    def use(model):
        x, keys = torch.randn(3, WIDTH, requires_grad=True), new_keys()
        histories = [torch.zeros(3, 3, WIDTH) for _ in range(6)]
        losses = [(model.note(keys[:, 0], keys, y, x) * y).sum() for y in histories]
        return torch.autograd.grad(sum(losses), x)

    assert "tanh scores" in check_same(
        lambda: Noting().requires_grad_(False), use, torch.enable_grad
    )


SLICES = {
    "a window": lambda x, t: x[:3, t : t + 7],
    "a batch, time first": lambda x, t: x[:7, :3].transpose(0, 1),
    "every ninth": lambda x, t: x[::20, ::9],
    "expanded": lambda x, t: x[:1, 5:12].expand(3, -1, -1),
}


@pytest.mark.parametrize("inside", [False, True], ids=["sliced by the loop", "by the step"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("name", SLICES)
def test_only_the_elements_of_a_slice_are_kept(cpu, monkeypatch, name, mode, inside):
    class Slicing(Decoder):
        def sliced(self, state, whole, t):
            return self.step(state, SLICES[name](whole, t))

    def use(model):
        whole, state = torch.randn(60, 60, WIDTH), torch.ones(3, WIDTH)
        for t in range(2, 9):
            whole.data[0, 5 + 4 * (name == "every ninth")] += t == 6 and mode is torch.no_grad
            state = (
                model.sliced(state, whole, t)
                if inside
                else model.step(state, SLICES[name](whole, t))
            )
        return state, state.requires_grad and torch.autograd.grad(state.sum(), model.of_keys.weight)

    kept, make = [0], once_cache.Entry.__init__

    def measured(entry, *arguments):
        make(entry, *arguments)
        kept.extend(x.untyped_storage().nbytes() for x in entry.copies)

    monkeypatch.setattr(once_cache.Entry, "__init__", measured)
    assert "cell (5x)" in check_same(Slicing, use, mode)
    assert max(kept) <= 3 * 7 * WIDTH * 4


@pytest.mark.parametrize(
    "compare",
    [backends.load("cpu").same_bytes, once_cache.same_bytes_in_torch],
    ids=["native", "torch"],
)
@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 3)), min_size=1, max_size=5), st.data())
def test_a_comparison_sees_each_element_of_a_view_and_no_other(compare, dimensions, data):
    dtype = data.draw(st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.int64]))
    whole = torch.randint(99, [size * step for size, step in dimensions]).to(dtype)
    order = data.draw(st.permutations(range(whole.dim())))
    view = whole[tuple([slice(None, None, step) for _, step in dimensions])].permute(order)
    copy = view.clone() if data.draw(st.booleans()) else torch.cat([view, view])
    assert compare([view], [copy])
    whole.view(-1)[data.draw(st.integers(0, whole.numel() - 1))] = 100
    assert compare([view], [copy]) == (100 not in view)


CACHE_EDITS = {
    "scatter": lambda cache, t, x: cache.scatter_(
        2, t[..., None, None].expand(-1, -1, 1, 6), x[:, :, None]
    ),
    "a slot": lambda cache, t, x: cache[:, :, 3].add_(x),
}


@pytest.mark.parametrize("beam", [1, 5])
@pytest.mark.parametrize("name", CACHE_EDITS)
def test_a_cache_in_a_search_is_edited_where_it_lies(cpu, captures_at_once, name, beam):
    embed, output = nn.Embedding(9, 6), nn.Linear(6, 9)

    def step(tokens, state):
        history, t = state
        CACHE_EDITS[name](history, t, embed(tokens))
        return history.sum(2).tanh(), (history, t + 1)

    first = torch.zeros(3, 700, 6), torch.zeros(3, dtype=torch.long)
    check_search(step, first, output, beam=beam, n_best=1)
    assert native_steps(cpu) and not first[0].any()
    program = program_of(step)
    assert [
        x.is_in_place for x in program.step if x.results[0].extent == program.inputs[1].extent
    ] in ([], [True])
    assert program.results[1] == program.inputs[1]
