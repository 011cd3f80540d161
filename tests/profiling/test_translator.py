import pytest

from attnfast.profiling import translator
from attnfast.rnnsearch import ModelConfig, RNNsearch
from attnfast.rnnsearch.vocabulary import Vocabulary
from tests.profiling.decoders import measured


def test_text_batches_reach_from_the_shortest_line_to_the_longest():
    vocabulary = Vocabulary.learn(["a"], 10, words=True)
    lines = ["a " * count for count in range(50, -1, -1)]
    batches = translator.text_batches(lines, 2, vocabulary)
    lengths = [[len(tokens) - 1 for tokens in batch] for batch in batches]
    assert (len(lengths), lengths[0], lengths[-1]) == (6, [1, 2], [49, 50])
    assert [len(batch) for batch in translator.text_batches(lines[:3], 8, vocabulary)] == [3]


def test_the_estimate_of_memory_is_above_the_peak_and_near_it():
    model = RNNsearch(ModelConfig(10, 10, 32, 32, 32)).eval()
    for mode, backend in (("eager", "reference"), ("fused", "cpu")):
        run = translator.Translating(model, [[4] * 60] * 4, beam=10, steps=3, backend=backend)
        result = measured(model, lambda run=run: run.loaded()(run)())
        assert 1 <= run.bytes_needed() / result[f"{mode}_peak_bytes"] < 3


@pytest.mark.parametrize("length", [2, 7, 30])
def test_a_run_encodes_as_many_tokens_as_it_makes(length):
    model, encoded, made = RNNsearch(ModelConfig(10, 10, 8, 8, 8)).eval(), [], []
    run = translator.Translating(model, [[4] * length], beam=1, steps=7, backend="cpu")
    with run.loaded():
        model.source_embedding.register_forward_hook(lambda *x: encoded.append(x[2].shape[1]))
        model.target_embedding.register_forward_hook(lambda *x: made.append(x[2].shape[1]))
        run()
    assert sum(encoded) == sum(made) == 7
