"""Threads, signals, forked workers, and an environment without torch."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import attnfast
from tests.exported.stored import format_1

ROOT = Path(__file__).parents[2]
STORED = format_1.FOLDER / "format_1_float.safetensors"


def test_threads_share_a_decoder(case, model):
    batches = [model.inputs(1 + at % 7, 3 + 11 * at) for at in range(16)]

    def search(inputs):
        return case.generate(inputs, beam=8, min_length=10, max_length=20)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(search, batches * 4)) == list(map(search, batches)) * 4


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ValueError("out of time")], ids=repr)
def test_a_search_releases_the_gil_and_answers_signals(error):
    decoder = attnfast.load(format_1.FOLDER / "format_1_int8.safetensors")
    inputs = format_1.INPUTS["int8"]
    main, is_over = threading.get_ident(), threading.Event()

    def interrupt():
        while not is_over.is_set():
            if sys._current_frames()[main].f_code.co_name == "_run":
                return os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.001)

    def handler(*_):
        raise error

    previous, interval = signal.signal(signal.SIGINT, handler), sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only where the GIL is given up
    (thread := threading.Thread(target=interrupt)).start()
    try:
        with pytest.raises(type(error)) as raised:
            lengths = {"min_length": 3_000_000, "max_length": 3_000_000}
            decoder.generate(inputs, start=1, end=0, **lengths)
    finally:
        is_over.set()
        thread.join()
        sys.setswitchinterval(interval)
        signal.signal(signal.SIGINT, previous)
    assert raised.value is error
    assert not raised.traceback[-2].locals["beams"].hypotheses(False)[0], "it ran to its end"
    assert decoder.generate(inputs, start=1, end=0, max_length=3)


def run(code, python=sys.executable, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "2"}
    options = {"env": environment, "capture_output": True, "text": True, "timeout": 300} | options
    done = subprocess.run([python, "-c", code], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


SEARCH = f"""
def search(seed):
    frames = numpy.random.default_rng(seed).standard_normal((32, 2000, 6), numpy.float32)
    return decoder.generate((frames, numpy.full(32, 2000)), start=1, end=0, max_length=4, beam=8)

decoder = attnfast.load({str(STORED)!r})
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import torch; torch.ones(2**20).exp()"])
def test_workers_that_are_forked_after_a_search(first):
    code = f"""{first}
import multiprocessing, os, numpy, attnfast
threads = len(os.listdir("/proc/self/task"))
{SEARCH}
expected = [search(seed) for seed in range(4)]
assert len(os.listdir("/proc/self/task")) > threads or os.cpu_count() == 1
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(search, range(4)) == expected == [search(seed) for seed in range(4)])
"""
    assert run(code) == "True\n"


@pytest.mark.slow
def test_a_search_needs_no_torch_no_pickle_and_no_eval():
    code = f"""
import sys, numpy, numpy.random, safetensors.numpy, attnfast

def audit(event, arguments):
    caller = sys._getframe(1).f_globals["__name__"] if event == "exec" else ""
    if event == "pickle.find_class" or caller.startswith("attnfast"):
        print(event, caller)

sys.addaudithook(audit)
{SEARCH}
assert len(search(0)) == 32
ours = [module for name, module in sys.modules.items() if name.startswith("attnfast")]
print(sys.modules.keys() & {{"torch", "sympy"}}, [x for x in ours if hasattr(x, "pickle")])
"""
    assert run(code) == "set() []\n"


@pytest.mark.slow
def test_the_manuals_code_serves_where_torch_is_not_installed(tmp_path):
    page = (ROOT / "docs" / "export.md").read_text()
    exporting, serving = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    run(exporting, cwd=tmp_path)
    venv.create(tmp_path / "server", symlinks=True)
    (packages,) = tmp_path.glob("server/lib/python*/site-packages")
    for name in ("attnfast", "numpy", "safetensors"):
        folder = Path(importlib.util.find_spec(name).origin).parent
        for own in filter(Path.exists, [folder, folder.with_suffix(".libs")]):
            (packages / own.name).symlink_to(own)
    lacks_torch = "import importlib.util\nassert not importlib.util.find_spec('torch')\n"
    printed = run(lacks_torch + serving, tmp_path / "server/bin/python", cwd=tmp_path, env={})
    assert printed == run(serving, cwd=tmp_path) and printed.count(", 50)\n") == 3
