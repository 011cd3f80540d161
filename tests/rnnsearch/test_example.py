import gzip
import runpy
import sys
from pathlib import Path

from tests.rnnsearch import toy

SCRIPT = str(Path(__file__).parents[2] / "examples" / "sentence_length.py")


def test_joining_keeps_every_pair_in_order_within_the_limit():
    pairs = toy.pairs(50)
    joined = runpy.run_path(SCRIPT)["join"](pairs, (1, 4), max_words=12)
    assert 8 < max(len(source.split()) for source, _ in joined) <= 12
    for side in (0, 1):
        assert " ".join(pair[side] for pair in joined) == " ".join(pair[side] for pair in pairs)


def test_the_experiment_runs_from_files_to_plot(tmp_path, monkeypatch, capsys):
    for part in ("train", "val", "test_2016_flickr"):
        for path in toy.write(tmp_path, toy.pairs(2), f"{part}.lc.norm.tok"):
            Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
    monkeypatch.setattr(sys, "argv", [SCRIPT, str(tmp_path), str(tmp_path), "--epochs", "1"])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert "RNNsearch BLEU  RNNencdec BLEU" in capsys.readouterr().out
    assert (tmp_path / "bleu-by-length.png").read_bytes().startswith(b"\x89PNG")
