"""Whatever is pure before the keys' projection is hoisted with it, and nothing else is."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.fused.small import WIDTH, Decoder, check_same, new_keys

pytestmark = pytest.mark.usefixtures("small_problems_count")


class Prepared(Decoder):
    """Its keys go through `prepare` at every step."""

    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.first, self.pair = prepare, *[nn.Linear(WIDTH, x) for x in (WIDTH, 24)]
        self.batch_norm, self.group_norm = nn.BatchNorm1d(WIDTH), nn.GroupNorm(3, WIDTH)
        self.instance_norm = nn.InstanceNorm1d(WIDTH, track_running_stats=True)
        self.places, self.limited = nn.Embedding(9, WIDTH), nn.Embedding(9, WIDTH, max_norm=1.0)
        self.stack = nn.GRU(WIDTH, WIDTH, 2, batch_first=True, dropout=0.5)
        self.register_buffer("table", torch.randn(9, WIDTH))
        self.register_buffer("padding", torch.rand(3, 7, 1) < 0.3)

    def step(self, state, keys):
        projected = self.of_keys(self.prepare(self, keys))
        scores = self.score(torch.tanh(self.of_query(state)[:, None] + projected))
        return self.cell((scores.softmax(1) * keys).sum(1), state)


def places(keys):
    return torch.arange(keys.shape[1])


def gated(model, keys):
    values, gates = model.pair(keys).chunk(2, -1)
    return values * gates.sigmoid() - keys.max(1, keepdim=True).values


def edited_in_place(model, keys):
    keys = model.first(keys)
    keys += model.table[: keys.shape[1]]
    return functional.relu(keys, inplace=True).flip(1)


def normed(model, keys):
    keys = model.group_norm(model.batch_norm(keys.mT))
    return functional.layer_norm(functional.avg_pool1d(keys, 3, 1, 1).mT, [WIDTH])


PURE = {
    "idle dropout": lambda _, x: functional.dropout(x, 0.5, training=False),
    "activations": lambda _, x: functional.normalize(functional.gelu(x).sigmoid().relu(), dim=-1),
    "norms and pooling": normed,
    "positions and a mask": lambda m, x: (x + m.places(places(x))).masked_fill(m.padding, 0),
    "several results": gated,
    "edits of its own results": edited_in_place,
}


def edits_the_keys(_, keys):
    return functional.dropout(keys, 0.5, training=False).mul_(0.9) * 1


IMPURE = {
    "dropout": lambda _, x: functional.dropout(x, 0.5),
    "a network's dropout": lambda m, x: x + m.stack(x[:, :1])[0],
    "noise": lambda _, x: x + torch.randn(WIDTH),
    "random slopes": lambda _, x: functional.rrelu(x, training=True),
    "a batch norm that learns": lambda m, x: m.batch_norm(x.mT).mT,
    "an instance norm that learns": lambda m, x: m.instance_norm(x.mT).mT,
    "an embedding that edits itself": lambda m, x: x + m.limited(places(x)),
    "an edited buffer": lambda m, x: x + m.table.mul_(0.9)[0],
}


def run(model, trains):
    """Two batches of one shape. Gives all that they leave behind."""
    results = []
    for _ in range(2):
        state = model(keys := new_keys().requires_grad_(trains))
        if trains:
            state.sin().sum().backward()
        results += [state, keys.grad]
    gradients = [x.grad for x in model.parameters() if x.grad is not None]
    return results, gradients, model.state_dict(), torch.rand(1)


def mode_of(trains):
    return torch.enable_grad if trains else torch.no_grad


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", PURE)
def test_what_is_pure_is_hoisted(cpu, name, trains):
    report = check_same(
        lambda: Prepared(PURE[name]).eval(), lambda x: run(x, trains), mode_of(trains)
    )
    assert "hoisted: of_keys: projection of the keys" in report


@pytest.mark.parametrize("name", IMPURE)
def test_what_has_an_effect_runs_at_every_step(cpu, name):
    report = check_same(lambda: Prepared(IMPURE[name]), lambda x: run(x, True), torch.enable_grad)
    assert "tanh scores" in report and "hoisted: of_keys" not in report


def test_statistics_that_the_step_updates_are_not_invariant(cpu):
    def prepare(model, keys):
        model.batch_norm(keys.mT)
        return keys - model.batch_norm.running_mean

    report = check_same(lambda: Prepared(prepare), lambda x: run(x, True), torch.enable_grad)
    assert "tanh scores" in report and "hoisted: of_keys" not in report


@pytest.mark.parametrize("trains", [False, True])
def test_an_edit_through_idle_dropout_reaches_the_keys(cpu, trains):
    class Editing(Prepared):
        def step(self, state, keys):
            scores = self.score(torch.tanh(self.of_query(state)[:, None] + self.of_keys(keys * 1)))
            return self.cell((scores.softmax(1) * edits_the_keys(self, keys)).sum(1), state)

    def use(model):
        return model(keys := new_keys()), keys

    assert "tanh scores" in check_same(lambda: Editing(None), use, mode_of(trains))


def test_a_result_that_is_read_before_its_edit(cpu):
    def prepare(model, keys):
        own = model.first(keys)
        return own * 2 + own.view(-1).relu_().view_as(keys) + own

    report = check_same(lambda: Prepared(prepare), lambda x: run(x, True), torch.enable_grad)
    assert "hoisted: first" in report and "hoisted: of_keys" not in report


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("mixes", [False, True])
def test_a_shrinking_batch_reuses_rows_that_were_kept_apart(cpu, trains, mixes):
    def prepare(_, keys):
        return keys.softmax(0) if mixes else functional.gelu(keys).sigmoid()

    def use(model):
        state, keys = torch.randn(5, WIDTH), new_keys(5)
        return [model.step(state[:n], keys[:n]) for n in (5, 5, 5, 5, 4, 3)]

    report = check_same(lambda: Prepared(prepare), use, mode_of(trains))
    assert f"projection of the keys ({1 if mixes else 3}x)" in report


@pytest.mark.parametrize(("rows", "is_hoisted"), [(90, True), (900, False)])
def test_a_table_is_compared_only_if_the_projection_is_worth_it(cpu, rows, is_hoisted):
    def make():
        model = Prepared(lambda m, x: x + m.table[: x.shape[1]])
        model.table = torch.randn(rows, WIDTH)
        return model

    report = check_same(make, lambda x: x(new_keys(20)), torch.enable_grad)
    assert ("hoisted: of_keys" in report) == is_hoisted
