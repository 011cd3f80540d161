"""Contenders that run in processes of their own. Nothing here imports torch."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parents[1]
_BYTECODE = tempfile.TemporaryDirectory()
# Python caches its bytecode, as after an ordinary install, whatever this environment says.
ENVIRONMENT = {name: x for name, x in os.environ.items() if not name.startswith("PYTHON")}
ENVIRONMENT["PYTHONPYCACHEPREFIX"] = _BYTECODE.name


def from_start_to_exit(*arguments, given=b""):
    """Run Python, and return its seconds, its lines of output and its peak resident megabytes."""
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as lines:
        source.write(given), source.seek(0)
        command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
        process = subprocess.Popen(command, cwd=HERE, env=ENVIRONMENT, stdin=source, stdout=lines)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        if status:
            raise subprocess.CalledProcessError(status, command)
        lines.seek(0)
        return seconds, lines.read().decode().splitlines(), usage.ru_maxrss * 1024 / 1e6


class Worker:
    """A script that reads the names of jobs, and prints each one's seconds and results as JSON."""

    def __init__(self, script, *arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=HERE, env=ENVIRONMENT, text=True, **pipes)

    def run(self, job):
        time.sleep(0.2)  # until the other's threads have stopped spinning
        print(job, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())
