"""Exported at one length, run at another, with nothing of attnfast in the result."""

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

from tests.prerequisites import missing
from tests.pytorch.common import Decoder, batch, needs_jit, on_reference, with_gradients

SIZE, QUERIES, KEYS = Dim("size"), Dim("queries"), Dim("keys")
DYNAMIC = ({0: SIZE, 1: QUERIES}, {0: SIZE, 1: KEYS}, {0: SIZE})


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, inputs = Decoder(), batch(3, 6, 9)
    program = torch.export.export(model, batch(), dynamic_shapes=DYNAMIC, strict=strict)
    assert not any("attnfast" in str(node.target) for node in program.graph.nodes)
    exported = program.module()
    # The two share their parameters, though not always in one order.
    expected = on_reference(with_gradients, model, model, *inputs)
    assert_close(with_gradients(exported, model, *inputs), expected)


@needs_jit
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("example", [(2, 3, 5), (1, 1, 1)], ids=str)
def test_trace(example):
    model, inputs = Decoder(), batch(3, 6, 9)
    traced = torch.jit.trace(model, batch(*example))
    assert not any("attnfast" in node.kind() for node in traced.inlined_graph.nodes())
    expected = on_reference(with_gradients, model, model, *inputs)
    assert_close(with_gradients(traced, model, *inputs), expected)


@pytest.mark.filterwarnings("ignore:.*axis name")
def test_onnx(tmp_path):
    try:
        import onnxruntime
    except ImportError:
        missing("onnxruntime is not installed")
    model, inputs, path = Decoder().eval(), batch(3, 6, 9), tmp_path / "model.onnx"
    inputs[2][1] = 0
    torch.onnx.export(model, batch(), path, dynamic_shapes=DYNAMIC, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_close([torch.from_numpy(y) for y in session.run(None, feed)], model(*inputs))
