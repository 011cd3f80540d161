"""All that needs a GPU, from a bare copy of the tree. It installs nothing and needs no network."""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import gpu_ratios

ROOT = Path(__file__).resolve().parents[1]
PYTHON = [sys.executable, "-m"]
PYTEST = [*PYTHON, "pytest", "-q", "-p", "no:cacheprovider", "-p", "benchmarks.failures"]
STEP_SECONDS = 600  # so that one which hangs leaves time for the others
# The sanitiser slows kernels down many times, so it gets the tests that reach the most code.
SANITISED = "cuda-gpu and (awkward_sizes or misaligned or key_bias or single_quer)"
# The most valuable come first.
NAMES = (
    "check",
    "tests",
    "translator",
    "headline",
    "training",
    "layers",
    "profile",
    "decoders",
    "splits",
    "sanitise",
)
DESCRIBE_CARDS = """
import json, sys, torch
chips = {"%d%d" % torch.cuda.get_device_capability(x) for x in range(torch.cuda.device_count())}
card = torch.cuda.get_device_name() if chips else sys.exit("torch sees no GPU")
print(json.dumps({"card": card, "torch": torch.__version__, "architectures": ",".join(chips)}))
"""
# `attnfast profile` records a row's error and exits with 0, since its other rows are still of use.
FAIL_ON_ERRORS = """
import json, pathlib, sys
errors = [
    f"length {run['length']}, {name}: {error}"
    for run in json.loads(pathlib.Path(sys.argv[1]).read_text())["runs"]
    for name, error in run.items()
    if name.endswith("_error") and error
]
sys.exit("\\n".join(errors) or 0)
"""


class Together(list):
    """Commands that run at the same time."""


@dataclass
class Steps:
    """Each method gives the commands of one step."""

    out: Path
    rehearse: bool
    architectures: str = ""

    def build(self):
        pybind11 = Path(importlib.util.find_spec("pybind11").origin).parent
        folders = {x: ROOT / "build" / f"on-gpu{x}" for x in ("_cpu", "_cuda")}
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": _in_toolkit("nvcc"),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": ROOT / "attnfast",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11 / "share" / "cmake" / "pybind11",
            "ATTNFAST_CUDA_ARCHITECTURES": self.architectures,
        }
        configure = ["cmake", "-G", "Ninja", *[f"-D{name}={x}" for name, x in settings.items()]]
        yield Together(
            [*configure, f"-DATTNFAST_MODULE={module}", "-S", ROOT, "-B", folder]
            for module, folder in folders.items()
        )
        yield Together(["cmake", "--build", folder] for folder in folders.values())

    def check(self):
        yield Together([*PYTHON, "attnfast", "check", "--backend", x] for x in ("cuda", "triton"))

    def tests(self):
        workers = ["-n", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
        chosen = ["tests/gpu/test_graphed_training.py", "-k", "example"] if self.rehearse else []
        yield ["env", "OMP_NUM_THREADS=1", *PYTEST, *workers, "-m", "gpu", *chosen]

    def translator(self):
        chosen = "beam_decoding and float32 and not compile and not products"
        yield self._benchmarks("translator", "test_translator", chosen, "one and not overhead")

    def headline(self):
        yield self._timing("headline")

    def training(self):
        yield self._benchmarks("training", "test_graphed_training", "update", "small and float32")

    def layers(self):
        brief = ["Luong dot", "--modes", "inference"] * self.rehearse
        yield [*PYTHON, "benchmarks.sweep", *brief, "--device", "cuda", "--draws", 1, "--shown", 12]

    def profile(self):
        brief = ["tests/rnnsearch/format1", "--lengths", 3, "--steps", 2] * self.rehearse
        saved = self.out / "profile.json"
        options = ["--device", "cuda", "--cuda-graph", "--json", saved]
        yield [*PYTHON, "attnfast", "profile", *brief, *options]
        yield [sys.executable, "-c", FAIL_ON_ERRORS, saved]

    def decoders(self):
        yield self._benchmarks("options", "test_translator", "not beam_decoding", "training")
        yield self._benchmarks("decoders", "test_fused", "not int8", "uncapturable")

    def splits(self):
        yield self._timing("splits")

    def sanitise(self):
        tests = [*PYTEST, "tests/conformance", "tests/cuda", "-k", SANITISED]
        if self.rehearse:  # the sanitiser needs a real driver
            yield [*tests, "--collect-only"]
            return
        # Torch's allocator would hide an overrun inside one of its large blocks.
        sanitiser = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", _in_toolkit("compute-sanitizer")]
        sanitiser += ["--error-exitcode", 1, "--kernel-name", "kns=attnfast"]
        yield Together([*sanitiser, "--tool", tool, *tests] for tool in ("memcheck", "racecheck"))

    def _benchmarks(self, name, module, chosen, rehearsed):
        # As a word of its own, pytest would take the file of an earlier run for a test's path.
        options = ["--benchmark-only", "--device", "cuda", f"--medians={self.out / name}.json"]
        if self.rehearse:
            options, chosen = [*options, "--brief"], f"{chosen} and {rehearsed}"
        return [*PYTEST, f"benchmarks/{module}.py", *options, "-k", chosen]

    def _timing(self, kind):
        brief = ["--brief"] * self.rehearse
        return [*PYTHON, "benchmarks.gpu_timing", kind, self.out / f"{kind}.json", *brief]


def _in_toolkit(program):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(program) or toolkit / "bin" / program


def run_commands(commands, log, deadline):
    """Gives "passed", or what went wrong. All the commands run, unless the time is up."""
    # A missing library must only skip its benchmark, and pip's cmake lies beside its Python.
    environment = {name: x for name, x in os.environ.items() if name != "CI"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": ROOT, "env": environment | {"PYTHONUNBUFFERED": "1"}}
    options |= {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    outcome = "passed"
    # The leader kills its whole group when its input closes, as it does however this process ends.
    leading = ["sh", "-c", "read _; kill -s KILL 0"]
    with subprocess.Popen(leading, stdin=subprocess.PIPE, process_group=0) as leader:
        for group in commands:
            processes = []
            for command in group if isinstance(group, Together) else [group]:
                print("$", *command, file=log, flush=True)
                try:
                    words = list(map(str, command))
                    processes.append(subprocess.Popen(words, process_group=leader.pid, **options))
                except OSError as error:
                    print(error, file=log, flush=True)
                    outcome = "FAILED"
            try:
                if any([x.wait(max(0, deadline - time.monotonic())) for x in processes]):  # noqa: C419
                    outcome = "FAILED"
            except subprocess.TimeoutExpired:
                return "TIMED OUT"
    return outcome


def run_step(commands, log, deadline):
    start, position = time.monotonic(), log.seek(0, os.SEEK_END)
    if start >= deadline:
        return {"outcome": "NOT RUN", "seconds": 0}, []
    outcome = run_commands(commands, log, min(deadline, start + STEP_SECONDS))
    log.seek(position)
    return {"outcome": outcome, "seconds": round(time.monotonic() - start)}, log.readlines()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the results")
    parser.add_argument("--steps", nargs="+", choices=NAMES, default=NAMES, help="(default: all)")
    parser.add_argument(
        "--minutes", type=float, default=60, metavar="N", help="for the whole run (default: 60)"
    )
    parser.add_argument("--rehearse", action="store_true", help="at tiny sizes, for the mock")
    options = parser.parse_args(arguments)
    if not options.minutes > 0:
        parser.error(f"--minutes must be above 0, got {options.minutes}")
    deadline, out = time.monotonic() + 60 * options.minutes, options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with open(out / "log.txt", "a+", errors="replace") as log:
        # In a process of its own, so that this one holds nothing on the card and cannot hang.
        step, lines = run_step([[sys.executable, "-c", DESCRIBE_CARDS]], log, deadline)
        if step["outcome"] != "passed":
            print(f"no GPU was found: {step['outcome']}\n", *lines[-1:], sep="", file=sys.stderr)
            return 1
        summary = json.loads(lines[-1]) | {"steps": (outcomes := {})}
        steps = Steps(out, options.rehearse, summary["architectures"])
        failures = []
        for name in ("build", *options.steps):
            step, lines = run_step(getattr(steps, name)(), log, deadline)
            outcomes[name] = step
            (out / "summary.json").write_text(json.dumps(summary, indent=1))
            (out / "ratios.txt").write_text(ratios := gpu_ratios.report(out))
            passed = step["outcome"] == "passed"
            ending = "".join(lines[-3 if name == "build" and passed else -25 :])
            ending += f"\n== {name}: {step['outcome']} in {step['seconds']} s\n"
            print(ending, flush=True)
            if not passed:
                failures.append(ending)
    # Failures come again at the end, which is all that some logs keep.
    print(ratios, *failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
