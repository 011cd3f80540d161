"""When a kernel stands in for a layer. tests/conformance has what the kernels compute."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from attnfast.decoding import bound, cells, kernels, products


@torch.no_grad()
def test_torch_takes_over_for_many_rows(cpu):
    weight = torch.randn(256, 256)
    for rows in (products.MOST_ROWS, products.MOST_ROWS + 1):
        products.linear(torch.randn(rows, 256), weight)
    assert len(cpu.calls) == 1


@pytest.mark.parametrize("edit", [lambda w: w.data.neg_(), lambda w: w.set_(-w)])
@torch.no_grad()
def test_a_bound_layer_reads_its_weight_as_it_is_now(cpu, edit):
    layer, rows = nn.Linear(8, 8, bias=False), torch.randn(2, 8)
    function = bound.linear(layer, rows)
    before = function((rows,))
    edit(layer.weight)
    assert torch.equal(function((rows,)), -before)


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRUCell, nn.Embedding])
@pytest.mark.parametrize("observer", ["hook", "global hook", "pruning", "forward"])
@torch.no_grad()
def test_a_layer_whose_call_matters_is_called(any_size_pays, monkeypatch, request, kind, observer):
    layer, rows, calls = kind(4, 4), torch.randn(2, 4), []
    if observer == "hook":
        layer.register_forward_hook(lambda *_: calls.append(1))
    elif observer == "global hook":
        hook = nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1))
        request.addfinalizer(hook.remove)
    elif observer == "pruning":
        prune.identity(layer, next(layer.named_parameters())[0])
        monkeypatch.setattr(prune.Identity, "__call__", lambda *_: calls.append(1))
    else:
        layer.forward = lambda *_: calls.append(1) or rows
    if kind is nn.Linear:
        bound.linear(layer, rows)((rows,))
    elif kind is nn.GRUCell:
        bound.cell(layer, rows)((rows,), (rows,))
    else:
        bound.embedding(layer, 1.0, rows)(torch.tensor([[1]]))
    assert calls == [1]


@pytest.mark.parametrize("shapes", [((2, 5), (2, 4)), ((2, 4), (2, 5)), ((2, 4), (3, 4))])
def test_a_wrong_shape_gets_torchs_error(any_size_pays, shapes):
    rows, hidden = map(torch.ones, shapes)
    with pytest.raises(RuntimeError, match=r"inconsistent|match"):
        cells.call_cell(nn.GRUCell(4, 4), rows, (hidden,))


@pytest.mark.parametrize(
    ("kernel", "change", "message"),
    [
        ("linear", {"weight": torch.ones(4, 2)}, "an input as wide as its weight"),
        ("linear", {"output": torch.ones(3, 4)}, "output has the wrong shape"),
        ("linear", {"weight": torch.ones(3, 4).T}, "last stride of 1"),
        ("linear", {"weight": torch.ones(4, 3).half()}, "weight has the wrong dtype"),
        ("cell", {}, "states and weights that fit"),
        ("gather", {"table": torch.ones(5, 4), "picks": torch.tensor([[0, 5]])}, "outside"),
    ],
)
def test_native_code_refuses_what_it_would_misread(kernel, change, message):
    tensors = {"input": torch.ones(2, 3), "weight": torch.ones(4, 3), "output": torch.ones(2, 4)}
    assert kernels.are_usable()
    with pytest.raises((ValueError, IndexError), match=message):
        kernels.launch(kernel, tensors | change)
