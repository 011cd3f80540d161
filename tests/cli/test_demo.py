import re

import pytest

from attnfast.cli import demo


@pytest.fixture(autouse=True)
def brief(monkeypatch, brief_profiles):
    monkeypatch.setattr(demo, "_STEPS", 6)


def test_each_row_sets_the_kernels_against_plain_pytorch(attnfast, cpu, monkeypatch, caplog):
    """On this clock a run takes 2 ms if it reached the kernels and 8 if not, so a row shows 4.0x
    only if its two columns timed what their titles say."""

    def time_in_turns(contenders):
        for contender in contenders:
            cpu.calls.clear()
            contender.seconds()
            contender.timing.ms = 2 if {call[0] for call in cpu.calls} - {"conclude"} else 8

    monkeypatch.setattr(demo, "time_in_turns", time_in_turns)
    with caplog.at_level("INFO", "attnfast"):
        result = attnfast("demo", "--lengths", 3, 6)
    assert caplog.messages.count("captured PlainDecoder.step") >= 2
    assert "Fused backend: cpu" in result.out
    rows = re.findall(r"^ *(.+?) +8\.0 +2\.0 +4\.0x +(8 of 8)? *(\S+)$", result.out, re.MULTILINE)
    names, same, differences = zip(*rows, strict=True)
    assert names == ("inference", "training", "3", "6", "100 steps", "all at once")
    assert same[2:4] == ("8 of 8", "8 of 8")
    assert all(0 < float(difference) < 1e-5 for difference in differences)


def test_the_demo_says_when_no_fused_backend_can_serve(attnfast, monkeypatch):
    monkeypatch.setattr(demo, "choose", lambda *_: None)
    monkeypatch.setattr(demo, "available_backends", lambda: {"cpu": "it was not compiled"})
    result = attnfast("demo", "--lengths", 3)
    assert "No fused backend can serve on cpu" in result.out
    assert "cpu: it was not compiled" in result.out
    assert result.out.splitlines()[-3].split()[-4:] == ["-"] * 4
