"""The third result of each step, from which a hypothesis takes the rows that led to it."""

import itertools
from typing import Any

import torch
from torch import Tensor

from attnfast.decoding import nests
from attnfast.decoding.transfers import uploaded


class StepOutputs:
    def __init__(self) -> None:
        self.structure: Any = None
        self.rows = 0  # that all steps so far have had, in all sentences and beams
        self._parts: list[list[Tensor]] = []  # of each of the nest's tensors, (rows, ...)

    def note(self, nest: Any, stepped: tuple[int, ...], steps: int | None = None) -> None:
        """Copy tensors (B, beams, ...) or, for several steps, (steps, B, beams, ...)."""
        if nest is not None or self.structure is not None:
            self._check(nest, stepped, 0 if steps is None else 1)
            self._add(
                [x.flatten(0, 1 if steps is None else 2).clone() for x in nests.tensors_in(nest)]
            )
        self.rows += stepped[0] * stepped[1] * (1 if steps is None else steps)

    def note_rows(self, nest: Any, rows: int) -> None:
        """Keep tensors (rows, ...) that nothing else holds."""
        self._check(nests.mapped(nest, lambda x: x[:, None]), (rows, 1), 0)
        self._add(nests.tensors_in(nest))
        self.rows += rows

    def _add(self, rows: list[Tensor]) -> None:
        self._parts = self._parts or [[] for _ in rows]
        for parts, new in zip(self._parts, rows, strict=True):
            parts.append(new)

    def _check(self, nest: Any, stepped: tuple[int, ...], first: int) -> None:
        for at, (name, leaf) in enumerate(nests.leaves(nest, "outputs")):
            if not isinstance(leaf, Tensor):
                raise TypeError(f"the step's {name} must be a tensor, got {type(leaf).__name__}")
            shape = tuple(leaf.shape[first:])
            rest = self._parts[at][0].shape[1:] if at < len(self._parts) else shape[2:]
            if shape != (*stepped, *rest):
                rule = "have the (B, beams) of its tokens and then the same sizes at every step"
                raise ValueError(f"the step's {name} must {rule}, {(*stepped, *rest)}, got {shape}")
        if not self.rows:
            self.structure = nests.structure_of(nest)
        elif not nests.has_structure(nest, self.structure):
            found = f"{_shown(self.structure)}, got {_shown(nests.structure_of(nest))}"
            raise ValueError(f"the step's outputs must be the same nest at every step, {found}")

    def picked(self, paths: list[list[int]]) -> list[Any]:
        """For each list of rows, the nest of new tensors that hold them."""
        if self.structure is None or not paths:
            return [None] * len(paths)
        rows = torch.tensor([row for path in paths for row in path], device="cpu")
        pieces = []
        for parts in self._parts:
            chosen = torch.cat(parts).index_select(0, uploaded(rows, parts[0].device))
            pieces.append([x.clone() for x in chosen.split(list(map(len, paths)))])
        return [nests.filled(self.structure, [x[at] for x in pieces]) for at in range(len(paths))]


def _shown(structure: Any) -> str:
    return f"{nests.filled(structure, itertools.repeat(torch.empty(0)))!r:.100}"
