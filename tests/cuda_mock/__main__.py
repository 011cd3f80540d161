"""`python -m tests.cuda_mock ARGUMENTS` runs `python ARGUMENTS` on the mock."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILT = ROOT / "build" / "cuda-mock"


def build():
    from tests.targets.remote import build

    pybind11 = Path(importlib.util.find_spec("pybind11").origin).parent / "share/cmake/pybind11"
    nvcc = shutil.which("nvcc") or Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
    settings = f"-Dpybind11_DIR={pybind11}", f"-DPython_EXECUTABLE={sys.executable}"
    build("cuda_mock/native", BUILT.name, f"-DCMAKE_CUDA_COMPILER={nvcc}", *settings)


if sys.argv[1:] == ["--build"]:
    build()
elif not (BUILT / "libcuda.so").exists():
    sys.exit("the mock is not built: run `make cuda-mock`")
else:
    settings = {"LD_PRELOAD": BUILT / "libcuda.so.1", "TRITON_LIBCUDA_PATH": BUILT}
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | settings)
