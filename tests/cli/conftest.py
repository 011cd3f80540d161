import io
import sys
from typing import NamedTuple

import pytest

from attnfast.cli import main, train


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def exports_of_train(monkeypatch):
    """An export takes seconds, so `train` only lists here those that it would make."""
    asked = []
    monkeypatch.setattr(train, "export_folder", lambda *arguments: asked.append(arguments))
    return asked


@pytest.fixture
def attnfast(capsys, monkeypatch, tmp_path, exports_of_train):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b""):
        raw = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(raw)))
        return Result(main(list(map(str, arguments))), *capsys.readouterr())

    return run
