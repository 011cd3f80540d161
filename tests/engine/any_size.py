"""Checks that one capture of a function runs wholly on the CPU's kernels, at any sizes."""

import torch

from attnfast.capture.compiler import compile_capture
from attnfast.program.ir import symbols_in
from attnfast.runtime.native import NativeExecutable


def _results(given, function, arguments):
    return function(given[0], *arguments)


def _local(function, tokens, *arguments):
    return {"function": _results, "given": [tokens], "context": (function, arguments)}


@torch.no_grad()
def check_any_size(function, example, *others, **tolerances):
    """Capture function(tokens, *tensors) -> tensors on the example, and run it on all calls."""
    capture = compile_capture(_local(function, *example))
    program = capture.program
    executable = NativeExecutable(program)
    unserved = [x for x in program.operations if not executable.supports(x)]
    assert not unserved, unserved
    weights = [x for x in program.inputs if x.dtype == "int8"]
    assert not symbols_in(weights), weights
    for call in (example, *others):
        local = _local(function, *call)
        # Dynamo's guards always exclude a size of 1.
        assert capture.serves(local) or any(1 in x.shape for x in call)
        frame = executable.frame(capture.read_symbols(local), capture.read_inputs(local))
        executable.run_once(frame)
        executable.run_step(frame)
        results = list(map(frame.tensor, program.results))
        torch.testing.assert_close(results, function(*call), **tolerances)
    return program
