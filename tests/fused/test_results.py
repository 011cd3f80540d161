"""A served call returns, edits and leaves behind just what the method would."""

import contextlib
import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast import backends
from attnfast.runtime import once_cache

pytestmark = pytest.mark.usefixtures("small_problems_count")


class Step(nn.Module):
    """Attention, and then whatever `rest` does."""

    def __init__(self, rest):
        super().__init__()
        self.of_state, self.of_keys, self.score = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.embed, self.rest, self.total = nn.Embedding(5, 8), rest, torch.zeros(3, 8)

    def forward(self, state, keys):
        projected = self.of_keys(keys)
        weights = self.score((self.of_state(state)[:, None] + projected).tanh()).softmax(1)
        return self.rest(self, state, (weights * keys).sum(1), projected)


def accumulate(step, state, context, _):
    step.total += context
    step.latest = context.detach()
    return [step.total, step.latest, context]


def edit_a_part(step, state, context, _):
    state[:, 2:5] = context[:, :3]
    return [state[1:], context]


def edit_the_data(step, state, context, _):
    state.data.add_(context.data)
    return [context]


def edit_the_projection(step, state, context, projected):
    projected.mul_(2)
    return [projected, context]


RESTS = {
    "its input": lambda _, state, context, __: [state, state[0], state.t(), context],
    "views": lambda _, __, x, ___: [x[1], x, x.t(), x[:, 1:], x[:1].expand(3, 8), x],
    "only views": lambda _, __, x, ___: [x[1], x[2, 1:]],
    "equal copies": lambda _, state, x, __: [x.clone(), x.clone(), x + 1, x + 1, state.clone()],
    "what never changes": lambda step, _, x, keys: [keys, keys[0], step.score.bias * 2, x],
    "constants": lambda _, __, x, ___: [x.new_zeros(2), x.new_tensor([1.0, 2.0]), x],
    "another layout": lambda _, __, x, ___: [x.t().clone(), x.t().contiguous(), x[None, :, None]],
    "nothing": lambda _, __, x, ___: [x[:0] + 1, x],
    "a size": lambda _, __, x, ___: [x, x.new_full((), x.shape[0] * 2)],
    "random numbers": lambda _, __, x, ___: [torch.rand_like(x), nn.functional.dropout(x)],
    "state on the module": accumulate,
    "an edited part": edit_a_part,
    "edited data": edit_the_data,
    "an edited projection": edit_the_projection,
}


def describe(tensors):
    """Their values and layouts, and which of them are one tensor or share memory."""
    pairs = list(itertools.combinations(tensors, 2))
    strides = [
        [y for y, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in tensors
    ]
    shared = [x.untyped_storage() is y.untyped_storage() for x, y in pairs]
    facts = strides, shared, [x is y for x, y in pairs], [x.requires_grad for x in tensors]
    return [x.detach().clone() for x in tensors], facts


def results_of(rest, block, trains, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        step, keys, seen, last = Step(rest), torch.randn(3, 5, 8), [], []
    with block(step) as report, torch.set_grad_enabled(trains):
        for _ in range(6):
            results = step(state := torch.randn(3, 8, device=device), keys)
            values, facts = describe([state, step.total, *results, *last])
            seen.append((values, (facts, state._version > 0)))
            for result in (last := results):  # no later call may see this
                result.detach().data[(0,) * result.dim() if result.numel() else ...] += 1
    return *zip(*seen, strict=True), str(report)


@pytest.mark.parametrize("name", RESTS)
@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_results_are_like_eagers(cpu, name, trains):
    *expected, _ = results_of(RESTS[name], contextlib.nullcontext, trains)
    *actual, report = results_of(RESTS[name], attnfast.fused, trains)
    torch.testing.assert_close(actual[0], expected[0])
    assert actual[1] == expected[1]
    assert "tanh scores" in report and "passed over" not in report
    assert ("program" in cpu.kernels_run) != trains


@torch.no_grad()
def test_an_edited_tensor_that_shares_its_memory(cpu):
    def run(step):
        torch.manual_seed(0)
        for overlaps in [False] * 4 + [True]:
            state, keys = torch.randn(3, 8), torch.randn(3, 5, 8)
            step.total = torch.from_numpy(state.numpy()) if overlaps else torch.zeros(3, 8)
            result = step(state, keys)
        return result

    step = Step(lambda step, state, context, _: step.total.add_(context) + state)
    expected = run(step)
    with attnfast.fused(step) as report:
        torch.testing.assert_close(run(step), expected)
    assert "tanh scores (2x)" in str(report) and "another of its tensors shares (1x)" in str(report)


@pytest.mark.parametrize("trains", [False, True])
def test_a_bad_index_raises_eagers_error_and_changes_nothing(cpu, trains):
    def rest(step, state, context, _):
        step.latest = context + step.embed(step.word)
        return step.latest

    step, given = Step(rest), (torch.randn(3, 8), torch.randn(3, 5, 8))
    step.word = torch.tensor([1, 2, 3])
    with attnfast.fused(step) as report, torch.set_grad_enabled(trains):
        last = [step(*given) for _ in range(4)][-1]
        step.word[1] = 5
        with pytest.raises(IndexError, match="out of range in self"):
            step(*given)
        assert step.latest is last and torch.is_grad_enabled() == trains
    assert "tanh scores (2x)" in str(report)


@pytest.mark.parametrize(("index", "trains"), [(-1, False), (5, False), (5, True)])
def test_a_call_that_fails_after_drawing_draws_only_once(cpu, index, trains):
    def rest(step, state, context, _):
        return torch.rand_like(context) + context + step.embed.weight[step.word]

    def run():
        torch.manual_seed(0)
        results = []
        for word in [1, 2, 3, 4, index, 1]:
            step.word = torch.tensor([0, word, 0])
            with contextlib.suppress(IndexError), torch.set_grad_enabled(trains):
                results.append(step(*given))
        return results

    step, given = Step(rest), (torch.randn(3, 8), torch.randn(3, 5, 8))
    expected = run()
    with attnfast.fused(step) as report:
        torch.testing.assert_close(run(), expected)
    assert "tanh scores" in str(report)


WHERE = {
    "nothing": lambda _: 0,
    "base": lambda x: x._base is None,
    "is view": lambda x: x._is_view(),
    "offset": lambda x: x.storage_offset(),
    "start of the storage": lambda x: x.as_strided((3, 8), (8, 1), 0),
    "other strides": lambda x: x.as_strided((3, 8), (1, 3)),
}


@pytest.mark.parametrize("name", WHERE)
@torch.no_grad()
def test_a_capture_serves_a_tensor_wherever_it_lies(name):
    step = Step(lambda _, state, context, __: context + WHERE[name](state))
    whole, keys = torch.randn(40), torch.randn(3, 5, 8)
    states = [whole[at : at + 24].view(3, 8) for at in (2, 3, 4, 5, 0, 1)] + [torch.randn(3, 8)]
    expected = [step(state, keys) for state in states]
    with attnfast.fused(step) as report:
        torch.testing.assert_close([step(state, keys) for state in states], expected)
    assert ("tanh scores (5x)" in str(report)) != (name in ("base", "is view", "offset"))


@pytest.mark.parametrize("asks", [False, True])
@torch.no_grad()
def test_the_stride_of_a_single_row_matters_only_to_code_that_asks(asks):
    step = Step((lambda _, x, y, __: y + x.stride(0)) if asks else lambda _, x, y, __: x + y)
    keys = torch.randn(1, 5, 8)
    states = [torch.randn(1, width)[:, :8] for width in (8, 8, 8, 8, 9, 20)]
    expected = [step(state, keys) for state in states]
    with attnfast.fused(step) as report:
        torch.testing.assert_close([step(state, keys) for state in states], expected)
    assert f"tanh scores ({2 if asks else 4}x)" in str(report)


WRITES = {
    "in place": lambda x, at: x[at].add_(1),
    "data": lambda x, at: x.data[at].add_(1),
    "numpy": lambda x, at: x.detach().numpy()[at].__iadd__(1),
}


@pytest.mark.parametrize("in_torch", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@given(
    st.lists(
        st.tuples(st.sampled_from([None, *WRITES]), st.integers(0, 2), st.integers(0, 7)),
        min_size=1,
        max_size=8,
    ),
    st.lists(st.integers(2, 4), min_size=8, max_size=8),
)
def test_a_projection_is_never_stale(monkeypatch, in_torch, mode, edits, rows):
    """As a graphed encoder writes: at the same address, and with the same version."""
    if in_torch:
        monkeypatch.setattr(backends, "for_decoding", lambda _: None)
    step = Step(lambda _, __, context, ___: context)
    with mode(), attnfast.fused(step) as report:
        state, keys = torch.randn(4, 8), torch.randn(4, 5, 8)
        for _ in range(4):
            step(state, keys)
        for (way, which, at), count in zip(edits, rows, strict=False):
            edited = [keys[at % 4].t(), step.of_keys.weight, step.of_keys.bias[:, None]][which]
            WRITES.get(way, lambda *_: None)(edited, at)
            given = state[:count], keys[:count]
            torch.testing.assert_close(step(*given), copy.copy(step)(*given))
    assert f"tanh scores ({2 + len(edits)}x)" in str(report) and "hoisted" in str(report)


@pytest.mark.parametrize(
    "compare",
    [backends.load("cpu").same_bytes, once_cache.same_bytes_in_torch],
    ids=["native", "torch"],
)
@given(st.integers(1, 200_000), st.sampled_from([torch.float32, torch.bfloat16]), st.data())
def test_any_bit_that_differs_shows(compare, size, dtype, data):
    tensor, other = torch.zeros(size, dtype=dtype), torch.full((3,), torch.nan)
    copies = [other.clone(), torch.zeros(size + data.draw(st.integers(0, 9)), dtype=dtype)]
    assert compare([other, tensor], copies)
    tensor[data.draw(st.sampled_from([0, size // 2, size - 1]))] = -0.0
    assert not compare([other, tensor], copies)


ACROSS_ROWS = {
    "divided by their count": lambda step, keys: step.of_keys(keys / len(keys)),
    "tiled": lambda step, keys: step.of_keys(keys.repeat(2, 1, 1)[1:-1][: len(keys)]),
    "normalised": lambda step, keys: step.of_keys(keys / keys.norm()),
    "time first": lambda step, x: step.of_keys(x.transpose(0, 1).reshape(x.shape)),
    "the last": lambda step, keys: step.of_keys(keys + keys[-1]),
    "shifted by their count": lambda step, keys: step.of_keys(keys + keys.shape[0]),
    "the last, expanded": lambda step, x: step.of_keys(x[-1].expand(x.shape[0], -1, -1)),
    "regrouped": lambda step, x: step.of_keys(x.reshape(6, x.shape[0], 8).transpose(0, 1)),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_fewer_rows_reuse_only_what_was_computed_row_by_row(cpu, name, trains):
    class Mixing(Step):
        def forward(self, state, keys):
            return self.score((self.of_state(state)[:, None] + self.rest(self, keys)).tanh())

    step, state, keys = Mixing(ACROSS_ROWS[name]), torch.randn(5, 8), torch.randn(5, 6, 8)
    expected = [step(state[:n], keys[:n]) for n in (5, 5, 5, 5, 4, 3)]
    with attnfast.fused(step) as report, torch.set_grad_enabled(trains):
        actual = [step(state[:n], keys[:n]) for n in (5, 5, 5, 5, 4, 3)]
    torch.testing.assert_close(actual, expected)
    reads_a_small_part = trains and "the last" in name  # for which training hoists nothing
    assert ("projection of the keys (1x)" in str(report)) != reads_a_small_part
