"""Print each GPU backend's machine-code report, and exit non-zero if one misses a target.

A backend's module has `report() -> list[str]`, which prints its figures and returns its misses.
"""

import argparse
import importlib
import sys

from benchmarks.machine_code import launches

BACKENDS = ("triton", "cuda")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.machine_code")
    parser.add_argument("--backend", choices=BACKENDS, help="default: all")
    chosen = parser.parse_args().backend
    misses = []
    for name in [chosen] if chosen else BACKENDS:
        print(f"\n{name} backend, sm_90\n")
        misses += importlib.import_module(f"{__package__}.{name}").report()
        misses += launches.report(name)
        misses += launches.report_host_time(name)
    for miss in misses:
        print(f"missed: {miss}", file=sys.stderr)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
