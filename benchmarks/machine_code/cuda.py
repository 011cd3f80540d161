"""The machine code of the installed CUDA module."""

import re
from pathlib import Path

from attnfast.support.native import import_native
from attnfast.support.tables import table
from benchmarks.machine_code.sass import Instruction, Kernel, count, factored_loop, read

MOST_INSTRUCTIONS, MOST_SPECIAL = 4.0, 0.5

# One turn of the many-query loop: 4 queries, 4 keys and the weights, 4 units of each.
TURN_LOADS, TURN_ELEMENTS = 4 + 4 + 1, 4 * 4 * 4


def _name(kernel: Kernel) -> str:
    return " ".join(re.findall(r"[a-z_]+_kernel|(?:[A-Z][a-z]+)+Scorer|(?<=ILi)\d", kernel.name))


def _tile_loops(kernel: Kernel) -> dict[str, list[Instruction]]:
    """The unpaired loop has the most reciprocals. With those hidden, the paired one has."""
    unpaired = factored_loop(kernel.instructions)
    hidden = set(unpaired)
    rest = [
        i._replace(opcode="NOP") if i in hidden and i.opcode.startswith("MUFU") else i
        for i in kernel.instructions
    ]
    return {"paired": factored_loop(rest), "unpaired": unpaired}


def _report_loops(kernel: Kernel) -> list[str]:
    failures = []
    for form, loop in _tile_loops(kernel).items():
        name = f"{_name(kernel)}, {form} loop"
        if count(loop, r"LDS\.128") != TURN_LOADS:
            failures.append(f"{name} is not the loop over a 4 x 4 tile")
        instructions, special = len(loop) / TURN_ELEMENTS, count(loop, "MUFU") / TURN_ELEMENTS
        print(f"{name}: {instructions:.2f} instructions, {special:.2f} special-function an element")
        if form == "paired" and (instructions > MOST_INSTRUCTIONS or special > MOST_SPECIAL):
            failures.append(f"{name} is over {MOST_INSTRUCTIONS} and {MOST_SPECIAL} an element")
    return failures


def report() -> list[str]:
    module = import_native("_cuda")
    if isinstance(module, str):
        return [module]
    kernels = sorted(read(Path(str(module.__file__)), "sm_90"), key=_name)
    failures = [
        f"no {scorer} kernel was found for sm_90"
        for scorer in ("StepScorer", "TileScorer", "LowRankScorer")
        if not any(scorer in kernel.name for kernel in kernels)
    ]
    rows: list[tuple] = [("kernel", "registers", "local bytes", "128-bit loads")]
    for kernel in kernels:
        name, wide = _name(kernel), count(kernel.instructions, r"LDG\.E\.128")
        rows.append((name, kernel.registers, kernel.local_bytes, wide))
        if kernel.spills:
            failures.append(f"{name} uses local memory")
        if count(kernel.instructions, r"ATOM|REDG?\."):
            failures.append(f"{name} uses atomics")
        if "StepScorer" in name and not wide:
            failures.append(f"{name} has no 128-bit loads")
    print(table(rows, left=1), end="\n\n")
    for kernel in kernels:
        if "TileScorer" in kernel.name:
            failures += _report_loops(kernel)
    return failures
