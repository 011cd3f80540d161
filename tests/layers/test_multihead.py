import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from attnfast import MultiheadAttention
from attnfast.layers.multihead import SCORES
from tests.layers.common import assert_same

each_score = pytest.mark.parametrize("score", SCORES)
flags = st.booleans()


def make_mask(kind, *shape):
    if kind is None:
        return None
    ignored = (torch.rand(shape) < 0.4) & (torch.arange(shape[-1]) > 0)
    return ignored if kind == "bool" else torch.randn(shape).masked_fill(ignored, -torch.inf)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@settings(max_examples=150)
@given(
    options=st.fixed_dictionaries(
        dict.fromkeys(["bias", "add_bias_kv", "add_zero_attn", "batch_first"], flags)
        | {"kdim": st.sampled_from([8, 5]), "vdim": st.sampled_from([8, 3])}
    ),
    call=st.fixed_dictionaries({"need_weights": flags, "average_attn_weights": flags}),
    kinds=st.tuples(*[st.sampled_from([None, "bool", "float"])] * 2),
    batched=flags,
    per_head=flags,
)
def test_matches_torch(options, call, kinds, batched, per_head):
    torch.manual_seed(0)
    theirs, ours = nn.MultiheadAttention(8, 2, **options), MultiheadAttention(8, 2, **options)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    batch = (3,) if batched else ()
    shapes = (4, 8), (6, options["kdim"]), (6, options["vdim"])
    inputs = [torch.randn(*batch, *shape) for shape in shapes]
    inputs = [x if options["batch_first"] else x.movedim(0, -2) for x in inputs]
    masks = {
        "key_padding_mask": make_mask(kinds[0], *batch, 6),
        "attn_mask": make_mask(kinds[1], *([6 if batched else 2] if per_head else []), 4, 6),
    }

    def run(layer):
        leaves = [x.clone().requires_grad_() for x in inputs]
        outputs = layer(*leaves, **masks, **call)
        loss = sum(y.sin().sum() for y in outputs if y is not None)
        return outputs, torch.autograd.grad(loss, [*leaves, *layer.parameters()])

    assert_close(run(ours), run(theirs), rtol=1e-4, atol=1e-5)


def formula(layer, x, memory, added):
    """One head at a time."""
    weights, biases = layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3)
    q, k, v = (y @ w.T + b for y, w, b in zip((x, memory, memory), weights, biases, strict=True))
    contexts = []
    for head, units in enumerate(torch.arange(8).chunk(2)):
        a, b = q[:, :, None, units], k[:, None, :, units]
        if layer.score == "additive":
            scores = torch.tanh(a + b) @ layer.score_weight[head]
        else:
            scores = (a * b).sum(-1) / (2 if layer.score == "scaled_dot" else 1)
        contexts.append((scores + added).softmax(-1) @ v[..., units])
    return layer.out_proj(torch.cat(contexts, -1))


@each_score
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("how", ["flag", "bool", "float"])
def test_causal_self_attention_matches_the_formula(score, need_weights, how):
    layer = MultiheadAttention(8, 2, batch_first=True, score=score)
    x = torch.randn(3, 5, 8, requires_grad=True)
    added = nn.Transformer.generate_square_subsequent_mask(5)
    mask = {
        "flag": {"is_causal": True},
        "bool": {"attn_mask": added < 0},
        "float": {"attn_mask": added},
    }
    actual, _ = layer(x, x, x, need_weights=need_weights, **mask[how])
    assert_same(layer, [x], [actual], [formula(layer, x, x, added)])


@each_score
def test_steps_on_a_memory_padded_with_nan(score):
    layer = MultiheadAttention(8, 2, score=score)
    x, source = torch.randn(2, 8, requires_grad=True), torch.randn(5, 2, 8)
    ignored = torch.arange(5) >= torch.tensor([[5], [3]])
    memory = layer.prepare(source.masked_fill(ignored.T[..., None], torch.nan), None, ignored)
    actual, weights = layer(x, memory)
    added = torch.zeros(2, 1, 5).masked_fill(ignored[:, None], -torch.inf)
    assert weights.shape == (2, 5)
    assert_close(layer(x[1:], memory.select([1]))[0], actual[1:])
    assert_same(
        layer, [x], [actual], [formula(layer, x[:, None], source.transpose(0, 1), added)[:, 0]]
    )


@each_score
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "ignored", [torch.ones(1, 3, dtype=torch.bool), torch.full((1, 3), -torch.inf)]
)
def test_a_row_without_keys_is_not_nan(score, need_weights, ignored):
    layer, x = MultiheadAttention(8, 2, score=score), torch.randn(3, 1, 8)
    actual, _ = layer(x, x, x, ignored, need_weights)
    assert_same(layer, [], [actual], [layer.out_proj.bias.expand(3, 1, 8)])


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("swapped", ["before stacking", "after stacking"])
def test_the_transformers_fast_path_does_not_bypass_the_score(cpu, swapped):
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    ours = MultiheadAttention(8, 2, batch_first=True, score="additive")
    if swapped == "before stacking":
        block.self_attn = ours
    encoder = nn.TransformerEncoder(block, 1)
    encoder.layers[0].self_attn = ours
    x, ignored = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    trained = encoder(x, src_key_padding_mask=ignored), encoder(x)
    cpu.calls.clear()
    with torch.no_grad():
        actual = encoder.eval()(x, src_key_padding_mask=ignored), encoder(x)
    assert len(cpu.calls) == 2
    assert_close((actual[0][~ignored], actual[1]), (trained[0][~ignored], trained[1]))


X = torch.ones(5, 2, 8)


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda _: MultiheadAttention(8, 3), ValueError, "num_heads must divide .* got 3"),
        (lambda _: MultiheadAttention(8, 2, score="x"), ValueError, "score .* got 'x'"),
        (lambda layer: layer(X[..., :4], X, X), ValueError, "query .* embed_dim, 8"),
        (lambda layer: layer(X, X, X[:4]), ValueError, r"value .* got \(4, 2, 8\)"),
        (lambda layer: layer(X[:, :1], X, X), ValueError, "batch size, 2, got 1"),
        (lambda layer: layer(X, X, X, torch.ones(5, 2)), ValueError, r"\(2, 5\), got \(5, 2\)"),
        (lambda layer: layer(X, X, X, attn_mask=torch.ones(2, 5)), ValueError, "attn_mask"),
        (lambda layer: layer(X, X, X, torch.ones(2, 5).long()), TypeError, "got torch.int64"),
    ],
)
def test_bad_arguments(use, error, words):
    with pytest.raises(error, match=words):
        use(MultiheadAttention(8, 2))
