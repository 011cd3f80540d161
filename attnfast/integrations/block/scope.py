"""Opens and closes a block, and takes over the calls of its model's modules.

It wraps `nn.Module.__call__` while any block is open, and changes nothing in a model. So copies,
pickles, replicas and other threads see the model as it is.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from attnfast.core import torch_internals
from attnfast.core.parts import is_unobserved
from attnfast.decoding import deferral
from attnfast.integrations.block import modules
from attnfast.integrations.block.operations import Workspace, current
from attnfast.integrations.block.report import PASSED_OVER, Report, Site
from attnfast.integrations.block.tensors import Lazy

# They choose their own path by the types of their inputs, or run no Python.
_OPAQUE = (
    nn.MultiheadAttention,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
    torch_internals.compiled_module_type(),
    torch.jit.ScriptModule,
)


@functools.lru_cache(1024)
def _served_kind(kind: type) -> type[nn.Module] | None:
    return next((served for served in modules.SERVED if issubclass(kind, served)), None)


class Block(Workspace):
    def __init__(self, model: nn.Module, outer: "Block | None") -> None:
        super().__init__()
        self.model, self.report, self.depth = model, Report(), 0
        self.sites |= outer.sites if outer else {}
        self.is_sharded = outer is not None and outer.is_sharded
        for name, module in model.named_modules():
            earlier = self.sites[id(module)].reports if id(module) in self.sites else []
            self.sites[id(module)] = Site(module, name or "the model", [*earlier, self.report])
            self.is_sharded |= hasattr(type(module), "reshard")

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site = self.sites.get(id(module))
        if site is None:
            return _plain_call(module, *args, **kwargs)
        kind = _served_kind(type(module))
        if torch_internals.is_compiled(module) or (kind is None and isinstance(module, _OPAQUE)):
            with _entered(None):
                return _plain_call(module, *args, **kwargs)
        if kind is not None and module is not self.model and is_unobserved(module, kind):
            serve, most_arguments = modules.SERVED[kind]
            result = NotImplemented
            if not kwargs and 0 < len(args) <= most_arguments:
                result = serve(self, site, *args)
            return _plain_call(module, *args, **kwargs) if result is NotImplemented else result
        if torch_internals.has_hooks(module) or torch_internals.has_global_hooks():
            if kind is not None:
                site.note(PASSED_OVER, "it has hooks")
            if Lazy in map(type, args):
                self.pending.settle(f"{site.name} has hooks")
        else:
            modules.mark_arguments(self, site, args)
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
            if deferral.scope.filings:
                deferral.scope.filings.clear()


_lock = threading.Lock()
_open_blocks = 0
_plain_call = nn.Module.__call__


@torch_internals.never_compiled_alone
def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or torch_internals.compiler_callback() is not None:
        return _plain_call(module, *args, **kwargs)
    block: Any = current.workspace
    if block is None:
        return _plain_call(module, *args, **kwargs)
    return block.call(module, args, kwargs)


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
            _plain_call, nn.Module.__call__ = nn.Module.__call__, _call  # type: ignore[method-assign,assignment]
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                nn.Module.__call__ = _plain_call  # type: ignore[method-assign]


@contextlib.contextmanager
def opened(model: nn.Module) -> Iterator[Report]:
    outer: Any = current.workspace
    block = Block(model, outer)
    with _taking_calls(), _entered(block), deferral.deferring():
        try:
            yield block.report
        finally:
            block.pending.settle("it outlives the block")
            block.holdings.clear()
