import gzip

import pytest
import torch

from attnfast.rnnsearch import InputError
from attnfast.rnnsearch.config import UNKNOWN
from attnfast.rnnsearch.vectors import load_vectors
from attnfast.rnnsearch.vocabulary import Vocabulary

VECTORS = "4 2\ncat 3 0 \nbird 9 9 \ncafé 0 -4e0 \ncat 7 7 \n"


@pytest.fixture
def load(tmp_path):
    vocabulary, table = Vocabulary.learn(["Cat café dog"], 50, words=True), torch.nn.Embedding(7, 2)

    def load(contents):
        (tmp_path / "words.vec").write_bytes(contents)
        return load_vectors(table, vocabulary, tmp_path / "words.vec")

    load.row = lambda word: table.weight[vocabulary.encode(word)[0]].detach().clone()
    return load


def test_a_word_vocabulary_keeps_the_commonest_words_whole():
    vocabulary = Vocabulary.learn(["the cat sees the cat , the end"], 6, words=True)
    assert vocabulary.decode(vocabulary.encode("cat the")) == "cat the"
    assert vocabulary.encode("end")[0] == UNKNOWN


@pytest.mark.parametrize(
    "contents",
    [VECTORS.encode(), gzip.compress(VECTORS.replace(" \n", "\r\n").encode("utf-8-sig"))],
    ids=["as published", "gzip, BOM and CRLF"],
)
def test_known_words_start_from_their_vectors_on_one_scale(load, contents):
    dog = load.row("dog")
    assert load(contents).endswith("vectors for 2 of 3 words")
    rows = torch.stack([load.row("Cat"), load.row("café")])
    torch.testing.assert_close(rows, torch.tensor([[3, 0], [0, -4]]) / 12.5**0.5)
    assert torch.equal(load.row("dog"), dog)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a fastText .vec file"),
        ("cat 1 2\n", "not a fastText .vec file"),
        ("1 3\ncat 1 2 3\n", "size 3, but the embedding size is 2"),
        ("1 2\nKatze 1 2\n", "none of the text's words"),
        ("2 2\ncat 1 2\ndog 1", "line 3"),
        ("1 2\ncat 1,5 2\n", "line 2"),
        ("1 2\ncat nan 2\n", "line 2"),
    ],
)
def test_a_bad_file_says_what_is_wrong(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text.encode())
