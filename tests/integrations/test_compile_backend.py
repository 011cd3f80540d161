"""The compile backend on whole layers, and on what only looks like additive scores."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.integrations.compiling import Compiled, check, results
from tests.integrations.hosts import host
from tests.integrations.models import assert_same


def inputs(batch=4, queries=4, keys=4, width=4):
    """Equal sizes, so that a mixed-up dimension raises no error and must show in the numbers."""
    query, key = torch.randn(batch, queries, width), torch.randn(batch, keys, width)
    return query, key, nn.Parameter(torch.randn(width))


def pairs(q, k):
    return q.unsqueeze(2) + k.unsqueeze(1)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def also_returned(q, k, v):
    hidden = pairs(q, k).tanh()
    return hidden @ v, hidden


def read_again_after_tanh_(q, k, v):
    x = pairs(q, k)
    x.tanh_()
    return x @ v, x.amax(1)


def edited_through_a_view(q, k, v):
    x = pairs(q, k)
    x[:, 0].mul_(3)
    return x.tanh() @ v


def assigned_to(q, k, v):
    x = pairs(q, k)
    x[..., 1] = 0
    return x.tanh() @ v


def term_edited_later(q, k, v):
    x = pairs(q, k)
    k.transpose(0, 1).add_(1)
    return x.tanh() @ v


def weight_edited_later(q, k, v):
    with torch.no_grad():
        w = v * 2
        x = pairs(q, k).tanh() * w
        w.zero_()
        scores = x.sum(-1)
    return scores + v


def transposed_in_place(q, k, v):
    x = pairs(q, k)
    x.transpose_(1, 3)
    return x.tanh() @ v


def partly_without_gradients(q, k, v):
    with torch.no_grad():
        x = pairs(q, k)
    return x.tanh() @ v


def input_edited_afterwards(q, k, v):
    scores = pairs(q, k).tanh() @ v
    k[:, 0] = 1
    return scores


def input_added_to(q, k, v):
    k += q[:, :1]
    return k.tanh() @ v


def graph_break(q, k, v):
    x = pairs(q, k).tanh()
    torch._dynamo.graph_break()
    return x @ v


# The function, and a part of the reason that is logged. None: too far off to be worth a line.
LOOK_ALIKES = {
    "sigmoid": (lambda q, k, v: pairs(q, k).sigmoid() @ v, "it goes to sigmoid"),
    "gelu step": (lambda q, k, v: F.gelu(q[:, :1] + k) @ v, "it goes to gelu"),
    "product": (lambda q, k, v: (q[:, :, None] * k[:, None]).tanh() @ v, "not a query and a key"),
    "no broadcast": (lambda q, k, v: (q + k).tanh() @ v, "not a query and a key"),
    "only a bias": (lambda q, k, v: (q + v).tanh() @ v, "not a query and a key"),
    "perceptron": (lambda q, k, v: F.linear(F.linear(q, k[0], v).relu(), k[1]), None),
    "masked softmax": (lambda q, k, v: (q + k[:, :1]).softmax(-1) @ v, None),
    "matrix": (lambda q, k, v: pairs(q, k).tanh() @ k[0], "a matrix with 4 outputs"),
    "over the keys": (lambda q, k, v: v @ pairs(q, k).tanh(), "summed over the queries or"),
    "over everything": (lambda q, k, v: (pairs(q, k).tanh() * v).sum(), "not a query and a key"),
    "weight for each key": (
        lambda q, k, v: (pairs(q, k).tanh() * k[:, None]).sum(-1),
        "its weight differs",
    ),
    "maximum": (lambda q, k, v: (pairs(q, k).tanh() * v).amax(-1), "it goes to amax"),
    "dropout": (lambda q, k, v: F.dropout(pairs(q, k).tanh()) @ v, "it goes to dropout"),
    "layer norm": (lambda q, k, v: F.layer_norm(pairs(q, k), [4]).tanh() @ v, "to layer_norm"),
    "twice": (lambda q, k, v: pairs(q, k).tanh().relu() @ v, "activated twice"),
    "residual": (lambda q, k, v: (pairs(q, k).tanh() + v) @ v, "added to something"),
    "squared": (lambda q, k, v: ((x := pairs(q, k).tanh()) * x).sum(-1), "another activation"),
    "slice": (lambda q, k, v: pairs(q, k).tanh()[..., :2] @ v[:2], "only a part"),
    "flip": (lambda q, k, v: pairs(q, k).tanh().flip(-1) @ v, "it goes to flip"),
    "rounded": (lambda q, k, v: pairs(q, k).half().float().tanh() @ v, "rounded to torch.float16"),
    "floor": (lambda q, k, v: pairs(q, k).div(2, rounding_mode="floor").tanh() @ v, "rounded"),
    "detached": (lambda q, k, v: pairs(q, k).detach().tanh() @ v, "it goes to detach"),
    "own derivative": (lambda q, k, v: Reversed.apply(pairs(q, k)).tanh() @ v, "it goes to"),
    "float64": (lambda q, k, v: pairs(q, k).double().tanh() @ v.double(), "no fused kernel"),
    "also returned": (also_returned, "also returned"),
    "read again": (read_again_after_tanh_, "also used by amax"),
    "edited through a view": (edited_through_a_view, "only a part"),
    "assigned to": (assigned_to, "it goes to setitem"),
    "term edited later": (term_edited_later, "add_ edits it or a term"),
    "weight edited later": (weight_edited_later, "zero_ comes between"),
    "transposed in place": (transposed_in_place, "it goes to transpose_"),
    "partly without gradients": (partly_without_gradients, "comes between its steps"),
    "input edited afterwards": (input_edited_afterwards, "an input of the graph"),
    "input added to": (input_added_to, "an input of the graph"),
    "graph break": (graph_break, "graph break"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_untouched_and_the_log_says_why(name):
    function, reason = LOOK_ALIKES[name]
    compiled = check(function, inputs())
    assert compiled.fused == 0
    if reason is None:
        assert compiled.messages == []
    else:
        assert compiled.messages[0].startswith("passed over a")
        assert reason in compiled.messages[0]


def test_a_reshape_that_mixes_dimensions_is_untouched():
    compiled = check(
        lambda q, k, v: pairs(q, k).tanh().view(2, 3, 7, 5) @ v[:5], inputs(2, 3, 5, 7)
    )
    assert compiled.fused == 0
    assert "a reshape mixes its dimensions" in compiled.messages[0]


def added_in_place_to_the_keys(q, k, v):
    k = k.sin()
    k += q[:, :1]
    return k.tanh() @ v


def results_discarded(q, k, v):
    x = pairs(q, k)
    x.add_(v)
    x.tanh_()
    return (x @ v[:, None]).squeeze_(-1)


def edits_around_it(q, k, v):
    q, k = q.sin().mul_(2).unsqueeze_(2), k.sin()
    scores = (q + k[:, None]).tanh() @ v
    k.zero_()
    return scores.masked_fill_(scores > 0, -1)


def sum_also_returned(q, k, v):
    x = pairs(q, k)
    return x.tanh() @ v, x


def heads(q, k, v):
    x = pairs(q, k).unflatten(-1, (2, -1)).tanh()
    return torch.einsum("bnmad,ad->banm", x, v.view(2, -1))


def permuted_result_is_viewed(q, k, v):
    x = pairs(q, k).unflatten(-1, (2, -1)).tanh()
    return torch.einsum("bnmad,ad->bnma", x, v.view(2, -1)).movedim(-1, 0).view(-1)


def projected_then_edited(q, k, v):
    w, k = torch.cat([q[0], q[1]]), k.sin()
    scores = (torch.cat([q[:, :1].expand_as(k), k], 2) @ w).tanh() @ v
    return scores, k.mul_(2)


def unrolled(q, k, v):
    state = q[:, 0]
    for _ in range(3):
        weights = ((state[:, None] + k).tanh() @ v).softmax(-1)
        state = torch.bmm(weights[:, None], k).squeeze(1)
    return state


def stacked(q, k, v):
    scores = pairs(q, k).tanh() @ v
    return pairs(scores, scores).relu() @ v


def concatenated_three(q, k, v):
    joined = torch.cat([q[:, :1].expand(-1, 4, -1), k, k[..., :1]], -1)
    return (joined @ torch.cat([q[1], q[2], q[3, :1]])).tanh() @ v


# The function, and how many fusions it holds.
ODD_ONES = {
    "added in place to the keys": (added_in_place_to_the_keys, 1),
    "results discarded": (results_discarded, 1),
    "edits around it": (edits_around_it, 1),
    "projected, then edited": (projected_then_edited, 1),
    "sum also returned": (sum_also_returned, 1),
    "self-attention": (lambda q, k, v: pairs(k, k).tanh() @ v, 1),
    "heads": (heads, 1),
    "weight for each row": (lambda q, k, v: (pairs(q, k).relu() * q[:, :1, None]).sum(3), 1),
    "term for each pair": (lambda q, k, v: (pairs(q, k) + k.flip(0)).tanh() @ v, 1),
    "gain and temperature": (lambda q, k, v: -(pairs(q * v, k * v) / 0.3).tanh() @ v, 1),
    "repeated activation": (lambda q, k, v: pairs(q, k).tanh().repeat(1, 2, 1, 1) @ v, 1),
    "interleaved by a view": (
        lambda q, k, v: (q[:, 0].repeat(4, 1).view(4, 4, 4) + k).tanh() @ v,
        1,
    ),
    "permuted result is viewed": (permuted_result_is_viewed, 1),
    "concatenated three": (concatenated_three, 1),
    "unrolled": (unrolled, 3),
    "stacked": (stacked, 2),
    "checkpointed": (lambda *x: checkpoint(unrolled, *x, use_reentrant=False), 3),
}


@pytest.mark.parametrize("name", ODD_ONES)
def test_an_unusual_layer_is_fused_and_right(cpu, name):
    function, fusions = ODD_ONES[name]
    # Edits and subgraphs are what the passes after ours might object to.
    hard = any(word in name for word in ("place", "discarded", "edit", "checkpointed"))
    compiled = check(function, inputs(), then="aot_eager" if hard else "eager", fullgraph=True)
    assert compiled.fused == fusions, compiled.messages
    assert [kernel for kernel, _, _ in cpu.calls].count("scores_backward") == fusions


def test_numbers_that_change_between_calls_are_not_baked_in(cpu):
    def function(q, k, v, slope, scale):
        return F.leaky_relu(pairs(q, k) * scale, slope) @ v

    compiled, tensors = Compiled(function, "aot_eager", dynamic=True), inputs(2, 3, 5, 7)
    for numbers in [(0.1, 2.0), (0.5, 3.0), (0.5, 0.25)]:
        with torch.no_grad():
            assert_same([compiled(*tensors, *numbers)], [function(*tensors, *numbers)])
    assert len(cpu.calls) == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_fuses_without_autograd(cpu, mode):
    with mode():
        tensors = inputs()
        assert_same([Compiled(heads, "aot_eager")(*tensors)], [heads(*tensors)])


@pytest.mark.parametrize("where", ["around", "inside", "bfloat16 inputs"])
def test_low_precision_is_as_accurate_as_without_fusion(cpu, where):
    def function(q, k, v, w):
        with torch.autocast("cpu", enabled=where != "bfloat16 inputs"):
            return F.linear(pairs(F.linear(q, w), F.linear(k, w)).tanh(), v[None])

    tensors = [x.detach() for x in (*inputs(2, 9, 11, 32), torch.randn(32, 32) / 6)]
    tensors = [x.bfloat16() if where == "bfloat16 inputs" else x for x in tensors]
    exact = results(function, [x.double() for x in tensors])
    with torch.autocast("cpu", enabled=where == "around"):
        actual = results(Compiled(function, "aot_eager"), tensors)
        unfused = results(function, tensors)
    for ours, theirs, truth in zip(actual, unfused, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - truth).norm() <= 3 * (theirs - truth).norm()


def test_function_transforms_inside_the_graph_stay_right():
    def function(q, k, v):
        scores = lambda q: pairs(q, k).tanh() @ v  # noqa: E731
        return torch.func.jvp(scores, (q,), (k,))[1], torch.vmap(scores)(torch.stack([q, k]))

    tensors = [x.detach() for x in inputs()]
    assert_same(Compiled(function, "aot_eager", fullgraph=True)(*tensors), function(*tensors))


def test_the_rest_of_a_model_runs_as_before(cpu):
    encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True)
    front = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(inplace=True))

    def function(q, k, v):
        k = encoder(front(k)) + q[0]
        for _ in range(30):
            k = k - k / 50
        return (pairs(q, k).tanh() @ v).softmax(-1) @ k

    assert check(function, inputs(), fullgraph=True).fused == 1


def test_opennmt_and_espnet_are_fused(cpu):
    opennmt = host("onmt.modules.global_attention").GlobalAttention(4, attn_type="mlp")
    espnet = host("espnet.nets.pytorch_backend.rnn.attentions").AttLoc(4, 4, 6, 2, 1)

    def step(q, k, v):
        espnet.reset()
        espnet.mask = torch.zeros(4, 4, dtype=torch.bool)
        return espnet(k, [4] * 4, q[:, 0].contiguous(), q[:, 1].contiguous())

    assert check(lambda q, k, v: opennmt(q, k), inputs()).fused == 1
    assert check(step, inputs()).fused == 1


def test_d2l_under_the_registered_backend_with_inductor(cpu, caplog):
    layer = host("d2l.torch").AdditiveAttention(24, dropout=0.0)
    tensors = torch.randn(2, 5, 6), torch.randn(2, 7, 8), torch.randn(2, 7, 3), torch.tensor([7, 4])
    layer(*tensors)  # its Linears are lazy
    torch._dynamo.reset()
    # These options skip the slowest parts of building C++, and show that options are passed on.
    # Not cpp.vec_isa_ok: Inductor would remember it for every later test in this process.
    options = {"cpp.simdlen": 1, "cpp_cache_precompile_headers": False}
    compiled = torch.compile(layer, backend="attnfast", options=options)
    with caplog.at_level(logging.INFO, "attnfast"):
        assert_same(results(compiled, tensors), results(layer, tensors))
    assert [kernel for kernel, _, _ in cpu.calls] == ["scores", "scores_backward"]
    (message,) = [record.getMessage() for record in caplog.records if record.name == "attnfast"]
    assert message.startswith("fused tanh scores with B 2, n 5, m 7, H 24 at ")
    assert "d2l/torch.py:" in message


SCALINGS = {
    "divided by a small number": lambda x, one: x / 1e-5,
    "multiplied by a large number": lambda x, one: x * 6e4,
    "scaled in stages": lambda x, one: x * 16 * 16 * 16 * 8,
    "divided by a small tensor": lambda x, one: x / (one * 1e-4),
    "multiplied by a large tensor": lambda x, one: x * (one * 6e4),
    "divided by zero": lambda x, one: (x + 1 / 128) / 0,
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("scaling", SCALINGS)
@torch.no_grad()
def test_a_sum_that_is_scaled_beyond_the_range_of_its_terms(dtype, scaling):
    def function(q, k, v, one):
        return SCALINGS[scaling](pairs(q, k), one).tanh() @ v

    # In eighths, so that eager's sums are exact and only the scaling can go wrong.
    shapes = (2, 3, 8), (2, 5, 8), (8,)
    inputs = [((32 * torch.randn(s)).round() / 8).to(dtype) for s in shapes]
    inputs.append(torch.ones((), dtype=dtype))
    compiled = Compiled(function)
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
    assert not compiled.fused


@pytest.mark.parametrize(
    ("make", "fusions"),
    [
        (lambda: nn.Conv2d(4, 1, 1), 1),
        (lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 1, 1, bias=False)), 1),
        (lambda: nn.Conv2d(4, 2, 1), 0),
        (lambda: nn.Conv2d(4, 1, 3), 0),
        (lambda: nn.Conv2d(4, 1, 1, stride=2), 0),
        (lambda: nn.Conv2d(4, 1, 1, padding=1), 0),
    ],
)
def test_a_convolution_to_one_channel(make, fusions):
    convolution = make()

    def scores(q, k):
        return convolution(pairs(q, k).permute(0, 3, 1, 2).tanh())

    assert check(scores, inputs()[:2]).fused == fusions
