"""The `attnfast check` command."""

import argparse
import importlib.metadata
import platform

import torch

import attnfast
from attnfast import backends
from attnfast.backends.triton import interpreter_requested
from attnfast.cli import selftest
from attnfast.core.operands import DTYPES
from attnfast.profiling.machine import device_name
from attnfast.support import tables

FUSED = tuple(name for name in backends.NAMES if name != "reference")
_WIDTHS = (7, 6, 21, 7, 7, 8)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=FUSED, help="check this one only (default: all)")


def run(options: argparse.Namespace) -> int:
    devices = [torch.device("cpu")]
    if torch.cuda.is_available():
        devices += [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    print(tables.table(_environment(devices), left=2), end="\n\n")
    serving = []
    for name in [options.backend] if options.backend else FUSED:
        backend = backends.load(name)
        refusals = {device: backend.unavailable() or backend.supports(device) for device in devices}
        serving += [(name, device) for device, reason in refusals.items() if reason is None]
        if all(refusals.values()):
            print(f"{name} is not checked: {refusals[devices[-1]]}")
    if not serving:
        print("FAILED: no fused kernel can run, so nothing was checked")
        return 1

    print("\n" + _row("backend", "device", "case", *map(_name, DTYPES)))
    failures = [line for name, device in serving for line in _check(name, device)]
    print("", *failures, "FAILED" if failures else "passed", sep="\n")
    return 1 if failures else 0


def _check(backend: str, device: torch.device) -> list[str]:
    failures = []
    for case in selftest.CASES:
        cells = []
        for dtype in DTYPES:
            if backend == "triton" and dtype == torch.bfloat16 and interpreter_requested():
                cells.append("not run")
                continue
            faults = selftest.faults(case, backend, device, dtype)
            cells.append("FAIL" if faults else "pass")
            failures += [f"{backend}, {device}, {case.name}, {_name(dtype)}: {f}" for f in faults]
        # Row by row, so that a crash shows where it happened.
        print(_row(backend, str(device), case.name, *cells), flush=True)
    if backend == "triton":
        faults = selftest.search_faults(device)
        failures += [f"{backend}, {device}, a search: {fault}" for fault in faults]
        print(_row(backend, str(device), "a search", "FAIL" if faults else "pass"), flush=True)
    return failures


def _row(backend: str, device: str, case: str, *cells: str) -> str:
    return tables.line((backend, device, case, *cells), _WIDTHS, left=len(_WIDTHS)).rstrip()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _environment(devices: list[torch.device]) -> list[tuple[str, str]]:
    toolkit = "no GPU support"
    if torch.version.hip or torch.version.cuda:
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    instruction_set = getattr(backends.load("cpu"), "instruction_set", "") or "no"
    processor = device_name(devices[0])
    lines = [
        ("attnfast", attnfast.__version__),
        ("Python", f"{platform.python_version()} on {platform.platform()}"),
        ("torch", f"{torch.__version__} ({toolkit})"),
        ("Triton", _triton_version() + (" (interpreter)" if interpreter_requested() else "")),
        ("cpu", f"{processor}, {instruction_set} kernels, threads: {torch.get_num_threads()}"),
    ]
    for device in devices[1:]:
        chip = torch.cuda.get_device_properties(device)
        size = f"{chip.total_memory / 2**30:.0f} GiB"
        lines.append((str(device), f"{chip.name}, capability {chip.major}.{chip.minor}, {size}"))
    return lines


def _triton_version() -> str:
    # ROCm builds of torch ship it under other names.
    for distribution in ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton"):
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "not found"
