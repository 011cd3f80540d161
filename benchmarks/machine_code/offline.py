"""A stand-in for Triton's GPU driver: launches compile for a chosen chip, and run nothing."""

import contextlib
import itertools
import math
import os
import types
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import attnfast
from attnfast import backends
from attnfast.backends import triton as triton_backend
from attnfast.core import signatures
from attnfast.core.operands import ACTIVATIONS, DTYPES

# Each chip, and the bytes of shared memory that one program may use.
CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 166_912),
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "sm_100": (GPUTarget("cuda", 100, 32), 232_448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
}


MULTIPROCESSORS = 132


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    compiled: Any  # Triton's CompiledKernel


class Driver:
    def __init__(self, chip: str) -> None:
        self.chip = chip
        self.target, shared_bytes = CHIPS[chip]
        self.utils = types.SimpleNamespace(
            get_device_properties=lambda device: {
                "max_shared_mem": shared_bytes,
                "multiprocessor_count": MULTIPROCESSORS,
            },
            # Module, function, registers, spills, most threads.
            load_binary=lambda *binary: (None, None, 0, 0, 1024),
        )

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> str:
        return self.chip  # Triton keeps its compiled kernels apart by device

    def get_current_stream(self, device: str) -> int:
        return 0

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return lambda *arguments: None


class _Offline(triton_backend.TritonBackend):
    def unavailable(self) -> None:
        return None

    def supports(self, device: torch.device) -> None:
        return None

    def run(self, kernel: Any, problem: Any, tensors: Any) -> None:
        self.launch(kernel, problem, tensors, 0)

    def run_decoding(
        self, kernel: str, options: Any, tensors: Any, function: str = "", factor: float = 1.0
    ) -> None:
        self.launch_decoding(kernel, (options, function, factor), tensors, 0)


@contextlib.contextmanager
def compiling_for(chip: str, listing: bool = True) -> Iterator[list[Launch]]:
    """Send attnfast's calls on CPU tensors down the real launch path, and list the launches.

    Triton refuses a kernel that needs too much shared memory. Outputs are left unwritten.
    """
    launches: list[Launch] = []

    def note(compiled: Any, grid: tuple[int, ...], stream: int, *arguments: Any) -> None:
        named = dict(zip(compiled.src.fn.arg_names, arguments, strict=True))
        launches.append(Launch(compiled.name, grid, named, compiled))

    with (
        mock.patch.object(triton.runtime.driver, "_active", Driver(chip)),
        mock.patch.object(CompiledKernel, "launch_metadata", note)
        if listing
        else contextlib.nullcontext(),
        mock.patch.dict(backends.loaded, triton=_Offline(interpreted=False)),
        attnfast.use_backend("triton"),
    ):
        try:
            yield launches
        finally:
            backends.cached_choice.cache_clear()
            signatures.decisions.clear()


class Case(NamedTuple):
    """A call that users make. Masks, dropout and lengths choose no variant, so they are fixed."""

    dtype: torch.dtype
    queries: int
    width: int  # H and Dv
    activation: str = "tanh"
    bias: bool = False
    features: int = 0
    shifted: bool = False  # no tensor starts on a 16-byte boundary

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        options = [name for name in ("bias", "features", "shifted") if getattr(self, name)]
        return "-".join([dtype, f"n{self.queries}", f"H{self.width}", self.activation, *options])

    def run(self) -> None:
        """Inference with the weights, scores alone, and a training step."""
        batch, keys = (1, 1) if self.width == 1 else (2, 200)

        def tensor(*shape: int) -> torch.Tensor:
            flat = torch.zeros(math.prod(shape) + self.shifted, dtype=self.dtype)
            return flat[int(self.shifted) :].view(shape).requires_grad_()

        query, weight = tensor(batch, self.queries, self.width), tensor(self.width)
        key, value = tensor(batch, keys, self.width), tensor(batch, keys, self.width)
        terms = {"key_bias": tensor(batch, self.queries, keys, self.width)} if self.bias else {}
        if self.features:
            terms["key_features"] = tensor(batch, self.queries, keys, self.features)
            terms["key_projection"] = tensor(self.width, self.features)
        memory = attnfast.prepare(key, value, weight, activation=self.activation)
        with torch.no_grad():
            memory.attend(query, need_weights=True, **terms)
            memory.scores(query, **terms)
        context, _ = memory.attend(query, **terms)
        context.backward(torch.zeros_like(context))


def cases(chip: str) -> list[Case]:
    """Every kernel and dtype on each chip, in rotation. ATTNFAST_ALL_VARIANTS=1 gives all."""
    if os.environ.get("ATTNFAST_ALL_VARIANTS") == "1":
        axes = DTYPES, (1, 12, 50), (1000, 37, 200, 1001), ACTIVATIONS, (False, True)
        low_rank = itertools.product(DTYPES, [1], (1000, 37), ACTIVATIONS, [False], [10])
        return [Case(*values) for values in (*itertools.product(*axes), *low_rank)]
    turn = list(CHIPS).index(chip)
    first, second, third = (DTYPES[(turn + step) % 3] for step in range(3))
    sample = [
        Case(first, 50, 1000),
        Case(first, 1, 1000),
        Case(first, (4, 5, 12, 12)[turn], 1000, bias=turn % 2 == 0),
        Case(second, 50, 37, ("relu", "tanh", "tanh", "tanh")[turn]),
        Case(third, 1, 1, "leaky_relu"),
        Case(first, 1, (1000, 1000, 37, 1000)[turn], features=10),
    ]
    if chip == "sm_90":
        sample += [Case(third, 50, 1000, "relu", shifted=True), Case(first, 12, 1000)]
        sample += [Case(second, 1, 37, features=10)]  # the nearest to spilling
    return sample
