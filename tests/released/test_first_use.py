"""Names are imported on first use, which may come from anywhere. Each case needs a new process."""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TEXT_SIDE = ("batching", "config", "folder", "lines", "pairs", "text", "vocabulary")
CALL = """
import torch, attnfast
inputs = torch.randn(2, 3, 4), torch.randn(2, 5, 4), torch.randn(4)
def scores(*inputs):
    return attnfast.additive_scores(*inputs)
def scores_with_import(*inputs):
    from attnfast import additive_scores
    return additive_scores(*inputs)
def by_hand(query, key, weight):
    return (query[:, :, None] + key[:, None]).tanh() @ weight
class Model(torch.nn.Module):
    forward = staticmethod(scores)
def check(result):
    torch.testing.assert_close(result, by_hand(*inputs))
"""


def python(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("name", ["attnfast", "attnfast.rnnsearch"])
def test_type_checkers_and_programs_see_the_same_names(name):
    package, starred = importlib.import_module(name), {}
    (block,) = [x for x in ast.parse(inspect.getsource(package)).body if isinstance(x, ast.If)]
    assert {x.asname: line.module for line in block.body for x in line.names} == package._HOMES
    exec(f"from {name} import *", starred)
    assert starred.keys() - {"__builtins__"} == package._HOMES.keys() <= set(dir(package))
    for absent in ("nothing", "no.thing", "", "__main__x"):
        with pytest.raises(AttributeError, match=f"module '{name}' has no attribute"):
            getattr(package, absent)


def test_the_packages_the_help_and_the_text_side_import_no_torch():
    program = f"""
import sys, attnfast
assert "generate" in dir(attnfast) and "train" in dir(attnfast.rnnsearch)
from attnfast.rnnsearch import InputError, ModelConfig, read_pairs, {", ".join(TEXT_SIDE)}
try:
    attnfast.cli.main(["--help"])
finally:
    assert "torch" not in sys.modules
"""
    assert "translate" in python(program).stdout


@pytest.mark.slow
def test_any_module_or_old_name_can_be_the_first_that_a_process_asks_for():
    python("""
import importlib, os, pathlib, pickle, runpy, torch
moved = runpy.run_path("attnfast/support/moved.py")["MOVED"]
names = [f"attnfast.{old}".rpartition(".") for old in moved]
jobs = [(pickle.loads, f"c{module}\\n{name}\\n.".encode()) for module, _, name in names]
for path in pathlib.Path("attnfast").rglob("*.py"):
    if path.stem != "__init__" and not {"capture", "training", "triton_kernels"} & {*path.parts}:
        jobs.append((importlib.import_module, ".".join(path.with_suffix("").parts)))
for function, argument in jobs:
    if not os.fork():
        function(argument)
        os._exit(0)
    assert os.wait()[1] == 0, argument
""")


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["torch", "attnfast, torch"])
@pytest.mark.parametrize("name", ["objects.pt", "int8.pt", "int8_balanced.pt"])
def test_stored_objects_load_before_any_name_is_used(imports, name):
    python(f"import {imports}; torch.load('tests/released/{name}', weights_only=False)")


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        "check(torch.compile(scores, backend='aot_eager', fullgraph=True)(*inputs))",
        "check(torch.compile(scores_with_import, backend='aot_eager', fullgraph=True)(*inputs))",
        "check(torch.compile(torch.compiler.disable(scores, recursive=False), backend='eager')"
        "(*inputs)); assert torch._dynamo.utils.counters['frames']['total'] < 20",
        "check(torch.compile(by_hand, backend='attnfast')(*inputs))",
        "check(torch.export.export(Model(), inputs, strict=False).module()(*inputs))",
        "check(torch.export.export(Model(), inputs, strict=True).module()(*inputs))",
        "check(torch.jit.trace(scores, inputs)(*inputs))",
        "with torch.device('meta'), torch.inference_mode(): attnfast.additive_scores",
    ],
)
def test_the_first_use_may_be_inside_one_of_torchs_modes(use):
    python(f"{CALL}\n{use}\ninputs[0].requires_grad_()\nscores(*inputs).sum().backward()")


@pytest.mark.slow
def test_a_saved_program_needs_no_operator_of_ours(tmp_path):
    path = str(tmp_path / "program.pt2")
    python(f"{CALL}\ntorch.export.save(torch.export.export(Model(), inputs), {path!r})")
    python(f"{CALL}\ncheck(torch.export.load({path!r}).module()(*inputs))")


@pytest.mark.slow
def test_threads_may_ask_for_all_names_at_once():
    python("""
import sys, threading, attnfast
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
names = [(x, name) for x in (attnfast, attnfast.rnnsearch) for name in x.__all__]
start = threading.Barrier(len(names))
with ThreadPoolExecutor(len(names)) as pool:
    list(pool.map(lambda pair: (start.wait(), getattr(*pair)), names))
""")
