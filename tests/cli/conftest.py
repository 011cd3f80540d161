import io
import sys
from typing import NamedTuple

import pytest

from attnfast.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def attnfast(capsys, monkeypatch, tmp_path):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b""):
        raw = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(raw)))
        return Result(main(list(map(str, arguments))), *capsys.readouterr())

    return run
