import bz2
import codecs
import encodings.aliases
import gzip
import io
import lzma
import pickle
import shutil
import unicodedata
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnfast.rnnsearch import InputError, read_lines, read_parallel
from attnfast.rnnsearch.lines import MAX_CHARACTERS, stream_lines
from attnfast.rnnsearch.text import clean
from attnfast.support.errors import InputWarning
from tests.rnnsearch.pipes import Trickle, piped

LINES = ["Un élève naïf.", "", "Le café est fermé !", "Fin"]
TEXT = "".join(f"{line}\n" for line in LINES)
# The last three hold a line feed's byte in UTF-16, or take four bytes.
AWKWARD = "ae\u0301 \t\r\f\v\x1c\x85\u2028\u2029\ufeff猫\u010a\u0a15\U0001f600"
AS_SAVED = {
    "clean": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "concatenated boms": TEXT.replace("\n", "\n\ufeff").encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "cr, then a final lf": (TEXT.rstrip().replace("\n", "\r") + "\n").encode(),
    "cr, then a final crlf": (TEXT.replace("\n", "\r") + "\n").encode(),
    "crlf converted twice": TEXT.replace("\n", "\r\r\n").encode(),
    "dos end mark": (TEXT.replace("\n", "\r\n") + "\x1a").encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "needless zero-width spaces": TEXT.replace(" ", "\u200b ").replace("\n", "\u200b\n").encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    "gzip in two parts": gzip.compress(TEXT[:5].encode()) + gzip.compress(TEXT[5:].encode()),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "no final newline": TEXT.rstrip().encode(),
    "padded": TEXT.replace("\n", " \t\n ").rstrip(" ").encode(),
} | {
    f"{separator!a} inside": TEXT.replace(" ", separator).encode()
    for separator in "\f\v\r\x1c\x1d\x1e\x85\xa0\u2028\u2029"
}


@pytest.mark.filterwarnings("ignore:.*carriage return")
@pytest.mark.parametrize("form", AS_SAVED)
def test_text_as_people_save_it_reads_like_a_clean_file(save, form):
    assert read_lines(save(AS_SAVED[form])) == LINES


@settings(max_examples=100)
@given(st.lists(st.sampled_from(["\n", "\r", "\r\n"]), min_size=1, max_size=6), st.booleans())
def test_any_mix_of_line_ends_gives_a_line_for_each_or_one_warning(ends, interactive):
    stream = io.BufferedReader(io.BytesIO("".join(f"word{end}" for end in ends).encode()))
    with warnings.catch_warnings(record=True, action="always") as notes:
        lines = list(stream_lines(stream, "text", interactive=interactive))
    assert len(notes) == (len(lines) != len(ends))
    for note in notes:
        first = next(number for number, line in enumerate(lines, 1) if "\r" in line)
        assert note.category is InputWarning
        assert f"text, line {first} holds a carriage return" in str(note.message)


@pytest.mark.filterwarnings("ignore:.*carriage return")
@settings(max_examples=100)
@given(
    st.lists(st.lists(st.sampled_from(AWKWARD), max_size=8).map("".join)),
    st.sampled_from(["utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(4, 30),
)
def test_no_character_and_no_block_boundary_shifts_a_line(lines, encoding, newline, size):
    lines = [*lines, "two", "lines"]  # or a CR in the only line would be a line end
    contents = "".join(line + newline for line in lines).encode(encoding)
    read = stream_lines(io.BufferedReader(Trickle(contents, size)), "pipe")
    assert list(map(clean, read)) == list(map(clean, lines))


@pytest.mark.parametrize("before", [0, 2, 30_000])
def test_another_encoding_names_the_file_the_line_and_the_option(save, before):
    path = save(("plain\n" * before + "café\nmore\n").encode("cp1252"), "old.txt")
    with pytest.raises(InputError, match=rf"old\.txt, line {before + 1} .* with encoding,"):
        read_lines(path)
    assert read_lines(path, "cp1252")[before] == "café"


def test_each_side_has_its_own_encoding(save):
    new, old = save(TEXT, "new"), save(TEXT.encode("cp1252"), "old")
    with pytest.raises(InputError, match=r"old, line 1 .* with target_encoding,"):
        read_parallel(new, old)
    expected = [(line, line) for line in LINES]
    assert read_parallel(new, old, target_encoding="cp1252") == expected
    assert read_parallel(old, new, "cp1252", target_encoding="utf-8") == expected
    assert read_parallel(old, new, source_encoding="cp1252") == expected


@pytest.mark.parametrize("source", ["file", "gzip", "pipe"])
@pytest.mark.parametrize(
    ("lines", "saved_as", "encoding"),
    [
        # The bytes of these three are UTF-8 too.
        (["Ã©"], "cp1252", "cp1252"),
        (["谢谢"], "gbk", "gbk"),
        (["猫", "犬"], "iso2022_jp", "iso2022_jp"),
        (["猫", "犬"], "utf-16-be", "utf-16-be"),
        (["猫", "dog"], "utf-16-le", "utf-16"),
        (["café"], "utf-8-sig", "cp1252"),
        (["café"], "utf-16", "cp1252"),
        (["café"], "utf-16", "utf-16-be"),
    ],
)
def test_a_mark_decides_and_else_the_named_encoding(
    save, tmp_path, source, lines, saved_as, encoding
):
    contents = "\n".join(lines).encode(saved_as)
    if source == "pipe":
        path = piped(tmp_path / "pipe", contents)
    else:
        path = save(gzip.compress(contents) if source == "gzip" else contents)
    assert read_lines(path, encoding) == lines


def test_every_text_encoding_of_python_is_read_by_each_of_its_names(save):
    checked = 0
    for name in {*encodings.aliases.aliases, *encodings.aliases.aliases.values(), "UTF-8-SIG"}:
        try:
            word = "aé\x80€ж猫".encode(name, "ignore").decode(name)
            contents = f"{word}\nb\n".encode(name)
        except LookupError:  # for Windows, or not for text
            continue
        assert read_lines(save(contents), name) == [word, "b"], name
        checked += 1
    assert checked > 300


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("text", ["cat\ndog\n", "щи\nжди\n", "猫\n犬\n", "café au lait"])
def test_a_wide_encoding_without_a_mark_of_utf_16_is_asked_for(save, text, encoding):
    path = save(text.encode(encoding))
    with pytest.raises(InputError, match=r"(?i)utf-16.* encoding|encoding.*utf-16"):
        read_lines(path)
    assert read_lines(path, encoding) == text.splitlines()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_is_called_one(save, tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "corpus", kind, tmp_path, save(TEXT).name)
    with pytest.raises(InputError, match=f"is a {kind[-3:]} archive, not text: unpack it"):
        read_lines(archive)


@pytest.mark.parametrize("start", ["BZh", "BZh9 x", "PK", "x" * 257 + "ustard"])
def test_text_that_starts_like_an_archive_is_text(save, start):
    assert read_lines(save(start)) == [start]


@given(st.lists(st.sampled_from(["ກິນ", "ข้าว", "a"]), min_size=1), st.integers(1, 3))
def test_zero_width_spaces_stay_between_words(words, repeats):
    gap = "\u200b" * repeats
    assert clean(gap + gap.join(words) + gap) == "\u200b".join(words)


@given(st.text(AWKWARD + "\u200b\u00ad"))
def test_cleaning_twice_is_cleaning_once(text):
    assert clean(clean(text)) == clean(text)


def test_a_pickled_corpus_holds_plain_strings(save):
    stored = pickle.dumps(read_lines(save(AS_SAVED["decomposed"])))
    assert pickle.loads(stored) == LINES
    assert b"attnfast" not in stored


@pytest.mark.parametrize("encoding", [None, "cp1252"])
@pytest.mark.parametrize("start", ["", "a\r", "a\rb\r\r", "a\nb\r", "é\r\n"])
def test_an_endless_line_is_refused_without_being_read(start, encoding):
    file = io.BytesIO(start.encode() + b"a" * 5_000_000)
    stream = io.BufferedReader(file)
    with pytest.raises(InputError, match="longer than the limit"):
        list(stream_lines(stream, "file", encoding))
    assert file.tell() < 3 * MAX_CHARACTERS


@pytest.mark.parametrize(
    ("contents", "encoding", "message"),
    [
        (gzip.compress(TEXT.encode())[:-10], None, "damaged gzip"),
        (b"\x1f\x8bnot gzip at all", None, "damaged gzip"),
        (bz2.compress(TEXT.encode())[:-10], None, "damaged bzip2"),
        (bz2.compress(TEXT.encode())[:10] + bytes(99), None, "damaged bzip2"),
        (lzma.compress(TEXT.encode())[:-10], None, "damaged xz"),
        (lzma.compress(TEXT.encode())[:10] + bytes(99), None, "damaged xz"),
        (b"\x28\xb5\x2f\xfd\x04", None, "zstd archive"),
        (b"one\ntwo\nthree\0 four\n", None, "line 3 has a NUL byte, so .* binary or damaged$"),
        (b"one\0\n", "cp1252", "line 1 has a NUL byte"),
        ("one\nfermé".encode()[:-1], None, "line 2"),
        (TEXT, "klingon", "unknown encoding"),
        (TEXT, "hex", "unknown encoding"),
        (TEXT, 1252, "unknown encoding"),
        (TEXT, "idna", "is not idna text"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_unreadable_files_get_a_message(save, contents, encoding, message):
    with pytest.raises(InputError, match=message):
        read_lines(save(contents), encoding)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("closed", [True, False])
def test_the_length_limit_names_the_line(save, newline, closed):
    def file(length):
        return save(f"short{newline}{'a' * length}{newline * closed}")

    assert len(read_lines(file(MAX_CHARACTERS))) == 2
    with pytest.raises(InputError, match="line 2 is longer than the limit of 50,000"):
        read_lines(file(MAX_CHARACTERS + 1))


def test_sides_of_unequal_length_give_both_counts(save):
    with pytest.raises(InputError, match=r"a has 3 lines but .*b has 2"):
        read_parallel(save("x\ny\nz\n", "a"), save("x\ny\n", "b"))


def test_empty_lines_keep_the_pairing_and_may_trail(save):
    pairs = read_parallel(save("a\n\nc\n\n\n", "a"), save("A\nB\nC", "b"))
    assert pairs == [("a", "A"), ("", "B"), ("c", "C")]
