import gzip
import struct
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnfast.rnnsearch import InputError
from attnfast.rnnsearch.config import UNKNOWN
from attnfast.rnnsearch.vectors import VectorFile
from attnfast.rnnsearch.vocabulary import Vocabulary

VECTORS = "4 2\ncat 3 0 \nbird 9 9 \ncafé 0 -4e0 \ncat 7 7 \n"


@pytest.fixture
def load(tmp_path):
    vocabulary, table = Vocabulary.learn(["Cat café dog"], 50, words=True), torch.nn.Embedding(7, 2)

    def load(contents, encoding=None):
        (tmp_path / "words.vec").write_bytes(contents)
        file = VectorFile(tmp_path / "words.vec", encoding)
        file.check_size(table.embedding_dim)
        file.read([vocabulary])
        return file.copy_into(table, vocabulary)

    load.row = lambda word: table.weight[vocabulary.encode(word)[0]].detach().clone()
    return load


def test_a_word_vocabulary_keeps_the_commonest_words_whole():
    vocabulary = Vocabulary.learn(["the cat sees the cat , the end"], 6, words=True)
    assert vocabulary.decode(vocabulary.encode("cat the")) == "cat the"
    assert vocabulary.encode("end")[0] == UNKNOWN


AS_SAVED = {
    "as published": VECTORS.encode(),
    "gzip, BOM and CRLF": gzip.compress(VECTORS.replace(" \n", "\r\n").encode("utf-8-sig")),
    "by a spreadsheet": VECTORS.replace(" ", "\t").replace("café", '"café"').encode("utf-16"),
    "cp1252": VECTORS.encode("cp1252"),
    "GloVe's, without a header": VECTORS.partition("\n")[2].encode(),
    "blank lines and CR": VECTORS.replace("\n", "\r\r").encode(),
} | {
    f"after {word!a}": VECTORS.replace("\n", f"\n{word} 5 5\n", 1).encode()
    for word in ("cat food", "cat 22", "cat\xa0food", "cat\xa0", " ", '"')
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_known_words_start_from_their_vectors_on_one_scale(load, form):
    dog = load.row("dog")
    assert load(AS_SAVED[form], "cp1252" if form == "cp1252" else None).endswith(
        "vectors for 2 of 3 words"
    )
    rows = torch.stack([load.row("Cat"), load.row("café")])
    torch.testing.assert_close(rows, torch.tensor([[3, 0], [0, -4]]) / 12.5**0.5)
    assert torch.equal(load.row("dog"), dog)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a fastText or GloVe file"),
        ("cat sees 2\n", "not a fastText or GloVe file"),
        ("cat 1 2 3\n", "size 3, but the embedding size is 2"),
        ("1 2\ncat \0\0\x10?\0\0\0@\n", "binary"),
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


@pytest.mark.parametrize("header", [b"", b"3 2\n"])
@pytest.mark.parametrize("word", ["д".encode()[:1], "cat猫".encode()[:-1], "猫cat".encode()[1:]])
def test_a_word_with_a_cut_character_is_skipped_and_counted(load, header, word):
    report = load(header + (word + b" 9 9\n") * 2 + b"cat 1 0\n")
    assert (
        f"1 of 3 words (skipped 2 with a cut character, first at line {1 + bool(header)}" in report
    )
    assert load.row("Cat").tolist() == [1, 0]


def test_a_file_in_another_encoding_is_not_taken_for_cut_words(load):
    with pytest.raises(InputError, match="line 3 is not utf-8 text: name the file's encoding"):
        load("2 2\ncat 1 0\nélève 0 1\n".encode("cp1252"))


@pytest.mark.parametrize("header", ["3 2\n", ""])
def test_a_file_that_is_cut_anywhere_is_refused_if_that_shows(load, header):
    whole = f"{header}cat 1 0\ndog 9 9\nélan 5 5".encode()
    for end in range(whole.index(b"dog"), len(whole)):
        if header or not whole[:end].endswith((b"\n", b"9 9")):
            with pytest.raises(InputError, match=r"is cut short.*Fetch it again.*delete that line"):
                load(whole[:end])
    assert "2 of 3" in load(whole)
    with pytest.raises(InputError, match="NUL byte, so the file is binary or damaged"):
        load(whole + bytes(100_000))  # a download that was given its space first


def test_a_file_that_was_cut_on_purpose_reads_without_its_first_line(load):
    with pytest.raises(InputError, match="has 1 of the 2,000,000 words"):
        load(b"2000000 2\ncat 1 0\n")
    assert "1 of 3" in load(b"cat 1 0\n")


@given(st.integers(0, 2**32), st.integers(3, 50), st.sampled_from([b"", b"\n"]))
def test_binary_word2vec_is_called_that(tmp_path_factory, seed, size, end):
    random = Random(seed)

    def entry(word):
        return word + struct.pack(f"<{size}f", *(random.gauss() for _ in range(size))) + end

    path = tmp_path_factory.getbasetemp() / "vectors.bin"
    path.write_bytes(b"3 %d\n" % size + b"".join(map(entry, [b"</s> ", b"the ", b"cat "])))
    with pytest.raises(InputError, match="word2vec's binary format, not text: convert it"):
        VectorFile(path)


def test_a_binary_fasttext_model_is_called_that(load):
    with pytest.raises(InputError, match=r"binary fastText model, not text: take its \.vec file"):
        load(struct.pack("<3i", 793712314, 12, 300))
