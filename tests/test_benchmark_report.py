import json

import pytest

from benchmarks import report


def entry(group, contender, seconds):
    return {"group": group, "extra_info": {"contender": contender}, "stats": {"median": seconds}}


def test_results_become_tables_and_a_plot(tmp_path):
    times = {"fused": 0.002, "eager": 0.1, "compile": 0.016, "sdpa": 0.001, "one-thread": 0.0038}
    groups = "train", "length 10, forward", "length 10, forward + backward"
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
    assert cells == ["train", "2", "8.00x (compile)", "50x", "2.00x SDPA", "1.90x"]
    assert page.read_text().endswith(other) and (tmp_path / "images/time_by_length.png").exists()


def test_another_file_is_refused(tmp_path, capsys):
    (tmp_path / "results.json").write_text("[]")
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "results.json"), "--docs", str(tmp_path)])
    assert "not a results file" in capsys.readouterr().err
