"""`python -m tests.cuda_mock [--compute] ARGUMENTS` runs `python ARGUMENTS` on the mock."""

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


def run(arguments):
    settings = {"LD_PRELOAD": BUILT / "libcuda.so.1", "TRITON_LIBCUDA_PATH": BUILT}
    if arguments[:1] == ["--compute"]:
        arguments = arguments[1:]
        # Python imports `sitecustomize` from the first, also in each process that this one starts.
        paths = [Path(__file__).with_name("startup"), os.environ.get("PYTHONPATH")]
        settings["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
        settings |= {"CUDA_MOCK_COMPUTES": "1", "TRITON_INTERPRET": "1"}
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | settings)


if sys.argv[1:] == ["--build"]:
    build()
elif (BUILT / "libcuda.so").exists():
    run(sys.argv[1:])
else:
    sys.exit("the mock is not built: run `make cuda-mock`")
