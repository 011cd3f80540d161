"""The example that `export` is given, and the smaller inputs that it checks a decoder on."""

import contextlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast.core import compiler_internals
from attnfast.core.torch_internals import edited_arguments, storage_of
from attnfast.decoding import nests
from attnfast.decoding.choices import check_logits
from attnfast.decoding.search import Step, checked
from attnfast.decoding.state import sentences_in
from attnfast.exported import nesting
from attnfast.program import ir
from attnfast.program.sizes import value_of
from attnfast.runtime.refusal import Refusal, place_in

_BEAMS = 3  # of the step that is traced


def first_state_itself(state: Any) -> Any:
    """Stands for `encode` where the example is a first state."""
    return state


class Example:
    """A contiguous copy of the user's example, with at least two sentences, and its first state."""

    def __init__(self, example: Any, encode: Callable[..., Any]) -> None:
        self.nest, self._encode = nesting.described(example, "example", torch.is_tensor), encode
        named = list(nesting.arrays_in(example, self.nest, "example"))
        for name, x in named:
            if not x.is_cpu or x.layout != torch.strided or x.numel() == 0:
                got = f"shape {tuple(x.shape)} on {x.device}, with {x.layout}"
                raise ValueError(f"{name} must be dense, on the CPU and not empty, got {got}")
            if x.dtype in (torch.float64, torch.bfloat16):
                raise TypeError(f"{name} must hold its floats as torch.float32, got {x.dtype}")
        if len(named) != len(nests.tensors_in(example)):
            raise TypeError("example must have its tensors in fields and items, got an attribute")
        self._take(_with_tensors(example, _copy_of))
        # Dynamo makes a constant of a size of 1.
        if self.batch == 1:
            with contextlib.suppress(Exception):
                self._take(_with_tensors(self.inputs, _with_its_row_twice))
        if self.batch < 2:
            raise ValueError(f"example must have two sentences or more, got {self.batch}")

    def _take(self, inputs: Any) -> None:
        with _WithoutOutsideEdits():
            self.state = self.encoded(inputs)
        self.inputs, self.batch = inputs, sentences_in(self.state)[0]

    def arguments_for(self, inputs: Any) -> tuple[Any, ...]:
        return (inputs,) if self._encode is first_state_itself else inputs

    def encoded(self, inputs: Any) -> Any:
        """The first state of a copy of these inputs."""
        return self._encode(*self.arguments_for(_with_tensors(inputs, _copy_of)))

    @property
    def tensors(self) -> list[Tensor]:
        return [x for _, x in nesting.arrays_in(self.inputs, self.nest, "example")]

    def given(self) -> list[Tensor]:
        """Tokens and the state's tensors, with beams."""
        rows = [torch.zeros(self.batch, dtype=torch.int64), *nests.tensors_in(self.state)]
        return [_copy_of(x.unsqueeze(1).expand(-1, _BEAMS, *x.shape[1:])) for x in rows]

    def try_as_written(self, step: Step, output: Callable[[Tensor], Tensor]) -> None:
        """Raise what the first step would in `generate`, which says more than a tracer's error."""
        with contextlib.suppress(Refusal), _WithoutOutsideEdits():
            tokens, *tensors = self.given()
            state = nests.filled(nests.structure_of(self.state), tensors)
            features, _, _ = checked(step(tokens, state), tokens.shape)
            check_logits(output(features), features)

    def cut(self, views: Sequence[ir.View], values: Mapping[str, Any], is_short: bool) -> Any:
        """The inputs, cut to the shapes that these values of the symbols give their views.

        In inputs that are short, a vector of integers may hold lengths, so it is cut to 1 too.
        """
        shapes = {id(x): view.shape for x, view in zip(self.tensors, views, strict=True)}

        def cut(x: Tensor) -> Tensor:
            own = x[tuple([slice(value_of(size, values)) for size in shapes[id(x)]])]
            return own.clamp(max=1) if is_short and (x.dim(), x.dtype) == (1, torch.int64) else own

        return _with_tensors(self.inputs, cut)


def _with_tensors(nest: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return nests.mapped(nest, lambda x: change(x) if isinstance(x, Tensor) else x)


def _copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _with_its_row_twice(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor]) if tensor.shape[:1] == (1,) else tensor


class _WithoutOutsideEdits(compiler_internals.DispatchMode):
    """Refuses an operator before it edits a tensor that none made, such as a model's statistics."""

    def __init__(self) -> None:
        super().__init__()
        self._made: set[int | None] = set()  # storages

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = compiler_internals.named_arguments(op, args, kwargs or {})
        edited = [named[name] for name in edited_arguments(op)]
        if named.get("training") or named.get("use_input_stats"):  # a norm does not declare it
            edited.append(named.get("running_mean"))
        if not _storages_in(edited) <= self._made:
            reason = "encode edits a tensor that outlives it (is the model in eval mode?)"
            raise Refusal(reason, place_in(traceback.extract_stack()))
        results = op(*args, **kwargs or {})
        is_constant = op.overloadpacket.__name__ == "lift_fresh"  # as from torch.tensor
        self._made |= _storages_in(results) - _storages_in(None if is_constant else named)
        return results


def _storages_in(nest: Any) -> set[int | None]:
    return set(map(storage_of, nests.tensors_in(nest)))
