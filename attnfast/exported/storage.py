"""The file of an exported decoder. docs/internals/export.md describes its format.

It is a safetensors file. Its metadata holds the operations as JSON, and a checksum of everything.
"""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from attnfast.program.ir import Operation, Operations, Program, View
from attnfast.program.sizes import Polynomial, Size, polynomial_of
from attnfast.support.extras import require

FORMAT = 1
DTYPES = ("float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
_FORMAT_KEY, _DECODER_KEY, _CHECKSUM_KEY = (f"attnfast.{x}" for x in ("format", "decoder", "crc32"))


class Exported(NamedTuple):
    """A decoder as plain data. A nest is described as `nesting` says."""

    # Its inputs are the tokens and the state, and then the caller's arrays.
    program: Program
    encoder: Operations  # from those arrays to the first state, and to the memories
    weights: dict[int, tuple[str, np.ndarray]]  # by buffer, each with its name
    inputs: Any  # the nest of the caller's arrays
    outputs: Any  # the nest of the step's third result
    # For each symbol that is no size of an input, in order, the arithmetic that gives it.
    definitions: dict[str, str]
    conditions: list[str]  # what the operations assume about the symbols
    notes: dict[str, str]  # the exporter's own

    @property
    def arguments(self) -> tuple[View, ...]:
        """The views of the caller's arrays."""
        return self.program.inputs[len(self.program.given) :]

    @property
    def row_symbols(self) -> tuple[str, str]:
        """The symbols that count the sentences and the beams."""
        batch, beams = map(str, self.program.given[0].shape)
        return batch, beams


class NewerFormatError(ValueError):
    """A later release wrote the file."""


def to_bytes(exported: Exported) -> bytes:
    program = exported.program
    described = exported._asdict() | {
        "program": {
            "inputs": _as_json(program.inputs),
            "once": _operations_as_json(program.once),
            "step": _operations_as_json(program.step),
            "results": _as_json(program.results),
            "output_count": program.output_count,
        },
        "encoder": _operations_as_json(exported.encoder),
        "weights": {name: buffer for buffer, (name, _) in exported.weights.items()},
    }
    return packed(json.dumps(described, separators=(",", ":")), dict(exported.weights.values()))


def packed(text: str, arrays: Mapping[str, np.ndarray]) -> bytes:
    """The file that holds this JSON and these weights."""
    checksum = _checksum(text, arrays)
    metadata = {_FORMAT_KEY: str(FORMAT), _DECODER_KEY: text, _CHECKSUM_KEY: checksum}
    return bytes(require("safetensors.numpy", "export").save(dict(arrays), metadata))


def unpacked(path: str | os.PathLike[str]) -> tuple[str, dict[str, np.ndarray]]:
    """A file's JSON and its weights, once its format and its checksum are checked."""
    with require("safetensors", "export").safe_open(path, "np") as file:
        metadata = file.metadata() or {}
        if _FORMAT_KEY not in metadata:
            raise ValueError("it holds tensors, but nothing that attnfast.export wrote")
        if (version := int(metadata[_FORMAT_KEY])) > FORMAT:
            raise NewerFormatError(
                f"format {version}, but this attnfast reads up to format {FORMAT}"
            )
        if version < 1:
            raise ValueError(f"it has format {version}")
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _checksum(metadata[_DECODER_KEY], arrays) != metadata[_CHECKSUM_KEY]:
        raise ValueError("its checksum does not match its contents")
    return metadata[_DECODER_KEY], arrays


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(
            f"{name} {arrays[name].dtype} {arrays[name].shape}".encode(), checksum
        )
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def read(path: str | os.PathLike[str]) -> Exported:
    """Read a file. A damaged one may raise any exception, and `validation` has further checks."""
    text, arrays = unpacked(path)
    fields = json.loads(text)
    own = fields["program"]
    inputs, results = (tuple(map(_view_of, own[name])) for name in ("inputs", "results"))
    once, step, encoder = map(_operations_of, (own["once"], own["step"], fields["encoder"]))
    program = Program((), inputs, (), {}, once, step, results, _integer(own["output_count"]))
    weights = {_integer(buffer): (name, arrays[name]) for name, buffer in fields["weights"].items()}
    return Exported(**fields | {"program": program, "encoder": encoder, "weights": weights})


def _operations_as_json(operations: Operations) -> list[dict[str, Any]]:
    return [
        {
            "name": x.name,
            "arguments": _as_json(x.arguments),
            "results": _as_json(x.results),
            "in_place": x.is_in_place,
            "module": x.module,
            "line": x.line and os.path.basename(x.line),
        }
        for x in operations
    ]


def _operations_of(described: list[dict[str, Any]]) -> Operations:
    return tuple(
        Operation(
            x["name"],
            _value_of(x["arguments"]),
            tuple(map(_view_of, x["results"])),
            module=x["module"],
            line=x["line"],
            is_in_place=x["in_place"],
        )
        for x in described
    )


def _as_json(x: object) -> object:
    if isinstance(x, View):
        return {"view": [x.buffer, *map(_as_json, (x.shape, x.strides, x.offset)), x.dtype]}
    if isinstance(x, Polynomial):
        return {"size" if x.is_integer else "factor": x.terms}
    if isinstance(x, dict):
        return {"named": {name: _as_json(part) for name, part in x.items()}}
    if isinstance(x, list | tuple):
        return list(map(_as_json, x))
    return x if isinstance(x, int | float | str | None) else str(x)  # such as a dtype


def _value_of(x: Any) -> Any:
    match x:
        case {"view": _}:
            return _view_of(x)
        case {"size": terms} | {"factor": terms}:
            terms = [(tuple(map(str, names)), _integer(k)) for names, k in terms]
            return polynomial_of(terms) if "size" in x else Polynomial(terms, is_integer=False)
        case {"named": parts}:
            return {name: _value_of(part) for name, part in parts.items()}
        case list():
            return list(map(_value_of, x))
    return x


def _view_of(x: Any) -> View:
    buffer, shape, strides, offset, dtype = x["view"]
    if dtype not in DTYPES or len(shape) != len(strides):
        raise ValueError(f"it has a tensor of {dtype!r:.20}, with {len(strides)} strides")
    layout = tuple(map(_size_of, shape)), tuple(map(_size_of, strides)), _size_of(offset)
    return View(_integer(buffer), *layout, dtype, "cpu")


def _size_of(x: Any) -> Size:
    return _value_of(x) if isinstance(x, dict) and "size" in x else _integer(x)


def _integer(x: object) -> int:
    if type(x) is not int or abs(x) >= 2**63:
        raise ValueError(f"it has {x!r:.20} for an integer")
    return x
