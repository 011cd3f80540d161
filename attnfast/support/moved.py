"""The names that users' stored pickles hold, and where each of those things lives today."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

MOVED = {
    "checks.Keys": "core.arguments.Keys",
    "decoding.generation.Hypothesis": "decoding.hypothesis.Hypothesis",
    "decoding.generation.NotANumberError": "decoding.hypothesis.NotANumberError",
    "decoding.int8.Int8Cell": "int8.layers.Int8Cell",
    "decoding.int8.Int8Linear": "int8.layers.Int8Linear",
    "decoding.int8.conversion._drop_stored_int8": "int8.conversion._drop_stored_int8",
    "decoding.int8.layers.Int8Cell": "int8.layers.Int8Cell",
    "decoding.int8.layers.Int8Embedding": "int8.layers.Int8Embedding",
    "decoding.int8.layers.Int8Linear": "int8.layers.Int8Linear",
    "decoding.int8.networks.Int8GRU": "int8.networks.Int8GRU",
    "decoding.int8.networks.Int8LSTM": "int8.networks.Int8LSTM",
    "integrations.patching._new_patched": "integrations.patching.empty_patched_module",
    "layers.dot.DotMemory": "layers.stored.dot_memory",
    "layers.dot.PositionMemory": "layers.stored.position_memory",
    "rnnsearch.config.InputError": "support.errors.InputError",
    "rnnsearch.search.Hypothesis": "rnnsearch.search.BeamResult",
    "rnnsearch.training.History": "rnnsearch.checkpoints.History",
    "rnnsearch.translator.Candidate": "rnnsearch.translation.Candidate",
}
# The modules of those names that no longer exist. One that does exist calls `add_moved_names`,
# unless it imports its moved names anyway.
_REMOVED = (
    "checks",
    "decoding.int8",
    "decoding.int8.conversion",
    "decoding.int8.layers",
    "decoding.int8.networks",
    "layers.dot",
)


def add_removed_modules() -> None:
    """Stand in for the removed modules. Pickle imports `attnfast` before it looks for one."""
    for name in _REMOVED:
        module = f"attnfast.{name}"
        sys.modules.setdefault(module, ModuleType(module))
        add_moved_names(module)


def add_moved_names(module: str) -> None:
    """Let a module answer for the names that it has lost, each imported when it is asked for."""
    vars(sys.modules[module])["__getattr__"] = functools.partial(_find, module)


def _find(module: str, name: str) -> Any:
    if (new := MOVED.get(f"{module}.{name}".removeprefix("attnfast."))) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, new_name = f"attnfast.{new}".rpartition(".")
    return getattr(importlib.import_module(home), new_name)
