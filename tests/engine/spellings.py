"""A decoder in plain PyTorch, with its attention spelled in the ways that people spell it."""

import torch
from torch import nn
from torch.nn import functional

# Each way of spelling each part. The first is the default.
PARTS = {
    "keys": ["linear", "conv 1", "conv 3", "half of a cat", "done by the caller", "float"],
    "query": ["unsqueeze", "expand", "repeat", "flat"],
    "third": [None, "coverage", "location"],
    "activation": ["tanh", "relu"],
    "score": ["linear", "no bias", "conv", "bmm", "matmul"],
    "then": ["softmax", "scaled", "masked_fill", "renormalised", "clipped"],
    "total": ["bmm", "matmul", "multiply", "two axes"],
    "cell": ["GRUCell", "LSTMCell", "GRU", "LSTM"],
}


class Decoder(nn.Module):
    def __init__(self, width=8, words=11, **spelling):
        super().__init__()
        torch.manual_seed(0)
        vars(self).update({part: ways[0] for part, ways in PARTS.items()} | spelling)
        self.width, self.embed = width, nn.Embedding(words, width)
        self.of_state, self.of_keys = nn.Linear(width, width), nn.Linear(width, width)
        self.of_both = nn.Linear(2 * width, width)
        self.convolve_keys = nn.Conv1d(
            width, width, 3 if self.keys == "conv 3" else 1, padding="same"
        )
        self.of_coverage, self.of_location = nn.Linear(1, width, False), nn.Linear(3, width)
        self.locate = nn.Conv1d(1, 3, 5, padding=2)
        self.to_score = nn.Linear(width, 1, bias=self.score != "no bias")
        self.convolve_score, self.vector = nn.Conv1d(width, 1, 1), nn.Parameter(torch.randn(width))
        layers = {"num_layers": 2} if self.cell == "LSTM" else {}
        self.recur = getattr(nn, self.cell)(2 * width, width, **layers)
        self.output = nn.Linear(width, words)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=2 / width**0.5)
        self.eval()

    @torch.no_grad()
    def first_state(self, count, keys):
        encoded = torch.randn(count, keys, self.width)
        state = {"hidden": torch.randn(count, 4, self.width), "coverage": torch.rand(count, keys)}
        state |= {"encoded": encoded, "real": torch.arange(keys) <= torch.randint(keys, (count, 1))}
        return state | {
            "keys": self.of_keys(encoded) if self.keys == "done by the caller" else None
        }

    def step(self, tokens, state):
        flat = {name: x.flatten(0, 1) for name, x in state.items() if x is not None}
        weights = self.weigh(self.scores(flat), flat["real"])
        rows = torch.cat([self.embed(tokens.flatten()), self.context(weights, flat["encoded"])], 1)
        top, hidden = self.update(rows, flat["hidden"])
        state["hidden"] = hidden.unflatten(0, tokens.shape)
        state["coverage"] = state["coverage"] + weights.view_as(state["coverage"])
        return top.unflatten(0, tokens.shape), state

    def scores(self, flat):
        encoded, query, coverage = flat["encoded"], flat["hidden"][:, 0], flat["coverage"]
        rows, keys, width = encoded.shape
        if self.keys == "half of a cat":
            summed = self.of_both(torch.cat([query[:, None].repeat(1, keys, 1), encoded], 2))
        elif self.query == "flat":
            query = self.of_state(query).unsqueeze(1).expand(rows, keys, width).contiguous()
            summed = self.project(flat).reshape(-1, width) + query.view(-1, width)
            summed = summed.view(rows, keys, width)
        else:
            query = self.of_state(query).unsqueeze(1)
            query = query.expand(-1, keys, -1) if self.query == "expand" else query
            summed = self.project(flat) + (
                query.repeat(1, keys, 1) if self.query == "repeat" else query
            )
        if self.third == "coverage":
            summed = summed + self.of_coverage(coverage[..., None])
        elif self.third == "location":
            summed = summed + self.of_location(self.locate(coverage[:, None]).transpose(1, 2))
        hidden = torch.tanh(summed) if self.activation == "tanh" else functional.relu(summed)
        if self.score == "conv":
            return self.convolve_score(hidden.transpose(1, 2)).squeeze(1)
        if self.score == "bmm":
            return self.vector.repeat(rows, 1).unsqueeze(1).bmm(hidden.transpose(1, 2)).squeeze(1)
        return hidden @ self.vector if self.score == "matmul" else self.to_score(hidden).squeeze(2)

    def project(self, flat):
        if self.keys.startswith("conv"):
            return self.convolve_keys(flat["encoded"].permute(0, 2, 1)).permute(0, 2, 1)
        if self.keys == "done by the caller":
            return flat["keys"]
        return self.of_keys(flat["encoded"].float() if self.keys == "float" else flat["encoded"])

    def weigh(self, scores, real):
        if self.then == "scaled":
            scores = scores / scores.shape[1] ** 0.5
        elif self.then == "masked_fill":
            scores.masked_fill_(~real, -torch.inf)
        elif self.then == "clipped":
            scores = 10 * torch.tanh(scores)
        elif self.then == "renormalised":
            weights = scores.softmax(1) * real
            return weights / weights.sum(1, keepdim=True)
        return functional.softmax(scores, dim=1)

    def context(self, weights, values):
        if self.total == "multiply":
            return (values * weights[..., None]).sum(1)
        if self.total == "two axes":
            return (values[:, :, None] * weights[..., None, None]).sum((1, 2))
        multiply = torch.bmm if self.total == "bmm" else torch.matmul
        return multiply(weights.unsqueeze(1), values).squeeze(1)

    def update(self, rows, hidden):
        """hidden has room for two layers of an LSTM."""
        if self.cell == "GRUCell":
            new = [self.recur(rows, hidden[:, 0])]
        elif self.cell == "LSTMCell":
            new = self.recur(rows, (hidden[:, 0], hidden[:, 1]))
        elif self.cell == "GRU":
            new = self.recur(rows[None], hidden[None, :, 0].contiguous())[1].unbind()
        else:
            state = [x.contiguous() for x in hidden.transpose(0, 1).chunk(2)]
            new = torch.cat(self.recur(rows[None], state)[1]).unbind()
        return new[0], torch.cat([torch.stack(new, 1), hidden[:, len(new) :]], 1)
