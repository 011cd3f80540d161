import json
import re
import subprocess
import sys

import pytest

from attnfast.support import tables
from benchmarks import ratios, report


def entry(group, contender, seconds):
    return {
        "group": group,
        "extra_info": {"contender": contender},
        "stats": {"median": seconds, "iqr": 0, "rounds": 1},
    }


def test_results_become_tables_and_a_plot(tmp_path):
    times = {"fused": 0.002, "eager": 0.1, "compile": 0.016, "sdpa": 0.001, "one-thread": 0.0038}
    groups = "train", "length 10, forward", "length 10, forward + backward", "fused: OCR"
    results = {
        "machine_info": {"attnfast": {"device": "CPU", "threads": 2, "torch": "2.14"}},
        "benchmarks": [entry(group, *timed) for group in groups for timed in times.items()],
    }
    (tmp_path / "results.json").write_text(json.dumps(results))
    (tmp_path / "images").mkdir()
    page, other = tmp_path / "page.md", "<!-- benchmarks: beam -->\nkept\n<!-- end -->\n"
    page.write_text("<!-- benchmarks: train -->\nold\n<!-- end -->\n" + other)

    report.main([str(tmp_path / "results.json"), "--docs", str(tmp_path)])
    cells = [cell.strip() for cell in page.read_text().splitlines()[3].strip("|").split("|")]
    assert cells == ["train", "2", "50x", "8.0x (compile)", "2.0x SDPA", "1.9x"]
    assert page.read_text().endswith(other)
    assert {path.stem for path in tmp_path.glob("images/*")} == {
        "time_by_length",
        "gain_by_decoder",
    }


@pytest.mark.parametrize("page", report.pages(report.DOCS), ids=lambda page: page.name)
def test_the_manual_shows_the_published_results(page):
    text, results = page.read_text(encoding="utf-8"), list(report.published().values())
    emptied = report.GAIN.sub(r"\1\4", report.MARKED.sub(r"\1\3", text))
    assert report.filled(emptied, results) == text


def test_each_maker_has_a_file_and_a_table_and_a_single_gain_is_the_lower(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "PUBLISHED", tmp_path / "results")
    report.PUBLISHED.mkdir()
    (docs := tmp_path / "docs").mkdir()
    readme, page = tmp_path / "README.md", docs / "page.md"
    page.write_text("<!-- benchmarks: step|beam; Over eager -->\n<!-- end -->\n")
    asked = "step; over eager", "beam; over eager", "train; over eager", "step; over compile"
    readme.write_text(" | ".join(f"<!-- gain: {x} -->7.0x<!-- end -->" for x in asked))
    for maker, gains in {"AMD": (9, 2), "Intel": (3, 5)}.items():
        timed = [
            entry(group, *x)
            for group, gain in zip(("step", "beam"), gains, strict=True)
            for x in [("fused", 1), ("eager", gain)]
        ]
        machine = {"attnfast": {"device": f"{maker} CPU", "maker": maker}}
        (run := tmp_path / "run.json").write_text(
            json.dumps({"machine_info": machine, "benchmarks": timed})
        )
        report.main([str(run), "--publish", "--docs", str(docs)])
        assert report.read(report.PUBLISHED / f"{maker.lower()}.json") == report.read(run)
    assert re.findall(r"\w+ CPU|\d\.0x", page.read_text()) == [
        *("AMD CPU", "9.0x", "2.0x"),
        *("Intel CPU", "3.0x", "5.0x"),
    ]
    assert re.findall(r"\d\.0x", readme.read_text()) == ["3.0x", "2.0x", "7.0x", "7.0x"]


def test_eager_alone_is_no_best_peer():
    rows = {"step": ratios.Row({"fused": 0.001, "eager": 0.1234})}
    assert ratios.table(rows, markdown=False).split() == [
        *("Workload", "attnfast,", "ms", "Over", "eager"),
        *("step", "1", "120x"),
    ]


def test_int8_outside_the_block_is_the_peer_of_int8_inside_it_alone():
    row = ratios.Row({"fused": 0.002, "fused-int8": 0.001, "eager": 0.008, "int8": 0.003})
    assert [x.split() for x in ratios.table({"step": row}, markdown=False).splitlines()] == [
        ["Workload", "attnfast,", "ms", "Over", "eager", "Over", "int8", "outside"],
        ["step", "2", "4.0x"],
        ["step,", "int8", "1", "8.0x", "3.0x"],
    ]
    assert ratios.gain(row) == 4


@pytest.mark.parametrize(("eager", "calls"), [(0.35, "120"), (0.102, "never"), (0.09, "never")])
def test_the_calls_that_repay_the_captures(eager, calls):
    fused = {"contender": "fused", "captures": 2.99, "calls": 10}
    rows = ratios.collect([("step", fused, 0.1), ("step", {"contender": "eager"}, eager)])
    assert ratios.table(rows, markdown=False).split()[-2:] == ["3.0", calls]


@pytest.mark.parametrize(
    ("ratio", "shown"), [(0.974, "0.97x"), (0.996, "1.0x"), (9.96, "10x"), (1234, "1,200x")]
)
def test_a_ratio_has_two_digits(ratio, shown):
    assert tables.times(ratio) == shown


@pytest.mark.slow
@pytest.mark.parametrize("verbose", [[], ["-v"]])
def test_a_run_prints_a_table_a_topic_and_the_plugins_own_on_request(verbose, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would turn timing off
    chosen = ["benchmarks/test_decoding.py", "-k", "through_the_layer and masked and fused"]
    command = [sys.executable, "-m", "pytest", "--benchmark-only", *chosen, *verbose]
    output = subprocess.check_output(command, cwd=report.DOCS.parent, text=True)
    assert "- Decoding steps -" in output
    assert ("StdDev" in output) == bool(verbose)


def test_another_file_is_refused(tmp_path, capsys):
    (tmp_path / "results.json").write_text("[]")
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "results.json"), "--docs", str(tmp_path)])
    assert "not a results file" in capsys.readouterr().err
