"""Autocast and other modes, copies, and other processes."""

import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

import attnfast
from attnfast.accuracy import results, violation
from tests.conformance.common import attention, through_memory
from tests.pytorch.common import (
    Decoder,
    assert_two_processes_agree,
    batch,
    on_reference,
    with_gradients,
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("call", [attention, through_memory])
def test_autocast_with_mixed_dtypes(cpu, dtype, call):
    inputs = cpu.inputs(2, 7, 9, 16, 12)
    inputs["query"], inputs["key"] = inputs["query"].to(dtype), inputs["key"].to(dtype)
    with torch.autocast("cpu", dtype):
        actual, plain = results(call(), inputs), on_reference(results, call(), inputs)
    exact = on_reference(results, call(), {name: x.double() for name, x in inputs.items()})
    assert [violation(actual[name], exact[name], plain[name]) for name in actual] == [None] * 8
    assert actual["output 0"].dtype == dtype
    assert all(actual[f"gradient of {name}"].dtype == x.dtype for name, x in inputs.items())


def test_a_layer_under_autocast(cpu):
    model, inputs = Decoder(), batch()
    _, expected = on_reference(with_gradients, model, model, *inputs)
    outputs, gradients = with_gradients(torch.autocast("cpu")(model), model, *inputs)
    assert all(y.dtype == torch.bfloat16 for y in outputs)
    for actual, exact in zip(gradients, expected, strict=True):
        assert actual.dtype == torch.float32 and (actual - exact).norm() < 0.05 * exact.norm()


def test_a_float32_memory_takes_a_query_made_under_autocast(cpu):
    layer, (query, keys, _) = attnfast.AdditiveAttention(4, 4, 8), batch()
    memory = layer.prepare(keys)
    with torch.autocast("cpu"):
        actual = layer(query, memory)
    assert_close(actual, layer(query, memory), rtol=0, atol=5e-3)


def test_inference_mode(cpu):
    model = Decoder()
    with torch.inference_mode():
        inputs = batch()
        assert_close(model(*inputs), on_reference(model, *inputs))


def test_deterministic_mode(cpu):
    model, inputs = Decoder(), batch()
    torch.use_deterministic_algorithms(True)
    try:
        actual = with_gradients(model, model, *inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(actual, on_reference(with_gradients, model, model, *inputs))


def test_anomaly_detection_finds_nothing_in_an_empty_row(cpu):
    model, (query, keys, _) = Decoder(), batch()
    arguments = model, model, query, keys, torch.tensor([3, 0])
    with torch.autograd.set_detect_anomaly(True):
        assert_close(with_gradients(*arguments), on_reference(with_gradients, *arguments))


def through_state_dict(model):
    file, other = io.BytesIO(), Decoder()
    torch.save(model.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file))
    return other


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_state_dict],
    ids=["deepcopy", "pickle", "state_dict"],
)
def test_copies_of_a_used_model(cpu, duplicate):
    model, inputs = Decoder(), batch()
    expected = with_gradients(model, model, *inputs)
    other = duplicate(model)
    assert_close(with_gradients(other, other, *inputs), expected, rtol=0, atol=0)


def test_forked_data_loader_workers(cpu):
    samples = [cpu.inputs(2, 30, 40, 64, 64) for _ in range(2)]

    def attend(inputs):
        return attnfast.additive_attention(**inputs)[0]

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = [attend(inputs) for inputs in samples]  # starts the parent's thread pool
        loader = torch.utils.data.DataLoader(
            samples, None, num_workers=2, collate_fn=attend, multiprocessing_context="fork"
        )
        assert_close(list(loader), expected)
    finally:
        torch.set_num_threads(threads)


def test_distributed_data_parallel():
    assert_two_processes_agree("tests.pytorch.distributed_worker")
