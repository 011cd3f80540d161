"""Memory beyond the inputs: resident pages on the CPU, so the kernels' own buffers count too."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def extra_megabytes(run, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    if sys.platform != "linux":
        pytest.skip("peak memory is read from Linux's /proc")
    ctypes.CDLL(None).malloc_trim(0)  # or pages freed earlier would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    run()
    return (_resident("VmHWM") - before) / 1e6
