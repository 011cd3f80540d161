"""Additive attention in the many ways that people spell it, and two decoders around it.

A Spelling names one way for each part. The compile backend's tests use the scores alone, in any
layout. `Decoder` has a loop of its own, for `fused`, and `TokenDecoder` has a step for `generate`.
"""

import collections
import math
import operator

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

BATCH, KEYS, WIDTH, VALUES, STATE, STEPS = 3, 12, 10, 7, 6, 6

# The query's and the key's dimensions, and those of their sum. A decoder has the first.
LAYOUTS = ["b bm bm", "b mb mb", "bn bm bnm", "bn bm bmn", "nb mb nmb", "n m nm", "bn m bnm"]
LAYOUTS += ["ban bam banm"]

# How many dimensions a convolution of the keys moves along, and its taps in each.
CONVOLUTIONS = {"conv 1": (1, 1), "conv 3": (1, 3), "1x1": (2, 1), "3x3": (2, 3)}

# What a loop hands to each step, given the encoder's output time first and batch first.
AGAIN = {
    "same": lambda step, encoded, x: x,
    "permuted": lambda step, encoded, x: encoded.permute(1, 0, 2),
    "copied": lambda step, encoded, x: x.double().to(x.dtype),
    "shrinking": lambda step, encoded, x: x[: BATCH - (step > 3)],
    "beams": lambda step, encoded, x: x[:1].expand(BATCH, -1, -1),
    "gathered": lambda step, encoded, x: x[torch.tensor([1, 1, 1])],
}


def with_size(shape, dim, size):
    return (*shape[:dim], size, *shape[dim:])


# Each inserts a dimension. Those of GROW give it its full size, as cat needs.
GROW = {
    "expand": lambda x, dim, n: x.unsqueeze(dim).expand(with_size(x.shape, dim, n)),
    "expand with -1": lambda x, dim, n: x.unsqueeze(dim).expand(with_size([-1] * x.dim(), dim, n)),
    "copy": lambda x, dim, n: GROW["expand"](x, dim, n).contiguous(),
    "interleave": lambda x, dim, n: x.unsqueeze(dim).repeat_interleave(n, dim),
    "repeat": lambda x, dim, n: x.unsqueeze(dim).repeat(with_size([1] * x.dim(), dim, n)),
    "repeat in front": lambda x, dim, n: x.repeat(n, *[1] * x.dim()).movedim(0, dim),
    "tile": lambda x, dim, n: x.unsqueeze(dim).tile((n, *[1] * (x.dim() - dim))),
}
INSERT = {
    "unsqueeze": lambda x, dim, n: x.unsqueeze(dim),
    "index": lambda x, dim, n: x[(slice(None),) * dim + (None,)],
    "view": lambda x, dim, n: x.contiguous().view(with_size(x.shape, dim, 1)),
    "movedim": lambda x, dim, n: x[None].movedim(0, dim),
} | GROW

# Each is given the query and the key, both (..., H), and an (H, 2H) matrix.
JOIN_GROWN = {
    "cat": lambda q, k, w: functional.linear(torch.cat([q, k], -1), w),
    "cat, bias": lambda q, k, w: functional.linear(torch.cat((k, q), q.dim() - 1), w, w[:, 0]),
    "flat cat": lambda q, k, w: (
        torch.cat([q.flatten(0, -2), k.flatten(0, -2)], 1).mm(w.t()).view(q.shape)
    ),
    "flat sum": lambda q, k, w: (q.flatten(0, -2) + k.reshape(-1, k.size(-1))).view_as(k),
    "flat view": lambda q, k, w: (k.reshape(-1, len(w)) + q.contiguous().view(-1, len(w))).view(
        k.shape
    ),
}
JOIN_ONE_QUERY = {
    "expand_as": lambda q, k, w: q.expand_as(k) + k,
    "in place": lambda q, k, w: operator.iadd(k, q),
}
JOIN = {
    "plus": lambda q, k, w: q + k,
    "key first": lambda q, k, w: k + q,
    "add": lambda q, k, w: torch.add(k, q),
    "minus": lambda q, k, w: q - k,
    "alpha": lambda q, k, w: q.add(k, alpha=0.5),
    "scaled": lambda q, k, w: (q + k + 1) / 2,
    "broadcast_tensors": lambda q, k, w: sum(torch.broadcast_tensors(q, k)),
    "projected sum": lambda q, k, w: (q + k) @ w[:, ::2],
    **JOIN_GROWN,
    **JOIN_ONE_QUERY,
}

# A third term for each key, from the Attention and the weights of earlier steps.
TERM = {
    "coverage": lambda m, history: m.of_term(history[..., None]),
    "coverage, no bias": lambda m, history: m.of_term(history[..., None]),
    "location": lambda m, history: m.of_term(m.location(history[:, None]).transpose(1, 2)),
    "dense": lambda m, history: history[..., None] * m.v,
    "opaque": lambda m, history: (history[..., None] * m.v).sin(),
}

ACTIVATE = {
    "tanh": functional.tanh,
    "torch.tanh": torch.tanh,
    "tanh method": lambda x: x.tanh(),
    "Tanh": nn.Tanh(),
    "tanh in place": torch.tanh_,
    "tanh method in place": lambda x: x.tanh_(),
    "relu": functional.relu,
    "ReLU in place": nn.ReLU(inplace=True),
    "leaky_relu": functional.leaky_relu,
    "LeakyReLU": nn.LeakyReLU(0.2),
    "idle dropout": lambda x: functional.dropout(x.tanh(), 0.5, training=False),
    "idle Dropout": nn.Sequential(nn.Tanh(), nn.Dropout().eval()),
}

# Each is given the activation, a vector, and a layer with one output. Some leave a size of 1.
SCORE = {
    "Linear": lambda x, v, layer: layer(x).squeeze(-1),
    "Linear, no bias": lambda x, v, layer: layer(x).squeeze(-1),
    "convolution": lambda x, v, layer: layer(x.transpose(1, 2))[:, 0],
    "linear": lambda x, v, _: functional.linear(x, v[None]).squeeze(-1),
    "linear, bias": lambda x, v, _: functional.linear(x, v[None], v[:1])[..., 0],
    "matmul": lambda x, v, _: x @ v,
    "column": lambda x, v, _: torch.matmul(x, v.view(-1, 1)),
    "row": lambda x, v, _: v @ x.mT,
    "flat mv": lambda x, v, _: x.reshape(-1, x.shape[-1]).mv(v).view(x.shape[:-1]),
    "bmm": lambda x, v, _: v.repeat(len(x), 1).unsqueeze(1).bmm(x.flatten(1, -2).transpose(1, 2)),
    "bmm, expanded": lambda x, v, _: torch.bmm(
        v.expand(len(x), 1, len(v)), x.flatten(1, -2).permute(0, 2, 1)
    ).squeeze(1),
    "sum": lambda x, v, _: (v * x).sum(-1),
    "normalised": lambda x, v, _: (x * (v / v.norm())).sum(-1),
    "keepdim": lambda x, v, _: torch.sum(x * v.expand_as(x), dim=x.dim() - 1, keepdim=True),
    "mean": lambda x, v, _: (x * v / math.sqrt(3)).mean(-1),
    "no weight": lambda x, v, _: x.sum(-1),
    "einsum": lambda x, v, _: torch.einsum("...h,h->...", x, v),
    "einsum, transposing": lambda x, v, _: torch.einsum("h,ab...h->ba...", v, x).transpose(0, 1),
    "tensordot": lambda x, v, _: torch.tensordot(x, v, 1),
    "vecdot": lambda x, v, _: torch.linalg.vecdot(x, v),
}

# The weights, from the scores and a mask of the real keys.
THEN = {
    "halved": lambda x, real: (x / 2).softmax(1),
    "softmax": lambda x, real: functional.softmax(x, dim=1),
    "scaled": lambda x, real: (x / x.shape[1] ** 0.5).softmax(1),
    "masked": lambda x, real: x.masked_fill_(~real, -torch.inf).softmax(1),
    "renormalised": lambda x, real: (kept := x.softmax(1) * real) / kept.sum(1, keepdim=True),
    "clipped": lambda x, real: (3 * x.tanh()).softmax(1),
}

# The values' weighted sum.
TOTAL = {
    "product": lambda w, x, at: at("product", x * w[..., None]).sum(1),
    "bmm": lambda w, x, at: torch.bmm(w.unsqueeze(1), x).squeeze(1),
    "matmul": lambda w, x, at: torch.matmul(w.unsqueeze(1), x).squeeze(1),
    "einsum": lambda w, x, at: torch.einsum("bm,bmd->bd", w, x),
    "two axes": lambda w, x, at: at("product", w.view(len(w), 1, 3, -1) * grid(x)).sum((2, 3)),
    "a unit axis": lambda w, x, at: at("product", x[:, :, None] * w[..., None, None]).sum((1, 2)),
}

# The first way of each part is the default.
PARTS = {
    "layout": LAYOUTS,
    "projection": ["linear", "once", "joined", "float", *CONVOLUTIONS],
    "again": list(AGAIN),
    "query": list(INSERT),
    "key": list(INSERT),
    "join": list(JOIN),
    "term": [None, "bias", "bias in place", *TERM],
    "activation": list(ACTIVATE),
    "score": list(SCORE),
    "then": list(THEN),
    "total": list(TOTAL),
    "cell": ["GRUCell", "LSTMCell", "GRU 1", "GRU 2", "LSTM 2"],  # with a number of layers
}
Spelling = collections.namedtuple("Spelling", PARTS, defaults=[x[0] for x in PARTS.values()])
DEFAULT = Spelling()


def mixtures(**ways):
    """A strategy for any Spelling that can be fused. A part that is named has only these ways."""
    every = st.builds(Spelling, **{part: st.sampled_from(x) for part, x in (PARTS | ways).items()})
    # With one query for each key, projecting their sum leaves no product to save.
    return every.filter(lambda x: x.join != "projected sum" or "n" in x.layout)


def covering(**ways):
    """The fewest Spellings that have each of the given ways between them."""
    return [
        Spelling(**{part: x[at % len(x)] for part, x in ways.items()})
        for at in range(max(map(len, ways.values())))
    ]


decoder_spellings = mixtures(layout=LAYOUTS[:1], key=["unsqueeze"])

# Where a step calls `at(place, tensor)`, so that a test can interfere.
PLACES = ["values", "keys", "query", "sum", "activation", "scores", "weights", "product", "state"]


def nothing(*given):
    return given[-1]


def grid(values):
    """As an image of three rows, channels first."""
    return values.mT.unflatten(2, (3, KEYS // 3))


class Attention(nn.Module):
    def __init__(self, spelling, width, values=VALUES, state=STATE):
        super().__init__()
        if spelling.join in JOIN_GROWN:
            query, key = (x if x in GROW else "expand" for x in (spelling.query, spelling.key))
            spelling = spelling._replace(query=query, key=key)
        if spelling.join == "in place" and spelling.projection == "once":
            spelling = spelling._replace(join="plus")  # the caller's keys must stay as they are
        self.spelling = spelling
        if spelling.projection in CONVOLUTIONS:
            dims, taps = CONVOLUTIONS[spelling.projection]
            padding = "same" if dims == 1 else taps // 2
            self.of_keys = getattr(nn, f"Conv{dims}d")(values, width, taps, padding=padding)
        else:
            self.of_keys = nn.Linear(values + state * (spelling.projection == "joined"), width)
        self.of_query, self.v = nn.Linear(state, width), nn.Parameter(torch.randn(width))
        features = 3 if spelling.term == "location" else 1
        self.of_term = nn.Linear(features, width, bias=spelling.term != "coverage, no bias")
        self.location = nn.Conv1d(1, 3, 5, padding=2)
        if spelling.score == "convolution":
            self.score = nn.Conv1d(width, 1, 1)
        else:
            self.score = nn.Linear(width, 1, bias=spelling.score != "Linear, no bias")
        matrix = torch.randn(width, 2 * width, generator=torch.Generator())  # for some joins
        self.matrix = nn.Parameter(matrix / width**0.5)

    def project(self, values):
        if isinstance(self.of_keys, nn.Conv2d):
            return self.of_keys(grid(values)).flatten(2).mT
        if isinstance(self.of_keys, nn.Conv1d):
            return self.of_keys(values.permute(0, 2, 1)).permute(0, 2, 1)
        is_cast = self.spelling.projection == "float" and values.dtype == torch.float32
        return self.of_keys(values.float() if is_cast else values)

    def scores(self, query, keys, history, at=nothing):
        """From a query and keys that are projected, unless the projection is "joined"."""
        spelling = self.spelling
        of_query, of_key, of_sum = spelling.layout.split()
        sizes = dict(zip(of_query + of_key, query.shape[:-1] + keys.shape[:-1], strict=True))

        def spread(x, own, how):
            for dim, name in enumerate(of_sum):
                x = x if name in own else INSERT[how](x, dim, sizes[name])
            return x

        if spelling.projection == "joined":
            x = self.of_keys(torch.cat((at("query", spread(query, of_query, "repeat")), keys), 2))
        else:
            query = spread(at("query", query), of_query, spelling.query)
            x = JOIN[spelling.join](query, spread(keys, of_key, spelling.key), self.matrix)
        if spelling.term == "bias":
            x = self.of_term.bias + x
        elif spelling.term == "bias in place":
            x += self.of_term.bias
        elif spelling.term:
            x = x + spread(TERM[spelling.term](self, history), of_key, spelling.key)
        x = at("activation", ACTIVATE[spelling.activation](at("sum", x)))
        return SCORE[spelling.score](x, self.v, self.score)

    def forward(self, state, values, keys, history, at=nothing, real=None):
        """The context and the weights. `keys` is None unless the caller has projected them."""
        if self.spelling.projection == "joined":
            scores = self.scores(state, values, history, at)
        else:
            keys = at("keys", self.project(values) if keys is None else keys[: len(state)])
            scores = self.scores(self.of_query(state), keys, history, at)
        if real is None:
            real = torch.arange(values.shape[1], device=state.device) < values.shape[1] - 2
        weights = THEN[self.spelling.then](at("scores", scores.flatten(1)), real)
        return TOTAL[self.spelling.total](at("weights", weights), values, at), weights


class Recurrent(nn.Module):
    """An Attention and a cell, which both decoders have."""

    def __init__(self, spelling, width, values, state, inputs):
        super().__init__()
        self.spelling, self.attention = spelling, Attention(spelling, width, values, state)
        kind, *layers = spelling.cell.split()
        self.cell = getattr(nn, kind)(inputs, state, *map(int, layers))

    def update(self, x, state):
        if self.spelling.cell == "GRUCell":
            return self.cell(x, state)
        if self.spelling.cell == "LSTMCell":
            return sum(self.cell(x, (state, state / 2)))
        is_lstm = isinstance(self.cell, nn.LSTM)
        stacked = torch.stack([state, -state]) if self.cell.num_layers == 2 else state[None]
        output, new = self.cell(x[None], (stacked, stacked / 2) if is_lstm else stacked)
        return output[0] + (new[1] if is_lstm else new)[0]


class Decoder(Recurrent):
    """Runs a loop over inputs of its own, which are parameters so that they get gradients."""

    def __init__(self, spelling=DEFAULT, seed=0, width=WIDTH):
        torch.manual_seed(seed)
        super().__init__(spelling, width, VALUES, STATE, VALUES)
        self.encoded = nn.Parameter(torch.randn(KEYS, BATCH, VALUES))
        self.first = nn.Parameter(torch.randn(BATCH, STATE))
        # The first is called inside each step, and the second by the loop, with the step's number.
        self.interfere, self.between, self.kept = nothing, nothing, []

    def step(self, state, values, keys, history):
        def at(place, tensor):
            return self.interfere(self, place, tensor)

        context, weights = self.attention(state, at("values", values), keys, history, at)
        return at("state", self.update(context.to(state.dtype), state)), weights

    def forward(self):
        encoded = self.encoded * 1
        whole, state, outputs = encoded.permute(1, 0, 2), self.first * 1, []
        keys = self.attention.project(whole) if self.spelling.projection == "once" else None
        history, self.kept = encoded.new_zeros(whole.shape[:2]) + self.first[0, 0] * 0, []
        for step in range(STEPS):
            values = self.between(self, step, AGAIN[self.spelling.again](step, encoded, whole))
            state, history = state[: len(values)], history[: len(values)]
            state, weights = self.step(state, values, keys, history)
            history = history + weights
            outputs += [state, weights]
        return outputs + self.kept


class TokenDecoder(Recurrent):
    """Has the step, first state and output layer that `generate` takes."""

    def __init__(self, spelling=DEFAULT, width=8, words=11):
        torch.manual_seed(0)
        super().__init__(spelling, width, width, width, 2 * width)
        self.embed, self.output = nn.Embedding(words, width), nn.Linear(width, words)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=2 / width**0.5)
        self.eval()

    @torch.no_grad()
    def first_state(self, count, keys):
        values = torch.randn(count, keys, self.output.in_features)
        return {
            "hidden": torch.randn_like(values[:, 0]),
            "values": values,
            "keys": self.attention.project(values) if self.spelling.projection == "once" else None,
            "history": torch.rand(count, keys),
            "real": torch.arange(keys) <= torch.randint(keys, (count, 1)),
        }

    def step(self, tokens, state):
        *given, real = (x if x is None else x.flatten(0, 1) for x in state.values())
        context, weights = self.attention(*given, real=real)
        hidden = self.update(torch.cat([self.embed(tokens.flatten()), context], 1), given[0])
        state["hidden"] = hidden.unflatten(0, tokens.shape)
        state["history"] = state["history"] + weights.view_as(state["history"])
        return state["hidden"], state
