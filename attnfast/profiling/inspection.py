"""Watches one eager run for products that repeat their input, and for waits for a GPU."""

import collections
import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnfast.capture.site import is_start_of
from attnfast.core.torch_internals import viewed_tensor
from attnfast.profiling.machine import wait_for
from attnfast.profiling.names import ModuleNames, users_line

_PRODUCTS = {"linear", "conv1d", "conv2d", "matmul", "__matmul__", "mm", "bmm", "addmm", "einsum"}
_NETWORKS = ("gru", "lstm", "rnn_tanh", "rnn_relu")
# Without gradients, a trace has only a network's allocations: see `is_traced_whole`.
_INNER_OPERATORS, _OF_A_POSITION = 5, (6, 170)
_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d
_FIRST_CALLS = 4  # a product that has not repeated itself by then is no longer compared


@dataclass
class Product:
    """The calls that one line makes with one weight."""

    line: str
    module: str | None
    weight: str | None  # its name, unless the module is a layer that does nothing else
    calls: int = 0
    repeats: int = 0  # calls whose inputs the last one had too, at least as its first rows
    least_seconds: float = float("inf")  # of those

    @property
    def repeated_ms(self) -> float:
        return 1000 * self.least_seconds * self.repeats


class Inspection(TorchFunctionMode):
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.products: dict[tuple[object, ...], Product] = {}
        self.waits: collections.Counter[str] = collections.Counter()  # by the user's line
        self.operators = 0  # about as many as a trace would hold
        self.has_used_weights = False
        self._weights = {id(x): name for name, x in model.named_parameters()}
        self._last_inputs: dict[int, list[Tensor]] = {}  # by the id of their product
        self._names, self._device, self._is_comparing = ModuleNames(model), device, False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._last_inputs.clear)
            if "torch._dynamo" in sys.modules:  # or the mode would make it compile again
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._device.type == "cuda":
                stack.enter_context(self._noting_waits())
            with self:
                yield

    @contextlib.contextmanager
    def _noting_waits(self) -> Iterator[None]:
        def note(message: Any, *details: Any) -> None:
            if "synchronizing CUDA operation" not in str(message):
                return show(message, *details)
            if not self._is_comparing and (line := users_line(is_direct=True)):
                self.waits[line] += 1

        show, mode = warnings.showwarning, torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            warnings.showwarning = note  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name != "__get__":
            self.operators += _operators_in(name, args)
            self.has_used_weights |= any(id(x) in self._weights for x in args)
        if name not in _PRODUCTS or not (product := self._repeating(args)):
            return function(*args, **(kwargs or {}))
        wait_for(self._device)
        start, result = time.perf_counter(), function(*args, **(kwargs or {}))
        wait_for(self._device)
        product.least_seconds = min(product.least_seconds, time.perf_counter() - start)
        return result

    def _repeating(self, args: Any) -> Product | None:
        """Note a call of a product, and return that if the call repeats its last one."""
        tensors = [x for x in args if type(x) in (Tensor, nn.Parameter)]
        tensors = [x for x in tensors if x.layout == torch.strided and not x.is_nested]
        if (line := users_line()) is None or torch.compiler.is_compiling():
            return None
        weights = [x for x in tensors if id(viewed_tensor(x)) in self._weights]
        key = line, *[(id(viewed_tensor(x)), x.storage_offset()) for x in weights]
        if (product := self.products.get(key)) is None:
            weight = [viewed_tensor(x) for x in weights if x.dim() > 1][-1:]
            module = self._names.owner_among(weight)
            is_a_layer = isinstance(self._names.modules.get(module or ""), _LAYERS)
            name = None if is_a_layer or not weight else self._weights[id(weight[0])]
            product = self.products[key] = Product(line, module, name)
        product.calls += 1
        last = self._last_inputs.pop(id(product), [])
        if product.calls > _FIRST_CALLS and not product.repeats:
            return None
        # The sums of a weight's rows tell whether it has changed, and take less room than a copy.
        matrices = {id(x) for x in weights if x.dim() == 2}
        inputs = [x.detach().sum(-1) if id(x) in matrices else x.detach() for x in tensors]
        self._is_comparing = True
        try:
            is_same = len(last) == len(inputs) > 0 and all(map(is_start_of, last, inputs))
        finally:
            self._is_comparing = False
        self._last_inputs[id(product)] = last if is_same else list(map(Tensor.clone, inputs))
        product.repeats += is_same
        return product if is_same else None


def _operators_in(name: str, args: Any) -> int:
    """A guess at the events of one call of torch, with those of its backward pass."""
    trains = torch.is_grad_enabled()
    if name not in _NETWORKS or not args[0].is_cpu:
        return _INNER_OPERATORS * (4 if trains else 1)
    if isinstance(args[1], Tensor) and not args[1].is_floating_point():  # packed
        positions, (layers, _, _, is_bidirectional) = len(args[1]), args[5:9]
    else:
        layers, _, _, is_bidirectional, batch_first = args[4:9]
        positions = args[0].shape[batch_first]
    return positions * layers * (1 + is_bidirectional) * _OF_A_POSITION[trains]
