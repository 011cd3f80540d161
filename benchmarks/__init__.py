import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]

# After a plain `pip install .` the kernels are in the installed copy, which this checkout hides.
if PathFinder.find_spec("_cpu", [str(_ROOT / "attnfast")]) is None:
    _path = sys.path[:]
    sys.path.sort(key=lambda entry: Path(entry).resolve() == _ROOT)
    importlib.import_module("attnfast")
    sys.path[:] = _path
