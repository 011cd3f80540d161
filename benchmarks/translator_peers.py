"""RNNsearch's step without attnfast's kernels: eager, compiled, and in ONNX Runtime.

Each gets `generate`'s search kernels on its logits, which are faster than any search in Python.
"""

import copy
import functools
import logging
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from attnfast.decoding.generation import run_search
from attnfast.decoding.search import Search
from attnfast.decoding.stepper import Stepper
from attnfast.rnnsearch.search import TOKENS
from benchmarks.contenders import on_threads


class Step(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)
        self.model.output.weight = nn.Parameter(model.output.weight.clone())  # untied, for int8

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


@functools.cache
def _exported(model):
    width = model.config.hidden
    example = torch.ones(3, 5).long(), torch.ones(3, 5, width)
    example += torch.ones(3, 7, width), torch.ones(3, 7, 2 * width)
    batch, beams, keys = map(torch.export.Dim, ("batch", "beams", "keys"))
    shapes = [{0: batch, 1: size} for size in (beams, beams, keys, keys)]
    with warnings.catch_warnings(action="ignore"):
        step = Step(model).eval()
        return torch.onnx.export(step, example, dynamic_shapes=shapes, verbose=False).model_proto


@functools.cache
def _in_onnx_runtime(model, int8):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    graph = copy.deepcopy(_exported(model))
    del graph.graph.value_info[:]  # the quantizer infers shapes of its own
    serialised = graph.SerializeToString()
    if int8:
        from onnxruntime import quantization

        logging.disable()
        with tempfile.TemporaryDirectory() as folder:
            quantization.quantize_dynamic(graph, path := Path(folder, "int8.onnx"), ["MatMul"])
            serialised = path.read_bytes()
        logging.disable(logging.NOTSET)
    session = runtime.InferenceSession(serialised, options)
    names = [given.name for given in session.get_inputs()]

    def step(*inputs):
        feeds = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feeds)]

    return step


def decoder(peer, model, int8):
    """decode(sources (B, m), **options) -> what `generate` returns."""
    if peer == "onnxruntime":
        # Torch's idle threads spin, and would take the cores from those of ONNX Runtime.
        network, threads = _in_onnx_runtime(model, int8), 1
    else:
        network, threads = Step(model), torch.get_num_threads()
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
    def decode(sources, **options):
        words = model.source_embedding(sources) * model.config.embedding**0.5
        values = model.encoder(words)[0].contiguous()
        first = model.first_state(values[:, 0, model.config.hidden :]).tanh()
        state = (
            first,
            Source(in_place("keys", model.attention.key_proj(values)), in_place("values", values)),
        )
        with on_threads(threads):
            # As `generate` does, but it would capture the step, and so time attnfast again.
            search = Search(step, state, lambda x: x, **TOKENS, **options)
            return run_search(search, Stepper(search, cuda_graph=False, compiles=False))

    return decode
