import contextlib
import importlib.util

import pytest
import torch

from attnfast.backends import triton
from tests.cuda_mock import machine
from tests.prerequisites import missing
from tests.targets.base import OUTPUTS, UPDATED, Target, gpu_target
from tests.triton import worker


class Interpreted(triton.TritonBackend):
    """The real launcher and kernels, run by the worker."""

    def __init__(self, programs):
        super().__init__(interpreted=True)
        self.programs = programs

    def supports(self, device):
        return None

    def run(self, kernel, problem, tensors):
        self._send("launch", kernel, problem, tensors, {*OUTPUTS[kernel], "key_sums"})

    def run_decoding(self, kernel, options, tensors, function="", factor=1.0):
        setting = options, function, factor
        self._send("launch_decoding", kernel, setting, tensors, OUTPUTS[kernel] | UPDATED)

    def _send(self, method, kernel, setting, tensors, outputs):
        sent = {name: x.detach() for name, x in tensors.items() if x is not None}
        arguments = method, kernel, setting, sent, outputs, self.programs
        for name, output in worker.call(worker.__name__, "run_kernel", *arguments).items():
            tensors[name].data.copy_(output)


def require_triton():
    if importlib.util.find_spec("triton") is None:
        missing("Triton is not installed")


def interpreter(programs):
    @contextlib.contextmanager
    def open_backend():
        require_triton()
        yield Interpreted(programs)

    return Target(
        "triton-interpreter", "triton", open_backend, slow=True, marks=(pytest.mark.slow,)
    )


@contextlib.contextmanager
def _on_gpu():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    backend = triton.TritonBackend(interpreted=machine.COMPUTES)
    # With a GPU present, a backend that cannot start is a failure.
    assert (backend.unavailable() or backend.supports(torch.device("cuda"))) is None
    yield backend


# With so few programs, small inputs have both several splits and several tiles in a split.
INTERPRETER = interpreter(programs=3)
ON_GPU = gpu_target("triton", _on_gpu)
TARGETS = [INTERPRETER, ON_GPU]
