"""Runs a model under torch's profiler, with an event for each of its modules and operations."""

import contextlib
import enum
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.profiler import ProfilerActivity

from attnfast.core import events, torch_internals
from attnfast.core.events import Event, Sizes
from attnfast.int8.layers import Int8Module
from attnfast.integrations import methods
from attnfast.profiling import work
from attnfast.profiling.names import OUTSIDE, ModuleNames, users_line
from attnfast.program.ir import Operation
from attnfast.runtime.state import thread

_event = torch_internals.profiled_as_operator


class Kind(enum.Enum):
    MODULE = "a call of a module or of one of its methods, as written"
    OPERATION = "a part of a compiled step"
    KERNEL = "a kernel that reads a module's weight, perhaps without a call of that module"


class Label(NamedTuple):
    kind: Kind
    modules: tuple[str, ...] = ()
    operation: Operation | None = None


class Recorder(events.Events):
    """Its events have the names of their parts, and `labels` says what each of those is."""

    def __init__(self, model: nn.Module, counts_work: bool = False) -> None:
        """Counting is slow, and runs what each CUDA graph has recorded in that graph's place."""
        self.labels: dict[str, Label] = {}
        self.hidden_bytes = 0  # the most that a step held without the profiler's knowing
        self._model, self._names, self._counts_work = model, ModuleNames(model), counts_work
        self._module: object = None  # the innermost one that is running
        self._method_call: tuple[Any, ...] = ()  # the latest, which may be served
        self._step: tuple[Any, Mapping[str, Any]] = None, {}  # a search's capture and call
        self._known: dict[tuple[int, int], tuple[str, Operation]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        plain, events.current = events.current, self
        try:
            with (
                torch_internals.intercepting_module_calls(self._call_module),
                methods.intercepting(self._model, self._call_method),
            ):
                yield
        finally:
            events.current = plain

    def _call_module(self, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        if not events.is_profiling():  # it is another thread's
            return call(*args, **kwargs)
        return self._within(module, "forward", call, args, kwargs)

    def _call_method(self, call: Any, function: Any, name: str, module: Any, *given: Any) -> Any:
        if not events.is_profiling():
            return call(function, name, module, *given)
        self._method_call = function, module, *given
        if name == "forward" and module is self._module:
            return call(function, name, module, *given)
        return self._within(module, name, call, (function, name, module, *given), {})

    def _within(self, module: nn.Module, method: str, call: Any, args: Any, kwargs: Any) -> Any:
        outer, name = self._module, self._names.of_call(module, method)
        if name is None and outer is not None:  # it belongs to the module that called it
            return call(*args, **kwargs)
        name = name or f"{type(module).__name__} {OUTSIDE}"
        if name not in self.labels:
            self.labels[name] = Label(Kind.MODULE, (self._names.paths.get(id(module), name),))
        self._module = module
        try:
            with self.stage(name):
                if isinstance(module, nn.RNNBase) and args and is_traced_whole(module, args[0]):
                    return self._as_one_operator(module, call, args, kwargs)
                return call(*args, **kwargs)
        finally:
            self._module = outer

    def _as_one_operator(self, network: nn.RNNBase, call: Any, args: Any, kwargs: Any) -> Any:
        done = work.of_network(network, args[0])._asdict() if self._counts_work else {}
        with _event("attnfast recurrent network", (), done), torch_internals.unprofiled():
            return call(*args, **kwargs)

    def kernel(self, kernel: str, tensors: Mapping[str, Tensor]) -> Event:
        name = f"attnfast {kernel} kernel"
        if (module := self._names.owner_among(tensors.values())) is not None:
            self.labels[name := f"{module}: {kernel}"] = Label(Kind.KERNEL, (module,))
        if not self._counts_work:
            return self.stage(name)
        return _event(name, (), work.of_kernel(kernel, tensors)._asdict())

    def operation(self, operation: Operation, sizes: Sizes) -> Event:
        key = id(operation), id(self._method_call[1]) if thread.running else 0
        if (known := self._known.get(key)) is None:
            modules = self._modules_of(operation)
            # A layer that is served alone has no line of the user's within it.
            line = operation.line or (users_line() if thread.running else None)
            name = operation._replace(module=" + ".join(filter(None, modules)), line=line).label()
            self.labels[name] = Label(Kind.OPERATION, modules, operation)
            known = self._known[key] = name, operation  # which keeps its id taken
        if not (self._counts_work and operation.arguments):
            return self.stage(known[0])
        return _event(known[0], (), work.of_operation(operation, sizes)._asdict())

    def _modules_of(self, operation: Operation) -> tuple[str, ...]:
        paths, (capture, local) = self._names.paths, self._step
        if thread.running:
            capture = thread.running[0]
            local = dict(
                zip(("function", "module", "args", "kwargs"), self._method_call, strict=True)
            )
        if capture is None:
            return (operation.module,)
        found = [paths.get(id(capture.module_at(x, local))) for x in operation.sources]
        if found and None not in found:
            return tuple(map(str, found))
        owner = (
            local["module"] if thread.running else getattr(local["context"][1], "__self__", None)
        )
        return (".".join(filter(None, [paths.get(id(owner)), operation.module])),)

    def replay(self, graph: Callable[[], object], recorded_work: Callable[[], object]) -> None:
        super().replay(recorded_work if self._counts_work else graph, recorded_work)

    def note_step(self, capture: Any, local: Mapping[str, Any]) -> None:
        self._step = capture, local
        self._known = {key: known for key, known in self._known.items() if key[1]}

    def note_memory(self, nbytes: int) -> None:
        self.hidden_bytes = max(self.hidden_bytes, nbytes)


def is_traced_whole(network: nn.RNNBase, sequences: Any) -> bool:
    """Whether to leave out a network's operators, of which a CPU calls dozens for each position."""
    rows = sequences.data if isinstance(sequences, PackedSequence) else sequences
    is_torchs = isinstance(rows, Tensor) and rows.is_cpu and not isinstance(network, Int8Module)
    return is_torchs and not torch.is_grad_enabled() and work.positions_in(network, sequences) > 1


class NvtxRecorder(Recorder):
    """Its modules and operations are NVTX ranges too."""

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        with torch.cuda.nvtx.range("{}", name), super().stage(name):
            yield


@contextlib.contextmanager
def torch_profiler(device: torch.device, with_shapes: bool = False) -> Iterator[Any]:
    """With shapes, it also records what a CPU allocates."""
    # These torches never see a GPU again, if the first profile of a process leaves it out.
    is_at_risk = "2.12" <= torch.__version__ < "2.16" and torch.cuda.is_available()
    with_gpu = device.type == "cuda" or is_at_risk
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * with_gpu]
    with contextlib.ExitStack() as stack:
        if "KINETO_LOG_LEVEL" not in os.environ:
            os.environ["KINETO_LOG_LEVEL"] = "6"  # it would log each start and stop
            stack.callback(os.environ.pop, "KINETO_LOG_LEVEL", None)
        memory = with_shapes and device.type == "cpu"
        profiler = torch.profiler.profile(
            activities=activities, record_shapes=with_shapes, profile_memory=memory
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")  # there is one cycle
            stack.enter_context(profiler)
        yield profiler
