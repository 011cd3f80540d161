"""Runs the Python blocks of the tutorial, the README and the guides, as a reader would."""

import functools
import re
import subprocess
import sys
import timeit
import types
from pathlib import Path

import pytest
import torch

import attnfast
from attnfast.int8.layers import Int8Module
from tests.engine.common import native_steps

ROOT = Path(__file__).parents[1]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL)


def tokens_of(found):
    return [best.tokens for (best,) in found]


@pytest.fixture
def run_in_turn(tmp_path, monkeypatch, smallest_as_shipped):
    """Runs blocks as the parts of one tutorial.py, and yields its globals after each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timeit, "repeat", functools.partial(timeit.repeat, repeat=1))

    def run(blocks):
        script, module, lines_before = tmp_path / "tutorial.py", types.ModuleType("tutorial"), 0
        script.write_text("\n".join(blocks))
        monkeypatch.setitem(sys.modules, "tutorial", module)
        for block in blocks:
            exec(compile("\n" * lines_before + block, script, "exec"), vars(module))
            lines_before += block.count("\n") + 1
            yield vars(module)

    return run


def test_the_tutorial(run_in_turn, brief_profiles, cpu):
    *blocks, serving = blocks_of("docs/tutorial.md")
    page = text_of("docs/tutorial.md")
    steps = run_in_turn(blocks)

    names = next(steps)
    expected = names["expected"]
    assert not cpu.calls, "the start is plain PyTorch"
    assert all(len(set(tokens)) > 25 for tokens in expected)

    next(steps)
    (advice,) = re.findall(r"tutorial.py:\d+: U gets the same input", str(names["profile"]))
    assert advice in page

    next(steps)
    assert "fused: step: tanh scores (50x)" in str(names["report"])
    assert str(names["report"]) in page

    next(steps)
    native_steps(cpu)
    assert tokens_of(names["search"](beam=1)) == expected
    assert native_steps(cpu) > 1

    next(steps)
    loaded = names["decoder"].generate(names["inputs"], beam=5, **names["options"])
    assert tokens_of(loaded) == tokens_of(names["search"](beam=5))
    assert next(steps, None) is None

    without_torch = f"import sys\nsys.modules['torch'] = None\n{serving}"
    printed = subprocess.check_output([sys.executable, "-c", without_torch], text=True)
    state = names["model"].encode(torch.tensor([[17, 2050, 3, 911, 64]]))
    options = names["options"] | {"max_length": 8, "beam": 5, "compile": False}
    (tokens,) = tokens_of(attnfast.generate(names["step"], state, names["model"].output, **options))
    assert printed == f"{tokens}\n"


def test_the_readme(run_in_turn, cpu):
    layer, one_line = blocks_of("README.md")
    (names,) = run_in_turn([layer])
    assert names["context"].shape == (2, 512)
    assert names["weights"].count_nonzero(1).tolist() == [40, 25]

    (names,) = run_in_turn(blocks_of("docs/tutorial.md")[:1])
    cpu.calls.clear()
    exec(one_line, names)
    assert cpu.calls and names["output"] == names["expected"]


def test_the_page_on_fused(run_in_turn, cpu):
    *_, names = run_in_turn(blocks_of("docs/fused.md"))
    assert f"```text\n{names['report']}\n```" in text_of("docs/fused.md")
    assert names["embed"].weight.grad.any()


def test_the_page_on_generate(run_in_turn, cpu):
    blocks = [block for block in blocks_of("docs/generate.md") if "logging" not in block]
    *_, names = run_in_turn(blocks)
    assert [len({tuple(x.tokens) for x in drawn}) for drawn in names["samples"]] == [3, 3]
    assert isinstance(names["cell"], Int8Module) and len(tokens_of(names["found"])) == 2
