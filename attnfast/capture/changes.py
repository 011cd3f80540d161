"""Finds the Python values that differ from one capture of a method to the next."""

import inspect
import re
from collections.abc import Callable, Iterator

from attnfast.runtime.state import Local

# More distinct values than this are forgotten, and a longer list is no list of widths.
_MOST_VALUES, _MOST_ITEMS = 16, 1024


class Changes:
    """The values that each source had when a capture was considered."""

    def __init__(self) -> None:
        self._seen: dict[str, list[object]] = {}
        self.floats: set[str] = set()  # the sources that the next capture takes as inputs
        self.takes_floats = True

    def note(self, values: dict[str, object]) -> str | None:
        """Remember the values. Return the source of one that keeps changing, if there is any."""
        changing = None
        for source, value in values.items():
            seen = self._seen.setdefault(source, [])
            if seen and value not in seen:
                is_float = type(value) is float
                if is_float and self.takes_floats and source not in self.floats:
                    self.floats.add(source)
                elif is_float or len(seen) > 1:  # a flag, or a first step, has two values
                    changing = changing or source
            if value not in seen:
                seen[:] = [value, *seen[:_MOST_VALUES]]
        return changing


def listed_floats(local: Local) -> dict[str, object]:
    """The floats in a call's lists and dicts, by their sources. They are data, as a rule."""

    def items(source: str, x: object) -> Iterator[tuple[str, object]]:
        if isinstance(x, list | tuple | dict) and len(x) <= _MOST_ITEMS:
            for key, part in x.items() if isinstance(x, dict) else enumerate(x):
                yield f"{source}[{key!r}]", part

    found = [y for name in ("args", "kwargs") for y in items(f"L[{name!r}]", local[name])]
    floats: dict[str, object] = {}
    for _ in range(2):  # as in a list of dicts
        found = [y for x in found for y in items(*x)]
        floats |= {source: x for source, x in found if type(x) is float}
    return floats


def as_users_write(source: str, function: Callable[..., object]) -> str:
    """A source in the names of the method's own code, such as `self.cell.scale` or `widths[0]`."""
    code = inspect.unwrap(function).__code__  # type: ignore[attr-defined]
    names = dict(enumerate(code.co_varnames[1 : code.co_argcount]))
    source = re.sub(r"L\['args'\]\[(\d+)\]", lambda x: names.get(int(x[1]), x[0]), source)
    source = re.sub(r"\.(?:_modules|_parameters|_buffers|__dict__)\['(\w+)'\]", r".\1", source)
    source = re.sub(
        r"L\['(args|kwargs)'\]", r"\1", re.sub(r"L\['kwargs'\]\['(\w+)'\]", r"\1", source)
    )
    return re.sub(r"G\['__import_\w+'\]\.", "", source).replace("L['module']", "self")
