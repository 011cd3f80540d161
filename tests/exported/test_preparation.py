"""What `load` multiplies and packs beforehand changes no result."""

import pytest
import torch
from torch import nn

import attnfast
from attnfast import heuristics
from attnfast.exported import premultiplied
from tests.decoding.toy import assert_same
from tests.exported.common import slow_but
from tests.exported.decoders import DECODERS

OPTIONS = {"start": 1, "end": 0, "beam": 5, "n_best": 2, "max_length": [9, 3, 14, 6]}


class Translator(nn.Module):
    """Its word and its context feed a cell and a later product, at widths that fill no line."""

    options = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.cell = nn.Embedding(50, 19), nn.GRUCell(19 + 21, 23)
        self.attention = attnfast.AdditiveAttention(23, 21, 9)
        self.head, self.output = nn.Linear(23 + 21 + 19, 2 * 17), nn.Linear(17, 50, bias=False)

    def first_state(self, batch, keys):
        return torch.randn(batch, keys, 21), torch.arange(keys) <= torch.arange(batch)[:, None]

    def encode(self, keys, mask):
        return keys.new_zeros(len(keys), 23), self.attention.prepare(keys, mask=mask)

    def step(self, tokens, state):
        hidden, memory = state
        word, (context, weights) = self.embed(tokens) * 3.0, self.attention(hidden, memory)
        rows = torch.cat([word, context], -1).flatten(0, 1)
        hidden = self.cell(rows, hidden.flatten(0, 1)).view_as(hidden)
        halves = self.head(torch.cat([hidden, context, word], -1)).chunk(2, -1)
        return torch.maximum(*halves) * 4, (hidden, memory), weights


def exported(model, folder):
    encode, path = getattr(model, "encode", None), folder / "decoder.safetensors"
    attnfast.export(path, model.step, model.first_state(2, 5), model.output, encode=encode)
    return path


def check(decoder, model, inputs):
    with torch.no_grad():
        state = model.encode(*inputs) if hasattr(model, "encode") else inputs
    options = OPTIONS | model.options
    expected = attnfast.generate(model.step, state, model.output, compile=False, **options)
    assert_same(decoder.generate(inputs, **options), expected)


def step_of(decoder):
    """The code of the plan that was made last."""
    return [*decoder._prepared._plans.values()][-1][0].native.step


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    model = Translator()
    return model, exported(model, tmp_path_factory.mktemp("translator"))


@pytest.mark.parametrize("multiplies_values", [False, True])
def test_words_and_contexts_become_addends(translator, monkeypatch, multiplies_values):
    model, path = translator
    monkeypatch.setattr(premultiplied, "pays", lambda *_: multiplies_values)
    decoder, (keys, mask) = attnfast.load(path), model.first_state(4, 7)
    keys[0, 1:] = torch.nan  # in its padding
    check(decoder, model, (keys, mask))
    code = step_of(decoder)
    assert code.count(b"addend") == 2 + 2 * multiplies_values and b"weight_packed" in code


def test_a_large_table_is_not_made(translator, monkeypatch):
    model, path = translator
    monkeypatch.setattr(heuristics, "LARGEST_TABLE", 50 * (3 * 23 + 2 * 17) * 4 - 1)
    monkeypatch.setattr(premultiplied, "pays", lambda *_: False)
    check(decoder := attnfast.load(path), model, model.first_state(4, 7))
    assert b"addend" not in step_of(decoder)


def test_a_table_is_stored_once_it_pays_and_changes_no_bit(translator):
    model, path = translator
    decoder, inputs, products, results = attnfast.load(path), model.first_state(1, 3), [], []
    for _ in range(4):  # of 3 beams and about 6 steps each, for 50 words
        ((best,),) = decoder.generate(inputs, start=1, end=0, beam=3, min_length=10, max_length=10)
        products.append(step_of(decoder).count(b"weight_packed"))
        results.append((best, best.token_scores, best.outputs.tolist()))
    assert products == [products[0]] * 2 + [products[0] - 1] * 2 and results == results[:1] * 4


def test_values_are_multiplied_for_short_sources_and_long_searches():
    def pays(keys, steps):
        return premultiplied.pays([premultiplied.WeightedSum(keys, 512, 1280)], int, 1, 5, steps)

    assert pays(16, 21) and not pays(16, 1) and not pays(4000, 4000)


@pytest.mark.parametrize("name", slow_but(("slanext", "tutorial"), DECODERS))
def test_every_decoder_with_all_that_can_be_prepared(tmp_path, monkeypatch, name):
    model = DECODERS[name]()
    path = exported(model, tmp_path)
    monkeypatch.setattr(heuristics, "FEWEST_PACKED_OUTPUTS", 1)
    monkeypatch.setattr(premultiplied, "pays", lambda sums, *_: bool(sums))
    check(decoder := attnfast.load(path), model, model.first_state(4, 7))
    assert b"weight_packed" in step_of(decoder)
    if name in ("slanext", "tutorial"):
        assert b"addend_2" in step_of(decoder)
