import importlib
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]

# After a plain `pip install .` the kernels are in the installed copy, which this checkout hides.
if not any((_ROOT / "attnfast").glob("_cpu.*.so")):
    _path = sys.path[:]
    sys.path.sort(key=lambda entry: Path(entry).resolve() == _ROOT)
    importlib.import_module("attnfast")
    sys.path[:] = _path
