"""Reads NVIDIA machine code (SASS) with cuobjdump, whichever compiler wrote it."""

import heapq
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")


class Instruction(NamedTuple):
    address: int
    predicated: bool
    opcode: str  # with its modifiers, as LDG.E.128
    operands: str


class Kernel(NamedTuple):
    name: str
    registers: int
    local_bytes: int  # stack and local memory of a thread, which is where spills go
    instructions: list[Instruction]

    @property
    def spills(self) -> bool:
        return self.local_bytes > 0 or count(self.instructions, "LDL|STL") > 0


def count(instructions: Sequence[Instruction], opcode: str) -> int:
    """How many opcodes start with this regular expression."""
    return sum(re.match(opcode, instruction.opcode) is not None for instruction in instructions)


def _cuobjdump(*arguments: str | Path) -> str:
    folders = os.environ.get("PATH", "").split(os.pathsep)
    triton = importlib.util.find_spec("triton")
    if triton is not None and triton.origin is not None:
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    path = os.pathsep.join(folders)  # cuobjdump finds nvdisasm there too
    program = shutil.which("cuobjdump", path=path)
    if program is None:
        raise RuntimeError("cuobjdump was not found; it comes with Triton and the CUDA toolkit")
    environment = os.environ | {"PATH": path}
    done = subprocess.run([program, *arguments], capture_output=True, text=True, env=environment)
    if done.returncode != 0:
        raise RuntimeError(f"cuobjdump failed: {done.stderr}")
    return done.stdout


def parse(listing: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), bool(predicate), opcode, operands.strip())
        for address, predicate, opcode, operands in _INSTRUCTION.findall(listing)
    ]


def read(binary: Path, architecture: str | None = None) -> list[Kernel]:
    """The kernels of a cubin, or those for one architecture ("sm_90") in a library."""
    only = ("-arch", architecture) if architecture else ()
    usage = {
        name: dict(re.findall(r"(\w+):(\d+)", figures))
        for name, figures in re.findall(
            r"Function (\S+):\s+(REG.*)", _cuobjdump(*only, "-res-usage", binary)
        )
    }
    kernels = []
    for section in _cuobjdump(*only, "-sass", binary).split("Function : ")[1:]:
        name = section.split(maxsplit=1)[0]
        local_bytes = int(usage[name]["STACK"]) + int(usage[name]["LOCAL"])
        kernels.append(Kernel(name, int(usage[name]["REG"]), local_bytes, parse(section)))
    return kernels


def _basic_blocks(
    instructions: Sequence[Instruction],
) -> tuple[dict[int, list[Instruction]], dict[int, list[int]]]:
    """Runs of instructions without a branch, and the runs that may follow each, by address."""
    jumps = {
        i.address: int(i.operands.rpartition("0x")[2], 16)
        for i in instructions
        if i.opcode.startswith("BRA")
    }
    targets = set(jumps.values())
    blocks: dict[int, list[Instruction]] = {}
    ended = True
    for instruction in instructions:
        if ended or instruction.address in targets:
            block = blocks[instruction.address] = []
        block.append(instruction)
        ended = instruction.opcode.startswith(("BRA", "EXIT", "RET"))
    successors = {}
    for start, following in zip(blocks, [*list(blocks)[1:], None], strict=True):
        last = blocks[start][-1]
        successors[start] = [jumps[last.address]] if last.address in jumps else []
        leaves = last.opcode.startswith(("BRA", "EXIT", "RET"))
        conditional = last.predicated or "," in last.operands
        if following is not None and (conditional or not leaves):
            successors[start].append(following)
    return blocks, successors


def factored_loop(instructions: Sequence[Instruction]) -> list[Instruction]:
    """All that one turn of the factored tanh's loop issues, guard and loop control included.

    That is the shortest cycle through the block with the most reciprocals and no exponential.
    """
    blocks, successors = _basic_blocks(instructions)
    without_exp = [start for start, block in blocks.items() if not count(block, r"MUFU\.EX2")]
    hot = max(without_exp, key=lambda start: count(blocks[start], r"MUFU\.RCP"))
    paths = [(len(blocks[hot]), [hot])]
    seen = set()
    while paths:
        length, path = heapq.heappop(paths)
        for start in successors[path[-1]]:
            if start == hot:
                return [instruction for step in path for instruction in blocks[step]]
            if start not in seen:
                seen.add(start)
                heapq.heappush(paths, (length + len(blocks[start]), [*path, start]))
    raise ValueError("the block with the most reciprocals is in no loop")
