"""What each layer costs at 256 tokens, beside torch's SDPA after the same projections."""

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

import attnfast

BATCH, LENGTH, WIDTH, HEADS = 8, 256, 256, 4


def sdpa(query, key, value, scale):
    return scaled_dot_product_attention(query[:, None], key[:, None], value[:, None], scale=scale)[
        :, 0
    ]


def luong(score, query, keys):
    layer = attnfast.LuongAttention(WIDTH, WIDTH, score=score, max_length=LENGTH).to(query.device)

    def direct():
        if score == "concat":
            return sdpa(layer.concat.query_proj(query), layer.concat.key_proj(keys), keys, None)
        scored = layer.key_proj(keys) if "general" in score else keys
        if score == "location":
            scored = layer.location.weight.expand_as(keys)
        return sdpa(query, scored, keys, None if "scaled" in score else 1.0)

    return lambda: layer(query, keys, need_weights=False)[0], direct


def multihead(score, query, keys):
    layer = attnfast.MultiheadAttention(WIDTH, HEADS, batch_first=True, score=score).to(
        query.device
    )

    def direct():
        parts = zip(
            (query, keys, keys),
            layer.in_proj_weight.chunk(3),
            layer.in_proj_bias.chunk(3),
            strict=True,
        )
        heads = [linear(*part).unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts]
        context = scaled_dot_product_attention(*heads, scale=1.0 if score == "dot" else None)
        return layer.out_proj(context.transpose(1, 2).flatten(2))

    return lambda: layer(query, keys, keys, need_weights=False)[0], direct


LAYERS = [
    *((luong, score) for score in ("dot", "scaled_general", "location", "concat")),
    *((multihead, score) for score in ("scaled_dot", "additive")),
]


@pytest.mark.against("sdpa")
@pytest.mark.parametrize(("make", "score"), LAYERS)
@torch.no_grad()
def test_layers(measure, contender, device, make, score):
    torch.manual_seed(0)
    query, keys = torch.randn(2, BATCH, LENGTH, WIDTH, device=device) / 2
    layer, direct = make(score, query, keys)

    def expected():
        with attnfast.use_backend("reference"):
            return [layer() if score in ("concat", "additive") else direct()]

    run = direct if contender == "sdpa" else layer
    measure(f"layer: {make.__name__}, {score}", lambda: [run()], expected)
