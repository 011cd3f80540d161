"""A damaged call of the kernels on strided tensors is refused, or stays within its buffers."""

import contextlib
import copy
import random

import pytest
import torch

from attnfast import backends
from attnfast.backends.cpu import create
from attnfast.program.bytecode import encode
from attnfast.program.ir import View
from attnfast.program.kernel_calls import KernelCall
from attnfast.program.sizes import SizeTable
from tests.targets import cpu
from tests.targets.base import fixture_over

target = fixture_over(cpu.TARGETS)
ROOM, TRIES = 700, 150
NUMBERS = [-1, 0, 0, 1, 1, 2, 3, 5, 9, 17, 50, 2**20, 2**41, 2**62]


def view(buffer, *shape):
    return View(buffer, (), (), 0, "", "cpu").laid_out(shape)


def buffers():
    made = {name: torch.randn(ROOM) for name in ("x", "y")}
    made |= {name: torch.randint(3, (ROOM,)) for name in ("indices", "whole")}
    made |= {"mask": torch.randn(ROOM) > 0, "halves": torch.randn(ROOM).half()}
    return made | {"geometry": torch.tensor([1, 1, 1, 1, 4, 1])}


def images(x, weight, output):
    own = {"first": view("x", *x), "weight": view("x", *weight), "output": view("y", *output)}
    return own | {"bias": view("x", weight[0]), "geometry": view("geometry", 6)}


X, Y, INDICES = view("x", 3, 9), view("y", 3, 9), view("indices", 3, 9)
CHOICES = view("y").laid_out((3, 1, 3, 9), (9, 1, 0, 1))
AFFINE = {"first": X, "weight": X, "bias": X, "epsilon": view("x"), "output": Y}
# The functions that a call may name, and operands that the first of them takes.
CALLS = {
    "copy abs cube isinf one_hot sqrt gelu": {"first": X, "output": Y},
    "add arange pow leaky_relu eq": {"first": X, "second": INDICES, "output": Y},
    "where clamp mul_add softplus": {"first": X, "second": X, "third": X, "output": Y},
    "cumsum softmax": {"first": X.laid_out((9, 3), (1, 9)), "output": view("y", 9, 3)},
    "sum mean amin logsumexp": {"first": view("x", 2, 3, 9), "output": view("y", 2, 1, 1)},
    "argmax argmin amax sum": {"first": X.laid_out((9, 3), (1, 9)), "output": view("whole", 9, 1)},
    "layer_norm": AFFINE,
    "batch_norm": AFFINE | {"second": X, "third": X},
    "gather": {"first": CHOICES, "second": INDICES, "output": X},
    "scatter scatter_add": {"first": X, "second": INDICES, "output": CHOICES},
    "matmul": {"first": X, "second": view("x", 9, 5), "output": view("y", 3, 5)},
    "convolution": images((2, 4, 3, 5), (6, 2, 3, 3), (2, 6, 3, 11)),
    "convolution matmul": images((1, 2, 1, 50), (3, 2, 3, 9), (1, 3, 1, 50)),
}


def run(function, operands, tensors, backend=None):
    table = SizeTable(())
    code, used = encode([KernelCall("strided", operands, function)], table)
    call = code, table.evaluate(()), [tensors[name] for name in used]
    return (backend or backends.load("cpu")).run_program(*call)


def damage(operands, tensors, chance):
    """Change one thing. A size changes in all operands that have it, so that checks may pass."""
    name, number, way = chance.choice([*operands]), chance.choice(NUMBERS), chance.randrange(7)
    x = operands[name]
    dim = chance.randrange(len(x.shape) or 1)
    if way == 0:
        del operands[name]
    elif way == 1:
        operands[name] = x._replace(buffer=chance.choice([*tensors]))
    elif way == 2:
        tensors["indices"][chance.randrange(27)] = tensors["geometry"][chance.randrange(6)] = number
    elif way == 3 and x.shape:
        operands[name] = x._replace(strides=(*x.strides[:dim], number, *x.strides[dim + 1 :]))
    elif way == 4 and 0 < x.extent <= ROOM:  # up against the end, where a sanitiser sees overruns
        operands[name] = x._replace(offset=ROOM - x.extent)
    elif x.shape and number != 2**20:  # that many would be valid, and slow
        for own in operands if way == 5 else [name]:
            shape = [number if size == x.shape[dim] else size for size in operands[own].shape]
            is_broadcast = number > ROOM
            operands[own] = operands[own].laid_out(
                shape, [0] * len(shape) if is_broadcast else None
            )


@pytest.mark.parametrize("functions", CALLS)
def test_a_damaged_call_does_no_harm(target, functions):
    chance, installed = random.Random(0), create()
    assert run(functions.split()[0], CALLS[functions], buffers())
    for _ in range(TRIES):
        operands, tensors = dict(CALLS[functions]), buffers()
        for _ in range(chance.randint(1, 3)):
            if operands:
                damage(operands, tensors, chance)
        if all(abs(n) < 2**63 for x in operands.values() for n in x.strides):
            with contextlib.suppress(ValueError):
                # A refusal would end another process, so only an accepted call goes to the target.
                function, copies = chance.choice(functions.split()), copy.deepcopy(tensors)
                run(function, operands, copies, installed), run(function, operands, tensors)


@pytest.mark.parametrize("geometry", [[0, 0, 1], [1, -1, 1], [1, 0, 0], [2**62, 0, 1], [1, 0]])
def test_a_geometry_out_of_range_is_refused(geometry):
    tensors = buffers() | {"geometry": torch.tensor([1, 0, 1, *geometry])}
    with pytest.raises(ValueError, match="needs"):
        run("convolution", CALLS["convolution"], tensors)
