"""The script behind `make gpu`, with stand-ins for its steps."""

import json
import sys

from benchmarks import on_gpu


def test_a_failing_step_fails_the_run_and_stops_no_other(monkeypatch, tmp_path):
    steps = {
        "first": lambda: on_gpu.run([sys.executable, "-c", "raise SystemExit('broken')"]),
        "second": lambda: {"skipped": "no tool"},
        "third": lambda: on_gpu.run([sys.executable, "-c", "print('fine')"]),
    }
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(on_gpu, "STEPS", steps)
    path = tmp_path / "new" / "results.json"
    assert on_gpu.main([str(path)]) == 1
    results = json.loads(path.read_text())
    assert [results[name]["output"] for name in ("first", "third")] == [["broken"], ["fine"]]
    del steps["first"]
    assert on_gpu.main([str(path)]) == 0


def test_without_a_gpu_it_fails(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert on_gpu.main([str(tmp_path / "results.json")]) == 1
    assert "no GPU" in capsys.readouterr().err
