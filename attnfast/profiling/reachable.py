"""Finds the objects that a function uses, through its closure, its globals and attributes."""

import contextlib
import functools
import itertools
import types
from collections.abc import Iterable, Iterator

from attnfast.core.modules import names_in
from attnfast.runtime.refusal import is_users_function

# Enough for `lambda: trainer.step(batch)`, and few enough not to walk a data set.
_DEPTH, _MOST_ITEMS = 6, 256


def reachable_from(roots: Iterable[object], kinds: tuple[type, ...]) -> Iterator[object]:
    """Those of these kinds. It does not look inside them."""
    level, seen = list(roots), dict[int, object]()
    for _ in range(_DEPTH):
        level = [seen.setdefault(id(x), x) for x in level if id(x) not in seen]
        yield from [x for x in level if issubclass(type(x), kinds)]
        level = [y for x in level if not issubclass(type(x), kinds) for y in _used_by(x)]


def _used_by(x: object) -> list[object]:
    if type(x) is types.FunctionType:
        used = [*(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values()]
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                used.append(cell.cell_contents)
        names = names_in(x.__code__) if is_users_function(x) else ()
        return used + [x.__globals__[name] for name in names if name in x.__globals__]
    if type(x) is types.MethodType:
        return [x.__self__, x.__func__]
    if type(x) is functools.partial:
        return [x.func, *x.args, *x.keywords.values()]
    if issubclass(type(x), type | types.ModuleType):
        return []
    if type(x) in (list, tuple, dict):
        return [*itertools.islice(x.values() if type(x) is dict else x, _MOST_ITEMS)]  # type: ignore[call-overload]
    with contextlib.suppress(AttributeError):  # this way, no `__getattr__` of the user's runs
        return _used_by(object.__getattribute__(x, "__dict__"))
    return []
