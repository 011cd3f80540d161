"""The names that users' stored pickles hold, and where each of those things lives today."""

import importlib
import sys
from types import ModuleType

MOVED = {
    "checks.Keys": "core.arguments.Keys",
    "decoding.generation.Hypothesis": "decoding.trail.Hypothesis",
    "decoding.generation.NotANumberError": "decoding.trail.NotANumberError",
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
}


def register_moved_names() -> None:
    """For the packages that are imported. Pickle imports a name's package before it looks."""
    for old, new in MOVED.items():
        module, _, name = f"attnfast.{old}".rpartition(".")
        if module.rpartition(".")[0] in sys.modules:
            home, _, new_name = f"attnfast.{new}".rpartition(".")
            thing = getattr(importlib.import_module(home), new_name)
            setattr(sys.modules.setdefault(module, ModuleType(module)), name, thing)
