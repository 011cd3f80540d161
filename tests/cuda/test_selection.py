"""When the backend serves, what it says when it cannot, and where it launches."""

import contextlib
import subprocess
import types
from unittest import mock

import pytest
import torch

import attnfast
from attnfast import backends
from attnfast.backends import cuda
from attnfast.backends.base import Problem
from attnfast.support import native
from tests.prerequisites import missing

GPU = torch.device("cuda", 0)


class Machine:
    """Stands in for the compiled module, and for all that the launcher asks of torch."""

    runtime_version = 13000
    float32 = torch.float32

    def __init__(self, driver=13000, chips=((9, 0),), hip=None, toolkit="13.0", load_error=None):
        self.driver, self.chips, self.load_error = driver, chips, load_error
        self.version = types.SimpleNamespace(hip=hip, cuda=toolkit)
        self.cuda = self
        self.current, self.runs, self.needs = 0, [], 0

    def driver_version(self):
        return self.driver

    def check_kernels_load(self, index):
        assert index == self.current
        if self.load_error:
            raise RuntimeError(self.load_error)

    def run(self, kernel, shape, tensors, allocate, *place):
        self.runs.append((self.current, place[:3], self.needs and allocate(self.needs)))

    def is_available(self):
        return bool(self.chips)

    def device_count(self):
        return len(self.chips)

    def current_device(self):
        return self.current

    def device(self, index):
        return mock.patch.object(self, "current", index)

    def get_device_properties(self, index):
        major, minor = self.chips[index]
        return types.SimpleNamespace(
            name="GPU", major=major, minor=minor, multi_processor_count=100 + index
        )

    def current_cuda_stream(self, index):
        return 1000 * len(self.runs) + index


@contextlib.contextmanager
def on(machine, triton_refusal=None):
    triton = mock.Mock(unavailable=lambda: triton_refusal, supports=lambda _: None)
    with (
        mock.patch.object(cuda, "torch", machine),
        mock.patch.object(cuda, "torch_internals", machine),
        mock.patch.object(cuda, "import_native", lambda _: machine),
        mock.patch.dict(backends.loaded, {"triton": triton}),
    ):
        backends.loaded["cuda"] = cuda.create()
        backends.cached_choice.cache_clear()
        try:
            yield backends.loaded["cuda"]
        finally:
            backends.cached_choice.cache_clear()


def choice(device=GPU):
    return backends.choose(device, torch.float16, None)


def test_cuda_is_preferred():
    with on(Machine()):
        assert attnfast.available_backends()["cuda"] is None
        assert choice() == choice(torch.device("cuda")) == "cuda"
    with on(Machine(), "Triton is not installed"):
        assert choice() == "cuda"


def test_an_older_driver_of_the_same_major_release_serves():
    machine = Machine(driver=12020)
    machine.runtime_version = 12080
    with on(machine):
        assert choice() == "cuda"


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (Machine(driver=0, chips=()), "no NVIDIA driver"),
        (Machine(driver=12040), "driver runs CUDA 12.4, but attnfast was built with CUDA 13.0"),
        (Machine(hip="6.4"), "ROCm"),
        (Machine(chips=[(7, 2)]), "sm_75 or newer, but cuda:0 .* is sm_72"),
        (Machine(chips=()), "torch sees no CUDA device"),
        (Machine(chips=(), toolkit=None), "torch was built without CUDA"),
    ],
)
def test_a_machine_that_cannot_run_it_falls_to_triton(machine, reason):
    with on(machine):
        assert choice() == "triton"
        with pytest.raises(RuntimeError, match=reason), attnfast.use_backend("cuda"):
            pass


def test_a_t4_is_served():
    with on(Machine(chips=[(7, 5)]), "Triton needs compute capability 8.0"):
        assert choice() == "cuda"


def test_one_old_chip_does_not_cost_the_others():
    with on(Machine(chips=[(7, 0), (8, 6)])):
        assert choice() == "triton"
        assert choice(torch.device("cuda", 1)) == "cuda"


def test_kernels_that_do_not_load_fall_to_triton():
    with on(Machine(load_error="no kernel image")):
        assert choice() == "triton"
        with pytest.raises(RuntimeError, match="no kernel image"):
            backends.choose(GPU, torch.float32, "cuda")


def test_cpu_tensors_are_refused():
    with (
        on(Machine()),
        attnfast.use_backend("cuda"),
        pytest.raises(RuntimeError, match="serves CUDA tensors, got cpu"),
    ):
        attnfast.additive_scores(torch.ones(1, 2), torch.ones(3, 2), torch.ones(2))


def test_a_missing_build_gives_the_reason_that_the_install_left(tmp_path):
    (tmp_path / "_cuda.failure").write_text("nvcc was not found")
    with (
        mock.patch.dict("sys.modules", {"attnfast._cuda": None}),
        mock.patch.object(native, "__file__", str(tmp_path / "backends" / "native.py")),
        mock.patch.object(torch.version, "hip", None),
    ):
        assert cuda.create().unavailable() == "attnfast._cuda was not built: nvcc was not found"


PROBLEM = Problem(1, 1, 1, 1, 0, torch.float32, "tanh", 0.0)


def test_each_call_goes_to_the_tensors_device_and_its_current_stream():
    machine = Machine(chips=[(9, 0), (9, 0)])
    with on(machine) as backend:
        for index in (1, 0, 1):
            backend.run("scores", PROBLEM, {"query": mock.Mock(get_device=lambda i=index: i)})
            assert machine.current == 0
    expected = [(1, (1, 1, 101)), (0, (0, 1000, 100)), (1, (1, 2001, 101))]
    assert [run[:2] for run in machine.runs] == expected


def test_torch_allocates_the_workspace_that_the_module_asks_for():
    machine = Machine()
    machine.needs = 7
    query = mock.Mock(get_device=lambda: 0, new_empty=torch.empty)
    with on(machine) as backend:
        backend.run("scores", PROBLEM, {"query": query})
    ((_, _, workspace),) = machine.runs
    assert workspace.shape == (7,) and workspace.dtype == torch.float32


@pytest.fixture
def module():
    module = native.import_native("_cuda")
    if isinstance(module, str):
        assert "was not built" in module
        missing(module)
    return module


def test_the_module_links_neither_torch_nor_cuda(module):
    linked = subprocess.check_output(["ldd", module.__file__], text=True)
    libraries = [line.split()[0] for line in linked.splitlines()]
    assert not [name for name in libraries if "cuda" in name or "torch" in name or "c10" in name]
    assert module.runtime_version >= 12000


def test_without_a_driver_the_module_raises(module):
    if module.driver_version():
        pytest.skip("this machine has a driver")
    assert attnfast.available_backends()["cuda"] == "no NVIDIA driver was found"
    with pytest.raises(RuntimeError, match="CUDA could not"):
        module.check_kernels_load(0)
    with pytest.raises(RuntimeError, match="CUDA could not"):
        module.run("scores", PROBLEM, {}, None, 0, 0, 1, 1)
