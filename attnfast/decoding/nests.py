"""Tensors and memories in lists, tuples, dicts and dataclasses, all of which keep their types.

A container is taken apart into a layout, which holds its keys, and its parts. A nest's structure
has (type, layout, structures of the parts) for each container, and TENSOR for each tensor.
"""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

TENSOR = "tensor"
# Made once: building a union takes longer than the test.
_SEQUENCES, _DICTS = (list, tuple), (dict, OrderedDict)


def is_memory(leaf: Any) -> bool:
    """A pointer layer's memory is no `Memory`, but selects its rows like one."""
    return not isinstance(leaf, Tensor) and hasattr(leaf, "select")


def _taken_apart(nest: Any) -> tuple[Any, Sequence[Any]] | None:
    """A container's layout and parts, or None for a leaf."""
    if isinstance(nest, _SEQUENCES):
        return hasattr(nest, "_fields"), nest
    if type(nest) in _DICTS:
        return tuple(nest), list(nest.values())
    if isinstance(nest, dict):
        return _dict_subclass_taken_apart(nest)
    if nest is None or is_memory(nest) or not dataclasses.is_dataclass(type(nest)):
        return None
    attributes = {x.name: getattr(nest, x.name) for x in dataclasses.fields(nest)}
    attributes.update(getattr(nest, "__dict__", {}).items())
    return ((), tuple(attributes), (), ()), list(attributes.values())


def _dict_subclass_taken_apart(nest: Any) -> tuple[Any, Sequence[Any]]:
    """Take apart a subclass of dict. An attribute is a part, a constant or an item's alias."""
    items, own = dict(_base_of(type(nest)).items(nest)), getattr(nest, "__dict__", {})
    constants = [("default_factory", nest.default_factory)] if isinstance(nest, defaultdict) else []
    attributes, aliases = {}, ["__dict__"] if own is nest else []
    for name, part in () if own is nest else own.items():
        if name in items and items[name] is part:
            aliases.append(name)
        elif is_memory(part) or tensors_in(part):
            attributes[name] = part
        else:
            constants.append((name, part))
    layout = tuple(items), tuple(attributes), tuple(constants), tuple(aliases)
    return layout, [*items.values(), *attributes.values()]


def _base_of(kind: type) -> Any:
    if issubclass(kind, dict):
        return OrderedDict if issubclass(kind, OrderedDict) else dict
    return object


def _built(kind: Any, layout: Any, parts: list[Any]) -> Any:
    if isinstance(layout, bool):  # whether it is a named tuple
        return kind(*parts) if layout else kind(parts)
    if kind in _DICTS:
        items = dict(zip(layout, parts, strict=True))
        return items if kind is dict else OrderedDict(items)  # Dynamo cannot call it as `kind`
    # Without its constructor, which may take other arguments or compute things.
    (keys, names, constants, aliases), base = layout, _base_of(kind)
    new = base.__new__(kind)
    for key, part in zip(keys, parts[: len(keys)], strict=True):
        base.__setitem__(new, key, part)
    for name, part in [*zip(names, parts[len(keys) :], strict=True), *constants]:
        object.__setattr__(new, name, part)
    for name in aliases:
        object.__setattr__(new, name, new if name == "__dict__" else parts[keys.index(name)])
    return new


def mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    """The same nest, with each leaf but None changed."""
    if (kind := type(nest)) is tuple or kind is list:  # the usual state, in a third of the time
        return kind([change(x) if type(x) is Tensor else mapped(x, change) for x in nest])
    if isinstance(nest, Tensor) or (apart := _taken_apart(nest)) is None:
        return None if nest is None else change(nest)
    return _built(type(nest), apart[0], [mapped(part, change) for part in apart[1]])


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    apart = _taken_apart(nest)
    return [] if apart is None else [x for part in apart[1] for x in tensors_in(part)]


def leaves(nest: Any, name: str) -> Iterator[tuple[str, Any]]:
    if (apart := _taken_apart(nest)) is None:
        yield from () if nest is None else [(name, nest)]
        return
    layout, parts = apart
    if isinstance(layout, bool):
        keys = range(len(parts))
    else:
        keys = layout if type(nest) in _DICTS else layout[0]
    for at, part in enumerate(parts):
        place = f"[{keys[at]!r}]" if at < len(keys) else f".{layout[1][at - len(keys)]}"
        yield from leaves(part, name + place)


def structure_of(nest: Any) -> Any:
    if isinstance(nest, Tensor):
        return TENSOR
    if (apart := _taken_apart(nest)) is None:
        return nest
    return type(nest), apart[0], tuple([structure_of(part) for part in apart[1]])


def memories_in(structure: Any) -> list[Any]:
    if isinstance(structure, tuple):
        return [x for part in structure[2] for x in memories_in(part)]
    return [] if structure is None or structure is TENSOR else [structure]


def has_dict_subclass(structure: Any) -> bool:
    if not isinstance(structure, tuple):
        return False
    is_one = issubclass(structure[0], dict) and structure[0] not in _DICTS
    return is_one or any([has_dict_subclass(part) for part in structure[2]])  # noqa: C419


def filled(structure: Any, tensors: Iterable[Tensor]) -> Any:
    return _filled(structure, iter(tensors))


def _filled(structure: Any, free: Iterator[Tensor]) -> Any:
    if isinstance(structure, tuple):
        return _built(structure[0], structure[1], [_filled(part, free) for part in structure[2]])
    return next(free) if isinstance(structure, str) else structure


def has_structure(nest: Any, structure: Any) -> bool:
    if not isinstance(structure, tuple):
        return isinstance(nest, Tensor) if isinstance(structure, str) else nest is structure
    kind, layout, parts = structure
    apart = _taken_apart(nest) if type(nest) is kind else None
    if apart is None or not _is_same(apart[0], layout) or len(apart[1]) != len(parts):
        return False
    return all([has_structure(*x) for x in zip(apart[1], parts, strict=True)])  # noqa: C419


def _is_same(one: Any, other: Any) -> bool:
    """Compare layouts strictly: == takes 1 for 1.0, and may not give a bool."""
    if type(one) is not type(other):
        return False
    if isinstance(one, tuple) and len(one) == len(other):
        return all([_is_same(*x) for x in zip(one, other, strict=True)])  # noqa: C419
    return one == other if isinstance(one, (str, int, float)) else one is other
