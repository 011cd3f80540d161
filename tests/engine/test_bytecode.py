"""Native code trusts nothing that it is given."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnfast import backends
from attnfast.program.bytecode import encode
from attnfast.program.ir import View
from attnfast.program.kernel_calls import KernelCall
from attnfast.program.sizes import SizeTable


def view(buffer, shape, strides, offset=0):
    return View(buffer, shape, strides, offset, "float32", "cpu")


def run(call, buffers, cut=None):
    def whole(x):
        return view(x, tuple(buffers[x].shape), buffers[x].stride()) if isinstance(x, str) else x

    table = SizeTable(())
    call = call._replace(operands={name: whole(x) for name, x in call.operands.items()})
    code, used = encode([call], table)
    tensors = [buffers[x] for x in used]
    return backends.load("cpu").run_program(code[:cut], table.evaluate(()), tensors)


numbers = st.sampled_from([-1, 0, 1, 2, 3, 4, 12, 2**62])


@settings(max_examples=200)
@given(numbers, numbers, numbers, numbers, numbers)
def test_a_view_is_read_only_within_its_buffer(rows, columns, row_stride, stride, offset):
    layout = (rows, columns), (row_stride, stride)
    source, target = torch.arange(12.0), torch.zeros(144)
    call = KernelCall(
        "strided",
        {"first": view(0, *layout, offset), "output": view(1, layout[0], (12, 1))},
        "copy",
    )
    last = offset + (rows - 1) * row_stride + (columns - 1) * stride
    if (
        min(rows, columns) < 1
        or min(row_stride, stride, offset) < 0
        or max(last, rows, columns) > 12
        or last == 12
    ):
        with pytest.raises(ValueError, match="a program needs"):
            run(call, [source, target])
    else:
        run(call, [source, target])
        expected = [
            [offset + r * row_stride + c * stride for c in range(columns)] for r in range(rows)
        ]
        assert target.view(12, 12)[:rows, :columns].tolist() == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (KernelCall("strided", {"first": "a", "output": "b"}, "copy"), "one shape"),
        (KernelCall("strided", {"first": "a", "output": "a"}, "add"), "its inputs and an output"),
        (KernelCall("strided", {"first": "a", "output": "a"}, "sine"), "a function that it knows"),
        (KernelCall("strided", {"first": "a", "output": "whole"}, "copy"), "no cast from floats"),
        (KernelCall("strided", {"first": "a", "second": "a", "output": "a"}, "matmul"), "that fit"),
        (KernelCall("strided", {"first": "a", "output": "a"}, "sum"), "an output for each row"),
        (
            KernelCall("strided", {"first": "freed", "output": "a"}, "copy"),
            "buffers that hold data",
        ),
        (
            KernelCall("scores", {"key": view("a", (1, 2, 3), (6, 3, 1))}, "tanh"),
            "the operands of its",
        ),
        (KernelCall("linear", {"input": "a", "weight": "a"}), "an output"),
        (KernelCall("linear", {"input": "a"}, "gelu"), "an activation that it knows"),
        (KernelCall("teleport", {}), "a name that it knows"),
    ],
)
def test_a_call_that_a_kernel_would_misread_is_refused(call, message):
    buffers = {"a": torch.ones(2, 3), "b": torch.ones(3, 2), "freed": torch.ones(2, 3)}
    buffers["whole"] = torch.ones(2, 3).long()
    buffers["freed"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=message):
        run(call, buffers)
    with pytest.raises(ValueError):
        run(call, buffers, cut=-1)
