import csv
import gzip
import io
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnfast.rnnsearch import InputError, read_pairs
from attnfast.rnnsearch.text import clean
from attnfast.support.errors import InputWarning

pytestmark = pytest.mark.filterwarnings("error")
PAIRS = [("The bridge is closed.", "Le pont est fermé."), ("It snows.", "Il neige."), ("Go!", "Va")]


def table(layout, header=""):
    return header + "".join(layout.format(n, *pair) + "\n" for n, pair in enumerate(PAIRS))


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
    assert read_pairs(path, columns=(1, 2)) == [tuple(row[:2]) for row in rows]


def test_a_file_without_tabs_is_not_a_file_of_pairs(save):
    with pytest.raises(InputError, match="no line with a tab"):
        read_pairs(save("Go,Va\n"))


@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.parametrize(
    ("layout", "columns"),
    [
        ("1.2{0}10\t{1}\t{2}", (2, 3)),
        ("-0,{0}\t{1}\t{2}", (2, 3)),
        ("{0}\t{1}\t{2}\tCC-BY 2.0", (2, 3)),
        ("doc-s{0}\t{1}\t{2}", (2, 3)),
        ("2026-01-0{0} 10:00\t{1}\t{2}", (2, 3)),
        ("\t{1}\t{2}", (2, 3)),
        ("{1}\t0.{0}\t{2}", (1, 3)),
        ("en\tfr\t{1}\t{2}", (3, 4)),
        ("https://a.example/x\thttps://b.example/y\t{2}\t{1}", (4, 3)),
        ("{0}\teng\t{1}\t{0}\tfra\t{2}", (3, 6)),
        ("{0}\t{0}\t{0}\t{1}\t{2}", (4, 5)),
        ("Travel notices\t{1}\t{2}", (2, 3)),
        ("{1}\tSaid by child {0}.\t{2}", (1, 3)),
        ("{1}\t{2}\tEs schneit {0} Tage.", (1, 2)),
    ],
)
def test_text_in_other_columns_needs_them_named(save, layout, columns, copies):
    path = save(table(layout) * copies)
    with pytest.raises(InputError, match=r"not plain which two hold the text .* with columns"):
        read_pairs(path)
    assert read_pairs(path, columns=columns)[-3:] == PAIRS


@pytest.mark.parametrize("top", ["", "\nOur corpus\n"])
@pytest.mark.parametrize(
    ("header", "layout"),
    [
        ("English|French", "{1}|{2}"),
        ("en|fr", "{1}|{2}"),
        ("EN-us|pt_BR", "{1}|{2}"),
        ("eng_Latn|fra_Latn", "{1}|{2}"),
        ("English words/sentences|French words/sentences", "{1}|{2}"),
        ("sourceText|targetText", "{1}|{2}"),
        ("Text|Translation", "{1}|{2}"),
        ("sentence1|sentence2", "{1}|{2}"),
        ("translation.en|translation.fr", "{1}|{2}"),
        ("English (US)|French (France)", "{1}|{2}"),
        ("Eng|Kab", "{1}|{2}"),
        ("0|1", "{1}|{2}"),
        ("Column1|Column2", "{1}|{2}"),
        ("Texte source|Traduction", "{1}|{2}"),
        ("question|answer", "{1}|{2}"),
        ("Text|Source", "{1}|{2}"),
        ("target|source", "{2}|{1}"),
        ("Target|Source|Reviewed?", "{2}|{1}|yes"),
        ("Nr.|Englisch|Französisch", "{0}|{1}|{2}"),
        ("Name|English|French", "Button {0}|{1}|{2}"),
        ("en|fr|note", "{1}|{2}"),
        ("source|comment|target", "{1}|Said by child {0}.|{2}"),
        ("tgt|src_lang|src|tgt_lang", "{2}|en|{1}|fr"),
        ("source|baseline|reference", "{1}|Il pleut {0} fois.|{2}"),
        ("|en|fr", "{0}|{1}|{2}"),
        ("ID|SOURCE|COMMENT|TARGET", "{0}|{1}|Said by child {0}.|{2}"),
        ("id|English|Runyankore", "{0}|{1}|{2}"),
        ("Nr|Bron|Doel", "{0}|{1}|{2}"),
        ("id|text|translation id|translation", "1{0}|{1}|2{0}|{2}"),
    ],
)
def test_a_header_is_skipped_and_said_to_be_and_chooses_the_columns(save, header, layout, top):
    path = save(top + 2 * table(layout, header + "\n").replace("|", "\t"))
    with pytest.warns(InputWarning, match=f"line {top.count(chr(10)) + 1} is a header") as notes:
        assert list(filter(all, read_pairs(path))) == 2 * PAIRS
    assert len(notes) == 1


def test_a_row_that_groups_the_headers_names_is_skipped_with_them(save):
    path = save(table("{0},{1},{2}", "Details,Sentence pair,\nid,source,target\n"), "a.csv")
    with pytest.warns(InputWarning, match="line 2 is a header"):
        assert read_pairs(path) == PAIRS


@pytest.mark.parametrize(
    ("text", "cause"), [("", "is empty"), ("\n,\n", "is empty"), ("id,en,fr\n1,Go,\n", "lacks")]
)
def test_a_table_without_pairs_is_refused_with_the_cause(save, text, cause):
    with pytest.raises(InputError, match=cause):
        read_pairs(save(text, "a.csv"), columns=(2, 3))
    with pytest.raises(InputError, match="has a header, but no line with both"):
        read_pairs(save("id,en,fr\n", "a.csv"))


@pytest.mark.parametrize("header", ["", "English\tAbout\tFrench\n"])
def test_a_comment_never_stands_in_for_a_side_that_is_mostly_empty(save, header):
    text = "Open\tOpens a file\tOuvrir\nSave\tSaves it\t\nQuit\tEnds it all\t\n"
    with pytest.raises(InputError, match="lacks a source or a target" if header else "not plain"):
        read_pairs(save(header + text))


@pytest.mark.parametrize(
    ("layout", "columns", "odd"),
    [
        ("{0}\t{1}", None, 1),
        ("{0}\t{1}\t", None, 1),
        ("{1} {0}\tpositive", None, 2),
        ("{1}\t{2}\tCC-BY 2.0 (France)", (2, 3), 3),
    ],
)
def test_a_side_that_is_not_text_is_read_but_said_to_be(save, layout, columns, odd):
    path = save("".join(layout.format(n + 2, *PAIRS[0]) + "\n" for n in range(4)))
    with pytest.warns(InputWarning, match=f"column {odd} is read as a side, but looks") as notes:
        assert len(read_pairs(path, columns=columns)) == 4
    assert [note.filename for note in notes] == [__file__]


def test_a_column_named_source_may_be_the_origin_of_the_text(save):
    rows = "".join(f"ted\tgate {n}\tporte {n}\n" for n in range(4))
    with pytest.warns(InputWarning, match=r"source is column 2 \('english_sentence'\)"):
        pairs = read_pairs(save(f"source\tenglish_sentence\thindi_sentence\n{rows}"))
    assert pairs[0] == ("gate 0", "porte 0")


def test_one_known_name_makes_a_header_only_above_sentences(save):
    with pytest.warns(InputWarning, match="header"):
        assert read_pairs(save(table("{1} Take care.\t{2}", "English\tRunyankore\n")))[2:]
    assert read_pairs(save("English\tEngels\ncat\tkat\ndog\thond\n"))[0] == ("English", "Engels")


@pytest.mark.parametrize(
    "first",
    [
        "Hi\tSalut",
        "No\tNe",
        "he\til",
        "Notes\tRemarques",
        "A source\tLa source",
        "Text.\tUrdu.",
    ],
)
def test_a_short_first_pair_is_no_header(save, first):
    assert read_pairs(save(table("{1} Take care.\t{2}", first + "\n")))[0] == (*first.split("\t"),)


@pytest.mark.parametrize(
    ("header", "layout", "columns"),
    [
        ("en|de|fr", "{1}|Es schneit {0} Tage.|{2}", (1, 3)),
        ("source|target|reference", "{1}|Il pleut {0} fois.|{2}", (1, 3)),
        ("text|label", "{1}|{2}", (1, 2)),
        ("Reference|English|Ewe", "John {0}|{1}|{2}", (2, 3)),
        ("English|Wolaytta|Source", "{1}|{2}|John {0}", (1, 2)),
        ("en|id|description", "{1}|{2}|Said by child {0}.", (1, 2)),
        ("source|target", "{0}|{1}|{2}", (2, 3)),  # R leaves out the name of its row names
    ],
)
def test_a_header_that_leaves_a_doubt_needs_the_columns_named(save, header, layout, columns):
    path = save(table(layout, header + "\n").replace("|", "\t"))
    with pytest.raises(InputError, match=f"1: '{header.split('|')[0]}', 2: .* with columns"):
        read_pairs(path)
    with pytest.warns(InputWarning, match="header"):
        assert read_pairs(path, columns=columns) == PAIRS


CELLS = st.lists(st.sampled_from([*'é,;"\n', "word "]), max_size=5).map(lambda x: "".join(x) + "a.")


@settings(max_examples=200)
@given(
    st.lists(st.tuples(CELLS, CELLS), max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["a.csv", "A.CSV", "a.csv.gz"]),
    st.booleans(),
)
def test_csv_reads_like_a_file_with_tabs(tmp_path_factory, rows, separator, quoting, name, hint):
    rows, file = [*rows, *PAIRS], io.StringIO()
    file.write(f"sep={separator}\r\n" * hint)
    csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
    contents, path = file.getvalue().encode("utf-8-sig"), tmp_path_factory.getbasetemp() / name
    path.write_bytes(gzip.compress(contents) if name.endswith("gz") else contents)
    assert read_pairs(path) == [tuple(map(clean, row)) for row in rows]


@pytest.mark.parametrize(
    ("text", "pair"),
    [
        ("Yes, you;Oui, toi\n" * 3, ("Yes, you", "Oui, toi")),
        ('"Go; run","Va; cours"\n' * 3, ("Go; run", "Va; cours")),
        ('Go, "Va, cours"\n', ("Go", "Va, cours")),
        ("note:\tgo,va\nGo,Va\nRun,Cours\n", ("note: go", "va")),
    ],
)
def test_the_separator_of_a_csv_file_is_the_one_that_fits_its_rows(save, text, pair):
    assert read_pairs(save(text, "pairs.csv"))[0] == pair


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Yes, you,Oui", "line 4 has 3 cells .* a comma unless it is in double quotes"),
        ('"Go,Va', "line 4 has a misplaced double quote"),
        ('"Go" on,Va', "line 4 has a misplaced double quote"),
        ("a,b\rc,d", "line 4 has commas on both sides of a carriage return"),
    ],
)
def test_a_broken_csv_line_is_an_error_with_its_number(save, line, message):
    with pytest.raises(InputError, match=message):
        read_pairs(save(f"{table('{1},{2}')}{line}\n{table('{1},{2}')}", "pairs.csv"))


@pytest.mark.parametrize("lacking", ["Go,Va\n", "Go\t\n", "\tVa\n"])
def test_a_file_whose_lines_are_mostly_skipped_is_refused(save, lacking):
    assert len(read_pairs(save(table("{1}\t{2}") + lacking * 3 + "\n" * 9))) == 15
    with pytest.raises(InputError, match=r"in 4 of its 7 lines, first in line 4: .*\*\.csv"):
        read_pairs(save(table("{1}\t{2}") + lacking * 4))


def test_a_pickled_table_is_a_plain_list(save):
    stored = pickle.dumps(read_pairs(save(table("{1}\t{2}"))))
    assert pickle.loads(stored) == PAIRS
    assert b"attnfast" not in stored


@pytest.mark.parametrize(
    "rows",
    [
        [("A cat.", f"Chat {n}.") for n in range(5)],
        [("one", "uno"), ("is", "es"), ("dog", "perro")],
        [("English", "Anglais"), ("French", "Français")],
        [(f"gate {n}", f"porte {n}", "Travel notices") for n in range(4)],
        [("Go.", "Va !", "CC-BY #1"), ("Go.", "Marche.", "CC-BY #2"), ("Go.", "Bouge !", "#3")],
        [("我有2只猫。", "猫が2匹います。", "0.9")] * 2,
        [("1999", "1999", "0.9"), ("It is 5.", "Il est 5 h.", "0.8"), ("Go", "Va", "0.7")],
    ],
)
def test_two_first_columns_that_are_plainly_the_text_need_no_name(save, rows):
    assert read_pairs(save("\n".join(map("\t".join, rows)))) == [row[:2] for row in rows]


@pytest.mark.parametrize("columns", [(0, 1), (1, 1), (1,), (1, 2, 2), "12", (1.0, 2), 2, (True, 2)])
def test_columns_are_two_different_numbers(save, columns):
    with pytest.raises(InputError, match="columns must be two different numbers from 1 up, got"):
        read_pairs(save("a\tb\n"), columns=columns)


def test_a_column_past_the_last_is_refused(save):
    with pytest.raises(InputError, match=r"asks for column 3, but .* has 2"):
        read_pairs(save("a\tb\n"), columns=(2, 3))


@settings(max_examples=100)
@given(
    st.integers(2, 6),
    st.sampled_from(["{1}\t{2}", "{1}\t{2}\t", "{1}\t{2}\tCC-BY", "{0}\t{1}\t{0}\t{2}"]),
    st.sampled_from([None, (1, 2)]),
    st.sampled_from([("a \tb", "c"), ("a", "b \tc"), ("a\t", "b"), ("\ta", "b")]),
    st.data(),
)
def test_a_tab_inside_a_sentence_is_an_error_with_its_line(
    tmp_path_factory, count, layout, columns, broken, data
):
    at = data.draw(st.integers(0, count - 1))
    lines = [layout.format(n, *(broken if n == at else PAIRS[0])) for n in range(count)]
    path = tmp_path_factory.getbasetemp() / "tabbed"
    path.write_text("\n" + "\n".join(lines), encoding="utf-8")
    with pytest.raises(InputError, match=rf"line {at + 2} has \d cells where the others have"):
        read_pairs(path, columns=columns)


def test_the_line_of_an_extra_cell_counts_those_inside_a_spreadsheets_cells(save):
    with pytest.raises(InputError, match="line 4 has 3 cells"):
        read_pairs(save('a\t"b\nc"\nd\te\nf\tg\th\n'))


def test_tabs_that_only_pad_a_line_are_no_cells(save):
    assert read_pairs(save("a\tb\nc\td\t\t\n\t\t\t\ne\tf\n"))[1:3] == [("c", "d"), ("", "")]


@pytest.mark.parametrize("count", [2, 30_000])
@pytest.mark.parametrize("end", ["", "\r", "\n", "\r\n", "\n\n"])
def test_carriage_returns_end_lines_whatever_ends_the_file(save, count, end):
    path = save("\r".join(["a\tb"] * count) + end)
    assert list(filter(all, read_pairs(path))) == [("a", "b")] * count


def test_line_ends_that_hide_a_pair_are_refused(save):
    with pytest.raises(InputError, match="line 2 has tabs on both sides of a carriage return"):
        read_pairs(save("a\tA\nb\tB\rc\tC\n"))
