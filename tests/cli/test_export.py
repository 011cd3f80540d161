"""`export`, and how `train`, `translate` and `evaluate` treat its files."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attnfast.cli import train, translate
from attnfast.rnnsearch import Translator, exporting
from attnfast.rnnsearch.exporting import export_folder
from attnfast.rnnsearch.weights import load_model, pack
from tests.cli.test_processes import ENVIRONMENT
from tests.rnnsearch import toy

TEXT = b"red cat sees old pupil\n\ncat sees cat\ndog\n"
TRAIN = "train --source text.en --target text.fr --embedding 8 --hidden 8 --maxout 8 --epochs 1"
EXPORT, WEIGHTS = Path("m/exported.safetensors"), Path("m/model.safetensors")
REMEDY = "; translating with torch until you run: attnfast export m"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = shutil.copytree(toy.FORMAT_1, tmp_path_factory.mktemp("exported") / "m")
    export_folder(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "m")


@pytest.fixture
def torch_loads(monkeypatch):
    """The folders whose model has been loaded for torch."""
    loads, load = [], Translator.load
    monkeypatch.setattr(Translator, "load", lambda *x: loads.append(x[0]) or load(*x))
    return loads


@pytest.fixture
def training(attnfast, tmp_path):
    toy.write(tmp_path, toy.pairs(20))
    return lambda *options: attnfast(*TRAIN.split(), "--out", "m", *options)


def edit(path, change):
    """Change a file but not its date, as a copy or a failing disk may."""
    before = path.stat()
    path.write_bytes(change(path.read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_a_bit(contents):
    return contents[:-20] + bytes([contents[-20] ^ 1]) + contents[-19:]


def cells(result):
    """The output with its scores as numbers."""
    rows = [line.split("\t") for line in result.out.splitlines()]
    return [float(x) if at == 1 else x for row in rows for at, x in enumerate(row)]


def test_one_file_is_added_and_the_model_loads_as_before(folder):
    contents = toy.contents(folder)
    del contents[EXPORT.name]
    assert contents == toy.contents(toy.FORMAT_1)
    assert Translator.load(folder).translate(["cat sees dog"]) == ["chat voit chien"]


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--device cpu:0 --beam 1",
        "--beam 8 --n-best 4 --length-penalty 0.5",
        "--no-repeat-ngram 1",
        "--max-length 2 --beam 1",
        "--max-length 0",
        "--prefix élève --n-best 2",
        "--prefix 猫",
        "--temperature 4 --top-k 20 --top-p 0.99 --n-best 7 --seed 3",
    ],
)
@pytest.mark.parametrize("lines_at_once", [1, 512])
def test_each_option_gives_what_it_gives_with_torch(
    attnfast, folder, torch_loads, monkeypatch, options, lines_at_once
):
    monkeypatch.setattr(translate, "_LINES_AT_ONCE", lines_at_once)
    text = TEXT + "猫 sees\n".encode()
    actual = attnfast("translate", "m", *options.split(), stdin=text)
    assert not torch_loads
    expected = attnfast("translate", toy.FORMAT_1, *options.split(), stdin=text)
    assert (actual.status, actual.err) == (expected.status, expected.err)
    assert cells(actual) == pytest.approx(cells(expected), abs=1.5e-4)  # one in the last digit


def test_evaluate_scores_what_translate_writes(attnfast, folder, torch_loads):
    Path("pairs").write_text("cat sees red cat\tchat voit chat rouge\n")
    assert "100.0" in attnfast("evaluate", "m", "--pairs", "pairs").out and not torch_loads
    assert "would overwrite" in attnfast("evaluate", "m", "--pairs", "pairs", "--json", EXPORT).err


def test_a_process_needs_no_torch_and_says_so_once_it_does(folder):
    absent = ["torch", "sympy", "matplotlib", "sacrebleu", "tqdm"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}));"
        "sys.stderr.isatty = lambda: True;"
        "from attnfast.cli import main; sys.exit(main())"
    )

    def run(*options):
        command = [sys.executable, "-c", program, "translate", folder, *options]
        options = {"input": "cat sees dog\n", "text": True, "capture_output": True}
        done = subprocess.run(command, env=ENVIRONMENT, **options)
        return done.returncode, done.stdout, done.stderr

    assert run() == run("--temperature", "0.01", "--seed", "0") == (0, "chat voit chien\n", "")
    status, _, message = run("--int8")
    assert status == 1 and message.startswith("attnfast translate: torch is not installed")


def replace_weights(folder):
    model, blueprint = load_model(folder)
    with torch.no_grad():
        model.output.bias[blueprint.target.encode("chien")[0]] += 50
    edit(WEIGHTS, lambda _: pack(blueprint, dict(model.named_parameters()), {}))


def edit_config(folder):
    config = json.loads((folder / "config.json").read_text())
    config["model"]["words"] = True
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("change", "name"), [(replace_weights, "model.safetensors"), (edit_config, "config.json")]
)
def test_a_stale_export_is_passed_over_with_one_line(attnfast, folder, change, name):
    change(folder)
    result = attnfast("translate", "m", "--beam", 1, stdin=TEXT)
    stale = f"attnfast translate: {EXPORT} is stale: it was not made with this {name}{REMEDY}\n"
    EXPORT.unlink()
    status, out, err = attnfast("translate", "m", "--beam", 1, stdin=TEXT)
    assert result == (status, out, stale + err) and status == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: edit(WEIGHTS, flip_a_bit), "model.safetensors is damaged"),
        (WEIGHTS.unlink, "model.safetensors is missing"),
        (lambda: shutil.copy("m/source.spm", "m/target.spm"), "other vocabularies"),
        (lambda: shutil.copy("m/target.spm", "m/source.spm"), "other vocabularies"),
    ],
)
def test_an_export_does_not_hide_damage_to_its_model(attnfast, folder, change, message):
    change()
    for command in ("translate", "export"):
        result = attnfast(command, "m", stdin=TEXT)
        assert (result.status, result.out) == (1, "") and message in result.err


@pytest.mark.parametrize(
    "damage",
    [
        lambda: edit(EXPORT, lambda _: b""),
        lambda: edit(EXPORT, lambda old: old[: len(old) // 2]),
        lambda: edit(EXPORT, flip_a_bit),
        lambda: shutil.copy(WEIGHTS, EXPORT),
        lambda: (EXPORT.unlink(), EXPORT.mkdir()),
    ],
    ids=["empty", "cut", "flipped", "other file", "folder"],
)
def test_a_damaged_export_is_passed_over_with_one_line(attnfast, folder, damage):
    damage()
    status, out, err = attnfast("translate", "m", stdin=b"cat sees dog")
    assert (status, out, err.count("\n")) == (0, "chat voit chien\n", 1)
    assert str(EXPORT) in err and err.endswith(f"{REMEDY}\n")


def test_an_export_serves_only_its_own_precision_and_the_cpu(attnfast, folder, torch_loads):
    assert attnfast("translate", "m", "--int8") == (0, "", "") and len(torch_loads) == 1
    assert "cannot be used" in attnfast("translate", "m", "--device", "cuda:99").err
    EXPORT.rename("m/exported-int8.safetensors")
    assert attnfast("translate", "m") == (0, "", "") and len(torch_loads) == 3
    assert f"this precision{REMEDY} --int8\n" in attnfast("translate", "m", "--int8").err


def test_without_the_kernels_nothing_is_exported_and_torch_translates(
    attnfast, folder, torch_loads, cpu, monkeypatch
):
    monkeypatch.setenv("ATTNFAST_CPU_ISA", "none")
    assert "export: an export needs the CPU kernels, but " in attnfast("export", "m").err
    assert attnfast("translate", "m", stdin=b"cat sees dog").out == "chat voit chien\n"
    assert torch_loads


def test_weights_that_change_while_they_are_read_are_not_exported(attnfast, folder, monkeypatch):
    monkeypatch.setattr(exporting, "load_model", lambda x: replace_weights(x) or load_model(x))
    assert "changed while it was read" in attnfast("export", "m").err


def test_a_file_that_cannot_be_written_is_refused_before_the_work(attnfast, folder, monkeypatch):
    monkeypatch.setattr(exporting, "load_model", None)
    Path("m/exported-int8.safetensors").mkdir()
    message = "attnfast export: m/exported-int8.safetensors: Is a directory\n"
    assert attnfast("export", "m", "--int8") == (1, "", message)
    assert "no such folder" in attnfast("export", "nowhere").err and not Path("nowhere").exists()


def test_train_exports_and_renews_an_int8_export(training, exports_of_train):
    assert training().status == 0 and exports_of_train == [(Path("m"), False)]
    Path("m/exported-int8.safetensors").touch()
    for again in ("--resume", "--overwrite"):
        exports_of_train.clear()
        assert training(again).status == 0
        assert exports_of_train == [(Path("m"), False), (Path("m"), True)]


def test_train_leaves_alone_a_file_that_it_did_not_export(training):
    Path("m").mkdir()
    EXPORT.touch()
    assert f"{EXPORT} exists: set --overwrite" in training().err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ValueError("no\nkernel"), 0, "but its export failed: no kernel"),
        (OSError(errno.ENOSPC, "No space left on device"), 0, "No space left"),
        (MemoryError(), 0, "MemoryError"),
        (KeyboardInterrupt(), 130, "until you run: attnfast export m"),
    ],
)
def test_a_failed_export_loses_no_training(attnfast, training, monkeypatch, error, status, message):
    def fail(*_):
        raise error

    monkeypatch.setattr(train, "export_folder", fail)
    result = training("--quiet")
    assert (result.status, result.err.count("\n")) == (status, 1)
    assert "m is saved" in result.err and message in result.err
    assert attnfast("translate", "m", stdin=b"cat\n").status == 0


@pytest.mark.slow
def test_a_trained_folder_translates_without_torch_in_both_precisions(
    attnfast, training, torch_loads, monkeypatch
):
    monkeypatch.setattr(train, "export_folder", export_folder)
    assert training().err.endswith(f"wrote {EXPORT}\n")
    assert attnfast("export", "m", "--int8") == (0, "wrote m/exported-int8.safetensors\n", "")
    assert training("--overwrite", "--seed", 1, "--quiet") == (0, "", "")
    for options in ([], ["--int8"]):
        assert attnfast("translate", "m", *options, stdin=TEXT).status == 0 and not torch_loads
