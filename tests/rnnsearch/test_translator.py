import pytest
import sacrebleu
import torch
from matplotlib.image import imread

import attnfast
from attnfast.rnnsearch import Alignment, InputError, Translator, evaluate
from attnfast.rnnsearch.config import END
from attnfast.rnnsearch.search import search
from tests.rnnsearch import toy


@pytest.fixture(scope="module")
def translator():
    return Translator.load(toy.FORMAT_1)


def test_translations_keep_their_order_across_batches(translator):
    pairs = toy.pairs(150, seed=3)
    pairs[7:7] = [("", ""), (" \u2028", ""), ("\x01", "")]
    assert translator.translate(source for source, _ in pairs) == [target for _, target in pairs]


@pytest.mark.parametrize(
    ("sentences", "message"),
    [
        ("one string", "put it in a list"),
        (["cat", None], r"sentences\[1\] must be a string"),
        (["cat", "a" * 50_001], r"sentences\[1\] is longer than the limit"),
        (["caf\udce9"], "not valid Unicode"),
    ],
    ids=["string", "none", "long", "surrogate"],
)
def test_bad_sentences_are_named(translator, sentences, message):
    with pytest.raises(InputError, match=message):
        translator.translate(sentences)


def test_the_alignment_crosses_where_the_word_order_does(translator):
    alignment = translator.align("red cat sees old pupil")
    assert alignment.translation == "chat rouge voit élève âgé"
    attended = [alignment.source[column] for column in alignment.weights.argmax(1)]
    assert attended == ["cat", "red", "sees", "pupil", "old", "<end>"]


def test_words_that_the_vocabulary_lacks_keep_their_labels(translator):
    alignment = translator.align("Žižek sees 猫 $5")
    assert alignment.source == ["Žižek", "sees", "猫", "$5", "<end>"]
    torch.testing.assert_close(alignment.weights.sum(1), torch.ones(len(alignment.target)))


def test_source_pieces_add_up_and_target_pieces_average():
    weights = torch.tensor([[0.1, 0.2, 0.7, 0], [0.3, 0.4, 0.1, 0.2], [0, 0, 0, 1]])
    alignment = Alignment.from_pieces(["▁a", "b", "▁c"], ["▁", "x"], weights)
    assert (alignment.source, alignment.target) == (["ab", "c", "<end>"], ["x", "<end>"])
    torch.testing.assert_close(alignment.weights, torch.tensor([[0.5, 0.4, 0.1], [0, 0, 1]]))


@pytest.mark.parametrize(("columns", "rows"), [(18, 19), (2, 6), (6, 2)])
def test_no_label_runs_off_the_heat_map(tmp_path, columns, rows):
    Alignment(["feeding"] * columns, ["chapeau"] * rows, torch.eye(rows, columns)).save_plot(
        tmp_path / "map.png"
    )
    picture = imread(tmp_path / "map.png")
    assert (picture[[0, -1]] == 1).all() and (picture[:, [0, -1]] == 1).all()


def test_scores_are_sacrebleus_overall_and_in_each_bucket(translator):
    # Every third reference is off, so that the scores are neither 0 nor 100.
    pairs = toy.pairs(40, seed=4)
    pairs[::3] = [(source, f"{target} hier".upper()) for source, target in pairs[::3]]
    report = evaluate({"toy": translator}, [*pairs, ("cat", "")], bucket_words=2, lowercase=True)

    assert [(s.min_words, s.max_words) for s in report.by_length] == [(3, 4), (5, 6)]
    assert report.skipped == 1
    for scores in (report.overall, *report.by_length):
        chosen = [p for p in pairs if scores.min_words <= len(p[0].split()) <= scores.max_words]
        sources, references = zip(*chosen, strict=True)
        texts = translator.translate(sources), [references]
        assert scores.sentences == len(chosen)
        assert 0 < scores.bleu["toy"] < 100
        assert scores.bleu["toy"] == sacrebleu.corpus_bleu(*texts, lowercase=True).score
        assert scores.chrf["toy"] == sacrebleu.CHRF(lowercase=True).corpus_score(*texts).score
    assert "case:lc|eff:no|tok:13a" in report.signatures["BLEU"]


def test_a_translator_decodes_with_the_weights_that_its_model_has_now():
    translator, sentences = Translator.load(toy.FORMAT_1), ["red cat sees old pupil"]
    before = translator.candidates(sentences)
    for name, parameter in translator.model.named_parameters():
        original = parameter.data
        parameter.data = original * 0.9
        assert translator.candidates(sentences) != before, name
        parameter.data = original
    assert translator.candidates(sentences) == before


def test_a_quantized_model_translates_and_aligns(translator):
    small = Translator(attnfast.quantize(translator.model), translator.source, translator.target)
    sources, targets = zip(*toy.pairs(30, seed=3), strict=True)
    assert small.translate(sources) == list(targets)
    assert small.align(sources[0]).translation == targets[0]


def test_each_sentence_keeps_its_own_prefix_across_batches(translator):
    sentences, prefixes = ["red cat sees old pupil", "", "cat sees cat"], ["élève", "chat", ""]
    first, *others = translator.translate(sentences, prefix=prefixes)
    assert first.startswith("élève") and others == ["", "chat voit chat"]
    (long,) = translator.translate(["cat"], prefix="chat " * 40)
    assert long.startswith("chat " * 39 + "chat")
    with pytest.raises(InputError, match="one for each of the 3 sentences, got 2"):
        translator.translate(sentences, prefix=prefixes[:2])
    with pytest.raises(InputError, match=r"prefix\[1\] must be a string, got int"):
        translator.translate(sentences, prefix=["", 4, ""])


@pytest.mark.parametrize("options", [{}, {"beam": 1}, {"temperature": 1}], ids=str)
@pytest.mark.parametrize("favours_a_space", [False, True])
def test_words_get_words(options, favours_a_space):
    translator = Translator.load(toy.FORMAT_1)
    (space,) = translator.target.blank_tokens
    with torch.no_grad():
        translator.model.output.bias[END] += 200
        translator.model.output.bias[space] += 100 * favours_a_space
    first, empty, last = translator.translate(["cat", " ", "red cat"], length_penalty=0, **options)
    assert first and last and not empty
    (ranked,) = translator.candidates(
        ["cat"], length_penalty=0, **options | {"beam": 4, "n_best": 4}
    )
    assert len(ranked) == 4 and all(x.text for x in ranked)
    assert translator.align("cat", length_penalty=0).translation
    assert translator.translate(["cat"], max_length=0) == [""]


def test_aligning_runs_the_model_once(translator):
    calls = []
    with translator.model.attention.register_forward_hook(lambda *_: calls.append(1)):
        translator.translate(["red cat sees old pupil"])
        steps = len(calls)
        alignment = translator.align("red cat sees old pupil")
    assert len(calls) == 2 * steps and not alignment.weights.is_inference()


@pytest.mark.parametrize("n_best", [2, 5, 30])
def test_a_search_gives_each_text_once_at_its_best_score(translator, monkeypatch, n_best):
    sentences = [source for source, _ in toy.pairs(5)]
    # Many lists of tokens then spell one text, as they do in a large vocabulary.
    decode = translator.target.decode
    monkeypatch.setattr(translator.target, "decode", lambda tokens: decode(tokens)[:12])
    sources = list(map(translator.source.encode, sentences))
    every = search(translator.model, sources, beam=30, n_best=30, min_length=1)
    ranked = translator.candidates(sentences, n_best=n_best, beam=30)
    for candidates, hypotheses in zip(ranked, every, strict=True):
        texts = [translator.target.decode(x.tokens) for x in hypotheses]
        assert [x.text for x in candidates] == list(dict.fromkeys(texts))[:n_best]
        best = [hypotheses[texts.index(x.text)].score for x in candidates]
        assert [x.score for x in candidates] == pytest.approx(best)
        assert len(set(texts)) < len(texts)


def test_samples_may_repeat(translator):
    (samples,) = translator.candidates(["cat sees dog"], n_best=4, temperature=0.1, seed=0)
    assert [x.text for x in samples] == ["chat voit chien"] * 4
