"""One decoder in every spelling, with places at which a test can interfere."""

import contextlib
import copy
import threading
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import attnfast
from attnfast import accuracy, heuristics

BATCH, KEYS, WIDTH, VALUES, STATE, STEPS = 3, 12, 10, 7, 6, 6

CHOICES = {
    "projection": ["linear", "once", "joined", "1x1", "3x3"],
    "again": ["same", "permuted", "copied", "shrinking", "beams", "gathered"],
    "query": ["unsqueeze", "expand", "repeat", "flattened", "in place"],
    "term": [None, "coverage", "location", "dense"],
    "activation": ["tanh", "relu", "leaky_relu", "tanh_", "relu in place", "idle dropout"],
    "score": ["linear", "convolution", "bmm", "matmul", "sum", "normalised"],
    "then": ["softmax", "masked", "renormalised", "clipped"],
    "total": ["bmm", "matmul", "product", "two axes", "einsum"],
    "cell": ["GRUCell", "LSTMCell", "GRU", "LSTM"],
}


@dataclass(frozen=True)
class Spelling:
    projection: str = "linear"
    again: str = "same"
    query: str = "unsqueeze"
    term: str | None = None
    activation: str = "tanh"
    score: str = "linear"
    then: str = "softmax"
    total: str = "product"
    cell: str = "GRUCell"


spellings = st.builds(Spelling, **{name: st.sampled_from(x) for name, x in CHOICES.items()})
PLACES = ["values", "keys", "query", "sum", "activation", "scores", "weights", "product", "state"]


def let_small_problems_count(setattr):
    setattr(heuristics, "SMALLEST_FUSED_IN_TRAINING", 0)
    setattr(heuristics, "SMALLEST_HOISTED_IN_TRAINING", 0)
    setattr(heuristics, "SMALLEST_WORK", 0)
    setattr(heuristics, "SMALLEST_LAYER", 0)


def nothing(decoder, place, tensor):
    return tensor


class Attention(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling, size = spelling, 3 if spelling.projection == "3x3" else 1
        if spelling.projection in ("1x1", "3x3"):
            self.of_keys = nn.Conv2d(VALUES, WIDTH, size, padding=size // 2)
        else:
            self.of_keys = nn.Linear(VALUES + STATE * (spelling.projection == "joined"), WIDTH)
        self.of_query, self.v = nn.Linear(STATE, WIDTH), nn.Parameter(torch.randn(WIDTH))
        self.of_term = nn.Linear(1 if spelling.term == "coverage" else 3, WIDTH)
        self.location = nn.Conv1d(1, 3, 5, padding=2)
        self.score = (
            nn.Conv1d(WIDTH, 1, 1) if spelling.score == "convolution" else nn.Linear(WIDTH, 1)
        )

    def project(self, values):
        if not isinstance(self.of_keys, nn.Conv2d):
            return self.of_keys(values)
        return self.of_keys(values.mT.unflatten(2, (3, KEYS // 3))).flatten(2).mT

    def add(self, state, values, keys, at):
        rows, how = len(state), self.spelling.query
        if self.spelling.projection == "joined":
            tiled = state.unsqueeze(1).repeat(1, KEYS, 1)
            return self.of_keys(torch.cat((at("query", tiled), values), 2))
        own = keys is None
        keys = at("keys", self.project(values) if own else keys[:rows])
        query = at("query", self.of_query(state)).unsqueeze(1)
        if how == "flattened":
            tiled = query.expand(rows, KEYS, WIDTH).contiguous().view(-1, WIDTH)
            return (keys.reshape(-1, WIDTH) + tiled).view(rows, KEYS, WIDTH)
        if how == "in place" and own:
            keys += query
            return keys
        if how == "expand":
            query = query.expand_as(keys)
        return (query.repeat(1, KEYS, 1) if how == "repeat" else query) + keys

    def reduce(self, x):
        how = self.spelling.score
        if how == "linear":
            return self.score(x).squeeze(2)
        if how == "convolution":
            return self.score(x.transpose(1, 2))[:, 0]
        if how == "bmm":
            return torch.bmm(self.v.expand(len(x), 1, WIDTH), x.permute(0, 2, 1)).squeeze(1)
        if how == "matmul":
            return x @ self.v
        return (x * (self.v / self.v.norm() if how == "normalised" else self.v)).sum(-1)

    def forward(self, state, values, keys, history, at):
        spelling = self.spelling
        summed = self.add(state, values, keys, at)
        if spelling.term == "coverage":
            summed = summed + self.of_term(history[..., None])
        elif spelling.term == "location":
            summed = summed + self.of_term(self.location(history[:, None]).transpose(1, 2))
        elif spelling.term == "dense":
            summed = summed + history[..., None] * self.v
        activate = {
            "tanh_": torch.tanh_,
            "relu in place": nn.ReLU(inplace=True),
            "idle dropout": nn.Sequential(nn.Tanh(), nn.Dropout().eval()),
        }.get(spelling.activation) or getattr(functional, spelling.activation)
        scores = at("scores", self.reduce(at("activation", activate(at("sum", summed)))))
        real = torch.arange(KEYS, device=state.device) < KEYS - 2
        if spelling.then == "masked":
            scores.masked_fill_(~real, -torch.inf)
        weights = (3 * scores.tanh() if spelling.then == "clipped" else scores / 2).softmax(1)
        if spelling.then == "renormalised":
            weights = weights * real
            weights = weights / weights.sum(1, keepdim=True)
        return self.total(at("weights", weights), values, at), weights

    def total(self, weights, values, at):
        how = self.spelling.total
        if how == "einsum":
            return torch.einsum("bm,bmd->bd", weights, values)
        if how in ("bmm", "matmul"):
            return getattr(torch, how)(weights.unsqueeze(1), values).squeeze(1)
        if how == "product":
            return at("product", values * weights[..., None]).sum(1)
        grid = values.mT.unflatten(2, (3, -1))
        return at("product", weights.view(len(weights), 1, 3, -1) * grid).sum((2, 3))


class Decoder(nn.Module):
    def __init__(self, spelling=Spelling(), seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.spelling, self.attention = spelling, Attention(spelling)
        layers = [] if spelling.cell.endswith("Cell") else [2]
        self.cell = getattr(nn, spelling.cell)(VALUES, STATE, *layers)
        self.encoded = nn.Parameter(torch.randn(KEYS, BATCH, VALUES))
        self.first = nn.Parameter(torch.randn(BATCH, STATE))
        # The first is called inside each step, and the second by the loop, with the step's number.
        self.interfere, self.between, self.kept = nothing, nothing, []

    def values_at(self, step, encoded, values):
        how = self.spelling.again
        if how == "permuted":
            return encoded.permute(1, 0, 2)
        if how == "shrinking":
            return values[: BATCH - (step > 3)]
        if how == "beams":
            return values[:1].expand(BATCH, -1, -1)
        if how == "gathered":
            return values[torch.tensor([1, 1, 1])]
        return values.double().to(values.dtype) if how == "copied" else values

    def update(self, context, state):
        is_lstm = "LSTM" in self.spelling.cell
        if self.spelling.cell.endswith("Cell"):
            return (
                sum(self.cell(context, (state, state / 2)))
                if is_lstm
                else self.cell(context, state)
            )
        stacked = torch.stack([state, -state])
        output, new = self.cell(context[None], (stacked, stacked / 2) if is_lstm else stacked)
        return output[0] + (new[1] if is_lstm else new)[0]

    def step(self, state, values, keys, history):
        def at(place, tensor):
            return self.interfere(self, place, tensor)

        context, weights = self.attention(state, at("values", values), keys, history, at)
        return at("state", self.update(context.to(state.dtype), state)), weights

    def forward(self):
        encoded = self.encoded * 1
        whole, state, outputs = encoded.permute(1, 0, 2), self.first * 1, []
        keys = self.attention.project(whole) if self.spelling.projection == "once" else None
        history, self.kept = encoded.new_zeros(BATCH, KEYS) + self.first[0, 0] * 0, []
        for step in range(STEPS):
            values = self.between(self, step, self.values_at(step, encoded, whole))
            state, history = state[: len(values)], history[: len(values)]
            state, weights = self.step(state, values, keys, history)
            history = history + weights
            outputs += [state, weights]
        return outputs + self.kept


def in_a_thread(function, x):
    results, modes = [], (torch.is_inference_mode_enabled(), torch.is_grad_enabled())

    def run():
        with torch.inference_mode(modes[0]), torch.set_grad_enabled(modes[1]):
            results.append(function(x))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return results[0]


def loss_of(outputs):
    return sum((x.float() + 1).sin().sum() for x in outputs if x.requires_grad)


def gradients(model):
    return [torch.zeros_like(x) if x.grad is None else x.grad.clone() for x in model.parameters()]


def train(model):
    outputs = model()
    loss_of(outputs).backward()
    return outputs + gradients(model)


def infer(model):
    with torch.no_grad():
        return model()


def infer_strictly(model):
    with torch.inference_mode():
        return model()


def assert_as_eager(model, run, calls=2):
    """run(a copy) in a block obeys the accuracy rule. Gives the report."""

    def results(dtype, block):
        own = copy.deepcopy(model).to(dtype)
        torch.manual_seed(0)
        with block(own) as report:
            tensors = [x for _ in range(calls) for x in run(own)]
            assert {type(x) for x in tensors} == {torch.Tensor}
        return [x.detach() for x in tensors], report

    same_dtype, _ = results(torch.float32, contextlib.nullcontext)
    exact, _ = results(torch.float64, contextlib.nullcontext)
    actual, report = results(torch.float32, attnfast.fused)
    for index, three in enumerate(zip(actual, exact, same_dtype, strict=True)):
        assert torch.equal(three[0].isinf(), three[2].isinf())  # masked scores may be kept
        three = [x.masked_fill(x.isinf(), 0) for x in three]
        assert accuracy.violation(*three) is None, (index, accuracy.violation(*three), report)
    assert "capture failed" not in str(report) and "it raised" not in str(report), report
    return str(report)
