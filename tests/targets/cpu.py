import contextlib
import functools
import platform
import shutil
from pathlib import Path
from unittest import mock

import pytest

from attnfast.backends import cpu
from attnfast.decoding import native_loop
from tests.prerequisites import missing
from tests.targets.base import Target
from tests.targets.remote import Remote, build

ON_X86 = platform.machine() == "x86_64"


def _installed():
    backend = cpu.create()
    if backend.unavailable():
        missing(backend.unavailable())
    return backend


@contextlib.contextmanager
def _native(instruction_set=None):
    backend = _installed()
    if instruction_set and instruction_set not in backend.module.instruction_sets():
        pytest.skip(f"this CPU lacks {instruction_set}")
    yield cpu.CpuBackend(backend.module, instruction_set or backend.instruction_set)


def _require(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(f"{program} is not installed")


def build_sanitised(*options):
    """The folder of a sanitised build, with kernels only for the instruction set in use."""
    builds = ["baseline", "avx2", "avx512"] if ON_X86 else ["baseline"]
    used = _installed().instruction_set
    builds.remove({"sse2": "baseline", "neon": "baseline", "avx2": "avx2"}.get(used, "avx512"))
    left_out = f"-DLEFT_OUT={';'.join(builds)}"
    return build("native", "cpu-sanitised", "-DSANITISE=ON", left_out, *options)


@functools.cache
def _sanitised():
    return Remote(build_sanitised() / "cpu_server")


@functools.cache
def _clang():
    _require("clang++")
    # Optimised as an install is: only then does it use what it may assume about alignment.
    options = "-DCMAKE_CXX_COMPILER=clang++", "-DOPTIMISATION=-O3"
    return Remote(build("native", "cpu-clang", *options) / "cpu_server")


@functools.cache
def _avx512():
    if not Path("/usr/include/simde").exists():
        missing("SIMDe (libsimde-dev) is not installed")
    return Remote(build("native", "cpu-avx512", "-DATTNFAST_EMULATE_AVX512=ON") / "cpu_server")


@functools.cache
def _neon():
    compiler = "aarch64-linux-gnu-g++"
    _require(compiler, "qemu-aarch64")
    folder = build(
        "native",
        "cpu-neon",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={compiler}",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    )
    return Remote("qemu-aarch64", folder / "cpu_server")


@contextlib.contextmanager
def _remote(start, instruction_set=None):
    _require("cmake", "ninja")
    installed, remote = _installed(), start()
    remote.cache_width = installed.module.cache_width
    # A search keeps its books in this process, and sends its step's calls to the other.
    remote.Search = lambda _, *rest: installed.module.Search(installed.instruction_set, *rest)
    remote.Plan, remote.Loop = installed.module.Plan, installed.module.Loop
    with mock.patch.object(native_loop, "is_supported", lambda _: False):
        yield cpu.CpuBackend(remote, instruction_set or installed.instruction_set)


def _target(name, opener, *arguments):
    marks = (pytest.mark.slow,) if opener is _remote else ()
    return Target(f"cpu-{name}", "cpu", functools.partial(opener, *arguments), marks=marks)


TARGETS = [
    _target("best", _native),
    _target("sanitised", _remote, _sanitised),
    _target("clang", _remote, _clang),
]
if ON_X86:
    TARGETS += [
        _target("sse2", _native, "sse2"),
        _target("avx2", _native, "avx2"),
        _target("avx512bw", _native, "avx512bw"),
        _target("amx-emulated", _remote, _avx512, "amx"),
        _target("neon-qemu", _remote, _neon, "neon"),
    ]
# These differ from others of the targets only in their products.
FOR_PRODUCTS = [
    _target(f"{name}-simde", _remote, _avx512, name) for name in ("avx512", "avx512bw") if ON_X86
]
