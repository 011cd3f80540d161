"""Whether a capture still holds: Dynamo's guards, and ours for the holes in them.

Dynamo trusts torch's own classes. It can miss a method that is replaced on a class or shadowed on a
module, and an attribute that becomes a property. So we watch the namespaces in which the step's
names were looked up. It also misses a key that was absent, and global hooks: see `cache.watcher`.
"""

import contextlib
import gc
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from attnfast import backends
from attnfast.capture import arithmetic, checks
from attnfast.capture.dynamo import OUR_GLOBALS, Local, Trace, dict_version
from attnfast.core import torch_internals
from attnfast.core.compiler_internals import MODULE_CALL
from attnfast.core.modules import names_in
from attnfast.core.torch_internals import INTERCEPTED_CALL
from attnfast.memory import Memory
from attnfast.runtime.refusal import Refusal, is_users_function, place_of, raise_if_from_a_handler

# Names that a step uses without spelling them.
_IMPLIED = {"forward", "__call__", "__getattr__", "__getattribute__", MODULE_CALL}
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_ABSENT = object()
_MOST_COPIED_KEYS = 256
_HOOKS = re.compile(r"\._forward(_pre)?_hooks$")
_UNREADABLE = AttributeError, LookupError, NameError, SyntaxError, TypeError
# Sources of the tables that Python, torch and attnfast keep.
_OF_LIBRARIES = re.compile(
    r"^G\['__(builtins|import_torch_|import_attnfast)|^G$"
    r"|\.(_parameters|_buffers|_modules|_non_persistent_buffers_set|__\w+__)\)?$"
)
# A namespace, a name, and what it stands for.
_NameBinding = tuple[Mapping[str, object], str, object]


class Guards:
    def __init__(self, trace: Trace, may_be_one: Sequence[str] = ()) -> None:
        read = _objects_read(trace)
        seen = dict({id(x): (source, x) for source, x in read.items()}.values())  # each once
        data = {source: x for source, x in seen.items() if not _OF_LIBRARIES.search(source)}
        checks.check_is_imitated_exactly(trace, read, data)
        modules = {source: x for source, x in seen.items() if isinstance(x, nn.Module)}
        registered = map(_registered_names, modules.values())
        self._names = _IMPLIED.union(*map(names_in, trace.codes), *registered)
        self._names -= {INTERCEPTED_CALL}  # which a profile sets, and no step depends on
        types_read = {Tensor, *[x if isinstance(x, type) else type(x) for x in seen.values()]}
        classes = {base for kind in types_read if not _is_internal(kind) for base in kind.__mro__}
        views = [vars(x) for x in classes if not x.__flags__ & _IMMUTABLE_TYPE]
        self._classes = gc.get_referents(*views)  # the dicts behind those read-only views
        self._class_copies = [dict(namespace) for namespace in self._classes]
        self._bindings = _bindings_in_graph(trace)
        namespaces = [*self._classes, *{id(x): x for x, _, _ in self._bindings}.values()]

        # The facts must keep their values, and the conditions must be true.
        trace.names |= {"backends": backends, "dict_version": dict_version, "os": os}
        facts = ["backends.forced.name", "torch.is_inference_mode_enabled()"]
        facts += filter(None, [_keys_of(s, x) for s, x in data.items() if isinstance(x, dict)])
        if self._names & {"environ", "getenv"} or id(os.environ) in map(id, seen.values()):
            facts.append("os.environ._data.copy()")
        unshadowed = [self._is_unshadowed(trace, source, x) for source, x in modules.items()]
        self._read_unshadowed = trace.reader(unshadowed)
        # A memory and an int8 layer say themselves whether they are out of date.
        knowing = [source for source, x in seen.items() if hasattr(type(x), "_is_current")]
        conditions = [f"{source}._is_current()" for source in knowing]
        conditions += arithmetic.conditions(trace)
        versions = [f"dict_version({source}.__dict__)" for source in modules]
        versions.append(f"*map(dict_version, {trace.name_for(namespaces)})")
        self._read = trace.reader([*facts, *conditions, *versions])
        self._first_namespace = len(facts) + len(conditions) + len(modules)
        self._last: list[object] = []  # what `_read` gave when the guards last held
        self._expected = trace.reader(facts)(trace.local) + [True] * len(conditions)
        # Most of Dynamo's guards would ask whether attnfast's own code has been replaced.
        own = {s for s, x in read.items() if s.startswith(OUR_GLOBALS) and _is_internal(x)}
        own |= {"G['_begin']", "G['_end']", "G['_begin'].__code__", "G['_end'].__code__"}
        self._dynamos = trace.build_guards(own | _options_of_no_hooks(read), may_be_one)
        self.constants, self._evaluated_in = _constants(read, trace), trace.names

    def read_constants(self, local: Local) -> dict[str, object]:
        """The present values of those in `constants`, unless they are gone or are other objects."""
        found = {}
        for source in self.constants:
            with contextlib.suppress(*_UNREADABLE):
                found[source] = eval(source, self._evaluated_in, {"L": local})
        return {source: x for source, x in found.items() if _is_constant(x)}

    def hold(self, local: Local) -> bool:
        dynamos = self._dynamos
        if dynamos.dead or not dynamos.check(local):
            return False
        try:
            for holds in dynamos.in_python:
                if not holds(local):
                    return False
            if (now := self._read(local)) != self._last:  # as when a namespace has been written
                if not self._holds_with(now, local):
                    return False
                self._last = now
        except Exception as error:
            raise_if_from_a_handler(error)
            return False
        return True

    def _holds_with(self, now: list[object], local: Local) -> bool:
        if now[: len(self._expected)] != self._expected or not all(self._read_unshadowed(local)):
            return False
        # A step that keeps state on its module comes here at every call.
        return (
            now[self._first_namespace :] == self._last[self._first_namespace :]
            or self._has_same_names()
        )

    def _is_unshadowed(self, trace: Trace, source: str, module: nn.Module) -> str:
        """The condition that the module gets no attribute in front of a method or a weight."""
        inherited = [name for name in self._names if hasattr(type(module), name)]
        names = frozenset([*inherited, *_registered_names(module)]).difference(vars(module))
        return f"{source}.__dict__.keys().isdisjoint({trace.name_for(names)})"

    def _has_same_names(self) -> bool:
        if any(namespace.get(name) is not value for namespace, name, value in self._bindings):
            return False
        return all(
            now.get(name, _ABSENT) is before.get(name, _ABSENT)
            for now, before in zip(self._classes, self._class_copies, strict=True)
            for name in self._names.intersection([*now, *before])
        )


def _is_constant(x: object) -> bool:
    if type(x) is tuple:
        return all(map(_is_constant, x))
    return x is None or type(x) in (bool, int, float, str)


def _constants(read: dict[str, object], trace: Trace) -> dict[str, object]:
    """The numbers, texts and lengths that the guards hold to one value, by their sources."""
    symbolic = trace.symbolic_sources()
    lengths = {f"len({s})": len(x) for s, x in read.items() if isinstance(x, list | tuple | dict)}
    found = {s: x for s, x in read.items() if _is_constant(x) and s not in symbolic} | lengths
    return {s: x for s, x in found.items() if not _OF_LIBRARIES.search(s.removeprefix("len("))}


def _options_of_no_hooks(read: dict[str, object]) -> set[str]:
    """The sources of a module's tables that matter only once it has a hook, which is guarded."""
    unhooked = [source for source, x in read.items() if _HOOKS.search(source) and not x]
    return {source + end for source in unhooked for end in ("_with_kwargs", "_always_called")}


def _keys_of(source: str, table: dict[Any, Any]) -> str:
    """The source of a value that changes with the dict's keys and their order."""
    if len(table) > _MOST_COPIED_KEYS:
        return f"dict_version({source})"
    if (len(table) < 2 and "_hooks" in source) or (not table and source == "L['kwargs']"):
        return ""  # Dynamo guards these
    is_plain = all(isinstance(key, str | int) for key in table)
    return f"[*{source}]" if is_plain else f"[*map(hash, {source})]"


def _objects_read(trace: Trace) -> dict[str, object]:
    found = {}
    for source in trace.guarded_sources:
        # A source may name what is absent, or exist only for one kind of guard.
        with contextlib.suppress(*_UNREADABLE):
            (found[source],) = trace.reader([source])(trace.local)
    return found


def _bindings_in_graph(trace: Trace) -> list[_NameBinding]:
    """The functions that torch's own Python functions call, which Dynamo does not look into."""
    found: dict[tuple[int, str], _NameBinding] = {}
    for node in trace.graph.nodes:
        is_method = node.op == "call_method"
        function = getattr(Tensor, str(node.target), None) if is_method else node.target
        bindings = list(_bindings_of(function))
        if any(map(is_users_function, [function, *[value for _, _, value in bindings]])):
            raise Refusal("it calls a function of torch that has been replaced", place_of(node))
        found |= {(id(binding[0]), binding[1]): binding for binding in bindings}
    return list(found.values())


def _bindings_of(function: object) -> Iterator[_NameBinding]:
    if isinstance(function, types.FunctionType) and not _is_internal(function):
        names, own = function.__code__.co_names, function.__globals__
        modules = [own[name] for name in names if isinstance(own.get(name), types.ModuleType)]
        for namespace in (own, *map(vars, modules)):
            yield from [(namespace, x, namespace[x]) for x in names if callable(namespace.get(x))]


def _is_internal(x: object) -> bool:
    """Whether an object is a Python module, or attnfast's code other than a layer or a memory."""
    if isinstance(x, type) and issubclass(x, nn.Module | Memory):
        return False
    is_ours = isinstance(x, type | types.FunctionType) and x.__module__.startswith("attnfast.")
    return is_ours or isinstance(x, types.ModuleType)


def _registered_names(module: nn.Module) -> set[str]:
    return {name for table in torch_internals.MODULE_TABLES for name in table(module)}
