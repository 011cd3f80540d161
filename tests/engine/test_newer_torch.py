"""A torch that has renamed something private costs speed and one warning, and nothing else."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attnfast.capture import cache, dynamo, dynamo_guards, fake_shapes, floats, guards, self_check
from attnfast.core import compiler_internals, torch_internals
from tests.engine.common import check_search, native_steps
from tests.fused.small import Decoder, check_same, new_keys


@pytest.fixture
def check_engine_is_off(monkeypatch, cpu, captures_at_once, small_problems_count):
    monkeypatch.setattr(cache.Engine, "is_checked", False)
    monkeypatch.setattr(cache.Engine, "failure", None)
    monkeypatch.setattr(torch_internals, "_warnings", [])

    def check():
        with pytest.warns(RuntimeWarning, match="steps run as written") as warned:
            assert "engine does not work" in check_same(Decoder, lambda x: x(new_keys()))
            check_search(lambda _, x: (x, x * 0.5), torch.randn(2, 6), torch.nn.Identity())
        assert len(warned) == 1 and not native_steps(cpu)

    return check


@pytest.mark.parametrize("name", [*dynamo._SETTINGS, *dynamo._SHAPE_SETTINGS])
def test_a_setting_that_is_gone(check_engine_is_off, monkeypatch, name):
    settings = dynamo._SETTINGS if name in dynamo._SETTINGS else dynamo._SHAPE_SETTINGS
    monkeypatch.setitem(settings, f"{name}_as_it_was_called", settings[name])
    check_engine_is_off()


# From torch 2.16 on, Dynamo's own guards see a new property.
OF_CLASSES = ["methods"] * (torch.__version__ < "2.16")


@pytest.mark.parametrize("hole", ["hooks", "defaults", "sizes", *OF_CLASSES, "is_compiling", "all"])
def test_a_guard_that_does_not_fire(check_engine_is_off, monkeypatch, hole):
    if hole == "hooks":
        monkeypatch.setitem(dynamo._SETTINGS, "skip_nnmodule_hook_guards", True)
    elif hole == "defaults":
        monkeypatch.setitem(dynamo._SETTINGS, "skip_guards_on_constant_func_defaults", True)
    elif hole == "sizes":
        monkeypatch.setattr(dynamo.guards.GuardBuilder, "SHAPE_ENV", lambda *_: None)
    elif hole == "methods":
        monkeypatch.setattr(guards, "dict_version", lambda _: 0)
    elif hole == "is_compiling":
        monkeypatch.setattr(dynamo, "_answers", lambda: dynamo._DYNAMOS_ANSWERS)
    else:
        monkeypatch.setattr(dynamo.guards.RootGuardManager, "check", lambda *_: True)
    check_engine_is_off()


@pytest.mark.parametrize(
    "mode", [lambda: torch.device("meta"), torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_self_check_passes_in_any_mode(mode):
    with mode():
        self_check.check_guards_fire()


def private_names():
    """Each name of a private module of torch's, and each private name, that attnfast uses."""
    names = set()
    for module in (torch_internals, compiler_internals, dynamo, dynamo_guards, floats, fake_shapes):
        source, roots = Path(module.__file__).read_text(), {"torch": "torch"}
        names |= {f"torch.{x}" for x in re.findall(r'_find\(\s*"([\w.]+)"', source)}
        for node in ast.walk(tree := ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                roots |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
        for node in ast.walk(tree):
            first, *rest = ast.unparse(node).split(".") if isinstance(node, ast.Attribute) else [""]
            if first in roots and all(map(str.isidentifier, rest)):
                names.add(".".join([roots[first], *rest]))
        names |= set(roots.values())
    # Torch itself would not work without these.
    return sorted(
        x
        for x in names
        if re.search(r"\._[a-zA-Z]", x) and not re.match(r"torch\.(nn\.[A-Z]|_C$)", x)
    )


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_each_private_name_may_go(part):
    names = private_names()
    assert len(names) > 70
    command = [sys.executable, "-m", "tests.engine.without_a_name", *names[part::4]]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert (finished.stdout, finished.returncode) == ("", 0), finished.stderr
