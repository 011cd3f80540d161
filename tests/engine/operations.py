"""One operation as a Program, made from real tensors with no capture."""

import functools
from unittest import mock

import torch

from attnfast import backends
from attnfast.core.compiler_internals import named_arguments
from attnfast.program.bytecode import Segment
from attnfast.program.ir import Operation, Program, View, mapped
from attnfast.runtime import definitions
from attnfast.runtime.native import NativeExecutable


def _view(buffer, x):
    strides = [1 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]
    return View(buffer, tuple(x.shape), tuple(strides), 0, str(x.dtype)[6:], "cpu")


def run_natively(name, like=None, **arguments):
    """Its results, whose layouts are those of `like`, or else of its definition's."""
    inputs = []

    def enter(x):
        if not isinstance(x, torch.Tensor):
            return x
        inputs.append(x)
        return _view(len(inputs) - 1, x)

    views = mapped(arguments, enter)
    like = like or _defined(name, arguments)
    results = tuple(_view(len(inputs) + at, x) for at, x in enumerate(like))
    given = tuple(_view(at, x) for at, x in enumerate(inputs))
    program = Program((), given, (), {}, (), (Operation(name, views, results),), results)
    with mock.patch("attnfast.runtime.native.torch_is_faster", lambda _: False):  # as in an export
        native = NativeExecutable(program)
    assert all(isinstance(part, Segment) for part in native.step), f"no kernel serves {program}"
    frame = native.frame((), inputs)
    for tensor in (tensors := list(map(frame.tensor, results))):
        tensor.fill_(torch.nan if tensor.is_floating_point() else 77)
    native.run_step(frame)
    return tensors


def _defined(name, arguments):
    with backends.use_backend("reference"):
        return definitions.function_of(name)(None, arguments)


def check_operator(name, *args, tolerance=0.0, **kwargs):
    """A kernel against torch's own operator, such as "add.Tensor"."""
    operator = functools.reduce(getattr, name.split("."), torch.ops.aten)
    expected = operator(*args, **kwargs)
    (actual,) = run_natively(str(operator), [expected], **named_arguments(operator, args, kwargs))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return actual, expected
