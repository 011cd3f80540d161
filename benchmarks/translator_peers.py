"""RNNsearch without attnfast's kernels: eager, compiled, and in ONNX Runtime.

The steps in torch get `generate`'s search kernels on their logits, which are faster than any search
in Python. ONNX Runtime has the encoder and the search in its graph.
"""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import attnfast
from attnfast.rnnsearch.search_options import TOKENS


class Step(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, hidden, keys, values):
        model, attention = self.model, self.model.attention
        word = model.target_embedding(tokens) * model.config.embedding**0.5
        scores = (
            attention.query_proj(hidden)[:, :, None] + keys[:, None]
        ).tanh() @ attention.weight
        context = scores.softmax(-1) @ values
        rows = torch.cat([word, context], -1).flatten(0, 1)
        hidden = model.decoder(rows, hidden.flatten(0, 1)).view_as(hidden)
        pairs = model.maxout(torch.cat([hidden, context, word], -1)).chunk(2, -1)
        return model.output(torch.maximum(*pairs)), hidden


@dataclass
class Source:
    """Like a memory, it is not copied for each beam."""

    keys: torch.Tensor
    values: torch.Tensor

    def select(self, rows):
        return Source(self.keys[rows], self.values[rows])


def _in_onnx_runtime(model, int8, beam):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    from benchmarks.onnx_search import build
    from benchmarks.onnx_translator import Searcher

    searcher = Searcher(build(model, int8, beam).SerializeToString(), torch.get_num_threads())
    return lambda sources, **lengths: searcher.search(sources.tolist(), **lengths)


def decoder(peer, model, int8, beam):
    """decode(sources (B, m), min_length=, max_length=) -> each best's tokens and score.

    Only ONNX Runtime has a form for int8.
    """
    if peer == "onnxruntime":
        return _in_onnx_runtime(model, int8, beam)
    network = Step(model)
    if peer == "compile":
        network = torch.compile(network, dynamic=False, options={"freezing": True})
    elif peer == "reduce-overhead":
        network = torch.compile(network, dynamic=False, mode=peer)
    fixed = {}

    def in_place(name, tensor):
        """Or each replay of its graph would first copy the keys and the values."""
        if peer != "reduce-overhead":
            return tensor
        if name not in fixed:
            torch._dynamo.mark_static_address(fixed.setdefault(name, torch.empty_like(tensor)))
        return fixed[name].copy_(tensor)

    def step(tokens, state):
        hidden, source = state
        if fixed:
            torch.compiler.cudagraph_mark_step_begin()
        logits, hidden = network(tokens, hidden, source.keys, source.values)
        return logits, (hidden, source)

    @torch.inference_mode()
    def decode(sources, **lengths):
        words = model.source_embedding(sources) * model.config.embedding**0.5
        values = model.encoder(words)[0].contiguous()
        first = model.first_state(values[:, 0, model.config.hidden :]).tanh()
        state = (
            first,
            Source(in_place("keys", model.attention.key_proj(values)), in_place("values", values)),
        )
        ranked = attnfast.generate(
            step, state, lambda x: x, beam=beam, compile=False, **TOKENS, **lengths
        )
        return [(best.tokens, best.score) for (best,) in ranked]

    return decode
