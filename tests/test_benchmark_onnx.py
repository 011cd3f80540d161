"""The graph that the translator is timed against makes the same search."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attnfast.rnnsearch import ModelConfig, RNNsearch, Translator, beam_search
from attnfast.rnnsearch.config import END

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from benchmarks import onnx_search, onnx_translator


@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.parametrize("lengths", [{"min_length": 1}, {"min_length": 3, "max_length": 5}])
@torch.no_grad()
def test_the_graph_finds_our_translations(beam, lengths):
    model = RNNsearch(ModelConfig(30, 12, embedding=6, hidden=10, maxout=8)).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.5)
    model.output.bias[END] += 1
    sources = [torch.randint(END, 30, (1 + at % 7,)).tolist() for at in range(40)]
    expected = beam_search(model, sources, beam=beam, **lengths)
    assert len({len(x.tokens) for x in expected}) > 1
    searcher = onnx_translator.Searcher(onnx_search.build(model, beam=beam).SerializeToString(), 1)
    alone = [searcher.search([source], **lengths)[0] for source in sources]
    for found in (searcher.search(sources, **lengths), alone):
        assert found == [(x.tokens, pytest.approx(x.score, abs=1e-4)) for x in expected]


def test_the_script_translates_without_torch(tmp_path):
    folder, sentences = Path(__file__).parent / "rnnsearch/format1", ["one two", "", "three"]
    translator = Translator.load(folder)
    onnx_search.save(translator.model, graph := tmp_path / "search.onnx")
    command = [sys.executable, "-X", "importtime", onnx_translator.__file__, graph, folder]
    done = subprocess.run(
        command, input="\n".join(sentences), capture_output=True, encoding="utf-8", check=True
    )
    assert done.stdout.splitlines() == translator.translate(sentences)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "onnxruntime" in imported and not imported & {"torch", "attnfast"}
