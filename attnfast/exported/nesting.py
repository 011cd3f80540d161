"""The nests of an exported decoder's inputs and outputs, described as JSON can hold them.

A description is `["array"]`, `["constant", value]`, `["list", parts]`, `["tuple", parts]`, or
`["dict", parts, keys]` or `["object", parts, keys]`. An object stands for a dataclass.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

_CONSTANTS = (bool, int, float, str, type(None))


def described(nest: Any, name: str, is_array: Callable[[Any], bool]) -> list[Any]:
    """The description of a nest. Errors call the nest `name`."""
    if is_array(nest):
        return ["array"]
    if type(nest) in _CONSTANTS:
        return ["constant", nest]
    if isinstance(nest, list | tuple):
        parts = [described(x, f"{name}[{at}]", is_array) for at, x in enumerate(nest)]
        return ["list" if isinstance(nest, list) else "tuple", parts]
    if isinstance(nest, dict) and all(type(key) in (str, int) for key in nest):
        return [
            "dict",
            [described(x, f"{name}[{k!r}]", is_array) for k, x in nest.items()],
            [*nest],
        ]
    if dataclasses.is_dataclass(type(nest)):
        keys = [x.name for x in dataclasses.fields(nest)]
        return [
            "object",
            [described(getattr(nest, k), f"{name}.{k}", is_array) for k in keys],
            keys,
        ]
    wanted = "a tensor, a number, a string or None, or a list, tuple, dict or dataclass of them"
    raise TypeError(f"{name} must be {wanted}, got {type(nest).__name__}")


def arrays_in(nest: Any, description: list[Any], name: str) -> Iterator[tuple[str, Any]]:
    """What stands in each array's place, with its name. Raises if the nest is another."""
    match description:
        case ["array"]:
            yield name, nest
        case ["constant", value]:
            if type(nest) is not type(value) or repr(nest) != repr(value):  # NaN equals NaN
                raise ValueError(f"{name} must be {value!r}, as in the example, got {_shown(nest)}")
        case ["list" | "tuple" as kind, parts]:
            if not isinstance(nest, list | tuple) or len(nest) != len(parts):
                wanted = f"a {kind} of {len(parts)}, like the example"
                raise TypeError(f"{name} must be {wanted}, got {_shown(nest)}")
            for at, part in enumerate(parts):
                yield from arrays_in(nest[at], part, f"{name}[{at}]")
        case [kind, parts, keys]:
            items = nest
            if kind == "object" and not isinstance(nest, Mapping):
                items = {key: getattr(nest, key) for key in keys if hasattr(nest, key)}
            if not isinstance(items, Mapping) or items.keys() != set(keys):
                wanted = f"a dict with the example's keys, {keys}"
                raise TypeError(f"{name} must be {wanted}, got {_shown(nest)}")
            for key, part in zip(keys, parts, strict=True):
                place = f"[{key!r}]" if items is nest else f".{key}"
                yield from arrays_in(items[key], part, name + place)


def _shown(x: object) -> str:
    if isinstance(x, Mapping):
        return f"the keys {[*x]!r:.100}"
    if isinstance(x, list | tuple):
        return f"a {type(x).__name__} of {len(x)}"
    return f"{x!r:.60}" if type(x) in _CONSTANTS else type(x).__name__


def filled(description: list[Any], arrays: Iterator[Any]) -> Any:
    """The nest that a description stands for, with these arrays in it."""
    match description:
        case ["array"]:
            return next(arrays)
        case ["constant", value]:
            return value
        case ["list" | "tuple" as kind, list(parts)]:
            items = [filled(part, arrays) for part in parts]
            return items if kind == "list" else tuple(items)
        case ["dict" | "object" as kind, list(parts), list(keys)] if len({*keys}) == len(parts):
            named = {key: filled(part, arrays) for key, part in zip(keys, parts, strict=True)}
            return named if kind == "dict" else SimpleNamespace(**named)
    raise ValueError(f"{description!r:.60} describes no nest")
