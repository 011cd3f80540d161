"""Every kind of model gives from its export what it gives with torch."""

import dataclasses

import pytest
import torch

import attnfast
from attnfast.rnnsearch import InputError, RNNsearch, Translator
from attnfast.rnnsearch.config import ATTENTIONS, CELLS, END
from attnfast.rnnsearch.exported import ExportedTranslator
from attnfast.rnnsearch.exporting import export_folder
from attnfast.rnnsearch.folder import WEIGHTS, Blueprint
from attnfast.rnnsearch.weights import pack
from attnfast.support.saving import write_files
from tests.rnnsearch import toy

pytestmark = pytest.mark.slow
SENTENCES = [*(source for source, _ in toy.pairs(12, seed=2)), "cat", "", "old dog sees " * 9]
SEARCHES = [
    {"beam": 1},
    {"n_best": 3, "prefix": "chat", "no_repeat_ngram": 2},
    {"n_best": 3, "temperature": 1, "top_k": 9, "seed": 1},
]


def both_roads(folder, int8=False, edit=lambda model: None, **changes):
    """An untrained model's translator from its export, and with torch."""
    blueprint = Blueprint.load(toy.FORMAT_1)
    config = dataclasses.replace(blueprint.config, **changes)
    blueprint = dataclasses.replace(blueprint, config=config)
    torch.manual_seed(0)
    model = RNNsearch(config).requires_grad_(False)
    edit(model)
    weights = pack(blueprint, dict(model.named_parameters()), {})
    write_files(folder, blueprint.files() | {WEIGHTS: weights})
    export_folder(folder, int8)
    model = attnfast.quantize(model) if int8 else model
    return ExportedTranslator(folder, int8), Translator(model, blueprint.source, blueprint.target)


def assert_same(roads, sentences, tolerance=1e-4, **options):
    actual, expected = (
        [x for ranked in road.candidates(sentences, **options) for x in ranked] for road in roads
    )
    assert [x[::2] for x in actual] == [x[::2] for x in expected]
    assert [x.score for x in actual] == pytest.approx([x.score for x in expected], abs=tolerance)


@pytest.mark.parametrize("int8", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("attention", ATTENTIONS)
def test_each_kind_of_model(tmp_path, attention, cell, int8):
    sizes = {"embedding": 64, "hidden": 96, "maxout": 64 if cell == "gru" else 48}
    layers = 1 + (ATTENTIONS.index(attention) + CELLS.index(cell)) % 2
    roads = both_roads(tmp_path, int8, attention=attention, cell=cell, layers=layers, **sizes)
    assert any("int8" in name for name in roads[1].model.state_dict()) == int8
    for options in SEARCHES:
        for sentences in (SENTENCES, SENTENCES[:1]):
            assert_same(roads, sentences, max_length=8, **options)


@pytest.mark.parametrize("locations", [2, 5])
def test_location_attention_with_few_positions(tmp_path, locations):
    roads = both_roads(tmp_path, attention="location", locations=locations)
    assert_same(roads, ["cat", "cat " * (locations - 1)])
    with pytest.raises(InputError, match=f"needs {locations + 1} positions"):
        roads[0].translate(["cat " * locations])


def test_a_blank_translation_is_searched_again(tmp_path):
    def favour_a_space(model):
        (space,) = Blueprint.load(toy.FORMAT_1).target.blank_tokens
        model.output.bias[[END, space]] += torch.tensor([40, 20])

    roads = both_roads(tmp_path, edit=favour_a_space)
    for options in ({"n_best": 4}, {"temperature": 1, "seed": 0}):
        assert_same(roads, ["cat", "red cat"], length_penalty=0, **options)
    assert all(roads[0].translate(["cat", "red cat"], length_penalty=0))
