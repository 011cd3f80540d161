"""Builds the native modules with CMake and Ninja. Torch is neither needed nor imported.

ATTNFAST_STRICT=1 turns warnings into errors and a failed build into a failed install. Otherwise
the package installs without the modules and says why when it falls back to another backend.
docs/install.md describes ATTNFAST_CUDA (auto, on or off) and ATTNFAST_CUDA_ARCHITECTURES.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
TRITON_KERNELS = "attnfast.triton_kernels"
STRICT = os.environ.get("ATTNFAST_STRICT") == "1"
CUDA = os.environ.get("ATTNFAST_CUDA") or "auto"
if CUDA not in ("auto", "on", "off"):
    sys.exit(f"ATTNFAST_CUDA must be auto, on or off, got {CUDA!r}")


class BuildFailure(Exception):
    """One line on why a module could not be built."""


class Skipped(BuildFailure):
    """The build was not tried, which even a strict install accepts."""


def find_nvcc() -> str:
    if CUDA == "off":
        raise Skipped("it was installed with ATTNFAST_CUDA=off")
    if compiler := os.environ.get("CUDACXX"):
        places = [compiler]
    elif home := os.environ.get("CUDA_HOME"):
        places = [f"{home}/bin/nvcc"]
    else:
        places = ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for place in places:
        if program := shutil.which(place):
            return os.path.abspath(program)
    raise Skipped(
        f"nvcc was not found (tried {', '.join(places)}); "
        "set CUDA_HOME to a CUDA toolkit and reinstall attnfast"
    )


def cuda_options() -> list[str]:
    architectures = os.environ.get("ATTNFAST_CUDA_ARCHITECTURES", "")
    return [
        f"-DCMAKE_CUDA_COMPILER={find_nvcc()}",
        f"-DATTNFAST_CUDA_ARCHITECTURES={architectures}",
    ]


def cmake(*arguments: str) -> None:
    try:
        done = subprocess.run(
            ["cmake", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    except OSError as error:
        raise BuildFailure(f"CMake did not start ({error})") from error
    print(done.stdout)
    if done.returncode == 0:
        return
    if "CMAKE_CXX_COMPILER" in done.stdout or "environment variable CXX" in done.stdout:
        raise BuildFailure("no working C++ compiler was found; install one and reinstall attnfast")
    if "CMakeTestCUDACompiler" in done.stdout or "CMakeDetermineCUDACompiler" in done.stdout:
        raise BuildFailure("nvcc could not compile a test program; pip install -v shows the log")
    # A compiler's complaint says more than CMake's, and "-Werror" in a command is neither.
    complaint = re.search(r".*\b(error|fatal) *:.*", done.stdout) or re.search(
        r".*Error.*", done.stdout
    )
    first = complaint[0].strip() if complaint else f"CMake exited with {done.returncode}"
    raise BuildFailure(f"the build failed ({first}); pip install -v shows the log")


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        target = extension.name.rpartition(".")[2]
        module = Path(self.get_ext_fullpath(extension.name)).resolve()
        module.parent.mkdir(parents=True, exist_ok=True)
        package = ROOT / "attnfast" if self.editable_mode else module.parent
        note = package / f"{target}.failure"
        for stale in (module, package / module.name, note):
            stale.unlink(missing_ok=True)
        try:
            shutil.copy(self.compile(target) / module.name, module)
        except BuildFailure as failure:
            demanded = target == "_cuda" and CUDA == "on"
            if demanded or (STRICT and not isinstance(failure, Skipped)):
                raise
            print(f"warning: installing without {extension.name}: {failure}", file=sys.stderr)
            note.write_text(str(failure))

    def compile(self, target: str) -> Path:
        """Returns the folder that the module was built in."""
        folder = Path(self.build_temp).resolve() / target
        # A fresh configuration: the cached paths of an earlier build environment are gone.
        cmake(
            *("--fresh", "-S", str(ROOT), "-B", str(folder), "-G", "Ninja"),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DATTNFAST_WERROR={STRICT}",
            f"-DATTNFAST_MODULE={target}",
            *(cuda_options() if target == "_cuda" else ()),
        )
        cmake("--build", str(folder), "--target", target)
        return folder


setup(
    # A top-level triton_kernels would shadow the Triton project's package of that name.
    packages=sorted({*find_packages(include=["attnfast", "attnfast.*"]), TRITON_KERNELS}),
    package_dir={TRITON_KERNELS: "triton_kernels"},
    package_data={"attnfast": ["py.typed"]},
    include_package_data=False,
    ext_modules=[
        Extension(f"attnfast.{name}", sources=[], optional=True) for name in ("_cpu", "_cuda")
    ],
    cmdclass={"build_ext": CMakeBuild},
)
