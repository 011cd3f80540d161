"""What only separate processes can show: torchrun, kill -9, closed pipes and missing packages."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnfast as package
from attnfast.rnnsearch import Translator
from tests.rnnsearch import toy

pytestmark = pytest.mark.slow
TRAIN = "train --source text.en --target text.fr --embedding 8 --hidden 8 --maxout 8 --epochs 2"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(package.__file__).parents[1]),
    "OMP_NUM_THREADS": "1",
}


def python(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, *arguments], env=ENVIRONMENT, text=True, **options)


def assert_same_weights(one, other, tolerance):
    weights = [Translator.load(folder).model.state_dict() for folder in (one, other)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)


def test_two_processes_under_torchrun_train_the_model_of_one(attnfast, tmp_path):
    # The long pair is a batch of its own, which leaves one process without a sentence.
    toy.write(tmp_path, [*toy.pairs(20), ("cat " * 25, "chat " * 25)])
    train = f"{TRAIN} --valid-source text.en --valid-target text.fr --dropout 0 --batch-tokens 40"
    result = python(*f"{TORCHRUN} -m attnfast {train} --out two".split())
    assert result.returncode == 0, result.stderr
    alone = attnfast(*train.split(), "--out", "one")

    assert "2 processes" in result.stderr
    assert result.stderr.count("epoch 2/2: loss") == 1
    assert result.stderr.count("wrote two/exported.safetensors") == 1
    losses = alone.err[alone.err.index("epoch 2/2: loss") :].partition(" (best)")[0]
    assert losses in result.stderr
    assert_same_weights("one", "two", 1e-4)


def test_sigterm_to_one_of_torchruns_processes_saves_for_all(attnfast, tmp_path):
    toy.write(tmp_path, toy.pairs(20))
    Path("stopped.py").write_text(
        "import os, signal, pytest\n"
        "from attnfast.cli import main\n"
        "from tests.rnnsearch import toy\n"
        "if os.environ['RANK'] == '1':\n"
        "    toy.signal_during_update(pytest.MonkeyPatch(), 2, signal.SIGTERM)\n"
        "raise SystemExit(main())\n"
    )
    train = f"{TRAIN} --batch-tokens 40 --out m"
    result = python(*f"{TORCHRUN} stopped.py {train}".split())
    assert result.stderr.count("stopped after 2 updates: saved m") == 1
    assert re.search(r"exitcode *: 143", result.stderr)
    assert "resuming after 2 updates" in attnfast(*train.split(), "--resume").err


def test_after_kill_9_in_the_middle_of_a_save_the_model_loads_and_resumes(
    attnfast, tmp_path, smallest_as_shipped
):
    toy.write(tmp_path, toy.pairs(20))
    train = f"{TRAIN} --batch-tokens 30 --save-minutes 0 --out".split()
    die_in_the_third_save = (
        "import os, signal; from attnfast.cli import main; calls = iter(range(99));"
        "os.fsync = lambda file: next(calls) == 7 and"
        " (os.ftruncate(file, 100), os.kill(os.getpid(), signal.SIGKILL)); main()"
    )
    assert python("-c", die_in_the_third_save, *train, "killed").returncode == -signal.SIGKILL
    assert attnfast("translate", "killed", stdin=b"cat\n").status == 0

    unhurried = ["--save-minutes", 5]
    resumed = attnfast(*train, "killed", *unhurried, "--resume")
    assert "resuming after 2 updates" in resumed.err
    attnfast(*train, "whole", *unhurried)
    assert sorted(os.listdir("killed")) == sorted(os.listdir("whole"))
    assert_same_weights("killed", "whole", 0)


def test_a_closed_pipe_ends_translation_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        result = python("-m", "attnfast", "translate", toy.FORMAT_1, input="cat\n", stdout=pipe)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.parametrize(
    ("redirection", "status", "message"),
    [
        (">&-", 1, "attnfast translate: standard output is closed\n"),
        ("<&-", 1, "attnfast translate: standard input is closed: open it, or give --input\n"),
        (">/dev/full", 1, "attnfast translate: [Errno 28] No space left on device\n"),
        ("2>&-", 0, ""),
    ],
)
def test_a_closed_or_full_stream_gets_one_line(redirection, status, message):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", sys.executable, "-m", "attnfast"]
    options = {"input": "cat!\n" * (not status) + "cat\n", "text": True, "capture_output": True}
    result = subprocess.run([*command, "translate", toy.FORMAT_1], env=ENVIRONMENT, **options)
    assert (result.returncode, result.stderr) == (status, message)
    assert "unknown" not in result.stdout


def test_the_demo_and_so_the_model_and_search_need_no_extra():
    extras = ["sentencepiece", "sacrebleu", "safetensors", "matplotlib", "tqdm", "webencodings"]
    result = python(
        "-c",
        f"import sys; sys.modules.update(dict.fromkeys({extras}));"
        "from attnfast.cli import demo, main; demo._SECONDS = 1e-9;"
        "sys.exit(main(['demo', '--lengths', '2']))",
    )
    assert result.returncode == 0, result.stderr
    assert "8 of 8" in result.stdout
