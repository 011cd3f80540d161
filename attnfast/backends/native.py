"""What the launchers of the compiled modules share."""

import importlib
from pathlib import Path
from types import ModuleType

from attnfast.backends.base import ACTIVATIONS, DTYPES, Problem, Tensors

NativeProblem = tuple[int, int, int, int, int, int, int, int, float]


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


def encode(problem: Problem, tensors: Tensors) -> NativeProblem:
    """The sizes and options in the order of `Shape` in csrc/common/problem.h."""
    batch, queries, keys, width, value_width, dtype, activation, slope = problem
    weights = tensors.get("weights")
    dtype_code = DTYPES.index(dtype)
    weights_code = 0 if weights is None else DTYPES.index(weights.dtype)
    activation_code = ACTIVATIONS.index(activation)
    return (
        batch,
        queries,
        keys,
        width,
        value_width,
        dtype_code,
        weights_code,
        activation_code,
        slope,
    )
