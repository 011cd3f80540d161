"""What the mock has been asked to do. Importing this also links the `cuda` backend to it."""

import contextlib
import ctypes
import importlib.util
import os
import sys
from pathlib import Path

import torch

_LIBRARY = os.environ.get("LD_PRELOAD", "")
IS_LOADED = hasattr(ctypes.CDLL(None), "mock_take_log")
COMPUTES = IS_LOADED and "CUDA_MOCK_COMPUTES" in os.environ

if IS_LOADED:
    library = ctypes.CDLL(_LIBRARY)
    library.mock_take_log.restype = ctypes.c_char_p
    library.mock_swap_duration.restype = ctypes.c_long
    (_path,) = Path(_LIBRARY).parent.glob("_cuda.*.so")
    _spec = importlib.util.spec_from_file_location("attnfast._cuda", _path)
    sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_spec.name])

if IS_LOADED and not COMPUTES:
    from attnfast.capture import verification

    verification.is_close = lambda *_: True  # its tensors hold no results to compare


class Log(list):
    """Lines, each as its words. Work ends with its `device:stream`.

    kernel NAME, upload -, download -, replay LAUNCHES, wait stream, wait device: work
    captured kernel NAME, and then capture LAUNCHES: a new graph
    used ADDRESS...: the memory of the next replay
    spoilt CAUSE: a capture that will fail
    fault CAUSE: what a real device would refuse, or get wrong
    """

    def __call__(self, kind):
        return [line[1:] for line in self if line[0] == kind]

    @property
    def kernels(self):
        """The names of those that were launched on their own."""
        return [line[0] for line in self("kernel")]

    @property
    def captured(self):
        return [line[1] for line in self("captured")]


def _take():
    return [line.split() for line in library.mock_take_log().decode().splitlines()]


@contextlib.contextmanager
def watched():
    """The log of the block, which is filled at its end. A fault in it is an error."""
    assert not Log(_take())("fault")
    yield (log := Log())
    log += _take()
    assert not log("fault")


@contextlib.contextmanager
def unlogged():
    library.mock_set_logging(False)
    try:
        yield
    finally:
        library.mock_set_logging(True)


@contextlib.contextmanager
def work_taking(microseconds):
    """How long each kernel, copy and memset that the block launches takes under a profiler."""
    before = library.mock_swap_duration(ctypes.c_long(round(1000 * microseconds)))
    try:
        yield
    finally:
        library.mock_swap_duration(ctypes.c_long(before))


def count_graphs():
    return library.mock_count_graphs()


def freed_addresses(log):
    """Those of the log's replays that torch could now hand to any other tensor."""
    held = []
    for segment in torch.cuda.memory_snapshot():
        for block in segment["blocks"]:
            if block["state"] == "active_allocated" or segment["segment_pool_id"] != (0, 0):
                held.append(range(block["address"], block["address"] + block["size"]))
    used = {int(address) for line in log("used") for address in line}
    return [address for address in used if not any(address in span for span in held)]
