"""Lets a package import each public name on first use, so that it can be imported without torch."""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

# Threads that enter the same packages by different modules could each wait for the other's import.
_importing = threading.RLock()


def lazy_names(
    package: str, homes: Mapping[str, str]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__all__`, `__getattr__` and `__dir__`.

    `homes` maps each public name to the module that defines it.
    """
    namespace = vars(sys.modules[package])

    def find(name: str) -> Any:
        if name in homes:
            with _importing:
                namespace[name] = getattr(importlib.import_module(homes[name]), name)
            return namespace[name]
        submodule = f"{package}.{name}"
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(submodule):
            return importlib.import_module(submodule)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    def attribute(name: str) -> Any:
        # After a graph break, torch.compile would compile every function that the import calls.
        if "torch._dynamo" in sys.modules:
            return sys.modules["torch"].compiler.disable(find)(name)
        return find(name)

    return sorted(homes), attribute, lambda: sorted({*namespace, *homes})
