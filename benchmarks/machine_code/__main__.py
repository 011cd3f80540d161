"""Print each GPU backend's machine-code report, and exit non-zero if one exceeds a limit.

A backend's module has `report() -> list[str]`, which prints its figures and returns its failures.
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
    failures = []
    for name in [chosen] if chosen else BACKENDS:
        print(f"\n{name} backend, sm_90\n")
        failures += importlib.import_module(f"{__package__}.{name}").report()
        failures += launches.report(name)
        failures += launches.report_host_time(name)
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
