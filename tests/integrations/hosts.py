"""Imports the host libraries, which are installed without their dependencies."""

import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
import types
import warnings
from unittest import mock

import torch

from tests.prerequisites import missing

# What each host imports for plots, files, downloads and logs. None of it computes anything here.
UNUSED = {
    "d2l": "IPython PIL matplotlib matplotlib_inline pandas requests scipy torchvision",
    "joeynmt": "importlib_metadata matplotlib subword_nmt torch.utils.tensorboard yaml",
    "keras": "absl h5py rich",
    "speechbrain": "huggingface_hub hyperpyyaml joblib requests scipy soundfile yaml",
}

ENVIRONMENT = {
    "KERAS_BACKEND": "torch",
    "KERAS_TORCH_DEVICE": "cpu",
    # Importing SpeechBrain would otherwise change these for every later test.
    "SB_DISABLE_QUIRKS": "allow_tf32,disable_jit_profiling",
}


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.prefixes = tuple(f"{name}." for name in packages if name not in sys.modules)
        self.made = []

    def find_spec(self, name, path, target=None):
        if f"{name}.".startswith(self.prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        self.made.append(spec.name)
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@contextlib.contextmanager
def standing_in(packages):
    finder = StandIns(packages)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in finder.made:
            del sys.modules[name]


@functools.cache
def host(name):
    """The real module of this name. Skips the test if its library is not installed."""
    package = name.partition(".")[0]
    spec = importlib.util.find_spec(package)
    if spec is None:
        missing(f"{package} is missing: pip install --no-deps -r tests/requirements-hosts.txt")
    if package == "onmt":
        # Its __init__ files import the whole toolkit, which needs an old torch.
        for part in ("onmt", "onmt.modules", "onmt.utils"):
            bare = sys.modules.setdefault(part, types.ModuleType(part))
            bare.__spec__ = spec
            bare.__path__ = [os.path.join(os.path.dirname(spec.origin), *part.split(".")[1:])]
    if package in ("torchaudio", "speechbrain"):
        # It refuses a torch that was built for another CUDA. None of its own kernels is used here.
        with mock.patch.object(torch.version, "cuda", None):
            importlib.import_module("torchaudio")
    with (
        standing_in(UNUSED.get(package, "").split()),
        tempfile.TemporaryDirectory() as settings,
        mock.patch.dict(os.environ, ENVIRONMENT, KERAS_HOME=settings),
        warnings.catch_warnings(action="ignore"),
    ):
        module = importlib.import_module(name)
    # Hypothesis and torch look through sys.modules, which would set off SpeechBrain's lazy imports.
    for lazy in [n for n, m in sys.modules.items() if "Redirect" in type(m).__name__]:
        if lazy.startswith("speechbrain."):
            del sys.modules[lazy]
    return module
