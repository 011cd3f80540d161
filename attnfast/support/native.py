"""What the launchers of the compiled modules share. Nothing here imports torch."""

import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import NamedTuple


class Options(NamedTuple):
    """What a decoding kernel's call has besides its tensors: see csrc/cpu/decoding/call.h."""

    step: int = 0
    min_length: int = 0
    reverse: bool = False
    ngram: int = 0
    log_softmax: bool = True
    top_k: int = 0
    length_penalty: float = 0.0
    temperature: float = 0.0
    top_p: float = 1.0


def import_native(name: str) -> ModuleType | str:
    """The compiled module attnfast.<name>, or the reason why it cannot be imported."""
    try:
        return importlib.import_module(f"attnfast.{name}")
    except ModuleNotFoundError:
        # setup.py leaves its reason here when it has to install without a module.
        package = Path(__file__).parent.parent
        note, why = package / f"{name}.failure", ""
        if note.exists():
            why = f": {note.read_text().strip()}"
        elif (package.parent / "setup.py").exists():
            why = " in this checkout: run Python from another folder, or use pip install -e ."
        return f"attnfast.{name} was not built{why}"
    except ImportError as error:
        return f"attnfast.{name} does not load: {error}"


def import_cpu_kernels() -> tuple[ModuleType, str] | str:
    """The CPU's module with the instruction set to run, or the reason why there is none."""
    if isinstance(module := import_native("_cpu"), str):
        return module
    supported = module.instruction_sets()
    chosen = os.environ.get("ATTNFAST_CPU_ISA") or supported[-1]
    if chosen not in supported:
        return f"ATTNFAST_CPU_ISA is {chosen!r}, but this CPU runs {', '.join(supported)}"
    return module, chosen
