import pytest

from attnfast.cli import demo


@pytest.fixture(autouse=True)
def no_repeats(monkeypatch):
    monkeypatch.setattr(demo, "_SECONDS", 1e-9)


def test_the_demo_compares_fused_with_eager(attnfast):
    result = attnfast("demo", "--lengths", 3, 6)
    assert "Fused backend: cpu" in result.out
    rows = [line.split() for line in result.out.splitlines()[3:5]]
    assert [row[0] for row in rows] == ["3", "6"]
    for _, _, _, speed_up, *same, difference in rows:
        assert float(speed_up.removesuffix("x")) > 0
        assert same == ["8", "of", "8"]
        assert 0 < float(difference) < 1e-5  # exactly 0 would mean that one backend ran twice


def test_the_demo_says_when_no_fused_backend_can_serve(attnfast, monkeypatch):
    monkeypatch.setattr(demo, "choose", lambda *_: None)
    monkeypatch.setattr(demo, "available_backends", lambda: {"cpu": "it was not compiled"})
    result = attnfast("demo", "--lengths", 3)
    assert "No fused backend can serve on cpu" in result.out
    assert "cpu: it was not compiled" in result.out
    assert result.out.splitlines()[-2].split()[-4:] == ["-"] * 4
