import codecs
import csv
import gzip
import io
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnfast.rnnsearch import InputError, read_lines, read_pairs, read_parallel
from attnfast.rnnsearch.lines import MAX_CHARACTERS, stream_lines
from attnfast.rnnsearch.text import clean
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
    "utf-16-le without mark": TEXT.encode("utf-16-le"),
    "utf-16-be without mark": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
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


@pytest.fixture
def save(tmp_path):
    def save(contents, name="text"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / name

    return save


@pytest.mark.parametrize("form", AS_SAVED)
def test_text_as_people_save_it_reads_like_a_clean_file(save, form):
    assert read_lines(save(AS_SAVED[form])) == LINES


@settings(max_examples=100)
@given(
    st.lists(st.lists(st.sampled_from(AWKWARD), max_size=8).map("".join)),
    st.sampled_from(["utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(4, 30),
)
def test_no_character_and_no_block_boundary_shifts_a_line(lines, encoding, newline, size):
    lines = [*lines, "two", "lines"]  # or a CR in the only line would be a line end
    contents = "".join(line + newline for line in lines).encode(encoding)
    read = stream_lines(io.BufferedReader(Trickle(contents, size)), "pipe")
    assert list(map(clean, read)) == list(map(clean, lines))


@pytest.mark.parametrize("count", [2, 30_000])
@pytest.mark.parametrize("end", ["", "\r", "\n", "\r\n", "\n\n"])
def test_carriage_returns_end_lines_whatever_ends_the_file(save, count, end):
    path = save("\r".join(["a\tb"] * count) + end)
    assert list(filter(all, read_pairs(path))) == [("a", "b")] * count


def test_line_ends_that_hide_a_pair_are_refused(save):
    with pytest.raises(InputError, match="line 2 has tabs on both sides of a carriage return"):
        read_pairs(save("a\tA\nb\tB\rc\tC\n"))


@pytest.mark.parametrize("before", [0, 2, 30_000])
def test_another_encoding_names_the_file_the_line_and_the_option(save, before):
    path = save(("plain\n" * before + "café\nmore\n").encode("cp1252"), "old.txt")
    with pytest.raises(InputError, match=rf"old\.txt, line {before + 1} .* with encoding,"):
        read_lines(path)
    assert read_lines(path, "cp1252")[before] == "café"


@pytest.mark.parametrize("form", AS_SAVED)
def test_the_encoding_of_one_side_does_not_garble_a_unicode_side(save, form):
    pairs = read_parallel(save(AS_SAVED[form], "a"), save(TEXT.encode("cp1252"), "b"), "cp1252")
    assert pairs == [(line, line) for line in LINES]


@pytest.mark.parametrize("source", ["file", "gzip", "pipe"])
@pytest.mark.parametrize(
    ("lines", "saved_as", "encoding"),
    [
        (["plain"] * 20_000 + ["café"], "utf-8", "cp1252"),
        # The first line's bytes happen to be UTF-8 too.
        (["Ã©", *["plain"] * 20_000, "café"], "cp1252", "cp1252"),
        (["猫", "犬"], "iso2022_jp", "iso2022_jp"),
        (["猫", "犬"], "utf-16-be", "utf-16-be"),
        (["cat", "dog"], "utf-32-le", "utf-32-le"),
    ],
    ids=["late utf-8", "late cp1252", "7 bits", "utf-16", "utf-32"],
)
def test_the_encoding_is_judged_on_the_whole_file(
    save, tmp_path, source, lines, saved_as, encoding
):
    contents = "\n".join(lines).encode(saved_as)
    if source == "pipe":
        path = piped(tmp_path / "pipe", contents)
    else:
        path = save(gzip.compress(contents) if source == "gzip" else contents)
    assert read_lines(path, encoding) == lines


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
        (b"one\ntwo\0three and four\n", None, "line 2"),
        ("one\nfermé".encode()[:-1], None, "line 2"),
        (TEXT, "klingon", "unknown encoding"),
        (TEXT, "hex", "unknown encoding"),
    ],
    ids=["cut gzip", "false gzip", "binary", "cut character", "no codec", "not a text codec"],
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


@pytest.mark.parametrize(
    "row", ['Go "on"\tVa !', 'Go "on"\tVa !\tCC-BY 2.0', '1276\tGo "on"\t1115\tVa !']
)
def test_pairs_are_read_as_tatoeba_ships_them(save, row):
    pairs = read_pairs(save(f"{row}\r\n\r\nno tab\r\n"))
    assert pairs == [('Go "on"', "Va !"), ("", ""), ("no tab", "")]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_pairs_saved_by_a_spreadsheet_lose_its_quoting(save, quoting):
    rows, file = (
        [('"Go," he said.', "Va\n!"), ("a\tb", 'six "'), ("plain", "simple")],
        io.StringIO(),
    )
    csv.writer(file, "excel-tab", quoting=quoting).writerows(rows)
    assert read_pairs(save(file.getvalue())) == [tuple(map(clean, row)) for row in rows]


def test_a_stray_quote_does_not_swallow_the_next_pair(save):
    rows = [('"Go', "Va"), ('"Stop," he said.', '"Halte"')]
    assert read_pairs(save("\n".join(map("\t".join, rows)))) == rows


@settings(max_examples=200)
@given(st.integers(1, 5), st.integers(2, 3), st.data())
def test_quotes_that_open_and_close_in_different_cells_merge_nothing(
    tmp_path_factory, count, width, data
):
    cells = [f"cell {number}" for number in range(count * width)]
    places = st.sets(st.integers(0, len(cells) - 1), min_size=2, max_size=2)
    opens, closes = sorted(data.draw(places))
    cells[opens], cells[closes] = f'"{cells[opens]}', f'{cells[closes]}"'
    rows = [
        ["a", "b", "c"][:width],
        *(cells[at : at + width] for at in range(0, len(cells), width)),
    ]
    path = tmp_path_factory.getbasetemp() / "quoted"
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
    assert read_pairs(path) == [tuple(row[:2]) for row in rows]


def test_a_file_without_tabs_is_not_a_file_of_pairs(save):
    with pytest.raises(InputError, match="no line with a tab"):
        read_pairs(save("Go,Va\n"))
