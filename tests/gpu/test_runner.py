"""The script behind `make gpu`, with stand-ins for its steps. CI also rehearses the real ones."""

import fcntl
import json
import signal
import subprocess
import sys
import time

import pytest

from attnfast.profiling.report import Profile
from attnfast.profiling.results import EAGER, FUSED, Row, Timing
from benchmarks import gpu_ratios, on_gpu

CARD = json.dumps({"card": "H", "torch": "2", "architectures": "90"})
# A grandchild of the runner, which holds a lock for as long as it lives.
HOLD = """
import fcntl, os, time
if os.fork() == 0:
    fcntl.flock(lock := open({!r}, "w"), fcntl.LOCK_EX)
    print("holding")
time.sleep(60)
"""


def python(code):
    return lambda _: [[sys.executable, "-c", code]]


@pytest.fixture
def run(monkeypatch, tmp_path):
    """run(*options, name=step) gives the exit status and each step's outcome."""
    monkeypatch.setattr(on_gpu, "DESCRIBE_CARDS", f"print({CARD!r})")

    def run(*options, build=None, **steps):
        for name, step in {"build": build or python(""), **steps}.items():
            monkeypatch.setattr(on_gpu.Steps, name, step)
        status = on_gpu.main(["--out", str(tmp_path / "new"), *options, "--steps", *steps])
        summary = json.loads((tmp_path / "new/summary.json").read_text())
        return status, [step["outcome"] for step in summary["steps"].values()]

    return run


def test_a_step_that_fails_or_hangs_fails_the_run_and_stops_no_other(run, monkeypatch, tmp_path):
    monkeypatch.setattr(on_gpu, "STEP_SECONDS", 2)
    assert run(
        check=python("raise SystemExit('broken')"),
        headline=python("import time; time.sleep(60)"),
        tests=lambda _: [["no such program"]],
        splits=python("print('fine')"),
    ) == (1, ["passed", "FAILED", "TIMED OUT", "FAILED", "passed"])
    assert {"broken", "fine"} <= set((tmp_path / "new/log.txt").read_text().splitlines())
    assert run(splits=python("")) == (0, ["passed", "passed"])


def test_the_output_ends_with_the_failure(run, capsys):
    run(check=python("raise SystemExit('broken')"), splits=python("print('fine')"))
    *_, cause, _, verdict = capsys.readouterr().out.strip().splitlines()
    assert cause == "broken" and verdict.startswith("== check: FAILED")


def wait_until_free(path):
    with open(path) as lock:
        for _ in range(200):
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
    pytest.fail("a process outlived the run")


def test_the_minutes_bound_the_build_too_and_leave_no_process(run, tmp_path):
    holding = python(HOLD.format(str(tmp_path / "lock")))
    outcomes = run("--minutes", "0.04", build=holding, check=python(""))
    assert outcomes == (1, ["TIMED OUT", "NOT RUN"])
    wait_until_free(tmp_path / "lock")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_runner_that_is_stopped(tmp_path, ending):
    command = [sys.executable, "-c", HOLD.format(str(tmp_path / "lock"))]
    code = "import signal, sys, time; from benchmarks.on_gpu import run_commands\n"
    code += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += f"run_commands([{command!r}], sys.stdout, time.monotonic() + 60)"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "cwd": on_gpu.ROOT}
    with subprocess.Popen([sys.executable, "-c", code], **options) as runner:
        assert b"holding\n" in runner.stdout
        runner.send_signal(ending)
    wait_until_free(tmp_path / "lock")


def test_a_result_is_reported_though_its_step_never_ends(run, tmp_path):
    step = {"workload": "step, float32", "contender": "fused", "share of copy rate": 0.9}
    path, text = tmp_path / "new/headline.json", json.dumps({"microseconds": [step]})
    saving = python(f"import time; open({str(path)!r}, 'w').write({text!r}); time.sleep(60)")
    assert run("--minutes", "0.04", headline=saving) == (1, ["passed", "TIMED OUT"])
    assert "copy rate: 0.90" in (tmp_path / "new/ratios.txt").read_text()


def test_without_a_gpu_it_fails(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(on_gpu, "DESCRIBE_CARDS", "raise SystemExit('torch sees no GPU')")
    assert on_gpu.main(["--out", str(tmp_path)]) == 1
    assert "torch sees no GPU" in capsys.readouterr().err


def test_both_gpu_backends_must_pass_the_check(tmp_path):
    (commands,) = on_gpu.Steps(tmp_path, rehearse=False).check()
    assert [command[-1] for command in commands] == ["cuda", "triton"]


@pytest.mark.parametrize("mode", [None, EAGER, FUSED])
def test_an_error_in_a_row_of_the_profile_fails_its_step(run, tmp_path, capsys, mode):
    rows = [Row(length, {EAGER: Timing(ms=2), FUSED: Timing(ms=1)}) for length in (10, 50)]
    if mode:
        rows[1].timings[mode] = Timing(error="no graph")
    profile_step = on_gpu.Steps.profile

    def without_profiling(steps):
        profiling, *others = profile_step(steps)
        saved = profiling[profiling.index("--json") + 1]
        saved.write_text(json.dumps(Profile({}, None, rows, [], True).to_dict()))
        return others

    expected = (1, ["passed", "FAILED"]) if mode else (0, ["passed", "passed"])
    assert run(profile=without_profiling) == expected
    assert (f"length 50, {mode}_error: no graph" in capsys.readouterr().out) == bool(mode)


def test_the_headline_ratios_come_from_the_saved_timings(tmp_path):
    def entry(contender, seconds):
        group, info = "RNNsearch, 400 tokens, float32", {"contender": contender}
        return {"group": group, "extra_info": info, "stats": {"median": seconds}}

    timed = [entry("fused", 1), entry("eager", 9), entry("reduce-overhead", 1.5)]
    (tmp_path / "translator.json").write_text(json.dumps({"benchmarks": timed}))
    ratios = [x.split()[-1] for x in gpu_ratios.report(tmp_path).splitlines()]
    assert ratios == ["measured", "measured", "9.00", "1.50", "measured", "measured"]
