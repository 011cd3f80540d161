"""An embedding that is looked up at every step gets its gradient once."""

import contextlib
import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import attnfast
from attnfast.core.deferred import matrices

pytestmark = pytest.mark.usefixtures("small_problems_count")

WORDS, WIDTH = 1024, 64


class Speller(nn.Module):
    def __init__(self, tied=False, **options):
        super().__init__()
        self.embed, self.output = nn.Embedding(WORDS, WIDTH, **options), nn.Linear(WIDTH, WORDS)
        if tied:
            self.output.weight = self.embed.weight

    def forward(self, steps):
        # In place, as models scale their embeddings.
        return sum(self.output(self.embed(words).mul_(0.1)).sin().mean() for words in steps)


def once(model, steps):
    return torch.autograd.grad(model(steps), model.embed.weight)[0].to_dense()


def twice(model, steps):
    (first,) = torch.autograd.grad(model(steps), model.embed.weight, create_graph=True)
    return torch.autograd.grad(first.square().sum(), model.embed.weight)[0]


def batched(model, steps):
    seeds = torch.tensor([1.0, -2.0])
    return torch.autograd.grad(model(steps), model.embed.weight, seeds, is_grads_batched=True)[0]


def with_optimiser_steps(model, steps):
    optimiser = torch.optim.SGD(model.parameters(), 1.0)
    for _ in range(3):
        model(steps).backward()
        optimiser.step()
    return model.embed.weight.grad


def report_of_equal_runs(model, run, steps):
    expected = run(copy.deepcopy(model), steps)
    with attnfast.fused(model) as report:
        actual = run(model, steps)
    assert (actual - expected).norm() <= 1e-5 * expected.norm()
    return str(report)


@pytest.mark.parametrize("run", [once, twice, batched, with_optimiser_steps])
@settings(max_examples=4)
@given(
    tied=st.booleans(),
    padding=st.sampled_from([None, 0, -1]),
    shapes=st.lists(st.sampled_from([(), (3,), (2, 1), (2, 5)]), min_size=1, max_size=2),
    dtype=st.sampled_from([torch.int64, torch.int32]),
)
def test_the_gradient_is_eagers(run, tied, padding, shapes, dtype):
    torch.manual_seed(0)
    # Few distinct words, so that they repeat and meet the padding.
    steps = [(torch.randint(-1, 3, shape) % WORDS).to(dtype) for shape in shapes for _ in range(5)]
    report = report_of_equal_runs(Speller(tied, padding_idx=padding), run, steps)
    assert "deferred: embed" in report


@pytest.mark.parametrize("option", ["sparse", "scale_grad_by_freq", "max_norm"])
def test_options_that_change_the_gradient_run_as_written(option):
    steps = torch.randint(3, (6, 5))
    assert "deferred: embed" not in report_of_equal_runs(Speller(**{option: True}), once, steps)


def test_what_is_saved_has_a_bound(monkeypatch):
    monkeypatch.setattr(matrices, "MOST_SAVED_BYTES", 2000)
    assert "deferred: embed" in report_of_equal_runs(Speller(), once, torch.randint(9, (7, 5)))


@pytest.mark.parametrize(("block", "tables"), [(contextlib.nullcontext, 6), (attnfast.fused, 1)])
def test_the_table_is_written_once(block, tables):
    model = Speller()
    with block(model):
        once(model, torch.randint(WORDS, (6, 2)))
    with block(model), torch.profiler.profile() as profile:
        once(model, torch.randint(WORDS, (6, 2)))
    names = [event.name for event in profile.events()]
    assert names.count("aten::embedding_dense_backward") == tables
