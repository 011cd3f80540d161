"""Which methods of a model may be a decoder's step, and the wrappers that take their calls.

A wrapper stands on the class, so a copy or a replica of a module never calls another's method. For
a module that is not served it only passes the call on.
"""

import collections
import contextlib
import functools
import inspect
import os
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from attnfast.core import torch_internals
from attnfast.core.modules import names_in
from attnfast.core.torch_internals import own_buffers, own_parameters, submodules
from attnfast.integrations.serving import LAYERS, serve
from attnfast.runtime.state import thread

Method = tuple[type, str]  # the class that defines it, and its name

_SERVED_AS_THEY_ARE = (*LAYERS, nn.Sequential)
_OF_LIBRARIES = ("builtins.", "torch.", "attnfast.layers.", "attnfast.int8.", "attnfast.rnnsearch.")
_NO_PLAIN_CALL = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module, tuple[str, ...]]]:
    """The modules with weights, each with its name and those of its methods that may use them."""
    has_weights: dict[int, bool] = {}
    found = []
    for name, module in reversed(list(model.named_modules())):
        parts = submodules(module).items()
        children = [key for key, x in parts if has_weights.get(id(x), x is not None)]
        # A scripted module's tables cannot be iterated.
        used = (*own_parameters(module).keys(), *own_buffers(module).keys(), *children)
        has_weights[id(module)] = bool(used)
        if used and (names := _names_of_methods(type(module), used)):
            found.append((name, module, names))
    return reversed(found)


# By class, and then by the names of an instance's weights and submodules.
_known: weakref.WeakKeyDictionary[type, dict[object, tuple[str, ...]]] = weakref.WeakKeyDictionary()


def _names_of_methods(kind: type, attributes: tuple[str, ...]) -> tuple[str, ...]:
    known = _known.setdefault(kind, {})
    if attributes not in known:
        reads: dict[str, set[str]] = collections.defaultdict(set)
        for base in filter(_is_users, kind.__mro__):
            for name, x in vars(base).items():
                if _is_plain_method(x) and not name.startswith("__"):
                    reads[name] |= names_in(inspect.unwrap(x).__code__)
        names = {"forward"} if _owners(kind, "forward") else set()
        while more := {x for x in reads if reads[x] & {*attributes, *names}} - names:
            names |= more
        known[attributes] = tuple(sorted(names))
    return known[attributes]


def _is_users(kind: type) -> bool:
    return not f"{kind.__module__}.".startswith(_OF_LIBRARIES)


def _is_plain_method(x: object) -> bool:
    if not isinstance(x, types.FunctionType):
        return False
    inner = inspect.unwrap(x)
    return isinstance(inner, types.FunctionType) and not inner.__code__.co_flags & _NO_PLAIN_CALL


def _owners(kind: type, name: str) -> list[type]:
    """The classes that define a method, since each may hand its work to the one it overrides."""
    of_torch = _SERVED_AS_THEY_ARE if name == "forward" else ()
    return [x for x in kind.__mro__ if name in vars(x) and (_is_users(x) or x in of_torch)]


def methods_of(kind: type, names: Iterable[str]) -> list[Method]:
    return [(owner, name) for name in names for owner in _owners(kind, name)]


def methods_among(found: Iterable[tuple[str, nn.Module, tuple[str, ...]]]) -> set[Method]:
    """The methods of some `candidates`."""
    kinds = {(type(module), names) for _, module, names in found}
    return {method for kind in kinds for method in methods_of(*kind)}


# A finaliser may release methods in the middle of anything.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
_uses: collections.Counter[Method] = collections.Counter()
# By the id of the function within. Guards know a wrapper by its identity, so it is made once.
_wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def wrap(methods: Iterable[Method]) -> list[object]:
    """Wrap the methods, until `release` has been called as often as this. Returns the wrappers."""
    wrappers: list[object] = []
    with lock:
        for owner, name in methods:
            _uses[owner, name] += 1
            if _is_plain_method(function := vars(owner).get(name)) and not _wrapped_by(function):
                if (wrapper := _wrappers.get(id(function))) is None:
                    wrapper = _wrappers[id(function)] = _wrapper_of(function, name)
                setattr(owner, name, wrapper)
                wrappers.append(wrapper)
    return wrappers


def release(methods: Iterable[Method]) -> None:
    with lock:
        for owner, name in methods:
            _uses[owner, name] -= 1
            if not _uses[owner, name]:
                del _uses[owner, name]
                # The user may have replaced it meanwhile.
                if function := _wrapped_by(vars(owner).get(name)):
                    setattr(owner, name, function)


def _wrapped_by(wrapper: Any) -> Any:
    """The function in a wrapper. It may have been unpickled, so its code tells."""
    is_wrapper = getattr(getattr(wrapper, "__code__", None), "co_filename", None) == __file__
    return wrapper.__wrapped__ if is_wrapper else None


# Each function's wrapper has lasting code of its own, on which torch.compile counts compilations.
_codes: weakref.WeakKeyDictionary[types.CodeType, types.CodeType] = weakref.WeakKeyDictionary()


class _Calls:
    """What a wrapper uses. Cloudpickle and dill store its closure, but a class only by its name."""

    is_traced, callback = torch.compiler.is_dynamo_compiling, torch_internals.compiler_callback
    thread, serve = thread, serve


@contextlib.contextmanager
def intercepting(model: nn.Module, around: Callable[..., Any]) -> Iterator[None]:
    """Make each call of a model's methods `around(call, *the arguments of serve)`, served or not.

    It changes what the wrappers use, so that at other times they have nothing more to ask.
    """

    def call(function: Any, name: str, module: Any, args: Any, kwargs: Any) -> Any:
        if thread.is_uncounted:
            return function(module, *args, **kwargs)
        return serve(function, name, module, args, kwargs)

    wrapped = methods_among(candidates(model))
    wrap(wrapped)
    calls: Any = _Calls
    calls.thread, calls.serve = (
        types.SimpleNamespace(is_uncounted=False),
        functools.partial(around, call),
    )
    try:
        yield
    finally:
        calls.thread, calls.serve = thread, serve
        release(wrapped)


def _wrapper_of(_function: Any, _name: str) -> Callable[..., Any]:
    # It uses no globals, so that it can have the function's, in which TorchScript looks names up.
    _calls = _Calls

    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _calls.is_traced() or _calls.thread.is_uncounted or _calls.callback() is not None:
            return _function(module, *args, **kwargs)
        return _calls.serve(_function, _name, module, args, kwargs)

    named = method.__code__.replace(co_name=_function.__name__)
    code = _codes.setdefault(_function.__code__, named)
    wrapper: Any = types.FunctionType(code, _function.__globals__, closure=method.__closure__)
    functools.update_wrapper(wrapper, _function).__signature__ = inspect.signature(_function)  # type: ignore[attr-defined]
    return wrapper
