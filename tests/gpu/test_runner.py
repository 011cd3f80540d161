"""The script behind `make gpu`, with stand-ins for its steps. CI also rehearses the real ones."""

import json
import sys

import pytest

from benchmarks import gpu_targets, on_gpu


@pytest.fixture
def steps(monkeypatch):
    def python(code):
        return lambda _: [[sys.executable, "-c", code]]

    monkeypatch.setattr(on_gpu, "STEP_SECONDS", 2)
    for name, step in {
        "build": python(""),
        "check": python("raise SystemExit('broken')"),
        "headline": python("import time; time.sleep(60)"),
        "tests": lambda _: [["no such program"]],
        "sweep": python("print('fine')"),
    }.items():
        monkeypatch.setattr(on_gpu.Steps, name, step)


def test_a_step_that_fails_or_hangs_fails_the_run_and_stops_no_other(steps, tmp_path):
    options = ["--out", str(tmp_path / "new"), "--rehearse", "--steps"]
    assert on_gpu.main([*options, "check", "headline", "tests", "sweep"]) == 1
    summary = json.loads((tmp_path / "new/summary.json").read_text())
    outcomes = [step["outcome"] for step in summary["steps"].values()]
    assert outcomes == ["passed", "FAILED", "TIMED OUT", "FAILED", "passed"]
    assert {"broken", "fine"} <= set((tmp_path / "new/log.txt").read_text().splitlines())
    assert on_gpu.main([*options, "sweep"]) == 0


def test_without_a_gpu_it_fails(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert on_gpu.main(["--out", str(tmp_path)]) == 1
    assert "no GPU" in capsys.readouterr().err


def test_both_gpu_backends_must_pass_the_check(tmp_path):
    commands = list(on_gpu.Steps(tmp_path, rehearse=False).check())
    assert [command[-1] for command in commands] == ["cuda", "triton"]


def test_each_target_is_set_beside_its_figure(tmp_path):
    def entry(contender, seconds):
        group, info = "RNNsearch, 400 tokens, float32", {"contender": contender}
        return {"group": group, "extra_info": info, "stats": {"median": seconds}}

    timed = [entry("fused", 1), entry("eager", 9), entry("reduce-overhead", 1.5)]
    step = {"workload": "step, float32", "contender": "fused", "share of copy rate": 0.9}
    machine = {"attnfast": {"device": "H", "threads": 2, "torch": "2"}}
    for name, results in {
        "translator": {"machine_info": machine, "benchmarks": timed},
        "headline": {"card": "H", "microseconds": [step]},
    }.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(results))
    gpu_targets.main(tmp_path)
    verdicts = [x.split()[-1] for x in (tmp_path / "targets.txt").read_text().splitlines()[2:]]
    assert verdicts == ["measured", "measured", "met", "MISSED", "met", "measured"]
