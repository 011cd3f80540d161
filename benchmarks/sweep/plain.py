"""The peers: attention as a careful user writes it in PyTorch.

Keys are projected once, a mask is inverted once, and under autocast the values are cast once.
Nothing guards against NaN in the padding or a query without keys. `hidden` is an inverted mask.
"""

import torch
from torch import nn
from torch.nn import functional

ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "leaky_relu": functional.leaky_relu}


def hidden_keys(keys, mask=None, key_lengths=None):
    if key_lengths is not None:
        return torch.arange(keys.shape[-2], device=keys.device) >= key_lengths.unsqueeze(1)
    return None if mask is None else ~mask


def for_queries(hidden, queries):
    return hidden.unsqueeze(1) if queries and hidden is not None and hidden.dim() == 2 else hidden


def additive_scores(query, key, weight, activation=torch.tanh, term=None):
    key = key if query.dim() < key.dim() else key.unsqueeze(-3)
    summed = query.unsqueeze(-2) + key
    return activation(summed if term is None else summed + term) @ weight


def dot_scores(query, key):
    if query.dim() == 3:
        return torch.bmm(query, key.mT)
    return torch.bmm(query.unsqueeze(1), key.mT).squeeze(1)


def weigh(scores, value, hidden=None, dropout=0.0):
    weights = (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1)
    dropped = functional.dropout(weights, dropout) if dropout else weights
    if dropped.dim() == value.dim():
        return dropped @ value, weights
    return torch.bmm(dropped.unsqueeze(1), value).squeeze(1), weights


class Layer(nn.Module):
    """It has the parameters of the attnfast layer that it is made from."""

    def __init__(self, layer):
        super().__init__()
        for name, part in [*layer.named_children(), *layer.named_parameters(recurse=False)]:
            setattr(self, name, part)
        self.dropout = getattr(layer, "dropout", 0.0)


class Additive(Layer):
    def __init__(self, layer):
        super().__init__(layer)
        self.activation = ACTIVATIONS[layer.activation]
        self.normalize = layer.scale is not None

    def prepare(self, keys, values):
        key, weight = self.key_proj(keys), self.weight
        weight = self.scale * weight / weight.norm() if self.normalize else weight
        return key, values.to(key.dtype), weight

    def forward(self, query, memory, hidden):
        key, value, weight = memory
        scores = additive_scores(self.query_proj(query), key, weight, self.activation)
        return weigh(scores, value, hidden, self.dropout)


class Location(Additive):
    def __init__(self, layer):
        super().__init__(layer)
        self.history = layer.history

    def forward(self, query, memory, hidden, state):
        key, value, weight = memory
        if state is None:
            state = query.new_zeros(len(key), 1 + (self.history == "both"), key.shape[1])
        term = self.location_proj(self.location_conv(state).mT)
        scores = additive_scores(self.query_proj(query), key, weight, term=term)
        context, weights = weigh(scores, value, hidden, self.dropout)
        if self.history == "both":
            return context, weights, torch.stack([weights, state[:, 1] + weights], 1)
        latest = weights.unsqueeze(1)
        return context, weights, latest if self.history == "previous" else state + latest


class Pointer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.pointer, self.clip = Additive(layer.pointer), layer.clip
        self.glimpse = Additive(layer.glimpse) if layer.glimpses else None
        self.query_proj = layer.pointer.query_proj

    def prepare(self, keys):
        glimpsed = None if self.glimpse is None else self.glimpse.prepare(keys, keys)
        return self.pointer.key_proj(keys), self.pointer.weight, glimpsed

    def forward(self, query, memory, hidden):
        key, weight, glimpsed = memory
        if glimpsed is not None:
            query, _ = self.glimpse(query, glimpsed, hidden)
        scores = additive_scores(self.query_proj(query), key, weight)
        if self.clip is not None:
            scores = self.clip * scores.tanh()
        return (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).log_softmax(
            -1
        )


class Luong(Layer):
    def __init__(self, layer, by_sdpa=False):
        super().__init__(layer)
        self.score, self.by_sdpa = layer.score, by_sdpa
        self.scale = layer.query_dim**-0.5 if layer.score.startswith("scaled") else 1.0

    def prepare(self, keys, values):
        key = self.key_proj(keys) if self.score.endswith("general") else keys
        if torch.is_autocast_enabled(key.device.type):
            key = key.bfloat16()
            values = key if values is keys and self.score.endswith("dot") else values.bfloat16()
        return key, values

    def forward(self, query, memory, hidden):
        key, value = memory
        if self.by_sdpa:
            rows = query.view(len(query), 1, -1, query.shape[-1])
            mask = None if hidden is None else ~hidden.view(len(query), 1, -1, key.shape[1])
            given = rows, key.unsqueeze(1), value.unsqueeze(1), mask
            context = functional.scaled_dot_product_attention(*given, scale=self.scale)
            return context.view(*query.shape[:-1], -1), None
        if self.score == "location":
            scores = self.location(query)[..., : key.shape[1]]
        else:
            scores = dot_scores(query if self.scale == 1 else query * self.scale, key)
        return weigh(scores, value, hidden, self.dropout)


class Multihead(Layer):
    """For a batch that comes first. Dot products go to SDPA unless the weights are needed."""

    def __init__(self, layer):
        super().__init__(layer)
        self.heads, self.score = layer.num_heads, layer.score
        self.scale = layer.head_dim**-0.5 if layer.score == "scaled_dot" else 1.0

    def split(self, rows):
        return rows.view(len(rows), -1, self.heads, rows.shape[-1] // self.heads).transpose(1, 2)

    def prepare(self, keys, ignored):
        weights, biases = self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3)
        key, value = (self.split(functional.linear(keys, weights[i], biases[i])) for i in (1, 2))
        hidden = None if ignored is None else ignored[:, None, None]
        allowed = None if ignored is None else ~hidden
        return key.contiguous(), value.contiguous(), weights[0], biases[0], hidden, allowed

    def forward(self, query, memory, need_weights):
        key, value, weight, bias, hidden, allowed = memory
        heads, weights = self.split(functional.linear(query, weight, bias)), None
        if self.score == "additive":
            summed = heads.unsqueeze(3) + key.unsqueeze(2)
            scores = (summed.tanh() @ self.score_weight[:, None, :, None]).squeeze(-1)
            context, weights = weigh(scores, value, hidden, self.dropout)
        elif need_weights:
            context, weights = weigh((heads * self.scale) @ key.mT, value, hidden, self.dropout)
        else:
            given = heads, key, value, allowed, self.dropout
            context = functional.scaled_dot_product_attention(*given, scale=self.scale)
        output = self.out_proj(context.transpose(1, 2).reshape(query.shape))
        if not need_weights:
            return output, None
        return output, weights.mean(1) if query.dim() == 3 else weights.mean(1).squeeze(1)
