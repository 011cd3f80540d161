"""RNNsearch's encoder and its whole beam search, as one ONNX graph for ONNX Runtime.

    python -m benchmarks.onnx_search FOLDER GRAPH [--int8] [--beam 5]

The search is that of `attnfast.decoding.bookkeeping`, with a length penalty of 1. A step does as
little as it can: the target embeddings and the encoder's states are
multiplied beforehand into the layers that read them, which leaves it two products with weights.
`onnx_translator.py` runs the graph.

Shapes: B sentences that are still searched, n beams of each, m source tokens, L target positions.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx

from attnfast.rnnsearch import Translator
from attnfast.rnnsearch.config import END, PAD, START
from benchmarks.onnx_builder import FLOAT, INTEGER, Graph

NEVER = -np.inf
# What each sentence carries from step to step.
STATE = {
    "hidden": FLOAT,  # (B, n, hidden)
    "recurrent": FLOAT,  # (B, n, 4 * hidden): the query, and what `hidden` adds to the gates
    "tokens": INTEGER,  # (B, n)
    "totals": FLOAT,  # (B, n), the beams' log-probabilities
    "paths": INTEGER,  # (B, n, L), filled with END
    "widths": INTEGER,  # (B, 1), which is 0 once the sentence has finished
    "best_score": FLOAT,  # (B, 1)
    "best_path": INTEGER,  # (B, L)
}
STEP = {"step": FLOAT}
RESULTS = {"sentences": INTEGER, "scores": FLOAT, "translations": INTEGER}


class Weights:
    """A model's weights, joined by what they multiply. Each product is a weight and a bias."""

    def __init__(self, model):
        config, own = model.config, {k: x.cpu().numpy() for k, x in model.state_dict().items()}
        if (config.attention, config.cell, config.layers) != ("additive", "gru", 1):
            raise ValueError("the graph is written for additive attention and one layer of GRUs")
        self.units, self.maxout, scale = config.hidden, config.maxout, config.embedding**0.5

        def product(layer):
            return own[f"{layer}.weight"], own[f"{layer}.bias"]

        def of_encoder(name):
            """Both directions, with the gates in ONNX's order."""
            sides = [np.split(own[f"encoder.{name}_l0{end}"], 3) for end in ("", "_reverse")]
            return np.stack([np.concatenate([update, reset, new]) for reset, update, new in sides])

        biases = np.concatenate([of_encoder("bias_ih"), of_encoder("bias_hh")], 1)
        self.encoder = of_encoder("weight_ih"), of_encoder("weight_hh"), biases
        self.source_words = own["source_embedding.weight"] * scale
        self.first_state, self.output = product("first_state"), product("output")
        self.keys, self.score_vector = product("attention.key_proj"), own["attention.weight"]

        gates_of_word, gates_of_context = np.split(own["decoder.weight_ih"], [config.embedding], 1)
        of_hidden, of_context, of_word = np.split(
            own["maxout.weight"], [self.units, 3 * self.units], 1
        )
        # A word and a context each add to the gates, and then to the maxout layer.
        words = own["target_embedding.weight"] * scale
        self.target_words = words @ np.concatenate([gates_of_word, of_word]).T
        # Attention weights sum to 1, so the values may carry the bias.
        bias = np.concatenate([own["decoder.bias_ih"], own["maxout.bias"]])
        self.values = np.concatenate([gates_of_context, of_context]), bias
        weight = np.concatenate([own["attention.query_proj.weight"], own["decoder.weight_hh"]])
        self.recurrent = weight, np.pad(own["decoder.bias_hh"], (self.units, 0))
        bias = np.pad(self.recurrent[1], (0, len(of_hidden)))
        self.of_hidden = np.concatenate([weight, of_hidden]), bias


def _encode(g, weights, source):
    """The keys `(B, 1, m, hidden)`, the values, the padding's scores, and the first state."""
    units, is_word = weights.units, g.Greater(source, PAD)
    lengths = g.ReduceSum(g.Cast(is_word, to=onnx.TensorProto.INT32), [1], keepdims=0)
    words = g.Gather(weights.source_words, g.Transpose(source))
    options = {"direction": "bidirectional", "hidden_size": units, "linear_before_reset": 1}
    states, last = g.GRU(words, *weights.encoder, lengths, results=2, **options)
    rows = g.Reshape(g.Transpose(states, perm=[2, 0, 1, 3]), [-1, 2 * units])
    shape = g.Concat(g.Shape(source), [-1], axis=0)
    keys, values = (g.Reshape(g.linear(rows, *x), shape) for x in (weights.keys, weights.values))
    padding = g.Unsqueeze(g.Where(is_word, 0.0, NEVER), [1])
    hidden = g.Tanh(g.linear(g.Gather(last, 1), *weights.first_state))
    return (g.Unsqueeze(keys, [1]), values, padding), hidden


def _decode(g, weights, memory, state):
    """The new hidden state, its products and the output layer's input, as `(B * n, size)`."""
    (keys, values, padding, shape), units, maxout = memory, weights.units, weights.maxout
    query, gates, new_of_hidden = g.split(state["recurrent"], units, 2 * units, units)
    activations = g.Flatten(g.Tanh(g.Add(keys, g.Unsqueeze(query, [2]))), axis=3)
    # With the vector on the left, ONNX Runtime has a kernel that is many times faster.
    scores = g.Reshape(g.Gemm(weights.score_vector[None], activations, transB=1), shape)
    context = g.MatMul(g.Softmax(g.Add(scores, padding)), values)
    given = g.Add(context, g.Gather(weights.target_words, state["tokens"]))
    gates_of_input, new_of_input, pairs = g.split(given, 2 * units, units, 2 * maxout)
    reset, update = g.split(g.Sigmoid(g.Add(gates, gates_of_input)), units, units)
    new = g.Tanh(g.Add(new_of_input, g.Mul(reset, new_of_hidden)))
    hidden = g.Flatten(g.Add(new, g.Mul(update, g.Sub(state["hidden"], new))), axis=2)
    recurrent, more = g.split(g.linear(hidden, *weights.of_hidden), 4 * units, 2 * maxout)
    features = g.Max(*g.split(g.Add(more, g.Flatten(pairs, axis=2)), maxout, maxout))
    return hidden, recurrent, features


def _choose(g, weights, beam, features, totals):
    """Each beam's best words and their scores, `(B, n, beam)`, and its score of END."""
    # Only the living beams go through the output layer. A vacant slot repeats the one before it.
    lives = g.Reshape(g.Greater(totals, NEVER), [-1])
    living = g.Gather(features, g.Reshape(g.NonZero(lives), [-1]))
    places = g.Sub(g.CumSum(g.Cast(lives, to=onnx.TensorProto.INT64), 0), 1)
    places = g.Reshape(places, g.Shape(totals))
    scores = g.LogSoftmax(g.linear(living, *weights.output))
    _, of_end, of_words = g.split(scores, END, 1, len(weights.output[1]) - END - 1)
    best, words = g.TopK(of_words, [beam], results=2)
    return [g.Gather(x, places) for x in (best, g.Add(words, END + 1), of_end)]


def _advance(g, beam, choices, state, rules):
    """The search's new state, and the row among `B * n` that each new beam goes on from."""
    (best, words, of_end), step = choices, state["step"]
    limits, min_length, positions, first_rows = rules
    best = g.Add(best, g.Unsqueeze(g.Where(g.Less(step, limits), 0.0, NEVER), [2]))
    of_end = g.Add(of_end, g.Where(g.Less(step, min_length), NEVER, 0.0))
    candidates = g.Add(g.Concat(best, of_end, axis=2), g.Unsqueeze(state["totals"], [2]))
    totals, picked = g.TopK(g.Flatten(candidates), [beam], results=2)
    tokens = g.GatherElements(g.Flatten(g.Pad(words, [0, 0, 0, 0, 0, 1], END)), picked, axis=1)
    stepped = g.Shape(state["totals"], start=1)
    origins = g.Add(g.Div(picked, beam + 1), g.Mul(first_rows, stepped))
    exists, ends = g.Less(np.arange(beam), state["widths"]), g.Equal(tokens, END)
    ended, paths = g.And(exists, ends), g.Flatten(state["paths"], axis=2)

    next_step = g.Add(step, 1.0)
    total, rank = g.TopK(g.Where(ended, totals, NEVER), [1], results=2)
    score = g.Div(total, next_step)
    path = g.Gather(paths, g.Reshape(g.GatherElements(origins, rank, axis=1), [-1]))
    best_path = g.Where(g.Greater(score, state["best_score"]), path, state["best_path"])
    best_score = g.Max(score, state["best_score"])

    # A log-probability only falls, so the best beam's over the limit is the most it could score.
    alive = g.Xor(exists, ended)
    totals = g.Where(alive, totals, NEVER)
    goes_on = g.Greater(g.Div(g.ReduceMax(totals, [1]), g.Add(limits, 1.0)), best_score)
    widths = g.ReduceSum(g.Cast(g.And(alive, goes_on), to=onnx.TensorProto.INT64), [1])
    widest = g.Max(g.ReduceMax(widths, [0], keepdims=0), 1)
    totals, order = g.TopK(totals, widest, results=2)
    tokens, origins = (g.GatherElements(x, order, axis=1) for x in (tokens, origins))
    paths = g.Where(g.Equal(positions, step), g.Unsqueeze(tokens, [2]), g.Gather(paths, origins))
    new = {"step": next_step, "tokens": tokens, "totals": totals, "paths": paths, "widths": widths}
    return new | {"best_score": best_score, "best_path": best_path}, origins


def build(model, int8=False, beam=5):
    """The graph from `source (B, m)`, `limits (B)` and `min_length` to tokens and their scores.

    A row of tokens ends at its first END. In int8 the encoder's GRU stays in floats, since ONNX
    Runtime has no other.
    """
    weights, g = Weights(model), Graph(int8)
    source = g.input(INTEGER, "source", ["B", "m"])
    all_limits = g.Unsqueeze(g.input(FLOAT, "limits", ["B"]), [1])
    min_length = g.input(FLOAT, "min_length", [])
    whole_memory, hidden = _encode(g, weights, source)
    positions = g.Range(0.0, g.Add(g.ReduceMax(all_limits, keepdims=0), 1.0), 1.0)

    def numbers_below(g, count):
        return g.Unsqueeze(g.Range(0, g.Squeeze(count), 1), [1])

    def until_one_finishes(g, state):
        """The inner loop reads the memory from out here, since a loop copies what it carries."""
        sentences = g.Reshape(state["sentences"], [-1])
        *memory, limits = (g.Gather(x, sentences) for x in (*whole_memory, all_limits))
        shape = g.Concat(g.Shape(sentences), [-1], g.Shape(source, start=1), axis=0)
        memory.append(shape)
        rules = limits, min_length, positions, numbers_below(g, g.Shape(sentences))

        def step(g, state):
            hidden, recurrent, features = _decode(g, weights, memory, state)
            choices = _choose(g, weights, beam, features, state["totals"])
            new, origins = _advance(g, beam, choices, state, rules)
            new |= {"hidden": g.Gather(hidden, origins), "recurrent": g.Gather(recurrent, origins)}
            return g.Greater(g.ReduceMin(new["widths"], keepdims=0), 0), new

        last = g.loop(step, STEP | STATE, state) | {"sentences": state["sentences"]}
        kept = g.Reshape(g.NonZero(g.Reshape(last["widths"], [-1])), [-1])
        new = {name: g.Gather(last[name], kept) for name in (*STATE, "sentences")}
        for result, best in (("scores", "best_score"), ("translations", "best_path")):
            new[result] = g.ScatterND(state[result], state["sentences"], last[best])
        return g.Greater(g.Size(kept), 0), new | {"step": last["step"]}

    def for_each(value):
        return g.Expand(value, g.Shape(all_limits))

    empty = g.Expand(for_each(END), g.Shape(positions))
    first = {
        "step": 0.0,
        "hidden": g.Unsqueeze(hidden, [1]),
        "recurrent": g.Unsqueeze(g.linear(hidden, *weights.recurrent), [1]),
        "tokens": for_each(START),
        "totals": for_each(0.0),
        "paths": g.Unsqueeze(empty, [1]),
        "widths": for_each(beam),
        "sentences": numbers_below(g, g.Shape(source, end=1)),
        **dict.fromkeys(["best_score", "scores"], for_each(NEVER)),
        **dict.fromkeys(["best_path", "translations"], empty),
    }
    last = g.loop(until_one_finishes, STEP | STATE | RESULTS, first)
    return g.model([(last["translations"], INTEGER), (g.Reshape(last["scores"], [-1]), FLOAT)])


def save(model, path, int8=False, beam=5):
    """The weights go into a file beside the graph, which ONNX Runtime maps and need not parse."""
    weights = Path(f"{path}.data")
    weights.unlink(missing_ok=True)  # or they would be appended
    onnx.save(build(model, int8, beam), path, save_as_external_data=True, location=weights.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a model folder")
    parser.add_argument("graph", type=Path, help="the file to write")
    parser.add_argument("--int8", action="store_true", help="quantise the products dynamically")
    parser.add_argument("--beam", type=int, default=5)
    given = parser.parse_args()
    save(Translator.load(given.folder).model, given.graph, given.int8, given.beam)


if __name__ == "__main__":
    main()
