import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnfast.rnnsearch import InputError, read_pairs
from attnfast.rnnsearch.text import clean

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
    assert read_pairs(path) == [tuple(row[:2]) for row in rows]


def test_a_file_without_tabs_is_not_a_file_of_pairs(save):
    with pytest.raises(InputError, match="no line with a tab"):
        read_pairs(save("Go,Va\n"))


@pytest.mark.parametrize("header", [False, True])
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
    ],
)
def test_text_in_other_columns_needs_them_named(save, layout, columns, header):
    path = save(table(layout, ("\t".join("abcdef"[: layout.count("\t") + 1]) + "\n") * header))
    with pytest.raises(InputError, match=r"does not look like text .* with columns, such as"):
        read_pairs(path)
    assert read_pairs(path, columns=columns)[-3:] == PAIRS


def test_tatoebas_layout_under_a_header_needs_its_columns_named(save):
    path = save(table("1{0}\t{1}\t2{0}\t{2}", "id\ttext\ttranslation id\ttranslation\n"))
    with pytest.raises(InputError, match="with columns"):
        read_pairs(path)
    assert read_pairs(path, columns=[2, 4])[1:] == PAIRS


@pytest.mark.parametrize(
    "rows",
    [
        [("12", "twelve"), ("7", "seven")],
        [("12", "twelve", ""), ("7", "seven", "")],
        [("cat", "chat", "a small animal"), ("dog", "chien", "a larger one")],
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
