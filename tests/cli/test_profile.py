import json
import re
from pathlib import Path

import pytest
import torch

from attnfast import reference
from attnfast.profiling import instruments
from attnfast.profiling.decoding import PARTS, Decoding
from attnfast.rnnsearch import ModelConfig, RNNsearch
from tests.rnnsearch import toy

BRIEFLY = ["--steps", 3, "--batch", 2, "--json", "profile.json"]


@pytest.fixture(autouse=True)
def small_read(monkeypatch):
    monkeypatch.setattr(instruments, "_READ_BYTES", 1 << 20)


def rows():
    return json.loads(Path("profile.json").read_text())["rows"]


def test_profile_writes_a_table_json_a_plot_and_a_trace(attnfast):
    outputs = ["--plot", "profile.svg", "--trace", "trace.json", "--beam", 20]
    result = attnfast("profile", toy.FORMAT_1, "--lengths", 5, 60, *BRIEFLY, *outputs)
    assert result.status == 0
    table = [line.split()[:2] for line in result.out.splitlines()[3:]]
    assert table == [["5", "eager"], ["5", "cpu"], ["60", "eager"], ["60", "cpu"]]

    eager, fused = rows()[1]["backends"].values()
    # Only eager attention makes a tensor of batch x beam x length x hidden.
    assert fused["peak_bytes"] < 2 * (2 * 20 * 60 * 24 * 4) < eager["peak_bytes"]
    assert fused["quartiles_ms"][0] <= fused["median_ms"] <= fused["quartiles_ms"][1]
    assert fused["tokens_per_second"] == pytest.approx(2000 / fused["median_ms"])
    assert all(fused["split_ms"][part] > 0 for part in PARTS)
    read = fused["attention_gb_per_second"] * 1e6 * fused["split_ms"]["attention"]
    assert read == pytest.approx(2 * 60 * (24 + 48) * 4)

    assert "cpu: attention" in Path("profile.svg").read_text()
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert {*PARTS, "60 tokens on cpu"} <= {event.get("name") for event in events}


def test_an_untrained_model_decodes_a_text_in_bfloat16(attnfast):
    Path("text").write_text("cat\n\ncat cat cat\ncat cat cat cat cat\n")
    options = ["--input", "text", "--dtype", "bfloat16", "--backends", "cpu", "--beam", 2]
    assert attnfast("profile", *options, *BRIEFLY).status == 0
    assert [(row["tokens"], list(row["backends"])) for row in rows()] == [
        (3, ["cpu"]),
        (5, ["cpu"]),
    ]


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_baseline_that_does_not_fit_is_reported_and_the_run_goes_on(
    attnfast, monkeypatch, foreseen
):
    limit = ["--memory-gb", 0.0002] if foreseen else []
    if not foreseen:
        monkeypatch.setattr(reference, "scores", lambda *_, **__: torch.empty(2**50))
    result = attnfast("profile", toy.FORMAT_1, "--lengths", 50, *BRIEFLY, *limit)
    assert result.status == 0
    assert re.search(r"50 +eager +does not fit in memory\n +50 +cpu +\d", result.out)
    assert rows()[0]["backends"]["reference"] is None


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_estimate_of_memory_is_above_the_peak_and_near_it(backend):
    model = RNNsearch(ModelConfig(10, 10, 32, 32, 32)).eval()
    job = Decoding(model, [[4] * 60] * 4, backend, beam=10, steps=2)
    assert 1 <= job._bytes_needed() / job.measure(float("inf")).peak_bytes < 3


def test_int8_is_timed_beside_eager_floats(attnfast):
    result = attnfast("profile", toy.FORMAT_1, "--lengths", 5, "--int8", *BRIEFLY, "--trace", "t")
    assert result.status == 0 and "fused weights int8" in result.out
    assert list(rows()[0]["backends"]) == ["reference", "cpu"]
    assert "attnfast top_tokens kernel" in Path("t").read_text()
