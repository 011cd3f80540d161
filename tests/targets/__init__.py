"""Every build of every backend that the conformance suite runs on. Pick with `pytest -k`."""

from tests.targets import cpu, cuda, triton

TARGETS = [*cpu.TARGETS, *triton.TARGETS, *cuda.TARGETS]
