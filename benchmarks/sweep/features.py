"""What the sweep covers. Every layer, function and option has its place here.

A feature takes a `Draw`, and returns attnfast's job and then its peers'. A job gives a list of
tensors. It is one call or, in a loop, `prepare` and all the steps.
"""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import attnfast
from benchmarks.sweep import plain
from benchmarks.sweep.drawing import MODES


def _padding(draw):
    """As the arguments of `prepare`."""
    kind = draw.choose("padding", None, "mask", "mask", "key_lengths")
    return {} if kind is None else {kind: draw.padding() if kind == "mask" else draw.lengths()}


def _of_one_call(padding, draw):
    if "mask" in padding and draw.queries:
        return {"mask": padding["mask"][:, None]}
    return padding


def _step_masks(draw):
    changes = draw.loop and draw.choose("step masks", False, False, False, True)
    return draw.step_masks() if changes else [None] * draw.steps


def _joined(hidden, mask):
    return hidden if mask is None else ~mask if hidden is None else hidden | ~mask


def _used(outputs, need_weights):
    return outputs[:2] if need_weights else outputs[:1]


def _projected(draw, width, value_width):
    queries = draw.each_step(draw.batch, *draw.queries, width, projected=True)
    key = draw.tensor(draw.batch, draw.keys, width, projected=True)
    value = draw.tensor(draw.batch, draw.keys, value_width, projected=True)
    return queries, key, value, draw.tensor(width, scale=width**-0.5)


def attention_function(draw):
    queries, key, value, weight = _projected(draw, *draw.sizes(2))
    name = draw.choose("activation", "tanh", "tanh", "relu", "leaky_relu")
    activation, padding, masks = plain.ACTIVATIONS[name], _padding(draw), _step_masks(draw)
    dropout, need = draw.dropout(), draw.choose("need_weights", False, True)
    options = {"dropout_p": dropout, "need_weights": need}
    of_call = _of_one_call(padding, draw) | options | {"activation": name}

    def call():
        return _used(attnfast.additive_attention(queries[0], key, value, weight, **of_call), need)

    def loop():
        memory = attnfast.prepare(key, value, weight, activation=name, **padding)
        steps = zip(queries, masks, strict=True)
        return [x for q, m in steps for x in _used(memory.attend(q, mask=m, **options), need)]

    def peer():
        hidden, results = plain.for_queries(plain.hidden_keys(key, **padding), draw.queries), []
        for query, mask in zip(queries, masks, strict=True):
            scores = plain.additive_scores(query, key, weight, activation)
            results += _used(plain.weigh(scores, value, _joined(hidden, mask), dropout), need)
        return results

    return loop if draw.loop else call, peer


def scores_function(draw):
    queries, key, _, weight = _projected(draw, *draw.sizes(1), 1)

    def loop():
        memory = attnfast.prepare(key, None, weight)
        return [memory.scores(query) for query in queries]

    def call():
        return [attnfast.additive_scores(queries[0], key, weight)]

    def peer():
        return [plain.additive_scores(queries[0], key, weight)]

    def peer_loop():
        return [plain.additive_scores(query, key, weight) for query in queries]

    return (loop, peer_loop) if draw.loop else (call, peer)


def key_terms(draw):
    width, value_width = draw.sizes(2, several_queries=False)
    queries, key, value, weight = _projected(draw, width, value_width)
    rank = draw.choose("features", None, 1, 10, 32)
    terms = draw.each_step(draw.batch, draw.keys, rank or width, projected=True)
    projection = draw.tensor(width, rank, scale=0.2) if rank else None
    name = "key_features" if rank else "key_bias"

    def loop():
        memory = attnfast.prepare(key, value, weight)
        steps = zip(queries, terms, strict=True)
        return [memory.attend(q, key_projection=projection, **{name: x})[0] for q, x in steps]

    def peer():
        added = (functional.linear(x, projection) for x in terms) if rank else terms
        steps = zip(queries, added, strict=True)
        scores = (plain.additive_scores(q, key, weight, term=x) for q, x in steps)
        return [plain.weigh(x, value)[0] for x in scores]

    return loop, peer


def _layer_jobs(draw, layer, peers, need):
    """For the layers that are called like `AdditiveAttention`."""
    has_time = draw.queries and not layer.batch_first
    rows = (*draw.queries, draw.batch) if has_time else (draw.batch, *draw.queries)
    queries = draw.each_step(*rows, layer.query_dim)
    rows = (draw.batch, draw.keys) if layer.batch_first else (draw.keys, draw.batch)
    keys = draw.tensor(*rows, layer.key_dim)
    values = draw.tensor(*rows, layer.key_dim) if draw.choose("values", False, True) else None
    padding, masks = _padding(draw), _step_masks(draw)
    of_call = _of_one_call(padding, draw)

    def call():
        return _used(layer(queries[0], keys, values, need_weights=need, **of_call), need)

    def loop():
        memory, steps = layer.prepare(keys, values, **padding), zip(queries, masks, strict=True)
        return [
            x for q, m in steps for x in _used(layer(q, memory, mask=m, need_weights=need), need)
        ]

    def by(peer):
        first, second, results = keys, keys if values is None else values, []
        if not layer.batch_first:
            first = keys.transpose(0, 1)
            second = first if values is None else values.transpose(0, 1)
        memory = peer.prepare(first, second)
        hidden = plain.for_queries(plain.hidden_keys(first, **padding), draw.queries)
        for query, mask in zip(queries, masks, strict=True):
            query = query.transpose(0, 1) if has_time else query
            context, weights = peer(query, memory, _joined(hidden, mask))
            results += _used((context.transpose(0, 1) if has_time else context, weights), need)
        return results

    return loop if draw.loop else call, *[functools.partial(by, peer) for peer in peers]


def _layer_options(draw):
    return {
        "dropout": draw.dropout(),
        "batch_first": draw.choose("batch_first", *[True] * 4, False),
    }


def additive_layer(draw):
    layer = attnfast.AdditiveAttention(
        *draw.sizes(3),
        activation=draw.choose("activation", "tanh", "tanh", "tanh", "relu", "leaky_relu"),
        normalize=draw.choose("normalize", False, False, False, True),
        bias=draw.choose("bias", True, True, False),
        **_layer_options(draw),
    )
    peer = plain.Additive(draw.module(layer))
    return _layer_jobs(draw, layer, [peer], draw.choose("need_weights", True, False))


def luong_layer(score, draw):
    if score in ("dot", "general") and draw.choose("scaled", False, True):
        score = f"scaled_{score}"
    widths = draw.sizes(1) * 2 if score.endswith("dot") else draw.sizes(2)
    options = _layer_options(draw) | {"max_length": draw.between(draw.keys, 2 * draw.keys)}
    layer = draw.module(attnfast.LuongAttention(*widths, score=score, **options))
    need = draw.choose("need_weights", True, False)
    peers = [plain.Additive(layer.concat) if score == "concat" else plain.Luong(layer)]
    peers[0].dropout = layer.dropout
    if score not in ("concat", "location") and not (need or layer.dropout) and layer.batch_first:
        peers.append(plain.Luong(layer, by_sdpa=True))
    return _layer_jobs(draw, layer, peers, need)


def location_layer(draw):
    widths = draw.sizes(3, several_queries=False)
    filters, size = draw.choose("filters", (32, 31), (10, 101), (1, 1))
    history = draw.choose("history", "both", "previous", "cumulative")
    layer = attnfast.LocationSensitiveAttention(
        *widths, filters=filters, kernel_size=size, history=history, dropout=draw.dropout()
    )
    peer_layer, padding = plain.Location(draw.module(layer)), _padding(draw)
    queries = draw.each_step(draw.batch, widths[0])
    keys = draw.tensor(draw.batch, draw.keys, widths[1])

    def loop():
        memory, state, results = layer.prepare(keys, **padding), None, []
        for query in queries:
            context, _, state = layer(query, memory, state=state)
            results.append(context)
        return results

    def peer():
        memory, hidden = peer_layer.prepare(keys, keys), plain.hidden_keys(keys, **padding)
        state, results = None, []
        for query in queries:
            context, _, state = peer_layer(query, memory, hidden, state)
            results.append(context)
        return results

    return loop if draw.loop else lambda: layer(queries[0], keys, **padding)[:1], peer


def pointer_layer(draw):
    width, attention_width = draw.sizes(2)
    options = {
        "clip": draw.choose("clip", None, 10.0),
        "glimpses": draw.choose("glimpses", 0, 0, 1),
    }
    layer = draw.module(attnfast.PointerAttention(width, width, attention_width, **options))
    peer_layer, padding, masks = plain.Pointer(layer), _padding(draw), _step_masks(draw)
    queries = draw.each_step(draw.batch, *draw.queries, width)
    keys, of_call = draw.tensor(draw.batch, draw.keys, width), _of_one_call(padding, draw)

    def loop():
        memory = layer.prepare(keys, **padding)
        return [layer(q, memory, mask=m) for q, m in zip(queries, masks, strict=True)]

    def peer():
        memory, steps = peer_layer.prepare(keys), zip(queries, masks, strict=True)
        hidden = plain.for_queries(plain.hidden_keys(keys, **padding), draw.queries)
        return [peer_layer(q, memory, _joined(hidden, m)) for q, m in steps]

    return loop if draw.loop else lambda: [layer(queries[0], keys, **of_call)], peer


def _heads(draw, width):
    heads = draw.choose("heads", 4, 1, 2, 8)
    return heads, max(16, width // heads * heads)


def multihead_layer(scores, draw):
    heads, width = _heads(draw, *draw.sizes(1))
    score, need = draw.choose("score", *scores), draw.choose("need_weights", True, False)
    layer = attnfast.MultiheadAttention(width, heads, batch_first=True, score=score)
    peer_layer = plain.Multihead(draw.module(layer))
    ignored = ~draw.padding() if draw.choose("padding", False, True) else None
    queries = draw.each_step(draw.batch, *(draw.queries or (() if draw.loop else (1,))), width)
    keys = draw.tensor(draw.batch, draw.keys, width)

    def loop():
        memory = layer.prepare(keys, keys, ignored)
        return [
            x for query in queries for x in _used(layer(query, memory, need_weights=need), need)
        ]

    def peer():
        memory = peer_layer.prepare(keys, ignored)
        return [x for query in queries for x in _used(peer_layer(query, memory, need), need)]

    if draw.loop:
        return loop, peer
    return lambda: _used(layer(queries[0], keys, keys, ignored, need), need), peer


def like_torchs_multihead(draw):
    """Beside `nn.MultiheadAttention` itself, which has a fast path for self-attention."""
    heads, width = _heads(draw, *draw.sizes(1))
    is_self, batch_first = draw.choose("self", False, True), draw.choose("batch_first", False, True)
    extra = draw.choose("extra keys", False, False, False, True)
    options = {"batch_first": batch_first, "add_bias_kv": extra, "add_zero_attn": extra}
    layer = draw.module(attnfast.MultiheadAttention(width, heads, **options))
    original = nn.MultiheadAttention(width, heads, **options).train(draw.trains)
    for name, parameter in layer.named_parameters(recurse=False):
        setattr(original, name, parameter)
    original.out_proj = layer.out_proj

    def sequence(length):
        return draw.tensor(*((draw.batch, length) if batch_first else (length, draw.batch)), width)

    if is_self:  # its time grows with the square of the length
        draw.options["m"] = draw.keys = min(draw.keys, 100)
    keys = sequence(draw.keys)
    query = keys if is_self else sequence(*draw.queries or (1,))
    need = draw.choose("need_weights", True, False)
    given = {"need_weights": need}
    if draw.choose("padding", False, True):
        given["key_padding_mask"] = ~draw.padding()
    if is_self and draw.choose("causal", False, True):
        later = torch.ones(draw.keys, draw.keys, dtype=torch.bool, device=draw.device).triu(1)
        given |= {"attn_mask": later, "is_causal": not extra}
    return [lambda x=x: _used(x(query, keys, keys, **given), need) for x in (layer, original)]


def fewer_rows(how, draw):
    """`select` or a slice, and the step after it. In a loop the batch shrinks step by step."""
    widths = draw.sizes(3, several_queries=False)
    layer = draw.module(attnfast.AdditiveAttention(*widths))
    counts = sorted((draw.random.randint(1, draw.batch) for _ in range(draw.steps)), reverse=True)
    queries = [draw.tensor(count, widths[0]) for count in counts]
    picks = [
        torch.randperm(before)[:count].to(draw.device) if how == "select" else slice(count)
        for before, count in zip([draw.batch, *counts], counts, strict=False)
    ]
    peer_layer, mask = plain.Additive(layer), draw.padding()
    keys = draw.tensor(draw.batch, draw.keys, widths[1])
    prepare = [
        lambda: layer.prepare(keys, mask=mask),
        lambda: (*peer_layer.prepare(keys, keys), ~mask),
    ]
    prepare = prepare if draw.loop else list(map(functools.cache, prepare))

    def ours():
        memory, results = copy.copy(prepare[0]()), []  # so that no run finds the last one's slice
        for query, pick in zip(queries, picks, strict=True):
            memory = memory.select(pick) if how == "select" else memory[pick]
            results += layer(query, memory)
        return results

    def peer():
        (key, value, weight, hidden), results = prepare[1](), []
        for query, pick in zip(queries, picks, strict=True):
            if how == "select":
                key, value, hidden = [x.index_select(0, pick) for x in (key, value, hidden)]
            else:
                key, value, hidden = key[pick], value[pick], hidden[pick]
            results += peer_layer(query, (key, value, weight), hidden)
        return results

    return ours, peer


def heads_that_share_keys(draw):
    width, value_width = draw.sizes(2, several_queries=False)
    heads = draw.choose("heads", 4, 2, 8)
    queries = draw.each_step(draw.batch, heads, width, projected=True)
    key = draw.tensor(draw.batch, 1, draw.keys, width, projected=True)
    value = draw.tensor(draw.batch, 1, draw.keys, value_width, projected=True)
    weight = draw.tensor(heads, width, scale=width**-0.5)

    def loop():
        memory = attnfast.prepare(key, value, weight)
        return [memory.attend(query)[0] for query in queries]

    def peer():
        vectors, values = weight.unsqueeze(2), value.squeeze(1)
        scores = ((torch.tanh(q.unsqueeze(2) + key) @ vectors).squeeze(3) for q in queries)
        return [plain.weigh(x, values)[0] for x in scores]

    def call():
        return attnfast.additive_attention(queries[0], key, value, weight)[:1]

    return loop if draw.loop else call, peer


def quantized(kind, draw):
    """An int8 layer beside its float original."""
    inputs, outputs = draw.sizes(2, several_queries=False)
    if kind is attnfast.AdditiveAttention:
        layer = kind(outputs, inputs, outputs)
        given = draw.tensor(draw.batch, outputs), draw.tensor(draw.batch, draw.keys, inputs)
    elif kind in (nn.GRU, nn.LSTM):
        layer = kind(inputs, outputs)
        given = (draw.tensor(min(draw.keys, 40), draw.batch, inputs),)
    else:
        layer, given = kind(inputs, outputs), (draw.tensor(draw.batch, inputs),)

    def run(module):
        result = module(*given)
        return [result] if isinstance(result, torch.Tensor) else result[:1]

    return [functools.partial(run, x) for x in (attnfast.quantize(draw.module(layer)), layer)]


class Feature(NamedTuple):
    jobs: Callable
    group: str  # selects its rows of the summary
    loops: tuple = (False, True)
    modes: tuple = MODES
    keeps_graph: bool = False  # its jobs share what was prepared beforehand


def _with(function, first):
    return functools.partial(function, first)


_INT8 = nn.Linear, nn.GRUCell, nn.LSTMCell, nn.GRU, nn.LSTM, attnfast.AdditiveAttention
FEATURES = {
    "additive_attention": Feature(attention_function, "additive"),
    "additive_scores": Feature(scores_function, "additive"),
    "key terms": Feature(key_terms, "additive", loops=(True,)),
    "AdditiveAttention": Feature(additive_layer, "additive"),
    "Luong concat": Feature(_with(luong_layer, "concat"), "additive"),
    "LocationSensitive": Feature(location_layer, "additive"),
    "Pointer": Feature(pointer_layer, "additive"),
    "Multihead additive": Feature(_with(multihead_layer, ["additive"]), "additive"),
    "Luong dot": Feature(_with(luong_layer, "dot"), "dot"),
    "Luong general": Feature(_with(luong_layer, "general"), "dot"),
    "Luong location": Feature(_with(luong_layer, "location"), "other"),
    "Multihead": Feature(_with(multihead_layer, ["scaled_dot", "dot"]), "other"),
    "Multihead as torch's": Feature(like_torchs_multihead, "other", loops=(False,)),
    "select": Feature(_with(fewer_rows, "select"), "rows", keeps_graph=True),
    "slice": Feature(_with(fewer_rows, "slice"), "rows", keeps_graph=True),
    "heads share keys": Feature(heads_that_share_keys, "rows"),
    **{
        f"int8 {kind.__name__}": Feature(_with(quantized, kind), "int8", (False,), MODES[:1])
        for kind in _INT8
    },
}
