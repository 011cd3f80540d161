"""Why the backend cannot serve, and the interpreter as users run it, with nothing patched."""

import os
import subprocess
import sys
from unittest import mock

import torch

from attnfast.backends.triton import TritonBackend
from attnfast.cli import selftest
from tests.targets.triton import require_triton
from tests.triton.worker import ROOT


def test_reasons_for_not_serving():
    backend = TritonBackend(interpreted=False)
    with mock.patch("importlib.util.find_spec", return_value=None):
        assert backend.unavailable() == "Triton is not installed"
    require_triton()
    with mock.patch("torch.cuda.is_available", return_value=False):
        assert "no GPU" in backend.unavailable()
    assert "got cpu" in backend.supports(torch.device("cpu"))
    with (
        mock.patch("torch.version.hip", None),
        mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)),
    ):
        assert "got 7.5" in backend.supports(torch.device("cuda"))


def test_asking_for_the_interpreter_too_late(offline):
    assert "before Python starts" in TritonBackend(interpreted=True).supports(torch.device("cpu"))


UNPATCHED = """
import sys, pytest, torch, attnfast
from attnfast.cli import main

assert attnfast.available_backends()["triton"] is None and "triton" not in sys.modules
x = torch.ones(1, 2, 4, dtype=torch.bfloat16)
with attnfast.use_backend("triton"), pytest.raises(RuntimeError, match="bfloat16"):
    attnfast.additive_scores(x, x, x[0, 0])
sys.exit(main(["check", "--backend", "triton"]))
"""


def test_the_interpreter_needs_no_patch():
    require_triton()
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", UNPATCHED],
        env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split().count("pass") == 2 * len(selftest.CASES) + 1  # and a search
