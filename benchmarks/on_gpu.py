"""All that needs a GPU, with one results file. `make gpu` runs it, and it installs nothing."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import attnfast

PYTEST = [sys.executable, "-m", "pytest", "-q"]
# The sanitiser slows kernels down many times, so it gets the tests that reach the most code.
SANITISED = "cuda-gpu and (awkward_sizes or dtypes_and_activations or misaligned or key_bias)"


def run(command: list[str], **environment: str) -> dict[str, Any]:
    print("$", *command, flush=True)
    start, lines = time.perf_counter(), []
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | environment,
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line.rstrip("\n"))
    seconds = round(time.perf_counter() - start, 1)
    return {"command": command, "status": process.returncode, "seconds": seconds, "output": lines}


def sanitise(tool: str) -> dict[str, Any]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        return {"skipped": "compute-sanitizer was not found"}
    if reason := attnfast.available_backends()["cuda"]:
        return {"skipped": f"the cuda backend is not available: {reason}"}
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=attnfast"]
    # Torch's allocator would hide an overrun inside one of its large blocks.
    return run(
        [program, *options, *PYTEST, "tests/conformance", "-k", SANITISED],
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )


def benchmark() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        timings = Path(folder) / "timings.json"
        options = ["--benchmark-only", "--device", "cuda", "--benchmark-json", str(timings)]
        step = run([*PYTEST, "benchmarks/", *options])
        written = timings.read_text() if timings.exists() else ""
    return step | {"timings": json.loads(written or "null")}


STEPS = {
    "check": lambda: run([sys.executable, "-m", "attnfast", "check"]),
    "tests": lambda: run([*PYTEST, "-m", "gpu", "-rfEs"]),
    "memcheck": lambda: sanitise("memcheck"),
    "racecheck": lambda: sanitise("racecheck"),
    "benchmarks": benchmark,
}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    path = parser.parse_args(arguments).results
    if not torch.cuda.is_available():
        print("torch sees no GPU, so there is nothing to run", file=sys.stderr)
        return 1
    path.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    for name, step in STEPS.items():
        results[name] = step()
        # After every step, so that a run that is cut short keeps what it found.
        path.write_text(json.dumps(results, indent=1))
    for name, result in results.items():
        if "skipped" in result:
            print(f"{name:12}skipped: {result['skipped']}")
        else:
            print(f"{name:12}{'FAILED' if result['status'] else 'passed'} in {result['seconds']} s")
    print(f"results: {path}")
    return 1 if any(result.get("status") for result in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
