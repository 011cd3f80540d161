"""The CUDA kernels on a GPU, and on the host under the SIMT shim of tests/cuda/."""

import contextlib
import functools
import shutil
import struct
import types
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from attnfast.backends import cuda
from tests.prerequisites import missing
from tests.targets.base import Target, gpu_target
from tests.targets.remote import Remote, build

SANITISERS = {"asan": "address,undefined", "tsan": "thread"}


class Chip(NamedTuple):
    """The fields of `Queue` in csrc/cuda/run.h."""

    multiprocessors: int
    smallest_split: int = 1 << 16
    largest_grid: int = 2**31 - 1


H100 = Chip(132)
# Never splits a row, and needs several grids for most calls.
NARROW = Chip(1, largest_grid=3)
# Splits all that can be split, however small.
WIDE = Chip(132, smallest_split=1)


class Server(Remote):
    """Its replies begin with the workspace that is missing and the number of launches."""

    def _exchange(self, request, reply_size):
        reply = super()._exchange(request, 16 + reply_size)
        self.missing_workspace, self.launches = struct.unpack("2q", reply[:16])
        return reply[16:]


def start(name, sanitiser, *options):
    for program in ("cmake", "ninja"):
        if not shutil.which(program):
            missing(f"{program} is not installed")
    folder = build("cuda", name, f"-DSANITISERS={SANITISERS[sanitiser]}", *options)
    return Server("env", "TSAN_OPTIONS=halt_on_error=1", folder / "cuda_server")


@functools.cache
def server(sanitiser):
    return start(f"cuda-{sanitiser}", sanitiser)


class HostModule:
    """Stands in for attnfast._cuda. tests/cuda/server.cpp explains `option`."""

    def __init__(self, server, chip, option):
        self.server, self.chip, self.option = server, chip, option
        self.launches = self.workspace_floats = 0

    def check_kernels_load(self, device):
        pass

    def run(self, kernel, problem, tensors, allocate, device, stream, *sizes):
        variant = " ".join(map(str, (*sizes, *self.chip[1:], self.option)))
        self.server.run(variant, kernel, problem, tensors)
        if floats := self.server.missing_workspace:
            self.workspace_floats += floats
            workspace = allocate(floats).fill_(torch.nan)
            self.server.run(variant, kernel, problem, {**tensors, "workspace": workspace})
        self.launches += self.server.launches


@contextlib.contextmanager
def on_host(get_server, chip, option=""):
    """The real launcher, told that CPU tensors (device -1) are on the current GPU."""
    backend = cuda.CudaBackend(HostModule(get_server(), chip, option))
    properties = types.SimpleNamespace(multi_processor_count=chip.multiprocessors)
    stand_in = types.SimpleNamespace(
        float32=torch.float32,
        cuda=types.SimpleNamespace(
            current_device=lambda: -1, get_device_properties=lambda _: properties
        ),
    )
    with (
        mock.patch.object(cuda, "torch", stand_in),
        mock.patch.object(cuda.torch_internals, "current_cuda_stream", lambda _: 0),
        mock.patch.object(backend, "supports", lambda _: None),
    ):
        yield backend


def host_target(name, sanitiser, chip, option="", slow=False):
    get_server = functools.partial(server, sanitiser)
    opener = functools.partial(on_host, get_server, chip, option)
    return Target(name, "cuda", opener, slow=slow, marks=(pytest.mark.slow,))


@contextlib.contextmanager
def _on_gpu():
    backend = cuda.create()
    if reason := backend.unavailable() or backend.supports(torch.device("cuda")):
        pytest.skip(f"the cuda backend cannot run here: {reason}")
    yield backend


TARGETS = [
    host_target("cuda-asan-narrow", "asan", NARROW),
    host_target("cuda-asan-wide", "asan", WIDE),
    host_target("cuda-tsan", "tsan", H100, slow=True),
    gpu_target("cuda", _on_gpu),
]
