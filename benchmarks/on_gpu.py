"""All that needs a GPU, from a bare copy of the tree. It installs nothing and needs no network."""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTHON = [sys.executable, "-m"]
PYTEST = [*PYTHON, "pytest", "-q", "-p", "no:cacheprovider"]
STEP_SECONDS = 290
# The sanitiser slows kernels down many times, so it gets the tests that reach the most code.
SANITISED = "cuda-gpu and (awkward_sizes or misaligned or key_bias or single_quer)"


@dataclass
class Steps:
    """Each method gives the commands of one step. The most informative come first."""

    out: Path
    rehearse: bool

    @property
    def device(self):
        return ["--device", "cpu" if self.rehearse else "cuda"]

    def build(self):
        chips = {torch.cuda.get_device_capability(at) for at in range(torch.cuda.device_count())}
        architectures = ",".join(f"{major}{minor}" for major, minor in chips or {(9, 0)})
        pybind11 = Path(importlib.util.find_spec("pybind11").origin).parent
        for module in ("_cpu", "_cuda"):
            folder = ROOT / "build" / f"on-gpu{module}"
            settings = {
                "CMAKE_BUILD_TYPE": "Release",
                "CMAKE_CUDA_COMPILER": _in_toolkit("nvcc"),
                "CMAKE_LIBRARY_OUTPUT_DIRECTORY": ROOT / "attnfast",
                "Python_EXECUTABLE": sys.executable,
                "pybind11_DIR": pybind11 / "share" / "cmake" / "pybind11",
                "ATTNFAST_MODULE": module,
                "ATTNFAST_CUDA_ARCHITECTURES": architectures,
            }
            defined = [f"-D{name}={value}" for name, value in settings.items()]
            yield ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *defined]
            yield ["cmake", "--build", folder]
            yield [sys.executable, "-c", f"import torch, attnfast.{module}"]

    def check(self):
        for backend in ["cpu"] if self.rehearse else ["cuda", "triton"]:
            yield [*PYTHON, "attnfast", "check", "--backend", backend]

    def headline(self):
        yield self._timing("headline")

    def translator(self):
        chosen = "beam_decoding and float32 and " + (
            "one and (fused or eager)" if self.rehearse else "not compile"
        )
        saved = ["--benchmark-json", self.out / "translator.json"]
        options = ["-k", chosen, "--benchmark-only", *self.device, *saved]
        yield [*PYTEST, "benchmarks/test_translator.py", *options]

    def targets(self):
        yield [*PYTHON, "benchmarks.gpu_targets", self.out]

    def tests(self):
        chosen = ["tests/conformance/test_memory.py", "-k", "cpu-best"]
        workers = ["-n", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
        yield [*PYTEST, *workers, *(chosen if self.rehearse else ["-m", "gpu", "-rfE"])]

    def decoders(self):
        files = ["benchmarks/test_translator.py", "benchmarks/test_fused.py"]
        chosen = ["-k", "server" if self.rehearse else "not beam_decoding"]
        saved = ["--benchmark-json", self.out / "decoders.json"]
        yield [*PYTEST, *files, *chosen, "--benchmark-only", *self.device, *saved]

    def sweep(self):
        yield self._timing("sweep")

    def profile(self):
        options = ["--lengths", 10, "--steps", 2] if self.rehearse else ["--cuda-graph"]
        saved = ["--json", self.out / "profile.json"]
        yield [*PYTHON, "attnfast", "profile", *self.device, *options, *saved]

    def sanitise(self):
        if self.rehearse:
            yield [*PYTEST, "tests/conformance", "tests/cuda", "-k", SANITISED, "--collect-only"]
            return
        for tool in ("memcheck", "racecheck"):
            options = ["--tool", tool, "--error-exitcode", 1, "--kernel-name", "kns=attnfast"]
            tests = [*PYTEST, "tests/conformance", "tests/cuda", "-k", SANITISED]
            # Torch's allocator would hide an overrun inside one of its large blocks.
            uncached = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
            yield [*uncached, _in_toolkit("compute-sanitizer"), *options, *tests]

    def _timing(self, kind):
        return [*PYTHON, "benchmarks.gpu_timing", kind, self.out / f"{kind}.json", *self.device]


NAMES = (
    "check",
    "headline",
    "translator",
    "targets",
    "tests",
    "decoders",
    "sweep",
    "profile",
    "sanitise",
)


def _in_toolkit(program):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(program) or toolkit / "bin" / program


def run_step(commands, log):
    """Gives "passed", or what went wrong. All its commands run, unless its time is up."""
    deadline, outcome = time.monotonic() + STEP_SECONDS, "passed"
    # A missing library must only skip its benchmark, and pip's cmake lies beside its Python.
    environment = {name: x for name, x in os.environ.items() if name != "CI"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command in ([*map(str, parts)] for parts in commands):
        print("$", *command, file=log, flush=True)
        options = {"cwd": ROOT, "env": environment, "start_new_session": True}
        try:
            process = subprocess.Popen(command, stdout=log, stderr=log, **options)
            if process.wait(max(0, deadline - time.monotonic())):
                outcome = "FAILED"
        except OSError as error:
            print(error, file=log, flush=True)
            outcome = "FAILED"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            if isinstance(stop, KeyboardInterrupt):
                raise
            return "TIMED OUT"
    return outcome


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the results")
    parser.add_argument("--steps", nargs="+", choices=NAMES, default=NAMES, help="(default: all)")
    parser.add_argument("--rehearse", action="store_true", help="run them briefly, on the CPU")
    options = parser.parse_args(arguments)
    if not (options.rehearse or torch.cuda.is_available()):
        print("torch sees no GPU; --rehearse runs without one", file=sys.stderr)
        return 1
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    steps, outcomes = Steps(out, options.rehearse), {}
    card = "none: a rehearsal" if options.rehearse else torch.cuda.get_device_name()
    with open(out / "log.txt", "a+", errors="replace") as log:
        for name in ("build", *options.steps):
            start, position = time.monotonic(), log.seek(0, os.SEEK_END)
            outcome = run_step(getattr(steps, name)(), log)
            outcomes[name] = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
            summary = {"card": card, "torch": torch.__version__, "steps": outcomes}
            (out / "summary.json").write_text(json.dumps(summary, indent=1))
            log.seek(position)
            print(
                *log.readlines()[-3 if name == "build" and outcome == "passed" else -25 :], sep=""
            )
            print(f"== {name}: {outcome} in {outcomes[name]['seconds']} s\n", flush=True)
    return int(any(step["outcome"] != "passed" for step in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
