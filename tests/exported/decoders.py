"""Small versions of the decoders that people run, in plain PyTorch and in their usual spellings."""

from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional

WORDS, WIDTH, VALUE_WIDTH = 13, 8, 12


class Decoder(nn.Module):
    """A subclass has `build` for its layers, `random_state`, and `advance` on a flat batch."""

    options: ClassVar[dict] = {}  # for `generate`, beside start=1 and end=0

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            self.build()
            for parameter in self.parameters():  # wider than torch's, so that tokens do not tie
                parameter.normal_(std=min(2 / parameter[0].numel() ** 0.5, 0.7))
        self.eval()

    @torch.no_grad()
    def first_state(self, batch, keys):
        return self.random_state(batch, keys)

    def step(self, tokens, state):
        flat = {name: x.flatten(0, 1) for name, x in state.items()}
        features, changed = self.advance(tokens.flatten(), **flat)
        changed = {name: x.unflatten(0, tokens.shape) for name, x in changed.items()}
        return features.unflatten(0, tokens.shape), state | changed


def _lengths(batch, keys):
    return torch.randint(1, keys + 1, (batch,))


def _mask(batch, keys):
    return torch.arange(keys) < _lengths(batch, keys)[:, None]


class TableRecogniser(Decoder):
    """SLANeXt: a GRU cell on the context and a one-hot, with keys projected at every step."""

    def build(self):
        self.of_keys = nn.Linear(VALUE_WIDTH, WIDTH, bias=False)
        self.of_hidden, self.score = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1, bias=False)
        self.cell = nn.GRUCell(VALUE_WIDTH + WORDS, WIDTH)
        self.head, self.output = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)

    def random_state(self, batch, keys):
        return {"hidden": torch.zeros(batch, WIDTH), "image": torch.randn(batch, keys, VALUE_WIDTH)}

    def advance(self, tokens, hidden, image):
        summed = self.of_keys(image.float()) + self.of_hidden(hidden).unsqueeze(1)
        weights = functional.softmax(self.score(torch.tanh(summed)), dim=1, dtype=torch.float32)
        context = torch.matmul(weights.transpose(1, 2), image).squeeze(1)
        one_hot = functional.one_hot(tokens, WORDS).float()
        hidden = self.cell(torch.cat([context, one_hot], 1), hidden)
        return self.head(hidden), {"hidden": hidden}


class Captioner(Decoder):
    """Show, Attend and Tell: ReLU attention, a gate and an LSTM cell. It outputs its weights."""

    def build(self):
        self.embed, self.dropout = nn.Embedding(WORDS, WIDTH), nn.Dropout(0.5)
        self.of_keys, self.of_hidden = nn.Linear(VALUE_WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.score, self.gate = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, VALUE_WIDTH)
        self.cell, self.output = nn.LSTMCell(WIDTH + VALUE_WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)

    def random_state(self, batch, keys):
        hidden, cell = torch.randn(batch, WIDTH), torch.randn(batch, WIDTH)
        return (hidden, cell), torch.randn(batch, keys, VALUE_WIDTH)

    def step(self, tokens, state):
        (hidden, cell), image = state
        hidden, cell, pixels = hidden.flatten(0, 1), cell.flatten(0, 1), image.flatten(0, 1)
        summed = self.of_keys(pixels) + self.of_hidden(hidden).unsqueeze(1)
        weights = self.score(functional.relu(summed)).squeeze(2).softmax(1)
        context = torch.sigmoid(self.gate(hidden)) * (pixels * weights.unsqueeze(2)).sum(1)
        rows = torch.cat([self.embed(tokens.flatten()), context], 1)
        hidden, cell = (x.unflatten(0, tokens.shape) for x in self.cell(rows, (hidden, cell)))
        return self.dropout(hidden), ((hidden, cell), image), weights.unflatten(0, tokens.shape)


class TextRecogniser(Decoder):
    """Scene-text OCR: an LSTM cell on the context and a one-hot that is scattered into zeros."""

    def build(self):
        self.of_keys = nn.Linear(VALUE_WIDTH, WIDTH, bias=False)
        self.of_hidden, self.score = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1, bias=False)
        self.cell, self.output = nn.LSTMCell(VALUE_WIDTH + WORDS, WIDTH), nn.Linear(WIDTH, WORDS)

    def random_state(self, batch, keys):
        state = {"hidden": torch.zeros(batch, WIDTH), "cell": torch.zeros(batch, WIDTH)}
        return state | {"image": torch.randn(batch, keys, VALUE_WIDTH)}

    def advance(self, tokens, hidden, cell, image):
        one_hot = torch.zeros(tokens.size(0), WORDS).scatter_(1, tokens.unsqueeze(1), 1)
        scores = self.score(torch.tanh(self.of_keys(image) + self.of_hidden(hidden).unsqueeze(1)))
        context = torch.bmm(scores.softmax(1).permute(0, 2, 1), image).squeeze(1)
        hidden, cell = self.cell(torch.cat([context, one_hot], 1), (hidden, cell))
        return hidden, {"hidden": hidden, "cell": cell}


class Tutorial(Decoder):
    """The translation tutorial: `nn.GRU` on one step."""

    def build(self):
        self.embed, self.dropout = nn.Embedding(WORDS, WIDTH), nn.Dropout(0.1)
        self.of_keys, self.of_hidden = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.score, self.gru = nn.Linear(WIDTH, 1), nn.GRU(2 * WIDTH, WIDTH, batch_first=True)
        self.output = nn.Linear(WIDTH, WORDS)

    def random_state(self, batch, keys):
        return {"hidden": torch.randn(batch, WIDTH), "encoded": torch.randn(batch, keys, WIDTH)}

    def advance(self, tokens, hidden, encoded):
        embedded, hidden = self.dropout(self.embed(tokens[:, None])), hidden[None]
        summed = self.of_hidden(hidden.permute(1, 0, 2)) + self.of_keys(encoded)
        weights = self.score(torch.tanh(summed)).squeeze(2).unsqueeze(1).softmax(-1)
        top, hidden = self.gru(torch.cat([embedded, torch.bmm(weights, encoded)], 2), hidden)
        return top[:, 0], {"hidden": hidden[0]}


class PointerGenerator(Decoder):
    """A summariser with coverage, which adds its attention to the source's words' probabilities."""

    options: ClassVar[dict] = {"log_softmax": False}
    UNKNOWN, EXTRA_WORDS = 2, 3  # the source has words that the embedding lacks

    def build(self):
        self.embed, self.join = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH + VALUE_WIDTH, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.of_state, self.of_coverage = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(1, WIDTH, False)
        self.score = nn.Linear(WIDTH, 1, bias=False)
        self.switch = nn.Linear(VALUE_WIDTH + 3 * WIDTH, 1)
        self.head, self.words = nn.Linear(WIDTH + VALUE_WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)
        self.output = nn.Identity()

    def random_state(self, batch, keys):
        return {
            "hidden": torch.randn(batch, WIDTH),
            "cell": torch.randn(batch, WIDTH),
            "context": torch.zeros(batch, VALUE_WIDTH),
            "coverage": torch.zeros(batch, keys),
            "keys": torch.randn(batch, keys, WIDTH),
            "encoded": torch.randn(batch, keys, VALUE_WIDTH),
            "mask": _mask(batch, keys).float(),
            "source": torch.randint(WORDS + self.EXTRA_WORDS, (batch, keys)),
        }

    def advance(self, tokens, hidden, cell, context, coverage, keys, encoded, mask, source):
        rows, count, _ = keys.shape
        embedded = self.embed(tokens.masked_fill(tokens >= WORDS, self.UNKNOWN))
        joined = self.join(torch.cat([context, embedded], 1))
        top, (hidden, cell) = self.lstm(joined.unsqueeze(1), (hidden[None], cell[None]))
        both = torch.cat([hidden.view(-1, WIDTH), cell.view(-1, WIDTH)], 1)
        query = self.of_state(both).unsqueeze(1).expand(rows, count, WIDTH).contiguous()
        summed = keys.reshape(-1, WIDTH) + query.view(-1, WIDTH)
        summed = summed + self.of_coverage(coverage.view(-1, 1))
        weights = self.score(torch.tanh(summed)).view(-1, count).softmax(1) * mask
        weights = weights / weights.sum(1, keepdim=True)
        context = torch.bmm(weights.unsqueeze(1), encoded).view(-1, VALUE_WIDTH)
        generates = torch.sigmoid(self.switch(torch.cat([context, both, joined], 1)))
        words = self.words(self.head(torch.cat([top.view(-1, WIDTH), context], 1))).softmax(1)
        extended = torch.cat([generates * words, torch.zeros(rows, self.EXTRA_WORDS)], 1)
        final = extended.scatter_add(1, source, (1 - generates) * weights)
        changed = {"hidden": hidden[0], "cell": cell[0], "context": context}
        return torch.log(final + 1e-12), changed | {"coverage": coverage + weights}


class SpeechBrain(Decoder):
    """A GRU cell and a location term from `Conv1d`, with scaled scores and a mask from lengths."""

    def build(self):
        self.embed, self.cell = nn.Embedding(WORDS, WIDTH), nn.GRUCell(2 * WIDTH, WIDTH)
        self.of_hidden, self.of_location = nn.Linear(WIDTH, WIDTH), nn.Linear(3, WIDTH)
        self.locate, self.score = nn.Conv1d(1, 3, 7, padding=3, bias=False), nn.Linear(WIDTH, 1)
        self.of_context, self.head = nn.Linear(VALUE_WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.output = nn.Linear(WIDTH, WORDS)

    def random_state(self, batch, keys):
        return {
            "hidden": torch.randn(batch, WIDTH),
            "context": torch.zeros(batch, WIDTH),
            "weights": torch.rand(batch, keys).softmax(1),
            "keys": torch.randn(batch, keys, WIDTH),
            "encoded": torch.randn(batch, keys, VALUE_WIDTH),
            "lengths": _lengths(batch, keys),
        }

    def advance(self, tokens, hidden, context, weights, keys, encoded, lengths):
        hidden = self.cell(torch.cat([self.embed(tokens), context], -1), hidden)
        location = self.of_location(self.locate(weights.unsqueeze(1)).transpose(1, 2))
        summed = keys + self.of_hidden(hidden.unsqueeze(1)) + location
        positions = torch.arange(keys.shape[1], dtype=lengths.dtype).expand(len(lengths), -1)
        mask = (positions < lengths.unsqueeze(1)).float()
        scores = self.score(torch.tanh(summed)).squeeze(-1).masked_fill(mask == 0, -torch.inf)
        weights = (scores * 1.5).softmax(-1)
        context = self.of_context(torch.bmm(weights.unsqueeze(1), encoded).squeeze(1))
        features = self.head(torch.cat([context, hidden], 1))
        return features, {"hidden": hidden, "context": context, "weights": weights}


class Espnet(Decoder):
    """A location term from a `Conv2d` of one row, and an LSTM cell."""

    def build(self):
        self.embed, self.cell = nn.Embedding(WORDS, WIDTH), nn.LSTMCell(WIDTH + VALUE_WIDTH, WIDTH)
        self.of_keys, self.of_hidden = nn.Linear(VALUE_WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, False)
        self.locate = nn.Conv2d(1, 3, (1, 7), padding=(0, 3), bias=False)
        self.of_location, self.score = nn.Linear(3, WIDTH, bias=False), nn.Linear(WIDTH, 1)
        self.output = nn.Linear(WIDTH + VALUE_WIDTH, WORDS)

    def random_state(self, batch, keys):
        state = {"hidden": torch.randn(batch, WIDTH), "cell": torch.randn(batch, WIDTH)}
        state |= {"weights": torch.rand(batch, keys).softmax(1), "lengths": _lengths(batch, keys)}
        return state | {"encoded": torch.randn(batch, keys, VALUE_WIDTH)}

    def advance(self, tokens, hidden, cell, weights, lengths, encoded):
        rows, count, _ = encoded.shape
        location = self.locate(weights.view(rows, 1, 1, count)).squeeze(2).transpose(1, 2)
        query = self.of_hidden(hidden).view(rows, 1, WIDTH)
        summed = self.of_location(location) + self.of_keys(encoded) + query
        scores = self.score(torch.tanh(summed)).squeeze(2)
        padding = torch.arange(0, count).unsqueeze(0).expand(rows, count) >= lengths.unsqueeze(-1)
        scores.masked_fill_(padding, -float("inf"))
        weights = functional.softmax(2.0 * scores, dim=1)
        context = torch.sum(encoded * weights.view(rows, count, 1), dim=1)
        hidden, cell = self.cell(torch.cat([self.embed(tokens), context], 1), (hidden, cell))
        changed = {"hidden": hidden, "cell": cell, "weights": weights}
        return torch.cat([hidden, context], -1), changed


class Speller(Decoder):
    """Listen, Attend and Spell: a stacked `nn.LSTM`, and a convolution straight to the width."""

    def build(self):
        self.embed, self.dropout = nn.Embedding(WORDS, WIDTH), nn.Dropout(0.3)
        self.lstm = nn.LSTM(2 * WIDTH, WIDTH, num_layers=2, dropout=0.3, batch_first=True)
        self.of_keys, self.of_query = nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.locate, self.bias = nn.Conv1d(1, WIDTH, 3, padding=1), nn.Parameter(torch.zeros(WIDTH))
        self.score, self.head = nn.Linear(WIDTH, 1), nn.Linear(2 * WIDTH, WIDTH)
        self.output = nn.Linear(WIDTH, WORDS)

    def random_state(self, batch, keys):
        state = {"hidden": torch.randn(batch, 2, WIDTH), "cell": torch.randn(batch, 2, WIDTH)}
        state |= {"context": torch.zeros(batch, WIDTH), "weights": torch.zeros(batch, keys)}
        return state | {"encoded": torch.randn(batch, keys, WIDTH)}

    def advance(self, tokens, hidden, cell, context, weights, encoded):
        rows = torch.cat([self.dropout(self.embed(tokens)), context], 1).unsqueeze(1)
        layers = hidden.transpose(0, 1).contiguous(), cell.transpose(0, 1).contiguous()
        top, (hidden, cell) = self.lstm(rows, layers)
        location = self.locate(weights.unsqueeze(1)).transpose(1, 2)
        summed = self.of_query(top) + self.of_keys(encoded) + location + self.bias
        smoothed = torch.sigmoid(self.score(torch.tanh(summed)).squeeze(-1))
        weights = smoothed / smoothed.sum(-1).unsqueeze(-1)
        context = torch.bmm(weights.unsqueeze(1), encoded).squeeze(1)
        features = torch.tanh(self.head(torch.cat([top.squeeze(1), context], 1)))
        changed = {"hidden": hidden.transpose(0, 1), "cell": cell.transpose(0, 1)}
        return features, changed | {"context": context, "weights": weights}


class MathsRecogniser(Decoder):
    """Handwritten maths: channels first, and an 11x11 convolution of the weights so far."""

    HEIGHT = 3

    def build(self):
        self.embed, self.cell = nn.Embedding(WORDS, WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.of_keys, self.of_hidden = nn.Conv2d(VALUE_WIDTH, WIDTH, 1), nn.Linear(WIDTH, WIDTH)
        self.locate = nn.Conv2d(1, WIDTH, 11, padding=5, bias=False)
        self.of_location, self.score = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, 1)
        self.heads = nn.ModuleList(nn.Linear(size, WIDTH) for size in (WIDTH, WIDTH, VALUE_WIDTH))
        self.output = nn.Linear(WIDTH, WORDS)

    def random_state(self, batch, keys):
        return {
            "hidden": torch.randn(batch, WIDTH),
            "coverage": torch.zeros(batch, 1, self.HEIGHT, keys),
            "image": torch.randn(batch, VALUE_WIDTH, self.HEIGHT, keys),
            "mask": _mask(batch, keys)[:, None, None].repeat(1, 1, self.HEIGHT, 1).float(),
        }

    def advance(self, tokens, hidden, coverage, image, mask):
        embedded = self.embed(tokens)
        hidden = self.cell(embedded, hidden)
        location = self.of_location(self.locate(coverage).permute(0, 2, 3, 1))
        keys = self.of_keys(image).permute(0, 2, 3, 1)
        scores = self.score(torch.tanh(self.of_hidden(hidden)[:, None, None] + location + keys))
        scores = scores - scores.amax((1, 2), keepdim=True)
        weights = torch.exp(scores.squeeze(-1)) * mask.squeeze(1)
        weights = weights / (weights.sum(-1).sum(-1)[:, None, None] + 1e-10)
        context = (weights[:, None] * image).sum(-1).sum(-1)
        features = self.heads[0](hidden) + self.heads[1](embedded) + self.heads[2](context)
        return features, {"hidden": hidden, "coverage": coverage + weights[:, None]}


class IrregularTextRecogniser(Decoder):
    """Show, Attend and Read: every projection is a convolution, and the keys' one is 3x3."""

    HEIGHT = 3

    def build(self):
        self.embed, self.cell = nn.Embedding(WORDS, WIDTH), nn.LSTMCell(WIDTH, WIDTH)
        self.of_keys = nn.Conv2d(VALUE_WIDTH, WIDTH, 3, padding=1)
        self.of_hidden, self.score = nn.Conv2d(WIDTH, WIDTH, 1, bias=False), nn.Conv2d(WIDTH, 1, 1)
        self.output = nn.Linear(WIDTH + VALUE_WIDTH, WORDS)

    def random_state(self, batch, keys):
        state = {"hidden": torch.randn(batch, WIDTH), "cell": torch.randn(batch, WIDTH)}
        return state | {"image": torch.randn(batch, VALUE_WIDTH, self.HEIGHT, keys)}

    def advance(self, tokens, hidden, cell, image):
        hidden, cell = self.cell(self.embed(tokens), (hidden, cell))
        summed = self.of_keys(image) + self.of_hidden(hidden[..., None, None])
        scores = self.score(torch.tanh(summed))
        weights = scores.flatten(1).softmax(-1).view(scores.shape)
        context = (image * weights).sum(dim=(2, 3))
        return torch.cat([hidden, context], 1), {"hidden": hidden, "cell": cell}


class Marian(Decoder):
    """A GRU, attention and a second GRU, with layer normalisation."""

    def build(self):
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.first, self.second = nn.GRUCell(WIDTH, WIDTH), nn.GRUCell(VALUE_WIDTH, WIDTH)
        self.of_keys = nn.Sequential(nn.Linear(VALUE_WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.of_hidden = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.LayerNorm(WIDTH))
        self.vector = nn.Parameter(torch.zeros(WIDTH))
        self.head = nn.Sequential(nn.Linear(2 * WIDTH + VALUE_WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.output = nn.Linear(WIDTH, WORDS)

    def random_state(self, batch, keys):
        state = {"hidden": torch.randn(batch, WIDTH), "mask": _mask(batch, keys)}
        return state | {"encoded": torch.randn(batch, keys, VALUE_WIDTH)}

    def advance(self, tokens, hidden, mask, encoded):
        embedded = self.embed(tokens)
        hidden = self.first(embedded, hidden)
        scores = torch.tanh(self.of_keys(encoded) + self.of_hidden(hidden)[:, None]) @ self.vector
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
        context = torch.matmul(weights[:, None], encoded)[:, 0]
        hidden = self.second(context, hidden)
        return torch.tanh(self.head(torch.cat([embedded, hidden, context], -1))), {"hidden": hidden}


DECODERS: dict[str, type[Decoder]] = {
    "slanext": TableRecogniser,
    "captioning": Captioner,
    "scene text": TextRecogniser,
    "tutorial": Tutorial,
    "pointer-generator": PointerGenerator,
    "speechbrain": SpeechBrain,
    "espnet": Espnet,
    "listen attend spell": Speller,
    "handwritten maths": MathsRecogniser,
    "show attend read": IrregularTextRecogniser,
    "marian": Marian,
}
