"""Decoders in the ways that people write them. None of them knows of attnfast.

Each is made with its sizes, and holds its own inputs: calling it gives a loss and then outputs.
`project_once` is the edit that a careful user would make by hand, in plain PyTorch.
"""

import torch
from torch import nn
from torch.nn import functional


class Decoder(nn.Module):
    project_once = False

    def projected(self, layer, keys):
        """The keys' projection, if it is to be made before the loop."""
        return layer(keys) if self.project_once else None


class ImageAttention(nn.Module):
    def __init__(self, channels, hidden, width):
        super().__init__()
        self.of_image, self.of_state = nn.Linear(channels, width), nn.Linear(hidden, width)
        self.score, self.relu = nn.Linear(width, 1), nn.ReLU()

    def forward(self, image, hidden, keys=None):
        keys = self.of_image(image) if keys is None else keys[: len(image)]
        weights = self.score(self.relu(keys + self.of_state(hidden).unsqueeze(1))).squeeze(2)
        weights = weights.softmax(1)
        return (image * weights.unsqueeze(2)).sum(dim=1), weights


class Captioner(Decoder):
    """After Xu et al. (2015). Captions are sorted by length, and the batch shrinks."""

    def __init__(self, batch=32, side=14, channels=2048, width=512, words=9490, steps=20):
        super().__init__()
        self.attention = ImageAttention(channels, width, width)
        self.embed, self.cell = nn.Embedding(words, width), nn.LSTMCell(width + channels, width)
        self.first, self.gate = nn.Linear(channels, 2 * width), nn.Linear(width, channels)
        self.output = nn.Linear(width, words)
        self.images = torch.rand(batch, side, side, channels)
        self.captions = torch.randint(words, (batch, steps + 1))
        self.lengths = torch.linspace(steps, steps // 2, batch).round().tolist()

    def step(self, words, image, state, keys):
        context, weights = self.attention(image, state[0], keys)
        context = self.gate(state[0]).sigmoid() * context
        state = self.cell(torch.cat([self.embed(words), context], 1), state)
        return self.output(state[0]), state, weights

    def forward(self):
        image = self.images.flatten(1, 2)
        keys, state = self.projected(self.attention.of_image, image), self.start(image)
        loss, attended = 0, image.new_zeros(image.shape[:2])
        for time in range(self.captions.shape[1] - 1):
            rows = sum(length > time for length in self.lengths)
            words, state = self.captions[:rows, time], [x[:rows] for x in state]
            logits, state, weights = self.step(words, image[:rows], state, keys)
            loss += functional.cross_entropy(logits, self.captions[:rows, time + 1])
            attended[:rows] += weights
        return loss + (1 - attended).square().mean(), attended

    def start(self, image):
        return self.first(image.mean(1)).chunk(2, 1)

    def search(self, beam=5):
        """It is no call of the model, and it gathers a fresh copy of the image at each step."""
        image = self.images[:1].flatten(1, 2).expand(beam, -1, -1)
        keys, state = self.projected(self.attention.of_image, image), self.start(image)
        words, totals = self.captions[0, :1].expand(beam), -1e4 * torch.arange(beam).to(image)
        for _ in range(self.captions.shape[1] - 1):
            logits, state, _ = self.step(words, image, state, keys)
            totals, picked = (totals[:, None] + logits.log_softmax(1)).flatten().topk(beam)
            origins, words = picked // logits.shape[1], picked % logits.shape[1]
            image, state = image[origins], [x[origins] for x in state]
        return (totals,)


class ReadingCell(nn.Module):
    def __init__(self, width, classes):
        super().__init__()
        self.of_keys, self.of_state = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.score, self.rnn = nn.Linear(width, 1, bias=False), nn.LSTMCell(width + classes, width)

    def forward(self, state, encoded, letters, keys=None):
        keys = self.of_keys(encoded) if keys is None else keys
        weights = self.score(torch.tanh(keys + self.of_state(state[0]).unsqueeze(1))).softmax(1)
        context = torch.bmm(weights.permute(0, 2, 1), encoded).squeeze(1)
        return self.rnn(torch.cat([context, letters], 1), state), weights


class TextReader(Decoder):
    """Scene-text OCR, after Baek et al. (2019)."""

    def __init__(self, batch=192, keys=26, width=256, classes=38, steps=26):
        super().__init__()
        self.cell, self.output = ReadingCell(width, classes), nn.Linear(width, classes)
        self.encoded = nn.Parameter(torch.randn(batch, keys, width))
        self.text = torch.randint(classes, (batch, steps))

    def start(self):
        state = torch.zeros_like(self.encoded[:, 0]), torch.zeros_like(self.encoded[:, 0])
        return state, self.projected(self.cell.of_keys, self.encoded)

    def one_hot(self, letters):
        return self.encoded.new_zeros(len(letters), self.output.out_features).scatter_(
            1, letters[:, None], 1
        )

    def forward(self):
        (state, keys), states = self.start(), []
        for letters in self.text.T:
            state, _ = self.cell(state, self.encoded, self.one_hot(letters), keys)
            states.append(state[0])
        logits = self.output(torch.stack(states, 1))
        return functional.cross_entropy(logits.mT, self.text.roll(-1, 1)), logits

    def search(self):
        (state, keys), letters, logits = self.start(), self.text[:, 0], []
        for _ in range(self.text.shape[1]):
            state, _ = self.cell(state, self.encoded, self.one_hot(letters), keys)
            logits.append(self.output(state[0]))
            letters = logits[-1].argmax(1)
        return (torch.stack(logits, 1),)


class InlineReader(TextReader):
    """The same, with the whole step written out inside the loop."""

    def forward(self):
        (state, once), states, cell = self.start(), [], self.cell
        for letters in self.text.T:
            keys = cell.of_keys(self.encoded) if once is None else once
            scores = cell.score(torch.tanh(keys + cell.of_state(state[0]).unsqueeze(1)))
            context = torch.bmm(scores.softmax(1).permute(0, 2, 1), self.encoded).squeeze(1)
            state = cell.rnn(torch.cat([context, self.one_hot(letters)], 1), state)
            states.append(state[0])
        logits = self.output(torch.stack(states, 1))
        return functional.cross_entropy(logits.mT, self.text.roll(-1, 1)), logits


class Summariser(Decoder):
    """A pointer-generator with coverage, after See et al. (2017), on flattened keys."""

    def __init__(self, batch=8, keys=400, width=512, words=50_000, steps=20):
        super().__init__()
        hidden, embedding = width // 2, width // 4
        self.embed, self.join = (
            nn.Embedding(words, embedding),
            nn.Linear(width + embedding, embedding),
        )
        self.lstm = nn.LSTM(embedding, hidden, batch_first=True)
        self.of_keys, self.of_state = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.of_coverage, self.score = nn.Linear(1, width, False), nn.Linear(width, 1, False)
        self.switch = nn.Linear(2 * width + embedding, 1)
        self.output = nn.Sequential(nn.Linear(hidden + width, hidden), nn.Linear(hidden, words))
        self.encoded = nn.Parameter(torch.randn(batch, keys, width))
        self.source, self.summary = (torch.randint(words, (batch, n)) for n in (keys, steps + 1))
        self.real = torch.arange(keys) < torch.linspace(keys, keys // 2, batch)[:, None]

    def attend(self, state, flat_keys, coverage):
        batch, keys, width = self.encoded.shape
        query = self.of_state(state).unsqueeze(1).expand(batch, keys, width).contiguous()
        summed = flat_keys + query.view(-1, width) + self.of_coverage(coverage.view(-1, 1))
        weights = self.score(summed.tanh()).view(-1, keys).softmax(1) * self.real
        weights = weights / weights.sum(1, keepdim=True)
        return torch.bmm(weights.unsqueeze(1), self.encoded).view(-1, width), weights

    def forward(self):
        flat_keys = self.of_keys(self.encoded.flatten(0, 1))
        context, state, loss = torch.zeros_like(self.encoded[:, 0]), None, 0
        coverage = torch.zeros_like(self.encoded[..., 0])
        for word, expected in zip(self.summary.T[:-1], self.summary.T[1:], strict=True):
            joined = self.join(torch.cat([context, self.embed(word)], 1))
            hidden, state = self.lstm(joined.unsqueeze(1), state)
            both = torch.cat([state[0][0], state[1][0]], 1)
            context, weights = self.attend(both, flat_keys, coverage)
            generates = self.switch(torch.cat([context, both, joined], 1)).sigmoid()
            chances = generates * self.output(torch.cat([hidden[:, 0], context], 1)).softmax(1)
            chances = chances.scatter_add(1, self.source, (1 - generates) * weights)
            loss += -chances.gather(1, expected[:, None]).log().mean()
            loss += torch.minimum(weights, coverage).sum(1).mean()
            coverage = coverage + weights
        return loss, coverage


class Tutorial(Decoder):
    """One sentence, and `nn.GRU` on one step."""

    def __init__(self, batch=1, keys=10, width=128, words=3000, steps=10):
        super().__init__()
        self.of_state, self.of_keys = nn.Linear(width, width), nn.Linear(width, width)
        self.score, self.embed = nn.Linear(width, 1), nn.Embedding(words, width)
        self.gru, self.output = nn.GRU(2 * width, width, batch_first=True), nn.Linear(width, words)
        self.encoded = nn.Parameter(torch.randn(batch, keys, width))
        self.target = torch.randint(words, (batch, steps))

    def forward_step(self, word, hidden, encoded, keys):
        keys = self.of_keys(encoded) if keys is None else keys
        scores = self.score(torch.tanh(self.of_state(hidden.permute(1, 0, 2)) + keys))
        weights = scores.squeeze(2).unsqueeze(1).softmax(-1)
        joined = torch.cat([self.embed(word), torch.bmm(weights, encoded)], 2)
        output, hidden = self.gru(joined, hidden)
        return self.output(output), hidden, weights

    def forward(self, forces=True):
        hidden, outputs = self.encoded[None, :, -1].contiguous(), []
        keys, word = self.projected(self.of_keys, self.encoded), self.target[:, :1]
        for expected in self.target.split(1, 1):
            logits, hidden, _ = self.forward_step(word, hidden, self.encoded, keys)
            outputs.append(logits)
            word = expected if forces else logits.topk(1)[1].squeeze(-1)
        logits = torch.cat(outputs, 1)
        return functional.cross_entropy(logits.mT, self.target), logits

    def search(self):
        return self(forces=False)


class Uncapturable(Tutorial):
    """Its step reads a value into Python."""

    def forward_step(self, word, hidden, encoded, keys):
        if hidden.isnan().any():
            raise ValueError("the decoder has diverged")
        scores = self.score(torch.tanh(self.of_state(hidden[0, :, None]) + self.of_keys(encoded)))
        weights = scores.mT.softmax(-1)
        output, hidden = self.gru(torch.cat([self.embed(word), weights @ encoded], 2), hidden)
        return self.output(output), hidden, weights


class NoAttention(Decoder):
    def __init__(self, batch=16, length=32, width=128):
        super().__init__()
        self.before = nn.Sequential(nn.Conv1d(width, width, 3), nn.ReLU())
        self.gru = nn.GRU(width, width, batch_first=True)
        layers = [x for _ in range(4) for x in (nn.Linear(width, width), nn.LayerNorm(width))]
        self.after, self.inputs = nn.Sequential(*layers), torch.randn(batch, width, length)

    def forward(self):
        outputs = self.after(self.gru(self.before(self.inputs).mT)[0])
        return outputs.sin().mean(), outputs
