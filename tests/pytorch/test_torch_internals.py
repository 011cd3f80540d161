"""Each private part of torch still does what attnfast relies on."""

import ast
import ctypes
import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import sympy
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.functions import FloorDiv
from torch.utils.flop_counter import FlopCounterMode

from attnfast.core import compiler_internals
from attnfast.core import torch_internals as internals
from attnfast.core.cells import apply_gates
from attnfast.runtime.gpu import cuda_runtime as runtime
from tests.pytorch.common import needs_jit

ROOT = Path(__file__).parents[2]
# Of NamedTuple, argparse and sys.
NOT_PRIVATE = {
    "_replace",
    "_make",
    "_asdict",
    "_fields",
    "_ArgumentGroup",
    "_getframe",
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_no_other_module_uses_a_private_name_that_it_does_not_define():
    paths = [*(ROOT / "attnfast").glob("**/*.py"), *(ROOT / "triton_kernels").glob("*.py")]
    used, defined = set(), set(NOT_PRIVATE)
    of_the_tracer = [
        ROOT / "attnfast/capture" / x
        for x in ("dynamo.py", "dynamo_guards.py", "floats.py", "fake_shapes.py")
    ]
    for path in set(paths) - {
        Path(internals.__file__),
        Path(compiler_internals.__file__),
        *of_the_tracer,
    }:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                (defined if isinstance(node.ctx, ast.Store) else used).add(node.attr)
            elif isinstance(node, ast.FunctionDef | ast.Name):
                defined.add(node.name if isinstance(node, ast.FunctionDef) else node.id)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(x.name for x in node.names)]
                used.update(part for name in names for part in name.split("."))
    assert {name for name in used - defined if is_private(name)} == set()


@pytest.mark.parametrize("module", [internals, compiler_internals])
def test_every_name_is_tested_here(module):
    source, tests = Path(module.__file__).read_text(), Path(__file__).read_text()
    names = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names |= {
                x.id
                for x in ast.walk(node)
                if type(getattr(x, "ctx", 0)) is ast.Store and isinstance(x, ast.Name)
            }
    untested = {x for x in names if not is_private(x) and f"internals.{x}" not in tests}
    assert untested <= {"Function"}


def test_nothing_is_missing(monkeypatch):
    assert internals.missing == []
    monkeypatch.setattr(internals, "_warnings", [])
    with pytest.warns(RuntimeWarning, match="does not know torch") as warned:
        internals.warn_once("a cause", "an effect"), internals.warn_once("another", "one")
    assert len(warned) == 1


def test_a_copy_on_write():
    original = torch.ones(4)
    copy = internals.copy_on_write(original)
    assert (copy @ copy.clone()).item() == 4 and internals.is_unwritten(copy)
    copy.data[1:].zero_()
    assert not internals.is_unwritten(copy) and original.sum() == 4


def test_sizes_and_numbers_of_a_trace():
    assert compiler_internals.as_python(FloorDiv(sympy.Symbol("n", integer=True), 2)) == "n // 2"
    real = torch.tensor([[1.5]])
    with FakeTensorMode():
        assert compiler_internals.numbers_in(real) == [[1.5]]


def test_what_a_profile_uses():
    layer, calls = nn.ReLU(), []
    with internals.intercepting_module_calls(lambda *x: calls.append(x[0]) or x[1](*x[2], **x[3])):
        assert layer(-torch.ones(1)) == 0 and getattr(nn.Module, internals.INTERCEPTED_CALL)
    layer(torch.ones(1))
    assert calls == [layer]
    with torch.profiler.profile() as profile:
        with internals.unprofiled():
            torch.eye(1)
        torch.empty(1)
    assert [x.name for x in profile.events() if "aten" in x.name] == ["aten::empty"]


def test_modes():
    assert not (internals.count_dispatch_modes() or internals.is_profiling())
    assert not (internals.is_transformed() or internals.is_tracing())
    with FlopCounterMode(display=False):
        assert internals.count_dispatch_modes() == 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert internals.is_profiling()
        with internals.profiled_as_operator("ours"):
            pass
    assert [x.is_user_annotation for x in profile.events() if x.name == "ours"] == [False]
    with forward_ad.dual_level():
        assert internals.is_transformed()
    assert torch.func.vmap(lambda x: x * internals.is_transformed())(torch.ones(1))


@needs_jit
@pytest.mark.filterwarnings("ignore")
def test_tracing():
    traced = torch.jit.trace(
        lambda x: x * int(internals.is_tracing()), torch.ones(1), check_trace=False
    )
    assert traced(torch.ones(1))


@pytest.mark.parametrize("strict", [False, True])
def test_export_is_told_from_compilation(strict):
    class Model(nn.Module):
        def forward(self, x):
            return x + 1 if internals.is_exporting() else x - 1

    x = torch.zeros(1)
    torch.compiler.reset()
    assert Model()(x) == torch.compile(Model(), backend="eager", fullgraph=True)(x) == -1
    assert torch.export.export(Model(), (x,), strict=strict).module()(x) == 1


def test_a_constant_function_is_run_and_not_traced():
    @internals.constant_when_compiled
    def untraceable():
        return 3 if ROOT.exists() else 0

    assert (
        torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)(torch.ones(1))
        == 3
    )


def test_backward_passes():
    x, seen = torch.ones(2, requires_grad=True), []

    def hook(gradient):
        seen.extend([internals.current_backward_pass(), internals.is_batched_gradient(gradient)])
        internals.after_backward_pass(lambda: seen.append("ended"))

    y = x * 2
    y.register_hook(hook)
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [seen[0], False, "ended", seen[3], True, "ended"] and 0 <= seen[0] != seen[3]
    assert internals.current_backward_pass() == -1


def test_compiled_autograd_is_seen_after_a_graph_break():
    x, seen = torch.ones(1, requires_grad=True), [internals.in_compiled_autograd()]
    x.register_hook(torch.compiler.disable(lambda _: seen.append(internals.in_compiled_autograd())))
    loss = (x * 2).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert seen == [False, True]


def test_tensors():
    x = torch.ones(4)
    view, before = x[1:], internals.version(x)
    view.neg_()
    assert internals.version(x) == before + 1
    assert internals.viewed_tensor(view) is internals.viewed_tensor(x) is x
    assert internals.storage_of(view) == internals.storage_of(x) != internals.storage_of(x + 1)
    assert internals.storage_of(x.to_sparse()) is None


def test_a_modules_tables_are_live():
    module = nn.Module()
    tables = (
        internals.own_parameters(module),
        internals.own_buffers(module),
        internals.submodules(module),
    )
    module.a, module.b, module.c = nn.Parameter(), nn.Buffer(torch.ones(1)), nn.Tanh()
    assert [list(table) for table in tables] == [["a"], ["b"], ["c"]]
    assert tuple([table(module) for table in internals.MODULE_TABLES]) == tables
    module.d = nn.Buffer(torch.ones(1), persistent=False)
    assert internals.unstored_buffers(module) == {"d"}


@pytest.mark.parametrize(
    "kind", ["forward", "forward_pre", "backward", "full_backward", "full_backward_pre"]
)
def test_hooks(kind):
    module = nn.Tanh()
    assert not internals.has_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert internals.has_hooks(module)
    assert internals.forward_pre_hooks(module) == [print] * (kind == "forward_pre")
    assert internals.forward_hooks(module) == [print] * (kind == "forward")
    assert internals.has_older_backward_hook(module) == (kind == "backward")
    assert not internals.has_global_hooks()
    kind = "full_backward" if kind == "backward" else kind  # a process may use only one of the two
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert internals.has_global_hooks()


def test_a_convolution_that_does_something_else():
    class Doubled(nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            return 2 * x

    assert Doubled(1, 1, 1)(torch.ones(1, 1)) == 2
    assert internals.overrides_convolution(Doubled(1, 1, 1))
    assert not internals.overrides_convolution(nn.Conv1d(1, 1, 1))


def test_the_thread_pool_is_exported():
    count = ctypes.c_uint32()
    assert ctypes.CDLL(internals.native_library()).torch_get_num_threads(ctypes.byref(count)) == 0
    assert count.value == torch.get_num_threads()


@pytest.mark.skipif(not torch.version.cuda, reason="torch was built without CUDA")
def test_the_current_stream():
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError):  # and no AttributeError
            internals.current_cuda_stream(0)
        return
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.current_cuda_stream(stream.device.index) == stream.cuda_stream


def test_stand_ins():
    with FakeTensorMode():
        fake = torch.ones(2, 2)
    with FunctionalTensorMode():
        functional = FunctionalTensor.to_functional(torch.ones(1))
    assert isinstance(fake, internals.STAND_INS) and isinstance(functional, internals.STAND_INS)
    assert compiler_internals.is_fake(fake) and not compiler_internals.is_fake(functional)
    with torch.autocast("cpu"), compiler_internals.as_captured(fake):
        product = torch.ones(2, 2) @ fake
    assert compiler_internals.is_fake(product) and product.dtype == torch.float32
    with compiler_internals.with_fakes_like(fake):
        assert compiler_internals.is_fake(torch.ones(1))


def test_a_replaced_linear_shows(monkeypatch):
    assert internals.has_torchs_linear()
    monkeypatch.setattr(nn.functional, "linear", torch.matmul)
    assert not internals.has_torchs_linear()


def test_the_state_of_autocast():
    states = [internals.autocast_state()]
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            states.append(internals.autocast_state())
    assert states[0] is None and len(set(states)) == 3


def test_watching_operators():
    edits = []

    class Watch(compiler_internals.DispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            edits.append(internals.edited_arguments(function))
            return function(*args, **kwargs or {})

    x = torch.ones(1)
    with Watch():
        x.neg().neg_()
    assert edits == [[], ["self"]]
    named = compiler_internals.named_arguments(torch.ops.aten.add.Tensor, [x], {"other": 2})
    assert list(named.items()) == [("self", x), ("other", 2), ("alpha", 1)]
    functions = torch.linalg.vecdot, nn.functional.linear, torch.ops.aten.add
    assert (
        tuple(function.__module__ for function in functions) == compiler_internals.OPERATOR_MODULES
    )
    assert compiler_internals.tree_leaves(
        compiler_internals.tree_map_only(int, str, [1, (2, 0.5)])
    ) == [
        "1",
        "2",
        0.5,
    ]


def test_data_in_a_graph():
    graphs = []
    torch.compile(lambda x: x.data + 1, backend=lambda x, _: graphs.append(x) or x)(torch.ones(1))
    assert compiler_internals.DATA_ATTRIBUTE in [node.target for node in graphs[0].graph.nodes]


def test_the_default_compiler():
    def backend(graph, inputs):
        return internals.compile_by_default(graph, inputs, None, {"fx_graph_cache": False})

    # A view needs no C++, which would take seconds to build.
    assert torch.compile(lambda x: x[1:], backend=backend)(torch.arange(3.0)).tolist() == [1, 2]


def test_hooks_on_saved_tensors():
    assert not internals.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert internals.has_saved_tensor_hooks()


@pytest.mark.parametrize("states", [1, 2])
def test_fused_gates(states):
    products, state = torch.randn(2, 3, 4 * (states + 2)), torch.randn(states, 3, 4)
    if not torch.cuda.is_available():
        with pytest.raises(NotImplementedError, match="'CPU' backend"):  # so its schema fits
            internals.fused_gates(*products, state)
        return
    new = internals.fused_gates(*products.cuda(), state.cuda())
    torch.testing.assert_close([x.cpu() for x in new], list(apply_gates(*products, tuple(state))))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU, or the mock of one")
def test_pools_and_devices():
    device, pool = internals.current_cuda_device(), torch.cuda.graph_pool_handle()
    assert device == torch.cuda.current_device()
    internals.begin_allocating_from(device, pool)
    torch.empty(1, device="cuda")
    internals.end_allocating_from(device, pool)
    for is_held in (True, False):
        torch.cuda.empty_cache()
        assert any(x["segment_pool_id"] == pool for x in torch.cuda.memory_snapshot()) == is_held
        if is_held:
            internals.release_pool(device, pool)

    with ThreadPoolExecutor(1) as other:
        with internals.delaying_device_waits():
            waiting = other.submit(torch.cuda.synchronize)
            assert not wait([waiting], 0.05).done
        waiting.result()


@pytest.mark.skipif(not torch.version.cuda, reason="this torch was built without CUDA")
def test_the_runtime_that_torch_has_loaded_can_be_called():
    names = re.findall(r'(?:_call|_made_by|_function)\("(\w+)"', Path(runtime.__file__).read_text())
    assert len(set(names)) == 8 and all(map(runtime._function, names))


def test_function_modes():
    class Mode(TorchFunctionMode):
        pass

    assert internals.innermost_function_mode() is None
    with torch.device("cpu"):
        assert internals.function_mode_name() is None
        with Mode() as mode:
            assert internals.innermost_function_mode() is mode
            assert internals.function_mode_name() == "Mode"


def test_calls_of_modules_and_the_compiler(monkeypatch):
    seen = []

    def call(module, x):
        seen.append(internals.compiler_callback() is not None)
        return x

    torch._dynamo.eval_frame.skip_code(call.__code__)

    def compiled(x):
        for _ in range(1):  # a break in a loop leaves this frame uncompiled, but not those it calls
            torch._dynamo.graph_break()
            call(None, x)

    torch.compile(compiled, backend="eager")(torch.ones(1))
    monkeypatch.setattr(nn.Module, compiler_internals.MODULE_CALL, call)
    assert nn.Tanh()(torch.ones(1)) == 1 and seen == [True, False]
