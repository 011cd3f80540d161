"""The private torch APIs that attnfast uses, since any release of torch may change one.

Those of the compiler alone are in `compiler_internals` and attnfast/capture/dynamo.py. If one here
is missing, nothing is captured and, unless only the engine needs it, the layers run the reference.
"""

import contextlib
import functools
import operator
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

missing: list[str] = []
_warnings: list[str] = []


def _find(name: str, stand_in: Any = lambda *_: None) -> Any:
    try:
        return pkgutil.resolve_name(f"torch.{name}")
    except (AttributeError, ImportError):
        missing.append(f"torch.{name}")
        return stand_in


def warn_once(cause: str, consequence: str) -> None:
    """Say that this torch is not what attnfast knows."""
    if not _warnings:
        _warnings.append(cause)
        message = f"attnfast does not know torch {torch.__version__} ({cause}), so {consequence}"
        warnings.warn(f"{message}. A newer attnfast may be faster", RuntimeWarning, stacklevel=2)


# What stands for a tensor while operators are recorded.
STAND_INS = (
    _find("_subclasses.fake_tensor.FakeTensor", ()),
    _find("_subclasses.functional_tensor.FunctionalTensor", ()),
)

# ---- The mode that a call runs in ----

count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
# torch.jit.is_tracing takes five times as long, and every step asks.
is_tracing = _find("_C._is_tracing")
is_profiling = _find("autograd._profiler_enabled")
# The profiler gives a GPU's kernels to the operator that launched them, and none to a
# `record_function`. This scope counts as an operator, and Inductor launches in it too.
profiled_as_operator = _find("_C._profiler._RecordFunctionFast", contextlib.nullcontext)
_are_transforms_active = _find("_C._are_functorch_transforms_active")
_find("autograd.forward_ad._current_level")


_is_any_autocast_enabled = _find("_C._is_any_autocast_enabled")


def autocast_state() -> tuple[Any, ...] | None:
    """What differs between any two settings of autocast for CPUs and for CUDA."""
    if not _is_any_autocast_enabled():
        return None
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return enabled("cpu") and dtype("cpu"), enabled("cuda") and dtype("cuda")


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work, or might be."""
    return _layers_lack_a_name or _are_transforms_active() or forward_ad._current_level >= 0


_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    # In torch 2.11 the public function is true under torch.compile too.
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# ---- The backward pass ----

is_batched_gradient = _find("_C._functorch.is_legacy_batchedtensor")
# A number that no other pass has, or -1 outside one.
current_backward_pass = _find("_C._current_graph_task_id")
_queue_callback = _find("autograd.Variable._execution_engine.queue_callback")
_top_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")


def in_compiled_autograd() -> bool:
    """Also in the parts of such a pass that run uncompiled, after a graph break."""
    if torch.compiler.is_compiling():
        return True
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(getattr(module, "in_compiled_autograd_region", True))


def after_backward_pass(callback: Callable[[], Any]) -> None:
    _queue_callback(callback)


def has_saved_tensor_hooks() -> bool:
    """Checkpointing has them, in the forward and when it runs that again."""
    return _top_saved_tensor_hooks(True) is not None


# ---- Tensors and modules ----

version: Callable[[Tensor], int] = operator.attrgetter("_version")
_has_storage = _find("_C._has_storage", lambda x: x.layout == torch.strided)


def storage_of(tensor: Tensor) -> int | None:
    """What all views of one storage have in common. A sparse tensor has none."""
    return tensor.untyped_storage()._cdata if _has_storage(tensor) else None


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


MODULE_TABLES = own_parameters, own_buffers, submodules


def unstored_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


_CONVOLUTIONS = _find("nn.Conv1d._conv_forward"), _find("nn.Conv2d._conv_forward")


def overrides_convolution(conv: nn.Conv1d | nn.Conv2d) -> bool:
    """Subclasses often change this method, which `forward` calls, and not `forward`."""
    return getattr(type(conv), "_conv_forward", None) not in _CONVOLUTIONS


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(forward or backward)


def has_older_backward_hook(module: nn.Module) -> bool:
    """Whether it has one from `register_backward_hook`, and not `register_full_backward_hook`."""
    return bool(module._backward_hooks) and not module._is_full_backward_hook


# Whether a hook is registered for all modules.
has_global_hooks = _find("nn.modules.module._has_any_global_hook", lambda: True)
_linear = _find("_C._nn.linear")


def has_torchs_linear() -> bool:
    return torch.nn.functional.linear is _linear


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


if torch.backends.cuda.is_built():
    _find("_C._cuda_getCurrentRawStream"), _find("_C._cuda_getDevice")
_find("ops.aten._thnn_fused_gru_cell"), _find("ops.aten._thnn_fused_lstm_cell")
_layers_lack_a_name = bool(missing)
if _layers_lack_a_name:
    warn_once(f"it lacks {missing[0]}", "attnfast runs in plain PyTorch")

# ---- The layers need none of these ----

# A copy that shares its memory until either is written, through any alias.
copy_on_write = _find("_lazy_clone", torch.clone)
is_unwritten = _find("_C._is_cow_tensor")

_count_function_modes = _find("_C._len_torch_function_stack")
_function_mode_at = _find("_C._get_function_stack_at")


def innermost_function_mode() -> object:
    count = _count_function_modes()
    return _function_mode_at(count - 1) if count else None


def function_mode_name() -> str | None:
    """Names an active TorchFunctionMode, other than the one that sets the default device."""
    for index in range(_count_function_modes()):
        name = type(_function_mode_at(index)).__name__
        if name != "DeviceContext":
            return name
    return None


# None unless the Python functions that are called now would be compiled.
compiler_callback = _find("_C._dynamo.eval_frame.get_eval_frame_callback")


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Make no events for this thread's operators."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


INTERCEPTED_CALL = "_compiled_call_impl"


@contextlib.contextmanager
def intercepting_module_calls(around: Callable[..., Any]) -> Iterator[None]:
    """Make each call of a module `around(module, call, args, kwargs)`, outside `torch.compile`.

    It takes the place that `Module.compile` fills. Unlike a hook, that fails no guard of Dynamo's.
    """

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or compiler_callback() is not None:
            return module._call_impl(*args, **kwargs)
        return around(module, module._call_impl, args, kwargs)

    frames: Any = torch._C._dynamo.eval_frame
    uncompiled = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(call.__code__, uncompiled)
    before, nn.Module._compiled_call_impl = nn.Module._compiled_call_impl, call
    try:
        yield
    finally:
        nn.Module._compiled_call_impl = before


def edited_arguments(aten_operator: Any) -> list[str]:
    arguments = aten_operator._schema.arguments
    return [x.name for x in arguments if x.alias_info is not None and x.alias_info.is_write]


def compile_by_default(
    graph: fx.GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any]
) -> Callable[..., Any]:
    try:
        from torch._inductor import compile, list_mode_options
    except ImportError as error:
        warn_once(repr(error), "the compile backend leaves out Inductor")
        return graph
    return compile(graph, list(inputs), {**list_mode_options(mode or "default"), **options})
