"""Runs a recipe on real tensors. What depends only on the keys' side is worked out once."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from attnfast.core.deferred.matrices import DeferredGradient, outer_product
from attnfast.core.torch_internals import storage_of
from attnfast.engine.passes.attention.recipe import Recipe
from attnfast.engine.passes.attention.scores import fused_scores, scoring_dtype
from attnfast.engine.passes.attention.sums import weighted_sum
from attnfast.engine.passes.attention.values import lay_out
from attnfast.integrations.block.gradients import Mode, shared
from attnfast.integrations.block.held import Held, Read
from attnfast.memory import Memory, checked_keys

Reads = Mapping[Recipe, Read]
Run = Callable[[Mapping[Recipe, Tensor]], Tensor]

# They save no tensor for the backward, and most often copy nothing.
_REARRANGING = (torch.squeeze, torch.unsqueeze, torch.permute, torch.reshape, torch.broadcast_to)


class Slot(Recipe):
    """Stands for a tensor that is read at each call."""

    def __init__(self, is_parameter: bool = False) -> None:
        super().__init__(torch.clone)
        self.only_parameters = is_parameter


def _walk(recipe: Recipe) -> Iterator[Recipe]:
    yield recipe
    for argument in recipe.arguments:
        if isinstance(argument, Recipe):
            yield from _walk(argument)


def _compiled(recipe: Any, given: Recipe | None = None) -> Run:
    if not isinstance(recipe, Recipe):
        return lambda _: recipe
    if isinstance(recipe, Slot) or recipe is given:
        return lambda tensors: tensors[recipe]
    function, (first, *others) = recipe.function, recipe.arguments
    if function in (torch.reshape, lay_out):  # these reshape in any case
        while first.function in (torch.squeeze, torch.unsqueeze, torch.reshape):
            first = first.arguments[0]
    if not any(isinstance(x, Recipe) for x in others):
        inner = _compiled(first, given)
        return lambda tensors: function(inner(tensors), *others)
    parts = [_compiled(x, given) for x in (first, *others)]
    return lambda tensors: function(*[part(tensors) for part in parts])


class _Lasting:
    """A part of a recipe that is computed again only when one of its tensors has changed."""

    def __init__(self, recipe: Recipe, mode: Mode) -> None:
        parts = list(_walk(recipe))
        self.slots = slots = list(dict.fromkeys(x for x in parts if isinstance(x, Slot)))
        run = _compiled(recipe)
        self._run = lambda *tensors: run(dict(zip(slots, tensors, strict=True)))
        self._saves = any(x.function not in _REARRANGING for x in parts if x not in slots)
        self._mode = mode

        def spelling(x: Any) -> Any:
            if not isinstance(x, Recipe):
                return x
            return f"#{slots.index(x)}" if x in slots else (x.function, *map(spelling, x.arguments))

        # The same for a like recipe at another batch size.
        self._spelling = repr(spelling(recipe))

    def name(self, reads: Reads) -> Hashable:
        own = [reads[slot] for slot in self.slots]
        return self._spelling, *[(x.held.serial, x.tensor.shape) for x in own]

    def owner(self, reads: Reads) -> Held:
        if len(self.slots) == 1:
            return reads[self.slots[0]].held
        return max([reads[slot].held for slot in self.slots], key=lambda x: x.tensor.numel())

    def make(self, reads: Reads) -> Tensor:
        tensors = [reads[slot].tensor for slot in self.slots]
        return shared(self._run, self._mode, *tensors) if self._saves else self._run(*tensors)

    def for_rows(self, reads: Reads, key: Hashable, make: Callable[[Tensor], Any]) -> Any:
        """make(its tensor), or what that gave for a tensor of which this is the first rows."""
        owner = self.owner(reads)

        def look_up() -> tuple[int, Any]:
            tensor = self.make(reads)
            place = storage_of(tensor), tensor.storage_offset(), tensor.shape[1:], tensor.stride()
            # The entry holds the tensor, so that no other can take its place.
            entry = owner.derived((key, place), lambda: [tensor, make(tensor)])
            if len(entry[0]) < len(tensor):
                entry[:] = tensor, make(tensor)
            return len(tensor), entry[1]

        return owner.derived((key, self.name(reads)), look_up)


class _Scores:
    def __init__(self, recipe: Recipe, mode: Mode) -> None:
        query, key, weight, self._activation, self._slope, self._least, *terms = recipe.arguments
        self._query, self._terms = _compiled(query), [_compiled(x) for x in terms]
        self._key, self._weight = _Lasting(key, mode), _Lasting(weight, mode)
        self._mode, self._without_autocast = mode, mode._replace(autocast=None)

    def __call__(self, reads: Reads, tensors: Mapping[Recipe, Tensor]) -> Tensor:
        query, terms = self._query(tensors), [term(tensors) for term in self._terms]

        def prepare(key: Tensor) -> tuple[Memory, dict[int, Memory]]:
            dtype, weight = scoring_dtype(query, key, self._least), self._weight.make(reads)
            with self._without_autocast.restored():
                keys = checked_keys(key.to(dtype), None, weight.to(dtype), *setting)
                return Memory(keys, cache=not terms), {}

        setting = self._activation, self._slope
        name = self._weight.name(reads), setting, query.dtype, self._least, not terms
        rows, (memory, slices) = self._key.for_rows(reads, name, prepare)
        if rows < memory._keys.batch[0]:
            memory = slices.get(rows) or slices.setdefault(rows, memory[:rows])
        if self._mode.autocast is None:
            return _score(memory, query, terms)
        with self._without_autocast.restored():
            return _score(memory, query, terms)


def _score(memory: Memory, query: Tensor, terms: list[Tensor]) -> Tensor:
    dtype = memory._keys.key.dtype
    if not terms:
        return memory.scores(query.to(dtype))
    features, projection = (x.to(dtype) for x in terms)
    return memory.scores(query.to(dtype), key_features=features, key_projection=projection)


class _Sum:
    def __init__(self, recipe: Recipe, mode: Mode) -> None:
        weights, values, self._least = recipe.arguments
        self._weights, self._values = _compiled(weights), _Lasting(values, mode)
        self._mode = mode

    def __call__(self, reads: Reads, tensors: Mapping[Recipe, Tensor]) -> Tensor:
        weights = self._weights(tensors)

        def prepare(values: Tensor) -> tuple[Any, ...]:
            values = values.to(scoring_dtype(weights, values, self._least))
            defers = self._mode.records and values.requires_grad
            return values, *(DeferredGradient.with_token(values) if defers else (None, None))

        name = weights.dtype, self._least
        rows, (values, deferred, token) = self._values.for_rows(reads, name, prepare)
        values = values if rows == len(values) else values[:rows]
        if deferred is None:
            return weighted_sum(weights, values, self._least)
        return _DeferredSum.apply(weights.to(values.dtype), values, token, deferred)


class _DeferredSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, values: Tensor, _: Tensor, deferred: DeferredGradient
    ) -> Tensor:
        ctx.deferred = deferred
        ctx.save_for_backward(weights, values)
        return weighted_sum(weights, values, values.dtype)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (weights, values) = grad_outputs, ctx.saved_tensors
        gradient, needs = gradient.contiguous(), ctx.needs_input_grad
        grad_weights = weighted_sum(gradient, values.mT, values.dtype) if needs[0] else None
        token = ctx.deferred.save(weights, gradient) if needs[1] else None
        grad_values = outer_product(weights, gradient) if needs[1] and token is None else None
        return grad_weights, grad_values, token, None


def program(recipe: Recipe, mode: Mode) -> Callable[[Reads], Tensor]:
    """For a recipe with one fused call in it."""
    call = next(x for x in _walk(recipe) if x.function in (fused_scores, weighted_sum))
    run_call = (_Scores if call.function is fused_scores else _Sum)(call, mode)
    finish = _compiled(recipe, call)

    def run(reads: Reads) -> Tensor:
        tensors = {slot: read.tensor for slot, read in reads.items()}
        tensors[call] = run_call(reads, tensors)
        return finish(tensors)

    return run
