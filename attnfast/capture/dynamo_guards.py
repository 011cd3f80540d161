"""Builds Dynamo's guards for a trace, without those that would only cost time."""

import contextlib
import types
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any
from unittest import mock

from torch._dynamo import guards
from torch._dynamo.guards import GuardBuilder

from attnfast.core.torch_internals import INTERCEPTED_CALL
from attnfast.runtime.refusal import OUR_CODE
from attnfast.runtime.state import Local


class DynamoGuards(guards.CheckFunctionManager):
    """Dynamo's guards, without the cache that they usually report to."""

    def __init__(self, code: types.CodeType, output: Any, may_be_one: Sequence[str]) -> None:
        """may_be_one has the sources of sizes that may be 1, which Dynamo never allows."""
        self._known: list[weakref.ref[Any]] = []
        self.dead: list[weakref.ref[Any]] = []  # of the objects that the guards know by id
        # Dynamo would call these from C++, and drop what a signal handler raises meanwhile.
        self.in_python: list[Callable[[Local], bool]] = []

        def keep(builder: Any, parts: Any, _: Any, closure_vars: Any = None, **__: Any) -> None:
            for size in may_be_one:
                parts = [x.replace(f"2 <= {size}", f"1 <= {size}") for x in parts]
            names = {**(closure_vars or guards._get_closure_vars()), "G": builder.scope["G"]}
            exec(compile(guards.build_guard_function(parts, "")[1], OUR_CODE, "exec"), names)
            self.in_python.append(names["___make_guard_fn"]())

        # A mark such as `mark_dynamic` changes no result, and is slow to look for.
        marks: Any = {"add_dimension_marking_guard": lambda *_: None}
        with (
            mock.patch.object(GuardBuilder, "add_python_lambda_leaf_guard_to_root", keep),
            mock.patch.multiple(guards.GuardManager, create=True, **marks),
        ):
            super().__init__(code, output)
        self.check: Callable[[Local], bool] = self.guard_manager.root.check  # those in C++

    def id_ref(self, obj: object, obj_str: str) -> int:
        with contextlib.suppress(TypeError):
            self._known.append(weakref.ref(obj, self.dead.append))
        return id(obj)


def is_needless_guard(guard: Any, guarded: Container[str]) -> bool:
    """Whether a guard that would run Python, as a module's `__getattr__`, adds nothing."""
    if guard.create_fn_name() == "HASATTR":
        name = getattr(guard.create_fn, "keywords", {}).get("attr")  # torch 2.11 has none
        return f"{guard.name}._parameters[{name!r}]" in guarded
    # A profile sets this on `nn.Module`, which changes no result. Dynamo looks at it, in the
    # class's table, only where a module has hooks.
    if f".__dict__)[{INTERCEPTED_CALL!r}]" in guard.name:
        return True
    # `fused` serves no call under such hooks, and a search saves no tensors.
    return guard.create_fn_name() == "AUTOGRAD_SAVED_TENSORS_HOOKS"
