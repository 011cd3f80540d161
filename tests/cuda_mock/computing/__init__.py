"""Gives the mock's kernels their work, which runs on the CPU at the addresses of the launch.

So torch's own allocator, and the product's own captures, decide what a replay reads and writes.

launches     CPU aliases of device memory, and Python functions as kernels
operators    each of torch's CUDA operators, by its CPU kernel
definitions  those that have no CPU kernel
"""

import numpy as np
import torch
from triton.runtime import interpreter

from attnfast.backends.triton import TritonBackend
from attnfast.triton_kernels.plan import Launch
from tests.cuda_mock.computing import launches, operators
from tests.triton.sanitiser import mend_bfloat16, skip_repeated_work


def install():
    operators.install()
    _interpret_triton()
    # Dot-product attention then is made of plain operators.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def _interpret_triton():
    interpret = Launch.__call__

    def launch(self, tensors, device, stream):
        aliases = {name: launches.alias_of(x) for name, x in tensors.items()}

        def work():
            with np.errstate(all="ignore"):  # in lanes whose results are discarded
                interpret(self, aliases, launches.HOST, stream)

        if device.type != "cuda":
            return work()
        launches.launch(self.kernel.fn.__name__, device, aliases.values(), work, is_tritons=True)

    Launch.__call__ = launch
    mend_bfloat16(interpreter.interpreter_builder)
    skip_repeated_work(interpreter.interpreter_builder)
    # The backend would refuse bfloat16. `launch` finds the stream itself.
    TritonBackend._in_stream = lambda _, launch, __, *call: launch(*call, 0)
