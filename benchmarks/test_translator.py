"""Whole RNNsearch beam decoding: encoder, attention, decoder cell, output layer and search."""

import pytest
import torch

import attnfast
from attnfast.rnnsearch import ModelConfig, RNNsearch, beam_search
from attnfast.rnnsearch.config import END

BATCH, BEAM, HIDDEN, VOCABULARY = 8, 5, 256, 8000
BACKENDS = {"fused": "cpu", "eager": "reference"}


@pytest.fixture(scope="module", params=[20, 50, 200])
def workload(request):
    """The source length, and a function that decodes that many steps, checked on both backends."""
    length = request.param
    torch.manual_seed(0)
    model = RNNsearch(ModelConfig(VOCABULARY, VOCABULARY, hidden=HIDDEN))
    sources = torch.randint(END + 1, VOCABULARY, (BATCH, length)).tolist()

    def decode(contender, need_alignments=False):
        with attnfast.use_backend(BACKENDS[contender]):
            return beam_search(
                model,
                sources,
                beam=BEAM,
                min_length=length,
                max_length=length,
                need_alignments=need_alignments,
            )

    for fused, eager in zip(decode("fused", True), decode("eager", True), strict=True):
        assert len(fused.tokens) == length
        assert fused.tokens == eager.tokens
        assert fused.score == pytest.approx(eager.score, rel=1e-5)
        torch.testing.assert_close(fused.alignment, eager.alignment, rtol=1e-4, atol=0)
    return length, decode


@pytest.mark.parametrize("contender", BACKENDS)
def test_beam_decoding(enter, workload, contender):
    length, decode = workload
    enter(f"RNNsearch beam decoding, {length} tokens", lambda: decode(contender))
