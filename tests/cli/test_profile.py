import json
import re
from pathlib import Path

import pytest
import torch

from attnfast import reference
from tests.rnnsearch import toy

BRIEFLY = ["--steps", 3, "--batch", 2, "--json", "profile.json"]
pytestmark = pytest.mark.usefixtures("brief_profiles")


def runs():
    return json.loads(Path("profile.json").read_text())["runs"]


def test_profile_writes_a_table_json_a_plot_and_a_trace(attnfast):
    outputs = ["--plot", "profile.svg", "--trace", "trace.json", "--beam", 20]
    result = attnfast("profile", toy.FORMAT_1, "--lengths", 60, 5, *BRIEFLY, *outputs)
    assert result.status == 0 and "fused backend cpu" in " ".join(result.out.split())
    assert [run["length"] for run in runs()] == [5, 60]
    longer = runs()[1]
    assert re.search(rf"\n +60 +\S+ +\d+% +{6000 / longer['eager_ms']:,.0f} ", result.out)
    # Only eager attention makes a tensor of batch x beam x length x hidden.
    assert longer["fused_peak_bytes"] < 2 * (2 * 20 * 60 * 24 * 4) < longer["eager_peak_bytes"]
    assert {"attention", "decoder", "encoder", "output", "search"} <= longer["eager_parts"].keys()
    compiled = {"attention: attend", "decoder: cell", "encoder: sequence", "output: top_tokens"}
    assert compiled <= longer["fused_parts"].keys() and "step" not in longer["fused_parts"]
    assert longer["fused_work"]["attention: attend"]["bytes"] >= 3 * 2 * 60 * (24 + 48) * 4

    assert "Time by part" in Path("profile.svg").read_text()
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert {*compiled, "attention", "60 tokens, fused"} <= {event.get("name") for event in events}


def test_an_untrained_model_decodes_a_text_in_bfloat16(attnfast):
    Path("text").write_text("cat\n\ncat cat cat\ncat cat cat cat cat\n")
    options = ["--input", "text", "--dtype", "bfloat16", "--backends", "cpu", "--beam", 2]
    assert attnfast("profile", *options, *BRIEFLY).status == 0
    shown = [(run["length"], run["eager_ms"], run["fused_ms"] > 0) for run in runs()]
    assert shown == [(3, None, True), (5, None, True)]


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_baseline_that_does_not_fit_is_reported_and_the_run_goes_on(
    attnfast, monkeypatch, foreseen
):
    limit = ["--memory-gb", 0.0002] if foreseen else []
    if not foreseen:
        monkeypatch.setattr(reference, "scores", lambda *_, **__: torch.empty(2**50))
    result = attnfast("profile", toy.FORMAT_1, "--lengths", 50, *BRIEFLY, *limit)
    assert result.status == 0
    assert re.search(r"50 +failed +\d.*eager: out of memory\n", result.out)
    assert runs()[0]["eager_ms"] is None and runs()[0]["fused_parts"]


def test_int8_is_timed_beside_eager_floats(attnfast):
    result = attnfast("profile", toy.FORMAT_1, "--lengths", 5, "--int8", *BRIEFLY)
    assert result.status == 0 and "fused weights int8" in " ".join(result.out.split())
    (run,) = runs()
    assert "target_embedding: int8_lookup" in run["fused_parts"]
    assert not any("int8" in name for name in run["eager_parts"])
