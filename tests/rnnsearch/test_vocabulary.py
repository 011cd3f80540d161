import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from attnfast.rnnsearch import Alignment, Translator
from attnfast.rnnsearch.config import UNKNOWN
from attnfast.rnnsearch.text import clean
from attnfast.rnnsearch.vocabulary import Vocabulary
from tests.rnnsearch import toy

DELICATE = [
    "10⁶ m² ½ ﬁ ™ …",
    "你好\uff0c世界\uff1f",
    "\u0645\u06cc\u200c\u0631\u0648\u0645",  # Persian, with a zero-width non-joiner
    "น้ำ \u0c15\u0c4d\u200d\u0c37",  # a Thai vowel that NFKC splits; Telugu with a joiner
    "ຂ້ອຍ\u200bກິນ\u200bເຂົ້າ ກິນ\u200b!",  # Lao, with zero-width spaces
    "<unk> <s> </s> <pad> <unknown token> ⁇",
    "\u2581 a\u2581b \u2585 \0 \x01 \ufffd",
]


@pytest.mark.parametrize("words", [False, True])
@settings(max_examples=60)
@given(st.lists(st.text() | st.sampled_from(DELICATE), max_size=5))
@example(DELICATE)
def test_a_new_vocabulary_writes_its_text_as_given(words, sentences):
    sentences = ["a", *filter(None, map(clean, sentences))]
    vocabulary = Vocabulary(Vocabulary.learn(sentences, 2000, words).serialized)
    for sentence in sentences:
        assert vocabulary.decode(vocabulary.encode(sentence)) == sentence
        assert vocabulary.unknown(sentence) == []


def test_an_alignment_shows_the_text_as_given():
    vocabulary = Vocabulary.learn(DELICATE, 200)
    for sentence in DELICATE:
        pieces = vocabulary.split(sentence)
        weights = torch.eye(len(pieces) + 1)
        assert Alignment.from_pieces(pieces, pieces, weights).translation == sentence


def test_the_rarest_character_of_a_large_text_is_kept():
    vocabulary = Vocabulary.learn(["a" * 1999 + "b"] * 20_000 + ["猫"], 10)
    assert UNKNOWN not in vocabulary.encode("猫")


def test_a_released_vocabulary_normalises_as_it_always_did():
    vocabulary = Translator.load(toy.FORMAT_1).source
    assert vocabulary.encode("\uff43at\u2581ﬁnds\u200cdog") == vocabulary.encode("cat finds dog")


@pytest.mark.parametrize("words", [False, True])
def test_zero_width_spaces_part_words(words):
    lao = ["ຂ້ອຍ", "ກິນ", "ເຂົ້າ"]
    vocabulary = Vocabulary.learn(["\u200b".join(lao)] * 9, 100, words)
    reordered = "\u200b".join(reversed(lao))
    assert vocabulary.decode(vocabulary.encode(reordered)) == reordered
    pieces = vocabulary.split(reordered)
    alignment = Alignment.from_pieces(pieces, pieces, torch.eye(len(pieces) + 1))
    assert list(map(clean, alignment.source[:-1])) == lao[::-1]
    assert alignment.translation == reordered
    assert set(vocabulary.encode("\u200b")[:-1]) <= vocabulary.blank_tokens


@pytest.mark.parametrize("words", [False, True])
def test_a_vocabulary_learnt_without_zero_width_spaces_ignores_them(words):
    for vocabulary in Vocabulary.learn(["café"], 100, words), Translator.load(toy.FORMAT_1).source:
        assert vocabulary.encode("ca\u200bfe\u200b\u0301") == vocabulary.encode("café")


def test_a_pickled_vocabulary_needs_only_what_was_released():
    vocabulary = Translator.load(toy.FORMAT_1).source
    stored = object.__new__(Vocabulary)
    vars(stored).update({x: vars(vocabulary)[x] for x in ("serialized", "_processor", "_hide")})
    assert stored.encode("ca\u200bt") == vocabulary.encode("cat")


@pytest.mark.parametrize("words", [False, True])
@pytest.mark.parametrize(("text", "is_needed"), [("the cat", True), ("the Cat", False)])
def test_lower_case_is_advised_only_for_a_lower_cased_vocabulary(words, text, is_needed):
    vocabulary = Vocabulary.learn([text], 30, words)
    (unknown,) = vocabulary.unknown("The")
    assert vocabulary.needs_lower_case(unknown) == is_needed
