"""What a torch function makes of tensors that are put off, by the compile backend's rules.

Finding that out takes milliseconds, on fake tensors. So it is remembered for each function and
each description of its arguments, and a later step only looks it up.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfast.core import torch_internals
from attnfast.core.torch_internals import storage_of
from attnfast.engine.passes.attention import replay, sums, values
from attnfast.engine.passes.attention.recipe import Miss, Recipe
from attnfast.engine.passes.attention.scores import low_rank_value
from attnfast.engine.passes.attention.values import Value
from attnfast.integrations.block import evaluation
from attnfast.integrations.block.evaluation import Reads, Slot
from attnfast.integrations.block.gradients import Mode

_MOST_REMEMBERED = 4096


class Given(NamedTuple):
    """A real tensor among the arguments."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    core: torch.Size  # its shape without what `expand` has repeated
    is_parameter: bool
    is_weights: bool  # it derives from fused scores


@dataclass(eq=False, frozen=True)
class Form:
    """A result that is put off or, if it has a program, one that a fused call gives."""

    value: Value
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    mode: Mode
    slots: tuple[Slot, ...]  # of the real tensors that its own function was given
    is_view: bool = False
    is_its_input: bool = False
    program: Callable[[Reads], Tensor] | None = None
    fusion: str | None = None


class Constant(NamedTuple):
    """With its type, since 1, 1.0 and True are equal."""

    kind: type
    value: Any


def _spread(recipe: Recipe, core: tuple[int, ...], shape: tuple[int, ...]) -> Value:
    return values.tile(values.plain(recipe, tuple(core)), tuple(shape))


@functools.lru_cache(_MOST_REMEMBERED)
def of_projection(given: Given, mode: Mode, _module: int) -> Form:
    """Each module has its own, so that two projections that meet have different slots."""
    slot = Slot()
    return Form(_spread(slot, given.core, given.shape), *given[:4], mode, (slot,))


@functools.lru_cache(_MOST_REMEMBERED)
def of_call(
    function: Any, name: str, arguments: tuple[Any, ...], options: tuple[Any, ...], mode: Mode
) -> Form | str:
    """The result's form, or why it has none. Tensors come as `Form`s and `Given`s."""
    try:
        return _follow(function, name, arguments, dict(options), mode)
    except Miss as miss:
        return str(miss)
    except (replay.Opaque, RuntimeError, TypeError, IndexError, ValueError):
        return f"it goes to {name}"  # if the call is wrong, the real one will say so


def _follow(function: Any, name: str, arguments: Any, options: Any, mode: Mode) -> Form:
    example = torch_internals.new_fake_tensor()

    def call(one_dtype: bool, watcher: Any) -> tuple[list[tuple[Any, Tensor]], Tensor]:
        stand_ins: list[tuple[Any, Tensor]] = []

        def real(x: Any) -> Any:
            if isinstance(x, Form | Given):
                dtype = torch.float32 if one_dtype else x.dtype
                tensor = torch.empty_strided(x.shape, x.stride, dtype=dtype, device=x.device)
                stand_ins.append((x, tensor))
                return tensor
            if isinstance(x, Constant):
                return slice(*x.value) if x.kind is slice else x.value
            return tuple(map(real, x))

        given = real(arguments), {key: real(x) for key, x in options.items()}
        with watcher:
            return stand_ins, function(*given[0], **given[1])

    with torch.inference_mode(False), torch.no_grad():
        with example.fake_mode:  # type: ignore[attr-defined]
            inputs, result = call(False, contextlib.nullcontext())
        with torch_internals.as_captured(example):
            stand_ins, output = call(True, recorder := replay.Recorder())
    if not replay.can_follow(result) or any(x.device != result.device for x, _ in inputs):
        raise replay.Opaque
    if recorder.edited:
        raise replay.Opaque
    for source, stand_in in stand_ins:
        replay.check_rounding(recorder.steps, stand_in, output, source.dtype, result.dtype)

    known, slots = {}, []
    for source, stand_in in stand_ins:
        if isinstance(source, Given):
            slots.append(Slot(source.is_parameter))
            value = _spread(slots[-1], source.core, source.shape)
            known[id(stand_in)] = sums.as_weights(value) if source.is_weights else value
        else:
            known[id(stand_in)] = source.value
    if function is torch.nn.functional.linear and all(isinstance(x, Given) for x, _ in inputs):
        value = _low_rank(slots, [x for x, _ in inputs], tuple(result.shape))
    else:
        (value,) = replay.interpret(recorder.steps, known, [output], result.dtype, name)

    layout = result.shape, result.stride(), result.dtype, result.device, mode, tuple(slots)
    if any(recipe.fusion for recipe in value.recipes):
        recipe = values.finish(value, result.dtype, replay.dim_order(result))
        program = evaluation.program(recipe, mode)
        return Form(value, *layout, program=program, fusion=recipe.fusion)
    aliased = [(x, tensor) for x, tensor in inputs if storage_of(tensor) == storage_of(result)]
    if any(isinstance(x, Given) for x, _ in aliased):
        raise replay.Opaque  # a view of the user's own tensor must stay one
    return Form(value, *layout, bool(aliased), any(x is result for _, x in aliased))


def _low_rank(slots: list[Slot], given: list[Given], shape: tuple[int, ...]) -> Value:
    """A narrow input's projection, which a kernel can add to the keys without building it."""
    features, projection, *bias_like = given
    if projection.core != projection.shape or any(x.core != shape[-1:] for x in bias_like):
        raise replay.Opaque
    return low_rank_value(slots, tuple(features.shape), shape)
