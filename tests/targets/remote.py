"""Runs kernels in another process, which may be sanitised or of another architecture.

Each tensor travels as exactly the bytes that it spans. tests/native/serve.h is the other end.
"""

import atexit
import ctypes
import fcntl
import functools
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

from attnfast.core.operands import ACTIVATIONS, DOT, DTYPES, with_all_axes
from tests.targets.base import OUTPUTS, UPDATED

ROOT = Path(__file__).parents[2]
_DLPACK_CODES = {torch.bfloat16: 4, torch.bool: 6}


@functools.cache
def build(source, name, *options):
    """Configure and build the CMake project tests/<source> in build/<name>, and return that."""
    folder = ROOT / "build" / name
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other pytest workers want the same build
        for command in (
            ["cmake", "-S", ROOT / "tests" / source, "-B", folder, "-G", "Ninja", *options],
            ["cmake", "--build", folder],
        ):
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return folder


class KernelCrash(AssertionError):
    pass


def _text(string):
    return struct.pack("q", len(string)) + string.encode()


def _span(tensor):
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _described(x):
    code = _DLPACK_CODES.get(x.dtype, 2 if x.is_floating_point() else 0)
    return code, 8 * x.element_size(), x.dim(), *x.shape, *x.stride()


class Remote:
    def __init__(self, *command):
        self.command = command
        self.process = None
        self.lock = threading.Lock()
        atexit.register(self.close)

    def close(self):
        process, self.process = self.process, None
        if process is not None:
            process.communicate()

    def run(self, variant, kernel, problem, tensors):
        """Stands in for a native module's `run`."""
        present = with_all_axes(tensors)
        weights_dtype = tensors["weights"].dtype if "weights" in tensors else problem.dtype
        is_dot = problem.activation == DOT
        activation = 0 if is_dot else ACTIVATIONS.index(problem.activation)
        codes = *map(DTYPES.index, (problem.dtype, weights_dtype)), activation
        groups = tensors["group_vectors"].shape[1] if "group_vectors" in tensors else 0
        features = tensors["key_projection"].shape[1] if "key_projection" in tensors else 0
        filters = tensors["filters"].shape[1:] if "filters" in tensors else (0, 0)
        # `Shape` in csrc/common/problem.h
        shape = *problem[:5], *codes, problem.slope, features, *filters, groups, is_dot
        head = _text(variant) + _text(kernel) + struct.pack("5q3if4qi4x", *shape)
        written = {*OUTPUTS[kernel], "key_sums", "workspace"}
        self._call(head, present, lambda x: (*x.stride(), 0, 0, 0)[:3], written)

    def run_decoding(self, variant, kernel, options, tensors):
        head = _text(variant) + _text(f"decoding {kernel}") + struct.pack("6q3d", *options)
        self._call(head, tensors, _described, {*OUTPUTS[kernel.split("+")[0]], *UPDATED})

    def run_program(self, variant, code, sizes, buffers, _observer):
        numbers = struct.pack(f"{len(sizes) + 1}q", len(sizes), *sizes)
        head = _text(variant) + _text("program") + struct.pack("q", len(code)) + code + numbers
        is_complete = torch.zeros(1, dtype=torch.bool)
        tensors = {str(at): x for at, x in enumerate([*buffers, is_complete])}
        self._call(head, tensors, _described, tensors)
        return bool(is_complete)

    def count_amx_products(self):
        """Those that were emulated so far, or -1 on a CPU that has AMX."""
        tensors = {"count": torch.zeros(1, dtype=torch.int64)}
        self._call(_text("amx") + _text("count AMX products"), tensors, _described, tensors)
        return int(tensors["count"])

    def _call(self, head, tensors, layout, written):
        sent = {name: ctypes.string_at(x.data_ptr(), _span(x)) for name, x in tensors.items()}
        request = [head, struct.pack("q", len(tensors))]
        for name, x in tensors.items():
            numbers = *layout(x), x.data_ptr() % 16, len(sent[name])
            request += [_text(name), struct.pack(f"{len(numbers)}q", *numbers), sent[name]]
        reply = self._exchange(b"".join(request), sum(map(len, sent.values())) + 1)
        start = 0
        for name, x in tensors.items():
            returned, start = reply[start : start + len(sent[name])], start + len(sent[name])
            if returned != sent[name]:
                assert name in written, f"a kernel wrote to {name}"
                ctypes.memmove(x.data_ptr(), returned, len(returned))

    def _exchange(self, request, reply_size):
        with self.lock:
            if self.process is None:
                self.log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
                self.process = subprocess.Popen(
                    self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log
                )
            try:
                self.process.stdin.write(request)
                self.process.stdin.flush()
                reply = self.process.stdout.read(reply_size)
            except BrokenPipeError:
                reply = b""
            if len(reply) < reply_size:
                self.close()
                self.log.seek(0)
                raise KernelCrash(self.log.read().decode(errors="replace"))
            return reply
