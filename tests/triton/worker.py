"""Runs kernels in a process of their own, under the interpreter and the sanitiser.

Triton reads TRITON_INTERPRET when it is imported, so one process cannot both interpret and compile.
"""

import atexit
import functools
import importlib
import os
import pickle
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import torch

ROOT = Path(__file__).parents[2]
_lock = threading.Lock()


class WorkerError(AssertionError):
    pass


@functools.cache
def _process():
    process = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
    )
    atexit.register(process.communicate)
    return process


def call(module, function, *arguments):
    """module.function(*arguments), in the worker."""
    request = pickle.dumps((module, function, arguments))
    with _lock:
        process = _process()
        try:
            process.stdin.write(request)
            process.stdin.flush()
            failure, result = pickle.load(process.stdout)
        except BaseException:
            # Its next reply, if any, would answer this request.
            process.kill()
            _process.cache_clear()
            raise
    if failure:
        raise WorkerError(failure)
    return result


def run_kernel(method, kernel, setting, tensors, outputs, programs):
    """Return the outputs of one call, having checked that it changed no input."""
    from attnfast.backends.triton import TritonBackend
    from attnfast.triton_kernels import tiles

    inputs = {n: x.clone() for n, x in tensors.items() if n not in outputs}
    backend = TritonBackend(interpreted=True)
    backend.blocks_per_multiprocessor = programs
    with mock.patch.object(tiles, "BAND_SCORES", 1000):  # so that small inputs have several bands
        getattr(backend, method)(kernel, setting, tensors, 0)
    for name, before in inputs.items():
        torch.testing.assert_close(tensors[name], before, rtol=0, atol=0, equal_nan=True, msg=name)
    return {name: x for name, x in tensors.items() if name in outputs}


def _serve():
    from attnfast.triton_kernels.plan import LaunchPlan
    from tests.triton import sanitiser

    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    torch.set_num_threads(1)
    np.seterr(all="ignore")
    sanitiser.install()
    # Scratch that is read before it is written then shows in the results.
    allocate = LaunchPlan.allocate
    LaunchPlan.allocate = lambda plan, shape, dtype: allocate(plan, shape, dtype).fill_(
        torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
    )
    while requests.peek(1):
        module, function, arguments = pickle.load(requests)
        try:
            reply = None, getattr(importlib.import_module(module), function)(*arguments)
        except Exception:
            reply = traceback.format_exc(), None
        replies.write(pickle.dumps(reply))
        replies.flush()


if __name__ == "__main__":
    _serve()
