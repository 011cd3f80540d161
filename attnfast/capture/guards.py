"""Whether a capture still holds: Dynamo's guards, and ours for the holes in them.

Dynamo trusts torch's own classes. It can miss a method that is replaced on a class or shadowed on a
module, and an attribute that becomes a property. So we watch the namespaces in which the step's
names were looked up. `cache` tests for global hooks, which Dynamo misses too.
"""

import collections
import contextlib
import functools
import gc
import operator
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from attnfast.capture.dynamo import OF_VIEWS, OUR_GLOBALS, Trace, dict_version
from attnfast.core import torch_internals
from attnfast.memory import Memory
from attnfast.runtime.refusal import Refusal, is_users, is_users_function, place_of

# Names that a step uses without spelling them.
_IMPLIED = {"forward", "__call__", "__getattr__", "__getattribute__", torch_internals.MODULE_CALL}
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_CACHED_FUNCTION = type(functools.cache(abs))
_KEYS: Any = type({}.keys())
_is_current = operator.methodcaller("_is_current")
_ABSENT = object()
_MOST_ORDERED_KEYS = 256
# Sources of the tables that Python, torch and attnfast keep.
_OF_LIBRARIES = re.compile(
    r"^G\['__(builtins|import_torch_|import_attnfast)|^G$"
    r"|\.(_parameters|_buffers|_modules|_non_persistent_buffers_set|__\w+__)$"
)
_NameBinding = tuple[Mapping[str, Any], str, Any]  # a namespace, a name, and what it stands for


class Guards:
    def __init__(self, trace: Trace, local: dict[str, Any]) -> None:
        read = _objects_read(trace, local)
        seen = dict({id(x): (source, x) for source, x in read.items()}.values())  # each once
        _check_is_traced_faithfully(trace, seen)
        modules = {source: x for source, x in seen.items() if isinstance(x, nn.Module)}
        self._names = _IMPLIED.union(
            *map(_names_in, trace.codes), *map(_registered_names, modules.values())
        )
        types_read = {Tensor, *[x if isinstance(x, type) else type(x) for x in seen.values()]}
        classes = {base for kind in types_read if not _is_internal(kind) for base in kind.__mro__}
        self._classes = [_namespace_of(x) for x in classes if not x.__flags__ & _IMMUTABLE_TYPE]
        self._class_copies = [dict(namespace) for namespace in self._classes]
        self._bindings = _bindings_in_graph(trace)
        self._namespaces = [*self._classes, *{id(x): x for x, _, _ in self._bindings}.values()]
        self._versions = list(map(dict_version, self._namespaces))
        self._read_attributes = trace.reader(f"{source}.__dict__.keys()" for source in modules)
        self._unshadowed = [self._could_be_shadowed(module) for module in modules.values()]
        self._read_memories = trace.reader(s for s, x in seen.items() if isinstance(x, Memory))
        dicts = [source for source, x in seen.items() if _has_order(x) and _is_users_data(source)]
        self._read_orders = trace.reader(f"[*{source}]" for source in dicts)
        self._orders = self._read_orders(local)
        # Most of Dynamo's guards would ask whether attnfast's own code has been replaced.
        own = {s for s, x in read.items() if s.startswith(OUR_GLOBALS) and _is_internal(x)}
        self._dynamos = trace.build_guards(without=own)

    def hold(self, local: dict[str, Any]) -> bool:
        if not self._dynamos.hold(local):
            return False
        if self._orders and self._read_orders(local) != self._orders:
            return False
        if not all(map(_KEYS.isdisjoint, self._read_attributes(local), self._unshadowed)):
            return False
        if (versions := list(map(dict_version, self._namespaces))) != self._versions:
            if not self._has_same_names():
                return False
            self._versions = versions
        return all(map(_is_current, self._read_memories(local)))

    def _could_be_shadowed(self, module: nn.Module) -> frozenset[str]:
        inherited = [name for name in self._names if hasattr(type(module), name)]
        return frozenset([*inherited, *_registered_names(module)]).difference(vars(module))

    def _has_same_names(self) -> bool:
        if any(namespace.get(name) is not value for namespace, name, value in self._bindings):
            return False
        return all(
            now.get(name, _ABSENT) is before.get(name, _ABSENT)
            for now, before in zip(self._classes, self._class_copies, strict=True)
            for name in self._names.intersection([*now, *before])
        )


def _namespace_of(kind: type) -> dict[str, Any]:
    """The dict behind its read-only `__dict__`."""
    (namespace,) = gc.get_referents(vars(kind))
    return namespace


def _has_order(x: object) -> bool:
    """A larger dict is a table to look things up in."""
    is_small = isinstance(x, dict) and 1 < len(x) <= _MOST_ORDERED_KEYS
    return is_small and all(isinstance(key, str | int) for key in x)  # type: ignore[attr-defined]


def _is_users_data(source: str) -> bool:
    return not _OF_LIBRARIES.search(source)


def _objects_read(trace: Trace, local: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for source in trace.guarded_sources:
        # A source may name what is absent, or exist only for one kind of guard.
        with contextlib.suppress(AttributeError, LookupError, NameError, SyntaxError, TypeError):
            (found[source],) = trace.reader([source])(local)
    return found


def _bindings_in_graph(trace: Trace) -> list[_NameBinding]:
    """What torch's Python functions in the graph go on to call. Dynamo does not look into them."""
    found: dict[tuple[int, str], _NameBinding] = {}
    for node in trace.graph.nodes:
        function = (
            getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
        )
        bindings = list(_bindings_of(function))
        if any(map(is_users_function, [function, *[value for _, _, value in bindings]])):
            raise Refusal("it calls a function of torch that has been replaced", place_of(node))
        found |= {(id(binding[0]), binding[1]): binding for binding in bindings}
    return list(found.values())


def _bindings_of(function: Any) -> Iterator[_NameBinding]:
    if isinstance(function, types.FunctionType) and not _is_internal(function):
        names, own = function.__code__.co_names, function.__globals__
        modules = [own[name] for name in names if isinstance(own.get(name), types.ModuleType)]
        for namespace in (own, *map(vars, modules)):
            yield from [(namespace, x, namespace[x]) for x in names if callable(namespace.get(x))]


def _is_internal(x: Any) -> bool:
    """A Python module, or a function or a class of attnfast's other than a layer or a memory."""
    if isinstance(x, type) and issubclass(x, nn.Module | Memory):
        return False
    is_ours = isinstance(x, type | types.FunctionType) and x.__module__.startswith("attnfast.")
    return is_ours or isinstance(x, types.ModuleType)


def _names_in(code: types.CodeType) -> list[str]:
    """With its strings, which it may give to `getattr`."""
    return [*code.co_names, *[x for x in code.co_consts if isinstance(x, str)]]


def _registered_names(module: nn.Module) -> set[str]:
    tables = torch_internals.own_parameters, torch_internals.own_buffers, torch_internals.submodules
    return {name for table in tables for name in table(module)}


def _check_is_traced_faithfully(trace: Trace, seen: dict[str, Any]) -> None:
    """Refuse what Dynamo traces in another way than it runs."""
    for source, value in seen.items():
        # It forgets a deque's `maxlen`, and the order of a set.
        is_set = isinstance(value, set | frozenset) and len(value) > 1 and _is_users_data(source)
        if is_set or isinstance(value, collections.deque):
            raise Refusal(
                f"it uses a {type(value).__name__}, which Dynamo does not imitate exactly"
            )
        if isinstance(value, _CACHED_FUNCTION) and is_users_function(value.__wrapped__):
            place = _at(value.__wrapped__.__code__)
            raise Refusal("it calls a cached function, which Dynamo would run anew", place)
    for code in trace.codes:
        asks = {"is_compiling", "is_dynamo_compiling"}.intersection(code.co_names)
        if asks and is_users(code.co_filename):
            raise Refusal("it asks whether it is being compiled", _at(code))
        if not OF_VIEWS.isdisjoint(_names_in(code)) and is_users(code.co_filename):
            raise Refusal("it asks where a tensor lies in its storage", _at(code))


def _at(code: types.CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"
