"""The sweep's jobs agree with their peers, and it reports the worst case first."""

import pytest
import torch

import attnfast
from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep import drawing, features

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _small_and_brief(monkeypatch):
    monkeypatch.setattr(drawing, "MOST_ELEMENTS", 1 << 17)
    monkeypatch.setattr(drawing, "MOST_MULTIPLY_ADDS", 1 << 20)
    for name in ("TURNS", "TURNS_AGAIN", "TURN_SECONDS"):
        monkeypatch.setattr(sweep, name, int(name != "TURN_SECONDS"))


@pytest.mark.parametrize("name", features.FEATURES)
def test_each_job_gives_its_peers_results(cpu, name):
    for case in sweep.cases([name], 1):
        if case.feature == name:
            with sweep.running(case, CPU), torch.set_grad_enabled(case.mode == "training"):
                sweep.check(case, sweep.jobs_of(case, 0, CPU)[0])


def test_every_layer_and_function_has_its_place():
    source = features.__loader__.get_source(features.__name__)
    names = [x for x in attnfast.__all__ if x.endswith("Attention") or x.startswith("additive_")]
    assert len(names) == 7 and all(f"attnfast.{name}" in source for name in names)


def test_a_wrong_result_is_not_timed(monkeypatch):
    right = attnfast.additive_scores
    monkeypatch.setattr(attnfast, "additive_scores", lambda *given: right(*given) * 1.01)
    with pytest.raises(AssertionError, match="differs from its peer"):
        sweep.main(["additive_scores", "--modes", "inference"])


def test_the_report(capsys):
    sweep.main(["Luong dot", "--draws", "1", "--seed", "3"])
    machine, cases, summary = capsys.readouterr().out.split("\n\n")
    gains = [float(line.split()[0]) for line in cases.splitlines()[1:]]
    assert "seed 3" in machine and len(gains) == 12 and gains == sorted(gains)
    assert f"{gains[0]:.2f}x" in summary.splitlines()[-1]
