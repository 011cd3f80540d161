"""Which modules of a model get int8 weights, and the copy that has them."""

import copy
import functools
import inspect
import re
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from attnfast import heuristics
from attnfast.core import torch_internals
from attnfast.core.modules import names_in, only_recomputes_weights, recompute_weights
from attnfast.int8 import rounding
from attnfast.int8.layers import Int8Embedding, Int8GRUCell, Int8Linear, Int8LSTMCell
from attnfast.int8.networks import Int8GRU, Int8LSTM

Model = TypeVar("Model", bound=nn.Module)

_INT8_FORMS: dict[type, Any] = {
    nn.Linear: Int8Linear,
    nn.GRUCell: Int8GRUCell,
    nn.LSTMCell: Int8LSTMCell,
    nn.GRU: Int8GRU,
    nn.LSTM: Int8LSTM,
    nn.Embedding: Int8Embedding,
}


def quantize(model: Model) -> Model:
    """A copy of the model with int8 weights in its linear and recurrent layers, to run on a CPU.

    The model itself is left alone. A layer that is a subclass, or has hooks other than those of
    pruning and weight norms, is copied as it is, and so is a model too small to gain. Tied weights
    stay tied.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    with torch.inference_mode(False), torch.no_grad():
        in_float = _must_stay_float(model)
        chosen, tied_to_floats = _choose(model, set(map(id, in_float)))
        if _is_too_small(chosen):
            in_float, chosen = [*in_float, *chosen], []
        # deepcopy takes these in place of copies of its own.
        stand_ins: dict[int, Any] = {}
        for module in model.modules():
            stand_ins |= _derived_tensors(module)
        rounded: dict[Any, Any] = {}
        for module in chosen:
            source = _with_current_weights(module)
            rounder = functools.partial(_round, source, rounded, stand_ins)
            stand_ins[id(module)] = _form_of(module)(source, rounder)
        small = copy.deepcopy(model, stand_ins)
        for module in chosen:
            _copy_additions(module, stand_ins)
        for layer in in_float:
            stand_ins[id(layer)].register_load_state_dict_pre_hook(_load_int8_as_floats)
        for layer in tied_to_floats:
            stand_ins[id(layer)].register_load_state_dict_pre_hook(_drop_stored_int8)
        for module in small.modules():
            _make_it_call_its_layers(module)
        return small.cpu().eval().requires_grad_(False)


def _form_of(module: nn.Module) -> Any:
    form = _INT8_FORMS.get(parametrize.type_before_parametrizations(module))
    if not (form and only_recomputes_weights(module) and _has_weights(module)):
        return None
    if getattr(module, "proj_size", 0) or getattr(module, "max_norm", None):
        return None
    # Version 0.2.0 stored such a module's floats, under names that only the module knows.
    return None if form.float_kind and _has_derived_weights(module) else form


def _has_derived_weights(module: nn.Module) -> bool:
    return torch_internals.has_hooks(module) or parametrize.is_parametrized(module)


def _must_stay_float(model: nn.Module) -> list[nn.Module]:
    """The layers whose weight something else sets, or whose exact type a method may ask for."""
    found: dict[int, nn.Module] = {}
    for parent in model.modules():
        if asked := _types_asked_by(type(parent)):
            found |= {id(x): x for x in parent.modules() if type(x).__name__ in asked}
        form = not _has_derived_weights(parent) and _form_of(parent)
        own = torch_internals.own_parameters(parent)
        if form and any(x.float_name not in own for x in form.weights(parent)):
            found[id(parent)] = parent
    return list(filter(_form_of, found.values()))


def _types_asked_by(kind: type) -> set[str]:
    """The names in those of its methods that ask for a type, other than to initialise weights."""
    own = [x for base in kind.__mro__[:-1] if base is not nn.Module for x in vars(base).items()]
    methods = [x for name, x in own if inspect.isfunction(x) and not re.search("init|reset", name)]
    names = [names_in(getattr(inspect.unwrap(x), "__code__", x.__code__)) for x in methods]
    return {name for used in names if used & {"type", "__class__"} for name in used}


def _choose(model: nn.Module, in_float: set[int]) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules to round, and the linear layers that stay float because their weight must."""
    forms = [(x, None if id(x) in in_float else _form_of(x)) for x in model.modules()]
    floats = {key for module, form in forms if not form for key in _matrices_of(module)}
    tied = [x for x, form in forms if form is Int8Linear and _matrices_of(x) & floats]
    chosen = [x for x, y in forms if y not in (None, Int8Embedding) and id(x) not in map(id, tied)]
    # A lookup is no faster in int8, so a table is rounded only to stay tied.
    in_int8 = {key for module in chosen for key in _matrices_of(module)}
    chosen += [x for x, form in forms if form is Int8Embedding and _matrices_of(x) & in_int8]
    return chosen, tied


def _is_too_small(layers: list[nn.Module]) -> bool:
    """Whether torch is faster at all of them. Its GRU and its cells never are.

    It asks about a whole model, since one float product makes all results depend on their batch.
    """
    size = sum([x.numel() for layer in layers for x in layer.parameters() if x.dim() == 2])
    have_fast_floats = all(isinstance(layer, nn.Linear | nn.LSTM) for layer in layers)
    return have_fast_floats and size < heuristics.SMALLEST_INT8_MODEL


def _matrices_of(module: nn.Module) -> set[object]:
    own = torch_internals.own_parameters(module).values()
    return {_identity(x) for x in own if type(x) is nn.Parameter and x.dim() == 2}


def _identity(weight: Tensor) -> object:
    """A key that is equal for tied weights, which may be two parameters on one memory."""
    if type(weight) not in (Tensor, nn.Parameter) or weight.layout != torch.strided:
        return id(weight)
    return weight.device, weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


def _round(
    module: nn.Module, rounded: dict[Any, Any], copies: dict[int, Any], name: str, bias_name: str
) -> tuple[rounding.Rounded, nn.Parameter | None]:
    weight, bias = getattr(module, name), getattr(module, bias_name, None)
    # Each entry holds its original, whose address would otherwise go to another.
    if (key := _identity(weight)) not in rounded:
        rounded[key] = rounding.round_weight(weight), weight
    if bias is not None and id(bias) not in rounded:
        rounded[id(bias)] = bias
        copies[id(bias)] = nn.Parameter(bias.detach().to("cpu", copy=True), False)
    return rounded[key][0], None if bias is None else copies[id(bias)]


def _copy_additions(module: nn.Module, copies: dict[int, Any]) -> None:
    """Give the int8 layer the attributes, tensors and submodules that the user has added."""
    small = copies[id(module)]
    own = [name for x in small.weights() for name in (x.float_name, x.bias_name, *x.names)]
    ends = ("orig", "mask", "g", "u", "v") if _has_derived_weights(module) else ()
    taken = {*own, *[f"{name}_{end}" for name in own for end in ends]}
    taken |= {"parametrizations", "_flat_weight_refs"}
    for table in (vars, *torch_internals.MODULE_TABLES):
        for name in [x for x in table(module) if x not in taken and x not in table(small)]:
            table(small)[name] = copy.deepcopy(table(module)[name], copies)  # type: ignore[index]
    torch_internals.unstored_buffers(small).update(torch_internals.unstored_buffers(module) - taken)


def _load_int8_as_floats(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Load a stored int8 weight into a layer that earlier versions rounded, and this does not."""
    own, like = torch_internals.own_parameters(layer), next(layer.parameters(), torch.empty(0))
    for weight in _INT8_FORMS[parametrize.type_before_parametrizations(layer)].weights(layer):
        if prefix + weight.names[0] in state:
            lines, scales, balance, bias = [state.pop(prefix + x, None) for x in weight.names]
            balance = torch.ones(getattr(layer, weight.width)) if balance is None else balance
            floats = rounding.as_floats(lines, scales.float(), balance, like.dtype)
            given = {weight.float_name: floats, weight.bias_name: bias}
            state |= {prefix + name: given[name] for name in given if own.get(name) is not None}


def _drop_stored_int8(layer: nn.Linear, state: Any, prefix: str, options: Any, *_: Any) -> None:
    """Load a tied layer from version 0.2.0, which stored int8 beside the floats it is tied to."""
    if prefix + "weight_int8" in state:
        _load_int8_as_floats(layer, state, prefix)
        if not options.get("assign_to_params_buffers"):  # which unties them
            state[prefix + "weight"] = layer.weight  # the other holder loads it


def _make_it_call_its_layers(module: nn.Module) -> None:
    """Keep torch's encoder layer from handing int8 weights, as floats, to a fused operator."""
    if isinstance(module, nn.TransformerEncoderLayer):
        layer: Any = getattr(module, "linear1", None)
        size = layer.in_features * layer.out_features if isinstance(layer, Int8Linear) else 0
        if size >= heuristics.SMALLEST_WEIGHT_OF_AN_ENCODER_LAYER:
            module.activation_relu_or_gelu = 0  # only that operator's conditions read it


def _has_weights(module: nn.Module) -> bool:
    weights = list(module.parameters())
    if any(weight.is_meta for weight in weights):
        raise ValueError("model must have its weights, got some on the meta device")
    return all(weight.numel() > 0 and weight.is_floating_point() for weight in weights)


def _derived_tensors(module: nn.Module) -> dict[int, Tensor]:
    """Detached copies of the autograd results that pruning leaves, which deepcopy refuses."""
    derived = [x for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf]
    return {id(x): x.detach().clone() for x in derived}


def _with_current_weights(module: nn.Module) -> nn.Module:
    """The module with its derived weights up to date: a copy, as spectral norm has a state."""
    if not _has_derived_weights(module):
        return module
    own = copy.deepcopy(module, _derived_tensors(module)).eval()
    recompute_weights(own)
    return own
