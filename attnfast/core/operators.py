"""The registered operators: how a kernel is reached wherever something records operators.

Their arguments are the operands, in the order of `KINDS`, then the fields of `Setting`. Scores and
weights are float32.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfast import backends
from attnfast.backends.base import Backend, all_laid_out, problem_of
from attnfast.core.operands import INPUTS, KINDS, Operands, Outputs, Setting, Tensors, new_gradient

library = torch.library.Library("attnfast", "DEF")

_SETTING = "str activation, float slope, str backend"
_CALL = ", ".join([*(f"Tensor? {name}" for name in KINDS), _SETTING])
# What each backward takes besides its call.
_SCORES_GIVEN = ("grad_scores",)
_ATTEND_GIVEN = ("weights", "grad_context", "grad_weights")


def define_operator(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnfast::{name}", fake, lib=library)
    return getattr(torch.ops.attnfast, name).default


def unpack(arguments: Sequence[Any]) -> tuple[Operands, Setting, Sequence[Any]]:
    """An operator's operands, its setting, and the arguments that follow them."""
    end = len(KINDS) + len(Setting._fields)
    return _by_name(KINDS, arguments), Setting(*arguments[len(KINDS) : end]), arguments[end:]


def _by_name(names: Iterable[str], tensors: Sequence[Tensor | None]) -> Tensors:
    return {name: x for name, x in zip(names, tensors, strict=False) if x is not None}


def _in_order(names: Iterable[str], tensors: Tensors) -> list[Tensor | None]:
    return [tensors.get(name) for name in names]


def _backend_for(operands: Operands, setting: Setting) -> Backend:
    """A plan never asks for what is lacking, but an operator can be called with anything."""
    if lacking := backends.lacking(setting.backend, setting.activation, *operands):
        raise NotImplementedError(f"backend {setting.backend!r} lacks {', '.join(lacking)}")
    return backends.load(setting.backend)


def _run_forward(arguments: Sequence[Any], weights_dtype: torch.dtype | None) -> Outputs:
    operands, setting, _ = unpack(arguments)
    problem = problem_of(operands, setting)
    return _backend_for(operands, setting).forward(all_laid_out(operands), problem, weights_dtype)


def _run_cache_keys(key: Tensor, *setting: Any) -> Tensor:
    return backends.load(setting[2]).cache_keys(key, Setting(*setting))


def _fake_cache_keys(key: Tensor, activation: str, _: float, backend: str) -> Tensor:
    floats = backends.load(backend).cache_width(int(key.shape[2]), activation)
    return key.new_empty((*key.shape[:2], floats), dtype=torch.float32)


def _run_scores(*arguments: Any) -> Tensor | None:
    return _run_forward(arguments, None)[1]


def _fake_scores(query: Tensor, key: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:-1], key.shape[1]), dtype=torch.float32)


def _no_weights(query: Tensor) -> Tensor:
    return query.new_empty(0, dtype=torch.float32)


def _run_attend(*arguments: Any) -> tuple[Tensor | None, Tensor]:
    context, weights = _run_forward(arguments, torch.float32 if arguments[-1] else None)
    return context, _no_weights(arguments[0]) if weights is None else weights


def _fake_attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    context = query.new_empty((*query.shape[:-1], value.shape[2]))
    return context, _fake_scores(query, key) if rest[-1] else _no_weights(query)


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _differentiated(operands: Operands) -> list[str]:
    """The inputs whose gradients a backward operator returns."""
    return [name for name in INPUTS if name != "value" and name in operands]


def _backward_operator(name: str, given_names: Sequence[str]) -> Any:
    def run(*arguments: Any) -> list[Tensor]:
        operands, setting, rest = unpack(arguments)
        given, needs = _by_name(given_names, rest), ("query", "key")
        backend, problem = _backend_for(operands, setting), problem_of(operands, setting)
        gradients = backend.backward(operands, problem, given, needs)
        return [gradients[name] for name in _differentiated(operands)]

    def fake(*arguments: Any) -> list[Tensor]:
        operands, _, _ = unpack(arguments)
        return [new_gradient(name, operands) for name in _differentiated(operands)]

    given = ", ".join(f"Tensor? {name}" for name in given_names)
    return define_operator(f"{name}({_CALL}, {given}) -> Tensor[]", run, fake)


cache_keys = define_operator(
    f"cache_keys(Tensor key, {_SETTING}) -> Tensor", _run_cache_keys, _fake_cache_keys
)
scores = define_operator(f"scores({_CALL}) -> Tensor", _run_scores, _fake_scores)
# The backward needs the weights, so need_weights must be set wherever gradients are.
attend = define_operator(
    f"attend({_CALL}, bool need_weights) -> (Tensor, Tensor)", _run_attend, _fake_attend
)
# A copy that no compiler removes.
copy = define_operator("copy(Tensor x) -> Tensor", _dense_copy, _dense_copy)
torch.library.register_autograd(copy, lambda _, gradient: gradient, lib=library)
scores_backward = _backward_operator("scores_backward", _SCORES_GIVEN)
attend_backward = _backward_operator("attend_backward", _ATTEND_GIVEN)


def forward(operands: Operands, setting: Setting, need_weights: bool) -> Outputs:
    """`Backend.forward`, through the operators."""
    call = *_in_order(KINDS, operands), *setting
    if "value" not in operands:
        return None, scores(*call)
    context, weights = attend(*call, need_weights)
    return context, weights if need_weights else None


def backward(operands: Operands, setting: Setting, given: Tensors) -> Tensors:
    """`Backend.backward`, through the operators."""
    call = *_in_order(KINDS, operands), *setting
    if "value" in operands:
        gradients = attend_backward(*call, *_in_order(_ATTEND_GIVEN, given))
    else:
        gradients = scores_backward(*call, *_in_order(_SCORES_GIVEN, given))
    return dict(zip(_differentiated(operands), gradients, strict=True))
