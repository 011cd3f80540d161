"""Python functions as kernels in the mock's streams."""

import ctypes
import itertools
import threading
import traceback

import torch

from tests.cuda_mock import machine

HOST = torch.device("cpu")
_DEVICE_SIDE_ASSERT = 710

# One kernel runs at a time: Triton's interpreter and the CPU's generator have global state.
running = threading.RLock()
_works, _numbers, _errors = {}, itertools.count(), threading.local()


def alias_of(tensor):
    """A CPU tensor at the same address. Like a kernel's pointer, it keeps no memory alive."""
    with torch._C.DisableTorchFunction():
        storage, alias = tensor.untyped_storage(), torch.empty(0, dtype=tensor.dtype, device=HOST)
        if not storage.nbytes():
            return alias.new_empty_strided(tensor.shape, tensor.stride())
        memory = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), HOST, storage.nbytes()
        )
        return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _stream_of(device):
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device.index))


def is_capturing(device):
    return bool(machine.library.mock_is_capturing(_stream_of(device)))


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long)
def _run(number):
    try:
        with running, torch.inference_mode(), torch._C.DisableTorchFunction():
            _works[number]()
    except BaseException:
        _errors.last = traceback.format_exc()
        traceback.print_exc()  # a replay's caller gets only the error's number
        return _DEVICE_SIDE_ASSERT
    return 0


def launch(name, device, aliases, work, is_tritons=False):
    """Call work() now or, if the device's current stream is capturing, at each replay."""
    addresses = [x.data_ptr() for x in aliases if x.numel()]
    used, number = (ctypes.c_void_p * len(addresses))(*addresses), next(_numbers)
    _works[number], _errors.last, is_kept = work, "", is_capturing(device)
    with torch.cuda.device(device):
        given = _stream_of(device), name.encode(), used, len(used), _run, ctypes.c_long(number)
        error = machine.library.mock_launch(*given, is_tritons)
    if not is_kept:
        del _works[number]
    if error:
        raise RuntimeError(f"CUDA error {error} in {name}\n{_errors.last}")
