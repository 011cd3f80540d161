"""What the launchers of the compiled modules share."""

import importlib
from pathlib import Path
from types import ModuleType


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
