import sys
from pathlib import Path

import pytest

from attnfast.cli import translate
from attnfast.rnnsearch import Translator
from tests.rnnsearch import toy

TEXT = b"red cat sees old pupil\n\ncat sees cat\n"


def test_n_best_gives_line_score_and_text(attnfast):
    result = attnfast("translate", toy.FORMAT_1, "--n-best", 3, stdin=TEXT)
    numbers, scores, texts = zip(*[x.split("\t") for x in result.out.splitlines()], strict=True)
    assert "".join(numbers) == "1112333"
    assert [texts[0], texts[3], texts[4]] == ["chat rouge voit élève âgé", "", "chat voit chat"]
    assert float(scores[0]) > float(scores[1]) >= float(scores[2])


def test_no_repeat_ngram(attnfast):
    result = attnfast("translate", toy.FORMAT_1, "--no-repeat-ngram", 1, stdin=b"cat sees cat")
    assert result.out.split().count("chat") == 1


def test_a_cut_translation_is_reported_with_its_line(attnfast, monkeypatch):
    monkeypatch.setattr(translate, "_LINES_AT_ONCE", 2)
    assert attnfast("translate", toy.FORMAT_1, stdin=TEXT).err == ""
    result = attnfast("translate", toy.FORMAT_1, "--max-length", 1, "--beam", 1, stdin=TEXT)
    assert result.status == 0 and len(result.out.splitlines()) == 3
    assert [line.split(": ")[1] for line in result.err.splitlines()] == ["line 1", "line 3"]
    assert "--max-length" in result.err


def test_int8_runs_the_int8_kernels(attnfast, cpu):
    expected = attnfast("translate", toy.FORMAT_1, stdin=TEXT)
    Path("pairs").write_text("cat sees red cat\tchat voit chat rouge\n")
    for command in (["translate"], ["evaluate", "--pairs", "pairs"]):
        cpu.calls.clear()
        result = attnfast(*command, toy.FORMAT_1, "--int8", stdin=TEXT)
        assert result == expected or "100.0" in result.out
        assert all("weight_int8" in call[2] for call in cpu.calls if call[0] == "top_tokens")


@pytest.mark.parametrize(("lines", "terminal"), [(3, True), (600, True), (600, False)])
def test_a_long_file_shows_progress_on_a_terminal(attnfast, monkeypatch, lines, terminal):
    Path("text").write_text("cat\n" * lines)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    result = attnfast("translate", toy.FORMAT_1, "--input", "text", "--beam", 1)
    assert len(result.out.splitlines()) == lines
    assert "512/600" in result.err if terminal and lines == 600 else result.err == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--n-best", 6], "--n-best must be at most the beam, 5, got 6"),
        (["--n-best", 0], "--n-best"),
        (["--max-length", -1], "--max-length"),
        (["--max-length", 10**12], "--max-length"),
        (["--no-repeat-ngram", -1], "--no-repeat-ngram"),
        (["--no-repeat-ngram", 10**12], "--no-repeat-ngram"),
        (["--temperature", -1], "--temperature must be a number of at least 0, got -1"),
        (["--temperature", "nan"], "--temperature"),
        (["--temperature", 1, "--n-best", 1001], "--n-best must be an integer from 1 to 1,000"),
        (["--temperature", 1, "--top-k", -1], "--top-k"),
        (["--temperature", 1, "--top-p", 0], "--top-p must be above 0"),
        (["--temperature", 1, "--top-p", 90], "--top-p must be a number from 0 to 1"),
        (["--top-k", 5], "--top-k is for sampling: give --temperature above 0"),
        (["--seed", 2**64], "--seed must be an integer from 0"),
        (["--prefix", "chat 猫"], "--prefix holds '猫', which this model cannot write"),
        (["--prefix", "chat voit chat", "--max-length", 2], "--prefix must have at most 2 tokens"),
        (["--prefix", "\udcff"], "--prefix is not valid Unicode"),
    ],
)
def test_a_bad_option_is_one_line(attnfast, options, message):
    result = attnfast("translate", toy.FORMAT_1, *options, stdin=TEXT)
    assert result.status == 1 and message in result.err and result.err.count("\n") == 1


def test_every_translation_begins_with_the_prefix(attnfast):
    result = attnfast("translate", toy.FORMAT_1, "--prefix", " élève  voit ", stdin=TEXT)
    first, empty, last = result.out.splitlines()
    assert first.startswith("élève voit") and last.startswith("élève voit") and not empty


def test_a_seed_gives_the_same_samples_however_the_lines_arrive(attnfast, monkeypatch):
    def sample(*seed):
        options = "--temperature", 4, "--top-k", 20, "--top-p", 0.99, "--n-best", 7, *seed
        return [
            x.split("\t")[::2]
            for x in attnfast("translate", toy.FORMAT_1, *options, stdin=TEXT * 2).out.splitlines()
        ]

    together = sample("--seed", 0)
    monkeypatch.setattr(translate, "_LINES_AT_ONCE", 1)
    assert together == sample("--seed", 0) != sample("--seed", 1)
    assert sample() != sample()
    options = {"temperature": 4, "top_k": 20, "top_p": 0.99, "n_best": 7, "seed": 0}
    ranked = Translator.load(toy.FORMAT_1).candidates((TEXT * 2).decode().splitlines(), **options)
    assert [x.text for each in ranked for x in each] == [text for _, text in together]
    assert ranked[0] != ranked[3] and len(ranked[0]) == 7  # the same line, drawn again


def test_a_translation_that_ends_at_the_limit_is_not_reported(attnfast):
    tokens = len(Translator.load(toy.FORMAT_1).target.encode("chat voit chat")) - 1
    result = attnfast("translate", toy.FORMAT_1, "--max-length", tokens, stdin=b"cat sees cat")
    assert result == (0, "chat voit chat\n", "")
