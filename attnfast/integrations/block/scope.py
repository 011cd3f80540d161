"""Opens and closes a block, and takes over the calls of its model's modules.

While any block is open it wraps the call of `nn.Module` itself, and changes no model. So copies,
pickles, replicas and other threads see the model as it is.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from attnfast.core import torch_internals
from attnfast.core.deferred import weights as deferred_weights
from attnfast.core.parts import is_unobserved
from attnfast.core.torch_internals import MODULE_CALL
from attnfast.integrations.block import modules
from attnfast.integrations.block.operations import Workspace, current
from attnfast.integrations.block.report import PASSED_OVER, Report, Site

_PLAIN = (Tensor, nn.Parameter)
# They choose their own path by the types of their inputs, or run no Python.
_OPAQUE = (
    nn.MultiheadAttention,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
    torch_internals.compiled_module_type(),
    torch.jit.ScriptModule,
)


@functools.lru_cache(1024)
def _role_of(kind: type) -> Any:
    """The class of torch's as which it is served, or a word for any other module."""
    served = next((served for served in modules.SERVED if issubclass(kind, served)), None)
    if served or issubclass(kind, _OPAQUE):
        return served or "opaque"
    is_torchs = kind.__module__.startswith("torch.nn.modules.")
    return "operator" if is_torchs and kind is not nn.Sequential else "other"


class Block(Workspace):
    def __init__(self, model: nn.Module, outer: "Block | None") -> None:
        super().__init__()
        self.model, self.report, self.depth = model, Report(), 0
        self.sites |= outer.sites if outer else {}
        self.is_sharded: bool = outer is not None and outer.is_sharded
        for name, module in model.named_modules():
            if _role_of(cast(Any, type(module))) != "operator" or module is model:
                earlier = self.sites[id(module)].reports if id(module) in self.sites else []
                self.sites[id(module)] = Site(module, name or "the model", [*earlier, self.report])
                self.is_sharded |= hasattr(type(module), "reshard")

    def call(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, role = site.module, _role_of(cast(Any, type(site.module)))
        if role == "opaque":
            with _entered(None):
                return _plain_call(module, *args, **kwargs)
        if type(role) is str:
            modules.mark_arguments(self, site, args)
        elif not is_unobserved(module, role):
            site.note(PASSED_OVER, "it has hooks, or a forward of its own")
        elif module is not self.model:
            serve, most_arguments = modules.SERVED[role]
            result, site.is_busy = NotImplemented, False
            if not kwargs and 0 < len(args) <= most_arguments:
                result = serve(self, site, *args)
                if not site.is_busy and type(args[0]) in _PLAIN:
                    site.habits.rest(args[0].shape)
            return _plain_call(module, *args, **kwargs) if result is NotImplemented else result
        self.depth += 1
        try:
            return _plain_call(module, *args, **kwargs)
        finally:
            self.depth -= 1
            if self.depth == 0 or module is self.model:
                self._end_call()

    def _end_call(self) -> None:
        self.pending.settle("it is kept or returned")
        if self.is_sharded:
            # FSDP reduces a gradient when the backward leaves the call, so none may come later.
            self.holdings.clear()
            if deferred_weights.scope.tokens:
                deferred_weights.scope.tokens.clear()


_lock = threading.Lock()
_open_blocks = 0
_plain_call = getattr(nn.Module, MODULE_CALL)


@torch_internals.never_compiled_alone
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    block: Any = None if torch.compiler.is_dynamo_compiling() else current.workspace
    site = block and block.sites.get(id(module))
    if site and torch_internals.compiler_callback() is None:
        habits = site.habits
        if habits.rests and args and type(args[0]) in _PLAIN and args[0].shape == habits.rests_on:
            habits.rests -= 1
        else:
            return block.call(site, args, kwargs)
    return _plain_call(module, *args, **kwargs)


@contextlib.contextmanager
def _entered(block: Block | None) -> Iterator[None]:
    outer, current.workspace = current.workspace, block
    try:
        if outer is not None:
            outer.pending.settle("a compiled or nested part comes between its steps")
        yield
    finally:
        current.workspace = outer


@contextlib.contextmanager
def _taking_calls() -> Iterator[None]:
    global _open_blocks, _plain_call
    with _lock:
        if _open_blocks == 0:
            _plain_call = getattr(nn.Module, MODULE_CALL)
            setattr(nn.Module, MODULE_CALL, _call)
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                setattr(nn.Module, MODULE_CALL, _plain_call)


@contextlib.contextmanager
def opened(model: nn.Module) -> Iterator[Report]:
    outer: Any = current.workspace
    block = Block(model, outer)
    with _taking_calls(), _entered(block), deferred_weights.deferring({}):
        try:
            yield block.report
        finally:
            block.pending.settle("it outlives the block")
            block.holdings.clear()
