"""Installs outside the checkout. Torch is borrowed from this environment, but not for the build."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

USE = """
import importlib.util, pathlib, warnings, torch, attnfast
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    layer = attnfast.AdditiveAttention(2, 2, 2)
    for _ in range(2):
        assert layer(torch.ones(1, 2), torch.ones(1, 4, 2))[1].tolist() == [[0.25] * 4]
package = pathlib.Path(attnfast.__file__).parent
assert package.parent.name == "site" and (package / "py.typed").exists()
assert (package / "triton_kernels" / "__init__.py").exists()
assert {p.name for p in package.parent.iterdir() if "-" not in p.name} == {"attnfast", "bin"}
print(attnfast.available_backends(), [str(warning.message) for warning in caught])
"""


def run(*command, cwd, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ATTNFAST_")}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """A git repository of the files that the checkout tracks, as they are now."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "copy"]):
        run("git", *command, cwd=copy)
    return copy


def install_and_use(source, folder, **variables):
    site = folder / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", site]
    run(*pip, source, cwd=folder, **variables)
    # -S: without the editable install of the checkout.
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    return run(sys.executable, "-S", "-c", USE, cwd=folder, PYTHONPATH=path)


@pytest.mark.slow
def test_a_wheel_from_the_sdist_with_cuda_off(repository, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", tmp_path, cwd=repository)
    (sdist,) = tmp_path.glob("*.tar.gz")
    quickly = {"CMAKE_TOOLCHAIN_FILE": str(ROOT / "tests/native/unoptimised.cmake")}
    report = install_and_use(sdist, tmp_path, ATTNFAST_CUDA="off", **quickly)
    assert "'cpu': None" in report and "ATTNFAST_CUDA" in report and report.endswith(" []\n")

    # Inside the checkout, whose sources hide the installed copy.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    for first, expected in [("benchmarks", "None"), ("sys", "run Python from another folder")]:
        program = f"import {first}, attnfast; print(attnfast.available_backends()['cpu'])"
        assert expected in run(sys.executable, "-S", "-c", program, cwd=repository, PYTHONPATH=path)


@pytest.mark.slow
def test_from_git_without_a_compiler(repository, tmp_path):
    absent = {"CXX": "/no/such/compiler", "CUDACXX": "/no/such/nvcc"}
    report = install_and_use(f"git+file://{repository}", tmp_path, **absent)
    assert "nvcc was not found" in report
    warned = report.rpartition("} ")[2]
    assert warned.count("slow PyTorch reference") == 1 and "no working C++ compiler" in warned
