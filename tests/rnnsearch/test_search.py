import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnfast
from attnfast.rnnsearch import InputError, ModelConfig, RNNsearch, beam_search
from attnfast.rnnsearch.config import ATTENTIONS, END, START
from attnfast.rnnsearch.model import pad
from attnfast.rnnsearch.search import search

quick = settings(max_examples=12)
seeds = st.integers(0, 1000)
sentences = st.lists(st.integers(END, 11), min_size=1, max_size=7)
batches = st.lists(sentences, min_size=1, max_size=5)
attentions = st.sampled_from(["additive", *ATTENTIONS])


@pytest.fixture(autouse=True, scope="module")
def fused():
    with attnfast.use_backend("cpu"):
        yield


def make_model(seed, attention="additive", words=5):
    """An untrained model, with weights large enough for its choices to depend on its input."""
    torch.manual_seed(seed)
    stack = {"cell": "lstm", "layers": 2} if seed % 2 else {}
    model = RNNsearch(ModelConfig(12, END + 1 + words, 8, 8, 6, attention, **stack)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.requires_grad_(False)


def assert_same(one, other):
    assert one.tokens == other.tokens
    assert one.score == pytest.approx(other.score, abs=1e-4)
    torch.testing.assert_close(one.alignment, other.alignment, atol=1e-4, rtol=0)


def walk(model, source, choose):
    """Decode one sentence without beams; return its tokens and their attention weights."""
    memory, state = model.encode(torch.tensor([source]))
    tokens, rows = [START], []
    while tokens[-1] != END:
        word = model.embed(torch.tensor(tokens[-1:]))
        state, features, weights = model.step(word, state, memory, need_weights=True)
        tokens.append(choose(len(tokens) - 1, model.readout(features)[0]))
        rows.append(weights)
    return tokens[1:-1], rows


@quick
@given(seeds, attentions, batches)
def test_beam_one_is_greedy(seed, attention, sources):
    model = make_model(seed, attention)

    def most_likely(step, logits):
        return END if step == 9 else END + int(logits[END:].argmax())

    actual = beam_search(model, sources, beam=1, max_length=9)
    assert [h.tokens for h in actual] == [walk(model, s, most_likely)[0] for s in sources]


@quick
@given(seeds, attentions, batches, st.integers(2, 6))
def test_a_sentence_decodes_the_same_alone_and_in_a_batch(seed, attention, sources, beam):
    model = make_model(seed, attention)
    options = {"beam": beam, "need_alignments": attention != "none"}
    for source, together in zip(sources, beam_search(model, sources, **options), strict=True):
        (alone,) = beam_search(model, [source], **options)
        assert_same(together, alone)


@quick
@given(seeds, attentions, sentences, st.sampled_from([0, 0.6, 1, 2]), st.integers(0, 2))
def test_a_wide_beam_is_exhaustive_search(seed, attention, source, penalty, min_length):
    model = make_model(seed, attention, words=3)
    every = [
        [*tokens, END]
        for length in range(min_length, 5)
        for tokens in itertools.product(range(END + 1, END + 4), repeat=length)
    ]
    logits = model(torch.tensor([source] * len(every)), pad(every, model.device))
    chosen = logits.log_softmax(-1)[range(len(logits)), list(itertools.chain(*every))]
    scores = [float(p.sum()) / len(p) ** penalty for p in chosen.split([len(t) for t in every])]

    (actual,) = beam_search(
        model, [source], beam=121, length_penalty=penalty, min_length=min_length, max_length=4
    )
    assert [*actual.tokens, END] == every[scores.index(max(scores))]
    assert actual.score == pytest.approx(max(scores), abs=1e-5)


@quick
@given(seeds, batches)
def test_the_alignment_is_the_attention_along_the_winning_path(seed, sources):
    model = make_model(seed)
    actual = beam_search(model, sources, beam=4, min_length=3, need_alignments=True)
    for source, hypothesis in zip(sources, actual, strict=True):
        path = [*hypothesis.tokens, END]
        _, rows = walk(model, source, lambda step, _, path=path: path[step])
        torch.testing.assert_close(hypothesis.alignment, torch.cat(rows), atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("seed", [0, 1], ids=["gru", "deep lstm"])
@pytest.mark.parametrize("int8", [False, True], ids=["float", "int8"])
def test_every_model_decodes_on_the_kernels_as_it_does_in_torch(
    any_size_pays, cpu, attention, seed, int8
):
    model, sources = make_model(seed, attention), [[4, 5, 6, 7], [8], [9, 10]]
    model = attnfast.quantize(model) if int8 else model
    options = {"beam": 3, "min_length": 2, "need_alignments": attention != "none"}
    fused = beam_search(model, sources, **options)
    assert {"sequence", "cell", "conclude"} <= cpu.kernels_run
    with attnfast.use_backend("reference"):
        for one, other in zip(fused, beam_search(model, sources, **options), strict=True):
            assert_same(one, other)


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_int8_gives_a_sentence_the_same_alone_and_in_any_batch(cpu, attention):
    """Its weights are large enough to saturate tanh, and its vocabulary is shared by threads."""
    torch.manual_seed(0)
    model = RNNsearch(ModelConfig(70, 900, 64, 96, 64, attention, locations=20)).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter *= 8
    model.output.bias[END] += 9
    model, sources = attnfast.quantize(model), [[4 + at] * (1 + at % 7) for at in range(24)]
    options = {"max_length": 8, "beam": 5, "n_best": 2}
    together = search(model, sources, prefix=[x[:1] for x in sources], **options)
    for source, ranked in zip(sources, together, strict=True):
        (alone,) = search(model, [source], prefix=[source[:1]], **options)
        assert [x.tokens for x in alone] == [x.tokens for x in ranked]
        assert [x.token_scores for x in alone] == [x.token_scores for x in ranked]


def test_beams_share_one_memory_and_finished_sentences_leave_it():
    model, seen = make_model(0), []
    model.output.bias[END] = -50  # so that each sentence runs to its own limit
    model.attention.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    short, long = beam_search(model, [[4], [4, 5, 6]], beam=3, length_penalty=3)
    assert (len(short.tokens), len(long.tokens)) == (12, 16)
    assert seen == [(2, 1), *[(2, 3)] * 12, *[(1, 3)] * 4]


def test_search_uses_no_dropout_and_leaves_the_mode_alone():
    model = make_model(0)
    expected = beam_search(model, [[4, 5]])
    assert beam_search(model.train(), [[4, 5]]) == expected
    assert model.training
    assert beam_search(model, []) == []


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([[4], []], {}, r"sources\[1\]"),
        ([[12]], {}, "from 1 to 11"),
        ([[4, 0, 4]], {}, "from 1 to 11"),
        ([[4]], {"beam": 0}, "beam"),
        ([[4]], {"length_penalty": -1}, "length_penalty"),
        ([[4]], {"min_length": 3, "max_length": 2}, "max_length"),
        ([[4]], {"need_alignments": True}, "no alignments"),
    ],
)
def test_bad_arguments_are_named(sources, options, message):
    with pytest.raises(InputError, match=message):
        beam_search(make_model(0, "none"), sources, **options)


def test_weights_that_are_not_numbers_give_an_error_and_not_a_translation():
    model = make_model(0)
    model.maxout.bias.fill_(math.nan)
    with pytest.raises(InputError, match="finite"):
        beam_search(model, [[4]])
