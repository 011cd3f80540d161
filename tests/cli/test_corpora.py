"""Several corpora in `train`, and several references in `evaluate`."""

import json
from pathlib import Path

import pytest
import sacrebleu

from tests.rnnsearch import toy

MODEL = toy.FORMAT_1
SMALL = ["--embedding", 8, "--hidden", 8, "--maxout", 8, "--epochs", 1]


@pytest.mark.parametrize("option", ["--pairs", "--valid-pairs"])
def test_tables_in_opposite_directions_are_refused(attnfast, option):
    Path("a").write_text("en\tfr\ncat\tchat\n")
    Path("b").write_text("FR\tEN\nchien\tdog\n")
    result = attnfast("train", "--pairs", "a", option, "b", "--out", "m")
    assert result.status == 1 and "b would be read from FR to EN, but a the other way" in result.err


def test_repeated_options_train_on_every_corpus(attnfast, tmp_path):
    pairs = toy.pairs(20)
    toy.write(tmp_path, pairs)
    toy.write(tmp_path, pairs[:5], "a")
    toy.write(tmp_path, pairs[5:9], "b")
    Path("c.csv").write_text("".join(f"{y};{x}\n" for x, y in pairs[9:15]), "utf-8")
    rows = "".join(f"{x}\t{y}\n" for x, y in pairs[15:])
    Path("d").write_text(f"en\tfr\n{rows}cat\n", "utf-8")
    files = (
        "--source a.en --target a.fr --source b.en --target b.fr "
        "--pairs c.csv --columns 2,1 --pairs d --columns 1,2 --valid-pairs d --valid-columns 1,2"
    )
    result = attnfast("train", *files.split(), *SMALL, "--out", "parts")
    assert "training: 20 pairs; skipped 1 with an empty side (first at line 7 of d)" in result.err
    assert "attnfast train: d, line 1 is a header, and is skipped" in result.err
    whole = ["--source", "text.en", "--target", "text.fr"]
    attnfast("train", *whole, "--valid-pairs", "d", *SMALL, "--out", "whole")
    assert len({Path(x, "model.safetensors").read_bytes() for x in ("parts", "whole")}) == 1


@pytest.mark.parametrize(
    "files",
    [
        "--source text.en --target 1.fr --target 2.fr",
        "--source text.en --target 1.fr --source text.en --target 2.fr",
        "--pairs 1.tsv --pairs 2.tsv",
    ],
)
def test_repeated_options_give_evaluate_several_references(attnfast, tmp_path, files):
    toy.write(tmp_path, toy.pairs(20))
    sources, targets = zip(*toy.pairs(20), strict=True)
    references = [[x.replace(*swap) for x in targets] for swap in (("ch", "x"), ("é", "x"))]
    references[1][-1] = ""
    for number, lines in enumerate(references, 1):
        Path(f"{number}.fr").write_text("".join(f"{x}\n" for x in lines), "utf-8")
        rows = "".join(map("{}\t{}\n".format, sources, lines))
        Path(f"{number}.tsv").write_text("\nsource\ttarget\n" * (number == 2) + rows, "utf-8")
    result = attnfast("evaluate", MODEL, *files.split(), "--json", "scores")
    references[1][-1] = None
    overall = json.loads(Path("scores").read_text())["overall"]
    assert overall["bleu"]["format1"] == sacrebleu.corpus_bleu(targets, references).score
    assert overall["chrf"]["format1"] == sacrebleu.corpus_chrf(targets, references).score
    assert overall["sentences"] == 20 and "nrefs:var" in result.out
