"""Registers, spills and the inner loop of the Triton kernels, compiled as a call would."""

import collections
import tempfile
from pathlib import Path
from typing import Any

import triton

from attnfast.support.tables import table
from attnfast.triton_kernels import factored
from benchmarks.machine_code import offline, sass, steps

MOST_INSTRUCTIONS, MOST_SPECIAL = 4.11, 0.5
# What one thread computes in one turn of the loop.
ELEMENTS = (factored.SIDE * factored.SIDE * factored.UNITS).value


def disassemble(compiled: Any) -> sass.Kernel:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(compiled.asm["cubin"])
        (kernel,) = sass.read(cubin)
    return kernel


def _title(launch: offline.Launch) -> str:
    if launch.name != "score":
        return launch.name
    if launch.arguments["LOW_RANK"]:
        return "score, low rank"
    return "score, many" if launch.arguments["FACTORED"] else "score, few"


def report() -> list[str]:
    variants = {}
    for case in (*offline.cases("sm_90"), *steps.cases("sm_90")):
        with offline.compiling_for("sm_90") as launches:
            case.run()
        for launch in launches:
            if launch.compiled.hash not in variants:
                variants[launch.compiled.hash] = case, launch

    failures, loops = [], []
    rows = collections.defaultdict(list)
    for case, launch in variants.values():
        kernel, title = disassemble(launch.compiled), _title(launch)
        rows[title].append((kernel.registers, launch.compiled.metadata.shared, kernel.spills))
        threads = 32 * launch.compiled.metadata.num_warps
        if 2 * threads * kernel.registers > 65536:
            failures.append(
                f"triton: a multiprocessor holds only one program of {title} for {case}"
            )
        if kernel.spills:
            failures.append(f"triton: {title} spills {kernel.local_bytes} bytes for {case}")
        if title == "score, many" and case.activation == "tanh":
            loops.append(sass.factored_loop(kernel.instructions))

    print(f"Triton {triton.__version__}; registers and shared bytes are the most of any variant")
    lines: list[tuple] = [("kernel", "variants", "registers", "shared", "spilling")]
    for title, figures in sorted(rows.items()):
        registers, shared, spills = zip(*figures, strict=True)
        lines.append((title, len(figures), max(registers), max(shared), sum(spills)))
    print(table(lines, left=1))

    print(f"\nmany-query forward inner loop, per element, the worst of {len(loops)} variants")
    for name, opcode, most in (
        ("instructions", "", MOST_INSTRUCTIONS),
        ("special-function instructions", "MUFU", MOST_SPECIAL),
    ):
        per_element = max(sass.count(loop, opcode) for loop in loops) / ELEMENTS
        print(f"{name}: {per_element:.2f} (limit: {most})")
        if per_element > most:
            failures.append(f"triton: {per_element:.2f} {name} per element, above {most}")
    return failures
