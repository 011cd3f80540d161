"""The loader and the native search, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import attnfast
from tests.exported.common import Case, as_arrays
from tests.exported.decoders import DECODERS
from tests.exported.models import MODELS
from tests.prerequisites import missing
from tests.targets.cpu import build_sanitised
from tests.targets.remote import ROOT

pytestmark = pytest.mark.slow

# A long run is ATTNFAST_FUZZ="20000 1": the number of damaged files, and a seed.
COUNT, SEED = os.environ.get("ATTNFAST_FUZZ", "500 0").split()
SIZES = (1, 9), (3, 10), (5, 19)


@pytest.fixture(scope="module")
def sanitised():
    """The module's path, and the environment in which Python can load it."""
    try:
        import pybind11
    except ImportError:
        missing("pybind11 is not installed")
    python = f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"
    (module,) = build_sanitised(*python).glob("_cpu.*so")
    linked = subprocess.run(["ldd", module], capture_output=True, text=True, check=True).stdout
    paths = [x for name in ("libasan", "libstdc++") for x in linked.split() if f"/{name}" in x]
    # The kernels refuse most sizes only after a buffer is reserved, but before it is touched.
    limits = "hard_rss_limit_mb=1500:max_allocation_size_mb=1024:allocator_may_return_null=1"
    own = {"LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": f"detect_leaks=0:{limits}"}
    return module, os.environ | own | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"}


def corpus_in(folder):
    models = [MODELS[x]() for x in ("listener", "subsampling", "multihead scaled_dot")]
    models += [attnfast.quantize(MODELS["lstm"]())]
    files = {}
    for at, model in enumerate(models):
        path = Case.of(folder / str(at), model, keys=13).path
        files[path] = [as_arrays(model.inputs(*size)) for size in SIZES]
    for name in ("pointer-generator", "marian", "handwritten maths"):
        model = DECODERS[name]()
        attnfast.export(folder / name, model.step, model.first_state(3, 7), model.output)
        files[folder / name] = [as_arrays(model.first_state(*size)) for size in SIZES]
    (folder / "corpus").write_bytes(pickle.dumps(files))
    return folder / "corpus"


def test_a_damaged_file_raises_or_searches_within_its_buffers(sanitised, tmp_path):
    module, environment = sanitised
    script = Path(__file__).with_name("fuzz.py")
    command = [sys.executable, "-P", script, module, corpus_in(tmp_path), COUNT, SEED]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Sanitizer" not in done.stderr, done.stderr[-6000:]
    outcomes = json.loads(done.stdout)
    assert all(outcomes[x] > int(COUNT) / 20 for x in ("not loaded", "damaged", "searched"))
