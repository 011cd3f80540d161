"""The private torch APIs that attnfast uses, since any release of torch may change one.

Dynamo's are in attnfast/capture/dynamo.py. tests/pytorch/test_torch_internals.py tests each of
these, and that no other module has one.
"""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])

# What stands for a tensor while operators are recorded.
STAND_INS = (FakeTensor, FunctionalTensor)

# ---- The mode that a call runs in ----

count_dispatch_modes = torch._C._len_torch_dispatch_stack
# torch.jit.is_tracing takes five times as long, and every step asks.
is_tracing = torch._C._is_tracing
is_profiling = torch.autograd._profiler_enabled
# The profiler gives a GPU's kernels to the operator that launched them, and none to a
# `record_function`. This scope counts as an operator, and Inductor launches in it too.
profiled_as_operator = torch._C._profiler._RecordFunctionFast


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    # In torch 2.11 the public function is true under torch.compile too.
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# ---- The backward pass ----

is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
# A number that no other pass has, or -1 outside one.
current_backward_pass = torch._C._current_graph_task_id


def in_compiled_autograd() -> bool:
    """Also in the parts of such a pass that run uncompiled, after a graph break."""
    if torch.compiler.is_compiling():
        return True
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(module.in_compiled_autograd_region)


def after_backward_pass(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_saved_tensor_hooks() -> bool:
    """Checkpointing has them, in the forward and when it runs that again."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


# ---- Tensors and modules ----

version: Callable[[Tensor], int] = operator.attrgetter("_version")


def storage_of(tensor: Tensor) -> int | None:
    """What all views of one storage have in common. A sparse tensor has none."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def viewed_tensor(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    """This and the next two are the module's live tables, which show every later change."""
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, Any]:
    return module._buffers


def submodules(module: nn.Module) -> Mapping[str, Any]:
    return module._modules


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


def overrides_convolution(conv: nn.Conv1d | nn.Conv2d) -> bool:
    """Subclasses often change this method, which `forward` calls, and not `forward`."""
    return type(conv)._conv_forward not in (nn.Conv1d._conv_forward, nn.Conv2d._conv_forward)


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(forward or backward)


# Whether a hook is registered for all modules.
has_global_hooks = torch.nn.modules.module._has_any_global_hook


def has_torchs_linear() -> bool:
    return torch.nn.functional.linear is torch._C._nn.linear


# ---- Native code ----


def native_library() -> str:
    """A file through which the symbols of torch's C interface can be looked up.

    They are in a library that this one needs. `dlsym` searches those too, on Linux and on macOS,
    so neither that library's suffix nor its folder need be known.
    """
    return torch._C.__file__


def current_cuda_stream(device_index: int) -> int:
    """torch.cuda.current_stream would build a Stream, which costs as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def current_cuda_device() -> int:
    return torch._C._cuda_getDevice()


def begin_allocating_from(device_index: int, pool: Any) -> None:
    """In this thread. Each call holds the pool until one of `release_pool`."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device_index, pool)


def end_allocating_from(device_index: int, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(device_index, pool)


def release_pool(device_index: int, pool: Any) -> None:
    torch._C._cuda_releasePool(device_index, pool)


_delay = threading.RLock()


@contextlib.contextmanager
def delaying_device_waits() -> Iterator[None]:
    """One thread at a time is inside. Another's `torch.cuda.synchronize()` begins after that."""

    def delayed(wait: Callable[..., None], *arguments: Any) -> None:
        with _delay:
            wait(*arguments)

    with _delay:
        waits = {
            x: vars(torch._C)[x] for x in ("_cuda_synchronize", "_accelerator_synchronizeDevice")
        }
        try:
            vars(torch._C).update({x: functools.partial(delayed, waits[x]) for x in waits})
            yield
        finally:
            vars(torch._C).update(waits)


def fused_gates(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> Any:
    """The new state of a GRU or an LSTM, by the one launch that torch's cells use on CUDA."""
    if len(state) == 1:
        return torch.ops.aten._thnn_fused_gru_cell(from_input, from_hidden, state[0])[:1]
    return torch.ops.aten._thnn_fused_lstm_cell(from_input, from_hidden, state[1])[:2]


# ---- Watching a call ----


def function_mode_name() -> str | None:
    """Names an active TorchFunctionMode, other than the one that sets the default device."""
    for index in range(torch._C._len_torch_function_stack()):
        name = type(torch._C._get_function_stack_at(index)).__name__
        if name != "DeviceContext":
            return name
    return None


# None unless the Python functions that are called now would be compiled.
compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


# The method that runs a module's hooks and its forward.
MODULE_CALL = "_call_impl"


# ---- The engine and the compile backend ----

DispatchMode = TorchDispatchMode
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# The modules that torch's own functions, as a captured graph calls them, say that they are from.
OPERATOR_MODULES = ("torch._C._linalg", "torch._C._nn", "torch._ops.aten")


# What `tensor.data` is in a captured graph.
DATA_ATTRIBUTE = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


def is_fake(tensor: object) -> bool:
    return type(tensor) is FakeTensor


def edited_arguments(aten_operator: Any) -> list[str]:
    arguments = aten_operator._schema.arguments
    return [x.name for x in arguments if x.alias_info is not None and x.alias_info.is_write]


def named_arguments(
    aten_operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """All of a call's, with the defaults, in the order of the operator's schema."""
    arguments = aten_operator._schema.arguments
    given = dict(zip([x.name for x in arguments], args, strict=False)) | dict(kwargs)
    return {x.name: given.get(x.name, x.default_value) for x in arguments}


@contextlib.contextmanager
def with_fakes_like(example: Tensor) -> Iterator[None]:
    """Run operators on fake tensors like this one, with symbolic sizes."""
    from torch._dispatch.python import enable_python_dispatcher

    assert isinstance(example, FakeTensor)
    with example.fake_mode, enable_python_dispatcher():
        yield


@contextlib.contextmanager
def as_captured(example: Tensor) -> Iterator[None]:
    """As `with_fakes_like`, and without autocast."""
    with torch._C._DisableAutocast(), with_fakes_like(example):
        yield


def compile_by_default(
    graph: fx.GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any]
) -> Callable[..., Any]:
    from torch import _inductor

    settings = {**_inductor.list_mode_options(mode or "default"), **options}
    return _inductor.compile(graph, list(inputs), settings)
