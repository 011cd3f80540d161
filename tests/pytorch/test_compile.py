"""torch.compile, and the other things that record operators."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import attnfast
from attnfast.core import operators
from attnfast.core.operands import KINDS
from tests.pytorch.common import Decoder, batch, on_reference, with_gradients


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def recording(graphs):
    def record(graph, _):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    return aot_autograd(fw_compiler=record)


def test_one_fused_graph_serves_all_lengths(cpu):
    model, graphs = Decoder(), []
    compiled = torch.compile(model, backend=recording(graphs), fullgraph=True, dynamic=True)
    for sizes in [(2, 3, 5), (3, 7, 9), (5, 30, 41), (2, 2, 2)]:
        inputs = batch(*sizes)
        expected = on_reference(with_gradients, model, model, *inputs)
        assert_close(with_gradients(compiled, model, *inputs), expected, rtol=1e-4, atol=1e-5)
    forward, backward = graphs
    assert {"attnfast.attend.default", "attnfast.scores.default"} <= forward
    assert "attnfast.attend_backward.default" in backward
    assert "aten.tanh.default" not in forward


def test_inductor(cpu):
    model, inputs = Decoder(), batch()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    expected = on_reference(with_gradients, model, model, *inputs)
    assert_close(with_gradients(compiled, model, *inputs), expected)
    with pytest.raises(ValueError, match=r"key_lengths .* got 6"):
        compiled(*inputs[:2], torch.tensor([6, 1]))


def test_a_memory_passes_in_and_out_of_compiled_code(cpu):
    given = cpu.inputs(2, 3, 5, 8, 6) | {"bias": torch.randn(2, 3, 5, 8)}
    mask = torch.rand(2, 3, 5) < 0.7

    def prepare(key, value, weight):
        return attnfast.prepare(key, value, weight, key_lengths=[5, 3])

    def step(memory, query, bias):
        return memory.select([1, 0]).attend(query, mask=mask, key_bias=bias, need_weights=True)

    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    query, *inputs, bias = leaves = [x.requires_grad_() for x in given.values()]

    def run(prepare, step):
        outputs = step(prepare(*inputs), query, bias)
        return outputs, torch.autograd.grad(sum(y.square().sum() for y in outputs), leaves)

    expected = on_reference(run, prepare, step)
    assert_close(run(prepare, compiled(step)), expected)
    assert_close(run(compiled(prepare), step), expected)


def test_compiled_code_reads_the_snapshot(cpu):
    query, key, value, weight = cpu.inputs(2, 3, 5, 8, 6).values()
    memory = attnfast.prepare(key, value, weight)
    step = torch.compile(memory.attend, backend="eager", fullgraph=True)
    step(query)
    key.neg_()
    assert_close(step(query), attnfast.additive_attention(query, -key, value, weight))


def test_compiled_code_follows_use_backend():
    graphs, inputs = [], (torch.ones(2, 3, 4), torch.ones(2, 5, 4), torch.ones(4))
    compiled = torch.compile(attnfast.additive_scores, backend=recording(graphs), fullgraph=True)
    compiled(*inputs)
    on_reference(compiled, *inputs)
    assert ["attnfast.scores.default" in graph for graph in graphs] == [True, False]


def test_broadcasting_masks_and_dropout_compile(cpu):
    def run(query, key, weight, mask):
        return attnfast.additive_attention(query, key, key, weight, mask=mask, dropout_p=0.5)[0]

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = torch.randn(3, 2, 4, 8), torch.randn(2, 5, 8), torch.randn(2, 8)
    for mask in (torch.rand(3, 1, 4, 5) < 0.7, torch.rand(1, 2, 1, 5) < 0.7):
        torch.manual_seed(0)
        expected = on_reference(run, *inputs, mask)
        torch.manual_seed(0)
        assert_close(compiled(*inputs, mask), expected)


def test_a_transform_inside_compiled_code_is_not_zero():
    inputs = torch.randn(2, 3, 4), torch.randn(2, 5, 4), torch.randn(4)

    def tangent(*inputs):
        return torch.func.jvp(attnfast.additive_scores, inputs, inputs)[1]

    assert_close(torch.compile(tangent, backend="aot_eager")(*inputs), tangent(*inputs))


@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(extras):
    shapes = (2, 3, 8), (2, 5, 8), (2, 5, 6), (2, 8), (2, 3, 5, 8)
    query, key, value, weight, bias = (torch.randn(s, requires_grad=True) for s in shapes)
    mask, options = torch.rand(2, 3, 5) < 0.7, ("tanh", 0.0, "cpu")
    scored = {"query": query, "key": key, "score_vector": weight}
    scored |= {"key_bias": bias} if extras else {}
    attended = scored | {"value": value}
    if extras:
        attended |= {"dropout": torch.rand(2, 3, 5), "live": mask.any(1), "mask": mask}
    reports = [
        torch.library.opcheck(operators.attend, (*map(attended.get, KINDS), *options, True)),
        torch.library.opcheck(operators.scores, (*map(scored.get, KINDS), *options)),
        torch.library.opcheck(operators.cache_keys, (key.detach(), *options)),
    ]
    assert all(result == "SUCCESS" for report in reports for result in report.values())


@pytest.mark.parametrize(
    "mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"]
)
def test_tensors_without_data(mode):
    with mode():
        model = Decoder()
        outputs, gradients = with_gradients(model, model, *batch())
    assert [y.shape for y in outputs] == [(2, 4), (2, 3, 5), (2, 5)]
    assert [g.shape for g in gradients] == [p.shape for p in model.parameters()]


def test_a_dispatch_mode_sees_the_operators(cpu):
    seen = set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(str(function))
            return function(*args, **kwargs or {})

    model, inputs = Decoder(), batch()
    with Watch():
        actual = with_gradients(model, model, *inputs)
    assert {"attnfast.attend.default", "attnfast.attend_backward.default"} <= seen
    assert_close(actual, on_reference(with_gradients, model, model, *inputs))


def test_a_tensor_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    query, key, weight = torch.randn(2, 3, 4), torch.randn(2, 5, 4), torch.randn(4)
    actual, _ = attnfast.prepare(key, key, weight).attend(query.as_subclass(Tagged))
    assert type(actual) is Tagged
    assert torch.allclose(
        actual, attnfast.additive_attention(query, key, key, weight)[0], atol=1e-6
    )


@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_layers_are_one_graph_without_gradients(cpu, int8):
    parts = torch.nn.ModuleList([attnfast.AdditiveAttention(6, 6, 6), torch.nn.GRUCell(6, 6)])
    attention, cell = attnfast.quantize(parts) if int8 else parts

    def step(hidden, keys):
        return cell(attention(hidden, keys, key_lengths=[5, 3])[0], hidden)

    given = torch.randn(2, 6), torch.randn(2, 5, 6)
    actual = torch.compile(step, backend="aot_eager", fullgraph=True)(*given)
    assert cpu.kernels_run == ({"attend", "linear", "cell"} if int8 else {"attend"})
    torch.testing.assert_close(actual, step(*given))


@pytest.mark.slow
@pytest.mark.parametrize("edited", range(3))
def test_an_input_that_is_edited_after_attention_to_its_clone(cpu, edited):
    """Inductor drops the clone. With two batch dimensions it would save a view of the input."""

    def function(*inputs):
        context = attnfast.additive_attention(*[x.clone() for x in inputs])[0]
        inputs[edited].mul_(2)
        return context

    shapes = (2, 2, 3, 8), (2, 2, 5, 8), (2, 2, 5, 4), (8,)
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    losses = [
        f(*[x * 1 for x in leaves]).square().sum() for f in (function, torch.compile(function))
    ]
    assert_close(*[torch.autograd.grad(loss, leaves) for loss in losses])
