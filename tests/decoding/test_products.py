"""When a kernel stands in for a layer. tests/conformance has what the kernels compute."""

import functools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import attnfast
from attnfast import backends, heuristics
from attnfast.backends import cpu as cpu_backend
from attnfast.core import cells, kernels, products


@torch.no_grad()
def test_torch_takes_over_for_many_rows(cpu):
    weight = torch.randn(256, 256)
    for rows in (heuristics.MOST_ROWS, heuristics.MOST_ROWS + 1):
        products.linear(torch.randn(rows, 256), weight)
    assert len(cpu.calls) == 1


@pytest.mark.parametrize(
    ("rows", "outputs", "dtype", "on_intel"),
    [
        (heuristics.MOST_ROWS_ON_INTEL, 256, torch.bfloat16, True),
        (heuristics.MOST_ROWS_ON_INTEL + 1, 256, torch.float32, False),
        (1, heuristics.LARGEST_WEIGHT_OF_ONE_ROW_ON_INTEL // 256, torch.float32, True),
        (1, heuristics.LARGEST_WEIGHT_OF_ONE_ROW_ON_INTEL // 256 + 1, torch.float32, False),
        (2, heuristics.LARGEST_WEIGHT_OF_ONE_ROW_ON_INTEL // 256 + 1, torch.float32, True),
        (1, heuristics.LARGEST_WEIGHT_OF_ONE_ROW_ON_INTEL // 256 + 1, torch.bfloat16, True),
    ],
)
def test_torch_takes_over_sooner_on_intel(cpu, monkeypatch, rows, outputs, dtype, on_intel):
    given = torch.ones(rows, 256, dtype=dtype), torch.ones(outputs, 256, dtype=dtype)
    for is_intel in (False, True):
        monkeypatch.setattr(backends.loaded["cpu"], "is_intel", is_intel)
        before = len(cpu.calls)
        products.linear(*given)
        assert len(cpu.calls) - before == (on_intel or not is_intel)


def test_the_maker_and_the_instructions_are_the_cpus_own():
    about, module = Path("/proc/cpuinfo").read_text(), cpu_backend.create().module
    assert cpu_backend.create().is_intel == ("GenuineIntel" in about)
    assert ("avx512" in module.instruction_sets()) == (" avx512bw" in about)
    assert " amx_int8" in about or "amx" not in module.instruction_sets()


def observe(layer, observer, calls, monkeypatch, request):
    kind, name = type(layer), next(layer.named_parameters())[0]
    forward, weight = kind.forward, getattr(layer, name)
    noted = functools.wraps(forward)(lambda *given: calls.append(1) or forward(*given))
    if observer == "hook":
        layer.register_forward_hook(lambda *_: calls.append(1))
    elif observer == "global hook":
        hook = nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1))
        request.addfinalizer(hook.remove)
    elif observer == "pruning":
        prune.identity(layer, name)
        monkeypatch.setattr(prune.Identity, "__call__", lambda *_: calls.append(1))
    elif observer == "forward":
        layer.forward = functools.partial(noted, layer)
    elif observer == "the class's forward":
        monkeypatch.setattr(kind, "forward", noted)
    else:
        monkeypatch.setattr(kind, name, property(lambda _: calls.append(1) or weight), False)


@pytest.mark.parametrize("use", ["product", "cell", "output layer"])
@pytest.mark.parametrize(
    "observer", ["hook", "global hook", "pruning", "forward", "the class's forward", "property"]
)
@torch.no_grad()
def test_a_layer_whose_call_matters_is_called(any_size_pays, monkeypatch, request, use, observer):
    layer, rows, calls = (nn.GRUCell if use == "cell" else nn.Linear)(4, 4), torch.randn(2, 4), []
    observe(layer, observer, calls, monkeypatch, request)
    if use == "product":
        products.call_linear(layer, rows)
    elif use == "cell":
        cells.call_cell(layer, rows, (rows,))
    else:
        attnfast.generate(lambda _, x: (x, x), rows, layer, start=0, end=1, max_length=0)
    assert calls == [1]


@pytest.mark.parametrize("shapes", [((2, 5), (2, 4)), ((2, 4), (2, 5)), ((2, 4), (3, 4))])
def test_a_wrong_shape_gets_torchs_error(any_size_pays, shapes):
    rows, hidden = map(torch.ones, shapes)
    with pytest.raises(RuntimeError, match=r"inconsistent|match"):
        cells.call_cell(nn.GRUCell(4, 4), rows, (hidden,))


TABLE = {"table": torch.ones(5, 4), "picked": torch.ones(2, 4)}


@pytest.mark.parametrize(
    ("kernel", "change", "message"),
    [
        ("linear", {"weight": torch.ones(4, 2)}, "an input as wide as its weight"),
        ("linear", {"output": torch.ones(3, 4)}, "output has the wrong shape"),
        ("linear", {"weight": torch.ones(3, 4).T}, "last stride of 1"),
        ("linear", {"weight": torch.ones(4, 3).half()}, "weight has the wrong dtype"),
        ("cell", {}, "states and weights that fit"),
        ("gather", {**TABLE, "picks": torch.tensor([[0, 5]])}, "outside"),
        ("gather", {**TABLE, "picked": torch.ones(2, 4).half()}, "picked has the wrong dtype"),
        ("sequence", {}, "input gates, their places"),
        ("int8_lookup", {}, "an int8 weight"),
        ("no such kernel", {}, "a name that it knows"),
    ],
)
def test_native_code_refuses_what_it_would_misread(kernel, change, message):
    tensors = {"input": torch.ones(2, 3), "weight": torch.ones(4, 3), "output": torch.ones(2, 4)}
    assert kernels.are_usable()
    with pytest.raises((ValueError, IndexError), match=message):
        kernels.launch(kernel, tensors | change)


@pytest.mark.parametrize(
    ("rows", "dtype", "on_kernel"),
    [(7, torch.float32, False), (8, torch.float32, True), (1, torch.bfloat16, True)],
)
@torch.no_grad()
def test_a_layer_leaves_a_small_float32_projection_to_torch(cpu, rows, dtype, on_kernel):
    layer = attnfast.AdditiveAttention(256, 4, 256, dtype=dtype)
    layer(cpu.randn(rows, 256, dtype=dtype), cpu.randn(rows, 3, 4, dtype=dtype))
    assert ("linear" in cpu.kernels_run) == on_kernel
