"""Decoders in plain PyTorch, which project their keys at every step, and loops that search them.

`forward` takes a flat batch of rows. It is given the projected keys only by a peer that keeps them.
"""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import attnfast

START, END = 1, 0


class Plain(nn.Module):
    def step(self, tokens, state):
        hidden, encoded = state
        features, new = self(tokens.flatten(), hidden.flatten(0, 1), encoded.flatten(0, 1))
        return features.unflatten(0, tokens.shape), (new.view_as(hidden), encoded)

    def read_by_a_step(self, encoded):
        """The tensors that a step must read, when its keys are projected already."""
        unread = {id(x) for x in self.of_keys.parameters()}
        unread |= {id(x.weight) for x in self.modules() if isinstance(x, nn.Embedding)}
        weights = [x for x in self.parameters() if id(x) not in unread]
        return [*weights, encoded, self.of_keys(encoded)]


class Tutorial(Plain):
    """After PyTorch's seq2seq tutorial."""

    keys, width = 10, 128

    def __init__(self, words=3000):
        super().__init__()
        width = self.width
        self.of_state, self.of_keys = nn.Linear(width, width), nn.Linear(width, width)
        self.score, self.embed = nn.Linear(width, 1), nn.Embedding(words, width)
        self.gru, self.output = nn.GRU(2 * width, width, batch_first=True), nn.Linear(width, words)

    def forward(self, tokens, hidden, encoded, keys=None):
        keys = self.of_keys(encoded) if keys is None else keys
        scores = self.score(torch.tanh(self.of_state(hidden[:, None]) + keys))
        context = torch.bmm(scores.squeeze(2).unsqueeze(1).softmax(-1), encoded)
        features, hidden = self.gru(
            torch.cat([self.embed(tokens[:, None]), context], 2), hidden[None]
        )
        return features[:, 0], hidden[0]


class Slanext(Plain):
    """The step of SLANeXt's head, which recognises tables."""

    keys, width = 256, 512

    def __init__(self, classes=50):
        super().__init__()
        width = self.width
        self.of_state, self.of_keys = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.score, self.cell = nn.Linear(width, 1, bias=False), nn.GRUCell(width + classes, width)
        self.last, self.output = nn.Linear(width, width), nn.Linear(width, classes)

    def forward(self, tokens, hidden, encoded, keys=None):
        keys = self.of_keys(encoded) if keys is None else keys
        scores = self.score(torch.tanh(keys + self.of_state(hidden).unsqueeze(1)))
        context = torch.matmul(scores.softmax(1).transpose(1, 2), encoded).squeeze(1)
        previous = functional.one_hot(tokens, self.output.out_features).float()
        hidden = self.cell(torch.cat([context, previous], 1), hidden)
        return self.last(hidden), hidden


def with_generate(model, encoded, beam, length, step=None, **options):
    """Like those below, it gives the best `length` tokens that do not hold the end."""
    state, lengths = (encoded[:, -1], encoded), {"min_length": length, "max_length": length}
    ((best,),) = attnfast.generate(
        step or model.step,
        state,
        model.output,
        start=START,
        end=END,
        beam=beam,
        **lengths,
        **options,
    )
    return torch.tensor(best.tokens)


def in_a_loop(logits_of, hidden, beam, length):
    """logits_of(tokens, hidden) -> the logits and the new hidden state."""
    tokens, totals, moves = torch.tensor([START]), torch.zeros(1), []
    for _ in range(length):
        logits, hidden = logits_of(tokens, hidden)
        if beam == 1:
            tokens = logits[:, END + 1 :].argmax(1) + (END + 1)
            moves.append((tokens, [0]))
            continue
        scores = (totals[:, None] + logits.log_softmax(1))[:, END + 1 :]
        totals, picked = scores.flatten().topk(beam)
        origins, tokens = picked // scores.shape[1], picked % scores.shape[1] + (END + 1)
        hidden = hidden[origins]
        moves.append((tokens, origins))
    slot, path = int((totals + logits_of(tokens, hidden)[0].log_softmax(1)[:, END]).argmax()), []
    for tokens, origins in reversed(moves):
        path.append(int(tokens[slot]))
        slot = int(origins[slot])
    return torch.tensor(path[::-1])


def eagerly(model, encoded, beam, length):
    def logits_of(tokens, hidden):
        features, hidden = model(tokens, hidden, encoded.expand(len(tokens), -1, -1))
        return model.output(features), hidden

    return in_a_loop(logits_of, encoded[:, -1], beam, length)


class _WithOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, hidden, encoded, keys):
        encoded = encoded.expand(tokens.shape[0], -1, -1)
        features, hidden = self.model(tokens, hidden, encoded, keys)
        return self.model.output(features), hidden


@functools.cache
def _session(model, rows, threads):
    """For fixed shapes, at which ONNX Runtime is fastest."""
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    example = torch.ones(rows).long(), torch.ones(rows, model.width)
    example += tuple(torch.ones(1, model.keys, model.width) for _ in range(2))
    with warnings.catch_warnings(action="ignore"):
        graph = torch.onnx.export(_WithOutput(model).eval(), example, verbose=False).model_proto
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    return runtime.InferenceSession(graph.SerializeToString(), options)


def in_onnx_runtime(model, encoded, beam, length, threads):
    """With the keys projected once."""
    fixed = {"encoded": encoded.numpy(), "keys": model.of_keys(encoded).numpy()}
    if beam > 1:

        def logits_of(tokens, hidden):
            feeds = {"tokens": tokens.numpy(), "hidden": hidden.numpy(), **fixed}
            return map(torch.from_numpy, _session(model, len(tokens), threads).run(None, feeds))

        return in_a_loop(lambda *x: tuple(logits_of(*x)), encoded[:, -1], beam, length)
    # A greedy loop needs no torch at all.
    session, path = _session(model, 1, threads), []
    tokens, hidden = torch.tensor([START]).numpy(), encoded[:, -1].numpy()
    for _ in range(length + 1):
        logits, hidden = session.run(None, {"tokens": tokens, "hidden": hidden, **fixed})
        tokens = logits[:, END + 1 :].argmax(1) + (END + 1)
        path.append(tokens[0])
    return torch.tensor(path[:length])
