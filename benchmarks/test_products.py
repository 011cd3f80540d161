"""One product or cell, beside torch and beside oneDNN on weights that it has packed beforehand."""

import warnings

import pytest
import torch
from torch import nn

import attnfast
from attnfast.core import cells, kernels, products
from attnfast.core.deferred import matrices

ROWS = (1, 5, 40, 320)
LAYERS = {"linear": (nn.Linear, 1536, 4096), "GRU cell": (nn.GRUCell, 1024, 1024)}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.float32}


def fbgemm_int8(weight, bias):
    """Torch's dynamic quantization, which like ours rounds the rows at each call."""
    scales = weight.abs().amax(1).double() / 127
    before, torch.backends.quantized.engine = torch.backends.quantized.engine, "fbgemm"
    with warnings.catch_warnings(action="ignore"):
        rounded = torch.quantize_per_channel(weight, scales, scales.long(), 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(rounded, bias)
    torch.backends.quantized.engine = before
    # Without VNNI, its sums saturate unless the rows have 7 bits.
    return lambda rows: torch.ops.quantized.linear_dynamic(rows, packed, True)


def onednn_int8(weight, bias, count):
    """Its rows have one fixed scale, which spares it a pass over them."""
    scales = weight.abs().amax(1) / 127
    whole = (weight / scales[:, None]).round().to(torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(whole, [count, weight.shape[1]])
    rest = 0.08, 64, packed, scales, scales.long(), bias, 1.0, 0, torch.float32, "none", [], ""
    return lambda rows: torch.ops.onednn.qlinear_pointwise(
        rows.mul(12.5).add_(64.5).to(torch.uint8), *rest
    )


def peer_product(contender, precision, weight, bias, count):
    if precision == "int8" and contender == "eager":
        return fbgemm_int8(weight, bias)
    if precision == "int8":
        return onednn_int8(weight, bias, count)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, count)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")


def call_of(contender, precision, layer, count):
    is_cell = isinstance(layer, nn.GRUCell)
    if contender == "fused" and precision == "int8":
        return attnfast.quantize(layer)
    if contender == "fused" and is_cell:
        return lambda rows, hidden: cells.call_cell(layer, rows, (hidden,))[0]
    if contender == "fused":
        return lambda rows: products.call_linear(layer, rows)
    if contender == "eager" and precision != "int8":
        return layer
    if not is_cell:
        return peer_product(contender, precision, layer.weight, layer.bias, count)
    of_input = peer_product(contender, precision, layer.weight_ih, layer.bias_ih, count)
    of_hidden = peer_product(contender, precision, layer.weight_hh, layer.bias_hh, count)
    return lambda rows, hidden: cells.apply_gates(of_input(rows), of_hidden(hidden), (hidden,))[0]


@pytest.mark.against("eager", "onednn")
@pytest.mark.parametrize("count", ROWS)
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_product(measure, contender, device, kind, precision, count):
    if device.type != "cpu":
        pytest.skip("it is for CPUs")
    assert kernels.are_usable()
    torch.manual_seed(0)
    (make, *widths), dtype = LAYERS[kind], DTYPES[precision]
    layer = make(*widths).to(dtype)
    inputs = [torch.randn(count, width, dtype=dtype) for width in widths[: 1 + (kind != "linear")]]
    try:
        call = call_of(contender, precision, layer, count)
    except RuntimeError as error:
        if contender == "fused":
            raise
        pytest.skip(f"it does not serve this CPU: {error}")
    name = f"product: {kind}, {precision}, {count} row{'s' * (count > 1)}"
    tolerance = 5e-2 if precision == "int8" else 1e-4
    measure(name, lambda: [call(*inputs)], lambda: [layer(*inputs).float()], tolerance)


@pytest.mark.against("eager")
@torch.no_grad()
def test_backward(measure, contender, device):
    """Both gradients of the linear layer, for a batch of OCR's size."""
    if device.type != "cpu":
        pytest.skip("it is for CPUs")
    assert kernels.are_usable()
    torch.manual_seed(0)
    count, (_, inputs, outputs) = 192, LAYERS["linear"]
    weight = nn.Linear(inputs, outputs).weight
    rows, gradient = torch.randn(count, inputs), torch.randn(count, outputs)

    def in_torch():
        return [gradient @ weight, gradient.T @ rows]

    def on_kernels():
        of_weight = matrices.outer_product(gradient, rows)
        return [products.input_gradient(gradient, weight, True), of_weight]

    name = f"product: linear, float32, backward, {count} rows"
    measure(name, on_kernels if contender == "fused" else in_torch, in_torch, 1e-4)
