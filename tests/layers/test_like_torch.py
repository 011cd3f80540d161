"""What users expect of any nn.Module."""

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import attnfast
from tests.layers.kinds import call, each_layer, inputs, make, prepare
from tests.prerequisites import missing
from tests.pytorch.common import needs_jit


@each_layer
@pytest.mark.parametrize("batch_first", [False, True])
def test_the_output_can_be_viewed(kind, batch_first):
    query, keys = (x if batch_first else x.transpose(0, 1) for x in inputs())
    assert call(make(kind, batch_first), query, keys).is_contiguous()


@each_layer
def test_reset_parameters_reaches_all_of_them(kind):
    layer = make(kind)
    for module in layer.modules():
        if hasattr(module, "reset_parameters"):
            for parameter in module.parameters():
                parameter.detach().fill_(torch.nan)
            module.reset_parameters()
            assert all(x.isfinite().all() for x in module.parameters())


@each_layer
@pytest.mark.parametrize("sizes", [(0, 3, 5), (2, 0, 5), (2, 3, 0)], ids=["B", "n", "m"])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_size_of_zero(kind, sizes, prepared):
    layer, (query, keys) = make(kind), inputs(*sizes)
    output = call(layer, query.requires_grad_(), prepare(layer, keys) if prepared else keys)
    assert output.shape == (*sizes[:2], sizes[2] if kind == "pointer" else 4) and not output.any()
    output.sum().backward()


@needs_jit
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@each_layer
def test_scripting_points_to_export(kind):
    with pytest.raises(NotImplementedError, match=r"use torch\.export"):
        torch.jit.script(torch.nn.Sequential(make(kind)))


@needs_jit
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripting_a_caller_of_the_functions_points_to_export():
    def scores(x):
        return attnfast.additive_scores(x, x, x)

    with pytest.raises(NotImplementedError, match=r"use torch\.export"):
        torch.jit.script(scores)


class BothWays(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = make(kind)

    def forward(self, query, keys, real):
        memory = prepare(self.layer, keys, real)
        return call(self.layer, query, keys, real), call(self.layer, query, memory)


def padded_inputs(batch, queries, keys):
    return *inputs(batch, queries, keys), torch.arange(keys) <= 1 + torch.arange(batch)[:, None]


@each_layer
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_sizes(kind, strict):
    model = BothWays(kind).eval()
    batch, queries = Dim("batch"), Dim("queries")
    # A slice of the weight's 9 rows is contiguous only in full, which torch takes as a constraint.
    keys = Dim("keys", max=8 if kind == "luong location" else None)
    dynamic = {0: batch, 1: queries}, {0: batch, 1: keys}, {0: batch, 1: keys}
    program = torch.export.export(
        model, padded_inputs(3, 7, 5), dynamic_shapes=dynamic, strict=strict
    )
    for sizes in [(2, 2, 2), (4, 4, 4), (6, 3, 8)]:  # the heads, widths and others' sizes too
        given = padded_inputs(*sizes)
        assert_close(program.module()(*given), model(*given))


def through_older_onnx(model, example, given, axes, path):
    """The outputs for `given` of what the exporter that traces makes of the model."""
    try:
        import onnxruntime
    except ImportError:
        missing("onnxruntime is not installed")
    torch.onnx.export(model, example, path, dynamo=False, input_names=[*axes], dynamic_axes=axes)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    named = dict(zip(axes, given, strict=True))
    feed = {x.name: named[x.name].numpy() for x in session.get_inputs()}
    return [torch.from_numpy(y) for y in session.run(None, feed)]


@needs_jit
@each_layer
@pytest.mark.filterwarnings("ignore")
def test_the_older_onnx_exporter(kind, tmp_path):
    model, given = BothWays(kind).eval(), padded_inputs(4, 2, 8)
    axes = {"query": [0, 1], "keys": [0, 1], "real": [0, 1]}
    outputs = through_older_onnx(model, padded_inputs(3, 7, 5), given, axes, tmp_path / "m.onnx")
    assert_close(outputs, model(*given))
