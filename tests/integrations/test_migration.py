"""Runs the snippets of docs/migration.md against the layers that they replace."""

import pathlib
import re

import pytest
import torch
from torch import nn

import attnfast
from tests.integrations.hosts import host
from tests.integrations.models import assert_same

PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "migration.md").read_text()
SNIPPETS = {
    section.partition("\n")[0]: re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    for section in PAGE.split("\n## ")[1:]
}
LENGTHS = torch.tensor([7, 4, 1])
REAL = torch.arange(7) < LENGTHS[:, None]


def run(title, *blocks, **names):
    names |= {"torch": torch, "attnfast": attnfast}
    for block in blocks or [0]:
        exec(SNIPPETS[title][block], names)
    return names


def randn(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_same_with_gradients(actual, expected, inputs):
    def with_gradients(outputs):
        torch.manual_seed(1)
        loss = sum((y * torch.randn(y.shape)).sum() for y in outputs)
        return [*outputs, *torch.autograd.grad(loss, inputs)]

    assert_same(with_gradients(actual), with_gradients(expected))


def test_every_snippet_has_a_test():
    assert {title: len(blocks) for title, blocks in SNIPPETS.items()} == {
        "The PyTorch seq2seq tutorial": 1,
        "Dive into Deep Learning": 1,
        "OpenNMT-py": 1,
        "GNMT": 1,
        "ESPnet": 4,
        "Keras": 1,
        "Any other layer": 0,
    }


def test_tutorial(cpu):
    old = nn.ModuleDict({"Wa": nn.Linear(8, 8), "Ua": nn.Linear(8, 8), "Va": nn.Linear(8, 1)})
    given = {"query": randn(3, 1, 8), "keys": randn(3, 7, 8)}
    new = run("The PyTorch seq2seq tutorial", state=old.state_dict(), hidden_size=8, **given)
    weights = old.Va((old.Wa(given["query"]) + old.Ua(given["keys"])).tanh()).mT.softmax(-1)
    expected = weights @ given["keys"], weights
    assert_same_with_gradients((new["context"], new["weights"]), expected, [*given.values()])


@pytest.mark.parametrize("lengths", [LENGTHS, torch.tensor([[7, 2], [1, 4], [3, 3]])])
def test_d2l(cpu, lengths):
    old = host("d2l.torch").AdditiveAttention(8, dropout=0.0)
    given = {"queries": randn(3, 2, 5), "keys": randn(3, 7, 6), "values": randn(3, 7, 4)}
    expected = old(**given, valid_lens=lengths), old.attention_weights
    sizes = {"query_size": 5, "key_size": 6, "num_hiddens": 8, "dropout": 0.0}
    new = run(
        "Dive into Deep Learning", state=old.state_dict(), valid_lens=lengths, **sizes, **given
    )
    assert_same_with_gradients((new["context"], new["weights"]), expected, [*given.values()])


@pytest.mark.parametrize("shape", [(3, 2, 8), (3, 8)])
def test_opennmt(cpu, shape):
    old = host("onmt.modules.global_attention").GlobalAttention(8, attn_type="mlp")
    given = {"src": randn(*shape), "enc_out": randn(3, 7, 8)}
    new = run("OpenNMT-py", state=old.state_dict(), dim=8, src_len=LENGTHS, **given)
    expected = old(**given, src_len=LENGTHS)
    assert_same_with_gradients((new["attn_h"], new["weights"]), expected, [*given.values()])


def test_gnmt(cpu):
    w_q, w_k, v, g, b = (torch.randn(shape) / 2 for shape in [(8, 5), (8, 6), 8, 1, 8])
    state = {"linear_q.weight": w_q, "linear_k.weight": w_k, "linear_att": v}
    state |= {"normalize_scalar": g, "normalize_bias": b}
    query, keys = randn(2, 3, 5), randn(7, 3, 6)
    sizes = {"query_size": 5, "key_size": 6, "num_units": 8}
    new = run("GNMT", state=state, query=query, keys=keys, padding=~REAL, **sizes)
    hidden = ((query @ w_q.T)[:, None] + keys @ w_k.T + b).tanh()
    scores = torch.einsum("nmbh,h->bnm", hidden, g * v / v.norm())
    weights = scores.masked_fill(~REAL[:, None], -torch.inf).softmax(-1)
    expected = torch.einsum("bnm,mbd->nbd", weights, keys), weights
    assert_same_with_gradients((new["context"], new["weights"]), expected, [query, keys])


@pytest.mark.parametrize(
    ("kind", "block", "sizes"), [("AttAdd", 1, ()), ("AttLoc", 2, (3, 2)), ("AttCov", 3, ())]
)
def test_espnet_over_three_steps(cpu, kind, block, sizes):
    old = getattr(host("espnet.nets.pytorch_backend.rnn.attentions"), kind)(6, 5, 8, *sizes)
    encoded, states, uniform = randn(3, 7, 6), randn(3, 3, 5), REAL / LENGTHS[:, None]
    new = run("ESPnet", att=old, enc_hs_pad=encoded, enc_hs_len=LENGTHS.tolist())
    new |= {"att_prev": uniform, "att_prev_list": [uniform]}
    actual, expected, previous = [], [], None
    for state in states:
        new = run("ESPnet", block, **new | {"dec_z": state})
        new["att_prev"] = new["weights"]
        actual += new["context"], new["weights"]
        context, previous = old(encoded, LENGTHS.tolist(), state, previous)
        expected += context, previous[-1] if kind == "AttCov" else previous
    inputs = [encoded, states, *(p for p in old.parameters() if p is not old.gvec.bias)]
    assert_same_with_gradients(actual, expected, inputs)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize("causal", [False, True])
def test_keras(cpu, causal):
    old = host("keras").layers.AdditiveAttention()
    given = {"query": randn(3, 5, 8), "value": randn(3, 7, 8), "key": randn(3, 7, 8)}
    expected = old(
        [*given.values()], mask=[None, REAL], use_causal_mask=causal, return_attention_scores=True
    )
    new = run("Keras", old=old, value_mask=REAL, use_causal_mask=causal, **given)
    assert_same_with_gradients((new["context"], new["weights"]), expected, [*given.values()])
