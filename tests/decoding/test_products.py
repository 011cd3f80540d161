"""When a kernel stands in for a layer. tests/conformance has what the kernels compute."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import attnfast
from attnfast.core import cells, kernels, products


@torch.no_grad()
def test_torch_takes_over_for_many_rows(cpu):
    weight = torch.randn(256, 256)
    for rows in (products.MOST_ROWS, products.MOST_ROWS + 1):
        products.linear(torch.randn(rows, 256), weight)
    assert len(cpu.calls) == 1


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
        ("no such kernel", {}, "a name that it knows"),
    ],
)
def test_native_code_refuses_what_it_would_misread(kernel, change, message):
    tensors = {"input": torch.ones(2, 3), "weight": torch.ones(4, 3), "output": torch.ones(2, 4)}
    assert kernels.are_usable()
    with pytest.raises((ValueError, IndexError), match=message):
        kernels.launch(kernel, tensors | change)
