import gzip
import io
import json
import os
import re
import shutil
import signal
import sys
import threading
import unicodedata
from pathlib import Path

import pytest
import sacrebleu

from attnfast.cli import COMMANDS, common
from attnfast.rnnsearch import Translator, evaluate, read_parallel
from attnfast.rnnsearch.trainer import Trainer
from tests.rnnsearch import toy
from tests.rnnsearch.pipes import Trickle, piped

MODEL = toy.FORMAT_1
SMALL = ["--embedding", 8, "--hidden", 8, "--maxout", 8, "--epochs", 1]
PARALLEL = ["--source", "text.en", "--target", "text.fr"]
TEXT = "naïve cat sees café\n\ndog\flikes\u2028old pupil"
TRANSLATION = "chat naïf voit bistro\n\nchien aime élève âgé\n"


@pytest.fixture(autouse=True)
def text(tmp_path):
    toy.write(tmp_path, toy.pairs(20))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(attnfast, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        attnfast(command, "--help")
    assert f"usage: attnfast {command}" in capsys.readouterr().out


def test_train_reports_and_saves_the_same_model_from_either_kind_of_file(attnfast):
    rows = "".join(f"{source}\t{target}\tCC-BY\r\n" for source, target in toy.pairs(20))
    Path("pairs.tsv").write_text(f"\r\n{rows}no translation\r\n", encoding="utf-16", newline="")
    validation = ["--valid-source", "text.en", "--valid-target", "text.fr"]
    quiet = attnfast("train", *PARALLEL, *SMALL, *validation, "--out", "a", "--quiet")
    result = attnfast("train", "--pairs", "pairs.tsv", *SMALL, *validation, "--out", "b")

    assert quiet == (0, "", "")
    assert result.status == 0
    assert "training: 20 pairs; skipped 2 with an empty side (first at line 1)" in result.err
    assert re.search(
        r"epoch 1/1: loss \S+ validation \S+ \(best\), \S+ tokens/s, \S+ left", result.err
    )
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
    assert Path("b/loss.png").read_bytes().startswith(b"\x89PNG")
    assert attnfast("translate", "b", "--input", "text.en").out.count("\n") == 20


def test_columns_and_encodings_give_the_model_of_clean_files(attnfast):
    rows = "".join(f"1.25\t{target}\t{source}\n" for source, target in toy.pairs(20))
    Path("scored").write_text(rows, encoding="cp1252")
    Path("old.fr").write_text(Path("text.fr").read_text("utf-8"), encoding="mac_roman")
    runs = {
        "clean": " ".join(PARALLEL),
        "columns": "--pairs scored --columns 3,2 --encoding cp1252",
        "side": "--source text.en --target old.fr --target-encoding mac_roman",
    }
    for out, files in runs.items():
        assert attnfast("train", *files.split(), *SMALL, "--out", out).status == 0
    assert len({Path(out, "model.safetensors").read_bytes() for out in runs}) == 1


def test_the_baseline_trains_and_translates_but_has_no_alignment(attnfast):
    options = ["--preset", "paper", "--attention", "none", "--vocabulary", 30, "--out", "m"]
    assert attnfast("train", *PARALLEL, *SMALL, *options).status == 0
    model = Translator.load("m").model
    assert (model.attention, model.config.hidden, model.config.target_vocabulary) == (None, 8, 30)
    assert attnfast("translate", "m", stdin=b"cat\ndog\n").out.count("\n") == 2
    assert "no alignments" in attnfast("align", "m", "cat").err


def test_luongs_stacked_lstm_trains_from_word_vectors(attnfast):
    Path("en.vec").write_text("2 3\ncat 1 0 0\nhorse 0 1 0\n")
    Path("fr.vec").write_text("1 3\nchat 0 0 2\n")
    options = (
        "--attention location --locations 8 --max-length 7 --cell lstm --layers 2 --hidden 8 "
        "--source-vectors en.vec --target-vectors fr.vec --epochs 1 --learning-rate 0 --out m"
    )
    assert "en.vec: vectors for 1 of 11 words" in attnfast("train", *PARALLEL, *options.split()).err
    translator = Translator.load("m")
    model, source, target = translator.model, translator.source, translator.target
    assert model.source_embedding.weight[source.encode("cat")[0]].tolist() == [1, 0, 0]
    assert model.target_embedding.weight[target.encode("chat")[0]].tolist() == [0, 0, 1]
    assert translator.align("cat eats fish").source == ["cat", "eats fish", "<end>"]
    assert attnfast("translate", "m", stdin=b"cat " * 7).status == 0
    assert "needs 9 positions" in attnfast("translate", "m", stdin=b"cat " * 8).err


def test_vectors_come_from_a_pipe_in_the_given_encoding(attnfast):
    piped(Path("both.vec").absolute(), "2 3\ncafé 1 0 0\nélève 0 1 0\n".encode("cp1252"))
    options = (
        "--source-vectors both.vec --target-vectors both.vec --vectors-encoding cp1252 --out m"
    )
    result = attnfast("train", *PARALLEL, *SMALL[2:], *options.split())
    assert (result.status, result.err.count("both.vec: vectors for 1 of 11 words")) == (0, 2)


def test_unknown_characters_are_counted(attnfast):
    Path("pairs").write_text("cat\tchat\n猫犬 sees cat\tchat\n!\tchat\n")
    note = "3 unknown characters cannot be translated (first '猫犬' on line 2)\n"
    result = attnfast("translate", MODEL, stdin="cat\n猫犬 sees cat\n!\n".encode())
    assert (result.status, result.out.count("\n")) == (0, 3)
    assert result.err == f"attnfast translate: {note}"
    assert attnfast("evaluate", MODEL, "--pairs", "pairs").err == f"format1: {note}"
    assert "1 unknown character " in attnfast("align", MODEL, "cat!").err


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("红色的猫看见了狗。", "zh"),
        ("赤い猫が犬を見る。", "char"),
        ("แมวสีแดงเห็นสุนัข และมันก็วิ่งหนีไป", "char"),
        ("红色 的 猫 看见 了 狗 。", "13a"),
        ("le chat (猫) voit le chien", "13a"),
    ],
)
def test_perfect_output_scores_100_in_any_script(attnfast, monkeypatch, reference, tokenizer):
    monkeypatch.setattr(Translator, "translate", lambda _, lines, **__: [reference] * len(lines))
    Path("pairs").write_text(f"red cat sees dog\t{reference}\n")
    result = attnfast("evaluate", MODEL, "--pairs", "pairs")
    assert result.out.splitlines()[1].split()[2] == "100.0"
    assert f"tok:{tokenizer}|" in result.out
    forced = attnfast("evaluate", MODEL, "--pairs", "pairs", "--tokenize", "13a")
    assert (f"set --tokenize to {tokenizer}" in forced.err) == (tokenizer != "13a")


@pytest.mark.parametrize("files", [PARALLEL, ["--pairs", "pairs"]])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: unicodedata.normalize("NFD", text),
        lambda text: text.replace("ch", "c\u00adh"),
        lambda text: text.replace(" v", "\u200bv").replace(" a", " \u200ba"),
        lambda text: text.replace("\nch", "\n\ufeffch").replace(" ", "\xa0 "),
    ],
    ids=["decomposed", "soft hyphens", "zero-width spaces", "inner marks"],
)
def test_the_same_files_give_sacrebleus_own_numbers(attnfast, files, change):
    saved = change(Path("text.fr").read_text("utf-8"))
    sources, references = [source for source, _ in toy.pairs(20)], saved.splitlines()
    Path("text.fr").write_text(saved, "utf-8")
    Path("pairs").write_text("\n".join(map("{}\t{}".format, sources, references)), "utf-8")
    texts = attnfast("translate", MODEL, "--input", "text.en").out.splitlines(), [references]
    expected = sacrebleu.corpus_bleu(*texts).score, sacrebleu.corpus_chrf(*texts).score
    assert max(expected) < 100

    attnfast("evaluate", MODEL, *files, "--json", "scores")
    printed = json.loads(Path("scores").read_text())["overall"]
    assert (printed["bleu"]["format1"], printed["chrf"]["format1"]) == expected
    report = evaluate({"m": Translator.load(MODEL)}, read_parallel("text.en", "text.fr"))
    assert (report.overall.bleu["m"], report.overall.chrf["m"]) == expected


def test_ctrl_c_says_how_to_go_on(attnfast, monkeypatch):
    toy.signal_during_update(monkeypatch, 2, signal.SIGINT)
    result = attnfast("train", *PARALLEL, *SMALL, "--batch-tokens", 20, "--out", "m")
    assert result.status == 130
    assert "stopped after 2 updates: saved m, so that --resume goes on" in result.err
    assert attnfast("translate", "m", stdin=b"cat\n").status == 0


def test_the_advice_after_running_out_of_memory_can_be_followed(attnfast, monkeypatch):
    update = Trainer.update

    def limited(trainer, batch, step, steps):
        if step and trainer.settings.batch_tokens > 30:
            raise MemoryError
        return update(trainer, batch, step, steps)

    monkeypatch.setattr(Trainer, "update", limited)
    train = ["train", *PARALLEL, *SMALL, "--save-minutes", 0, "--out", "m", "--batch-tokens"]
    assert "lower --batch-tokens, which may change with --resume" in attnfast(*train, 60).err
    resumed = attnfast(*train, 30, "--resume")
    assert resumed.status == 0 and "resuming after 1 updates" in resumed.err


@pytest.mark.parametrize(
    ("output", "reference", "options", "advice"),
    [
        ("un chat .", "un chat .", [], "the references look tokenised: set --tokenize to none\n"),
        ("un chat .", "un chat .", ["--tokenize", "none"], ""),
        ("un chat .", "un chat.", [], "format1 writes tokenised text, but the references are not"),
        ("un chat.", "un chat.", [], ""),
    ],
)
def test_tokenised_text_gets_advice_that_can_be_followed(
    attnfast, monkeypatch, caplog, output, reference, options, advice
):
    monkeypatch.setattr(Translator, "translate", lambda _, lines, **__: [output] * len(lines))
    Path("pairs").write_text(f"cat\t{reference}\n" * 100)
    said = attnfast("evaluate", MODEL, "--pairs", "pairs", *options).err
    assert said.startswith(advice) and said.count("\n") == bool(advice)
    assert not caplog.records


def test_cased_text_through_a_lower_cased_model_is_told_to_be_lower_cased(attnfast):
    advice = "the model knows only lower case, so lower-case the text"
    Path("pairs").write_text("猫 cat\tchat\nRed cat\tchat\n")
    assert advice in attnfast("translate", MODEL, stdin=b"Red cat\n").err
    assert advice in attnfast("translate", MODEL, "--prefix", "Chat").err
    assert advice in attnfast("evaluate", MODEL, "--pairs", "pairs").err
    assert advice in attnfast("align", MODEL, "Red cat").err
    assert "lower" not in attnfast("translate", MODEL, stdin="Жук cat\n".encode()).err


def test_carriage_returns_before_a_line_feed_in_a_pipe_are_named(attnfast):
    result = attnfast("translate", MODEL, stdin=Trickle(b"cat\rdog\rpupil\n", 1000))
    assert result.err.startswith("attnfast translate: standard input, line 1 holds a carriage")
    assert result.err.count("\n") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"translate m|m/{x}" for x in ("model.safetensors", "source.spm", "config.json")),
        "translate m|m/exported.safetensors",
        "translate m --input text.en|text.en",
        "train --source text.en --target text.fr --out n|text.fr",
        "train --pairs a.csv --out n|a.csv",
        "train --source text.en --target text.fr --source-vectors a.vec --out n|a.vec",
    ],
)
def test_a_git_lfs_pointer_is_called_one(attnfast, arguments):
    arguments, name = arguments.split("|")
    shutil.copytree(MODEL, "m")
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
    Path(name).write_text(pointer)
    said = attnfast(*arguments.split()).err
    assert f"{name} is a Git LFS pointer" in said and "git lfs pull" in said


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        (TEXT.encode(), []),
        (gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16")), ["--beam", 1]),
        (TEXT.replace("\u2028", " ").encode("cp1252"), ["--encoding", "cp1252"]),
    ],
    ids=["utf-8", "gzip of utf-16", "cp1252"],
)
def test_translate_writes_one_line_for_each_line(attnfast, contents, options):
    Path("input").write_bytes(contents)
    assert attnfast("translate", MODEL, "--input", "input", *options) == (0, TRANSLATION, "")
    for stdin in (contents, Trickle(contents, 1000)):
        assert attnfast("translate", MODEL, *options, stdin=stdin) == (0, TRANSLATION, "")


@pytest.mark.parametrize("options", [[], ["--encoding", "cp1252"]])
@pytest.mark.parametrize("first", [b"cat sees dog\n", b"cat\rsees\rdog\r\n", b"\n", b"\r\n"])
def test_translate_answers_a_line_before_it_reads_the_next(attnfast, capsys, first, options):
    lines, answers = [first, b"\n", b"dog finds cat\n", b""], []

    class Typist(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            answers.append(capsys.readouterr().out)
            return io.BytesIO(lines.pop(0)).readinto(buffer)

    assert attnfast("translate", MODEL, *options, stdin=Typist()).status == 0
    expected = "chat voit chien\n" if first.strip() else "\n"
    assert answers == ["", expected, "\n", "chien trouve chat\n"]


def test_translate_answers_a_named_pipe_as_lines_arrive(attnfast, monkeypatch):
    answered, waits = threading.Event(), []
    monkeypatch.setattr(common, "write_lines", lambda lines: answered.set())
    os.mkfifo("pipe")

    def type_and_wait():
        with open("pipe", "wb", buffering=0) as pipe:
            pipe.write(b"cat\n")
            waits.append(answered.wait(60))

    threading.Thread(target=type_and_wait, daemon=True).start()
    assert attnfast("translate", MODEL, "--input", "pipe").status == 0
    assert waits == [True]


def test_translate_takes_empty_input(attnfast):
    assert attnfast("translate", MODEL) == (0, "", "")


def test_evaluate_puts_models_side_by_side(attnfast):
    shutil.copytree(MODEL, "twin")
    outputs = ["--json", "new/scores.json", "--plot", "bleu.svg", "--bucket-words", 4]
    result = attnfast("evaluate", MODEL, "twin", *PARALLEL, *outputs)
    header, overall, *_ = result.out.splitlines()
    assert "format1 BLEU  twin BLEU  format1 chrF  twin chrF" in header
    assert overall.split() == ["all", "20", *["100.0"] * 4]
    report = json.loads(Path("new/scores.json").read_text())
    assert report["overall"]["bleu"] == pytest.approx({"format1": 100, "twin": 100})
    assert [scores["max_words"] for scores in report["by_length"]] == [4, 8]
    assert f"BLEU: {report['signatures']['BLEU']}" in result.out
    assert "twin" in Path("bleu.svg").read_text()


def test_align_draws_the_words(attnfast):
    assert attnfast("align", MODEL, "red cat sees dog") == (0, "chat rouge voit chien\n", "")
    assert Path("alignment.png").read_bytes().startswith(b"\x89PNG")
    assert attnfast("align", MODEL, "cat", "finds", r"$\oops$", "--out", "map.SVG").status == 0
    assert all(word in Path("map.SVG").read_text() for word in ("<svg", "finds", r"$\oops$"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --out m", "either --source and --target, or --pairs"),
        ("train --out m --source text.en --pairs text.fr", "either --source"),
        ("train --out m BOTH --source text.en", "once for each --target: got 2 for 1"),
        ("train --out m --pairs scored --columns 2,3 --columns 3,2", "once for each --pairs"),
        ("evaluate MODEL BOTH --pairs scored --columns 2,3", "translate different sources"),
        ("train --out m BOTH --valid-source text.en", "--valid-target"),
        ("train --out m --source nowhere --target text.fr", "cannot read nowhere"),
        ("train --out m --source . --target text.fr", "cannot read ."),
        ("train --out m --source long --target text.fr", "long, line 601 is longer"),
        (
            "train --out m --source text.en --target latin --target-encoding cp1252",
            "20 lines but latin has 2",
        ),
        ("train --out m --source text.en --target latin", "encoding with --target-encoding,"),
        ("train --out m --pairs text.en", "no line with a tab"),
        ("train --out m --pairs scored", "with --columns, such as 2,3"),
        ("train --out m BOTH --valid-pairs scored", "with --valid-columns, such as 2,3"),
        ("train --out m --pairs scored --columns 2-3", "--columns must be two numbers"),
        ("train --out m --pairs scored --columns 0,1", "--columns must be two different"),
        ("train --out m --pairs scored --columns 3,4", "asks for column 4"),
        ("train --out m BOTH --columns 2,3", "--columns needs --pairs"),
        ("evaluate MODEL --pairs scored --source-encoding gbk", "needs --source"),
        ("train --out text.en BOTH", "Not a directory"),
        ("train --out m BOTH --epochs 0", "--epochs must be"),
        ("train --out m BOTH --vocabulary 8", "raise --vocabulary"),
        ("train --out m BOTH --max-length 1", "skipped 20 longer than --max-length 1"),
        ("train --out m BOTH --device gpu", "device 'gpu' cannot be used"),
        ("train --out m BOTH --attention location --max-length 300", "--locations"),
        ("train --out m BOTH --source-vectors text.en", "not a fastText"),
        ("translate nowhere", "no such folder"),
        ("translate .", "no config.json"),
        ("translate MODEL --device cuda:99", "device 'cuda:99' cannot be used"),
        ("translate MODEL --device meta", "device 'meta' cannot be used"),
        ("translate MODEL --beam 0", "--beam must be"),
        ("translate MODEL --input latin", "latin, line 2 is not utf-8 text: name the file's"),
        ("translate MODEL --input long", "long, line 601 is longer than the limit"),
        ("evaluate MODEL --source empty --target empty", "no pair"),
        ("evaluate MODEL BOTH --plot bleu.txt", ".png or .svg"),
        ("evaluate MODEL BOTH --json text.fr", "would overwrite text.fr"),
        ("evaluate MODEL BOTH --json a.svg --plot ./a.svg", "also given as --json"),
        ("profile --plot a.png --trace a.png", "also given as --plot"),
        ("profile --json a --trace a", "--trace would overwrite a"),
        ("train --out m BOTH --learning-rate 1e30 --quiet", "try a --learning-rate below"),
        ("train --out m BOTH --vocabulary 1", "--vocabulary must be"),
        ("evaluate MODEL BOTH --json .", "Is a directory"),
        ("align MODEL \x01", "1 to 500 tokens, got 0"),
        ("align MODEL cat --out text.en/map.png", "Not a directory"),
        ("profile --cuda-graph", "--cuda-graph needs --device cuda"),
        ("profile MODEL --backends cuda", "backend 'cuda' cannot serve"),
        ("profile --input empty", "no text"),
        ("profile --input text.en --trace text.en", "would overwrite"),
        ("profile --steps 1", "--steps must be"),
        ("demo --lengths 0", "--lengths must be"),
    ],
)
def test_a_mistake_gets_one_line_and_no_output(attnfast, arguments, message):
    Path("latin").write_bytes("cat\ncafé\n".encode("cp1252"))
    Path("long").write_text("cat\n" * 600 + "cat " * 20_000)
    Path("empty").touch()
    Path("scored").write_text("1.2\tcat\tchat\n")
    words = arguments.replace("BOTH", " ".join(PARALLEL)).split()
    result = attnfast(*(MODEL if word == "MODEL" else word for word in words))
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err


def test_a_model_too_large_for_memory_gets_a_message(attnfast):
    result = attnfast("train", *PARALLEL, "--out", "m", "--embedding", 1, "--hidden", 2**24)
    assert result.status == 1
    assert "out of memory" in result.err


@pytest.mark.parametrize(
    ("package", "arguments"),
    [
        ("matplotlib", ["train", *PARALLEL, "--out", "m"]),
        ("sentencepiece", ["translate", MODEL]),
        ("webencodings", ["translate", MODEL]),
        ("safetensors", ["translate", MODEL]),
        ("sacrebleu", ["evaluate", MODEL, *PARALLEL]),
        ("matplotlib", ["align", MODEL, "cat"]),
    ],
)
def test_a_missing_extra_gives_the_install_command(attnfast, monkeypatch, package, arguments):
    monkeypatch.setitem(sys.modules, package, None)
    result = attnfast(*arguments)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert f'{package} is not installed: run pip install ".[translate]"' in result.err
