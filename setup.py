"""Builds the native modules with CMake and Ninja. Torch is neither needed nor imported.

ATTNFAST_STRICT=1 turns warnings into errors and a failed build into a failed install. Otherwise
the package installs without the modules and says why when it falls back to the reference.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
STRICT = os.environ.get("ATTNFAST_STRICT") == "1"


class BuildFailure(Exception):
    """One line on why a module could not be built."""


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
    first = next((line for line in done.stdout.splitlines() if "error" in line.lower()), "")
    raise BuildFailure(f"the build failed ({first.strip()}); pip install -v shows the log")


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        target = extension.name.rpartition(".")[2]
        module = Path(self.get_ext_fullpath(extension.name)).resolve()
        module.parent.mkdir(parents=True, exist_ok=True)
        package = ROOT / "attnfast" if self.editable_mode else module.parent
        note = package / f"{target}.failure"
        for stale in (module, note):
            stale.unlink(missing_ok=True)
        try:
            shutil.copy(self.compile(target), module)
        except BuildFailure as failure:
            if STRICT:
                raise
            print(f"warning: installing without {extension.name}: {failure}", file=sys.stderr)
            note.write_text(str(failure))

    def compile(self, target: str) -> Path:
        folder = Path(self.build_temp).resolve() / target
        # A fresh configuration: the cached paths of an earlier build environment are gone.
        cmake(
            *("--fresh", "-S", str(ROOT), "-B", str(folder), "-G", "Ninja"),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DATTNFAST_WERROR={STRICT}",
        )
        cmake("--build", str(folder), "--target", target)
        return next(folder.glob(f"{target}.*.so"))


setup(
    packages=find_packages(include=["attnfast", "attnfast.*"]),
    package_data={"attnfast": ["py.typed"]},
    include_package_data=False,
    ext_modules=[Extension("attnfast._cpu", sources=[], optional=True)],
    cmdclass={"build_ext": CMakeBuild},
)
