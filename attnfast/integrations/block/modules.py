"""Calls of torch's own linear layers, convolutions, cells and embeddings inside a block.

Each function gives NotImplemented to have the module called as usual, but only before it has read
a weight: reading a parametrized one may move its state on.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnfast.core import cells, products, torch_internals
from attnfast.core.deferred import weights as deferred_weights
from attnfast.core.parts import weights_of
from attnfast.core.routing import needs_gradient
from attnfast.engine.passes.attention.scores import is_low_rank
from attnfast.integrations.block import forms, held, operations
from attnfast.integrations.block.forms import Given
from attnfast.integrations.block.gradients import Mode, shared
from attnfast.integrations.block.held import Held, Read, first_rows, unexpanded
from attnfast.integrations.block.operations import Workspace
from attnfast.integrations.block.report import DEFERRED, HOISTED, ON_KERNELS, PASSED_OVER, Site
from attnfast.integrations.block.tensors import Lazy, Mark, Marked, Node

# In multiply-adds. A smaller projection is done again sooner than its input is compared.
SMALLEST_HOISTED = 1 << 22
# A smaller product gains less than looking at it costs. Up to four rows count towards its size.
SMALLEST_PRODUCT = 1 << 19
_LONG_ROW = 512
_FEWEST_KEYS = 8
_QUERY_REACH = 6
_PLAIN = (Tensor, nn.Parameter, type(None))


def mark_query(workspace: Workspace, site: Site, *tensors: Any) -> None:
    """Any of them may turn out to be a query, or keys that the caller has projected."""
    if site.habits.marking.allows():
        site.is_busy = True
        for tensor in tensors:
            if type(tensor) is Tensor and tensor.is_floating_point():
                workspace.pending.mark(tensor, Mark((site,), _QUERY_REACH))
            elif type(tensor) is Marked and tensor.mark.weights is None:
                tensor.mark = Mark((site, tensor.mark.sites[-1]), _QUERY_REACH)


def mark_arguments(workspace: Workspace, site: Site, arguments: tuple[Any, ...]) -> None:
    """For a query that is tiled and joined to the keys, with no projection of its own."""
    if len(arguments) > 1 and torch_internals.own_parts(site.module):
        mark_query(workspace, site, *arguments)


def _gains(inputs: int, outputs: int, rows: int) -> bool:
    # A backward gains as well. Without one, the kernels are furthest ahead of torch on long rows.
    counts_twice = torch.is_grad_enabled() or inputs >= _LONG_ROW
    return inputs * outputs * min(rows, 4) * (1 + counts_twice) >= SMALLEST_PRODUCT


def _is_servable(site: Site, *inputs: Any) -> bool:
    for x in inputs:
        if type(x) is Marked:
            x.settle()
        if type(x) not in _PLAIN[:2]:
            return False
    reason, mode = operations.obstacle(), torch_internals.function_mode_name()
    if reason or mode:
        site.note(PASSED_OVER, reason or f"{mode} may change what its operators do")
        return False
    return operations.can_serve(inputs[0])


def _note_path(site: Site, rows: Tensor, weight: Tensor, path: products.Path) -> None:
    if path.on_kernel:
        site.note(ON_KERNELS, "its products")
    if path.defers:
        site.note(DEFERRED, "the gradient of its weight")
    elif path.trains and needs_gradient(weight) and deferred_weights.pays(rows, weight):
        why = "it is derived anew at each call" if not weight.is_leaf else "autocast is on"
        site.note(PASSED_OVER, f"its weight's gradient, since {why}")


def _notice_growth(workspace: Workspace, site: Site, size: int) -> None:
    """What was too small to gain from may not be now."""
    if size > 2 * site.habits.largest_input:
        site.habits.largest_input = size
        for other in workspace.sites.values():
            other.habits.marking.top_up()
            other.habits.glimpsing.top_up()
            other.habits.rests = 0


def linear(workspace: Workspace, site: Site, rows: Any) -> Any:
    layer: Any = site.module
    if type(rows) is Lazy:
        given = rows, *weights_of(layer, "weight", "bias")
        with torch_internals.without_subclass_functions():
            result = operations.follow(functional.linear, given, {})
        return functional.linear(*given) if result is NotImplemented else result
    if type(rows) is Marked:
        rows.settle()
    if type(rows) not in _PLAIN[:2]:
        return NotImplemented
    size, inputs, outputs = rows.numel(), layer.in_features, layer.out_features
    _notice_growth(workspace, site, size)
    is_narrow = is_low_rank(inputs, outputs)
    least = operations.SMALLEST_LAZY * inputs if is_narrow else SMALLEST_HOISTED
    may_be_keys = size * outputs >= least and size >= _FEWEST_KEYS * inputs
    gains = _gains(inputs, outputs, size // max(inputs, 1))
    if not (gains or may_be_keys):
        mark_query(workspace, site, result := layer.forward(rows))
        return result
    if not _is_servable(site, rows):
        return NotImplemented
    weight, bias = weights_of(layer, "weight", "bias")
    is_regular = type(weight) in _PLAIN and type(bias) in _PLAIN and weight.dim() == 2
    if not is_regular or rows.shape[-1:] != weight.shape[1:] or weight.numel() == 0:
        return functional.linear(rows, weight, bias)
    if may_be_keys and is_narrow and site.habits.marking.allows():
        node = operations.put_off(functional.linear, (rows, weight, bias), {}, site)
        if isinstance(node, Node):
            site.is_busy = True
            return operations.result_of(node)
    elif may_be_keys and not is_narrow:
        result = _hoisted(workspace, site, functional.linear, rows, weight, bias)
        if result is not None:
            return result
    path = products.path_of(rows, weight, bias) if gains else products.IN_TORCH
    _note_path(site, rows, weight, path)
    result = products.linear_by(path, rows, weight, bias)
    mark_query(workspace, site, result)
    return result


def convolution(workspace: Workspace, site: Site, image: Any) -> Any:
    conv: Any = site.module
    if type(image) is Lazy or conv.padding_mode != "zeros" or not _is_servable(site, image):
        return NotImplemented
    if torch_internals.overrides_convolution(conv) or image.dim() != len(conv.stride) + 2:
        return NotImplemented
    weight, bias = weights_of(conv, "weight", "bias")
    settings = {name: getattr(conv, name) for name in ("stride", "padding", "dilation", "groups")}
    project = _convolve(image.dim(), *settings.items())
    _notice_growth(workspace, site, image.numel())
    result = None
    is_large = image.numel() * weight.numel() >= SMALLEST_HOISTED * max(image.shape[1], 1)
    if is_large and type(weight) in _PLAIN and type(bias) in _PLAIN:
        result = _hoisted(workspace, site, project, image, weight, bias)
    if result is None:
        mark_query(workspace, site, result := project(image, weight, bias))
    return result


@functools.lru_cache(256)
def _convolve(rank: int, *settings: tuple[str, Any]) -> Callable[..., Tensor]:
    """One object for equal settings, since it is part of a projection's name."""
    function: Any = functional.conv1d if rank == 3 else functional.conv2d
    return functools.partial(function, **dict(settings))


def _glimpse(keys: Tensor) -> Any:
    """Enough of it to guess that it is the last call's input again."""
    if not held.can_compare(keys):
        return keys.shape[1:], weakref.ref(keys.untyped_storage()), keys.storage_offset()
    middle = [size // 2 for size in keys.shape[1:]]
    return keys.shape[1:], keys.detach()[(0, *middle[:-1])][-4:].tolist()


def _hoisted(
    workspace: Workspace, site: Site, project: Any, keys: Tensor, *parameters: Tensor | None
) -> Tensor | None:
    """project(keys, *parameters) from an earlier call, or for later ones. None if neither pays."""
    habits = site.habits
    if not habits.meets_keys_again:
        last, site.last_input = site.last_input, _glimpse(keys)
        if last != site.last_input:
            site.is_busy = habits.glimpsing.allows()
            return None
    site.is_busy = True
    if not held.can_compare(keys) and keys.is_inference():
        site.note(PASSED_OVER, "its keys, since on a GPU no edit shows under inference_mode")
        return None
    if not site.habits.hoisting.allows():
        habits.meets_keys_again = False
        site.note(PASSED_OVER, "its input, since that, its history or a weight keeps changing")
        return None
    mode, core = Mode.now(keys.device.type), unexpanded(keys)
    core = core if core.shape[1:] == keys.shape[1:] else keys
    source = workspace.holdings.read(keys, core, mode).held
    reads = [workspace.holdings.read(x, x, mode) for x in parameters if x is not None]
    is_new = False

    def make() -> Held:
        nonlocal is_new
        is_new = True
        return Held(shared(project, mode, source.tensor, *[x.tensor for x in reads]))

    projection = source.derived((project, *[(x.held.serial, x.shape) for x in reads]), make)
    if not is_new:
        habits.meets_keys_again = True
        site.habits.hoisting.renew()
        habits.glimpsing.renew()
        site.note(HOISTED, "its earlier projection of the same keys")
    whole = projection.tensor
    read = Read(projection, first_rows(whole, core), torch.Size([keys.shape[0], *whole.shape[1:]]))
    stride = (whole.numel() // whole.shape[0], *whole.stride()[1:])
    given = Given(read.shape, stride, whole.dtype, whole.device, read.tensor.shape, False, False)
    form = forms.of_projection(given, mode, id(site.module))
    node = Node(lambda x: x, ((read,), {}), form, {form.slots[0]: read}, (site,), [])
    if read.shape.numel() >= operations.SMALLEST_LAZY and site.habits.marking.allows():
        return workspace.pending.lazy(node)
    mark_query(workspace, site, result := node.compute(Node.alias, lambda x: x.tensor))
    return result


def _step(site: Site, rows: Tensor, state: cells.State, weights: list[Any]) -> cells.State:
    path = cells.path_of(rows, state, weights)
    _note_path(site, rows, weights[0], path)
    return cells.step_by(path, rows, state, weights)


def _state(given: Any, count: int, like: Any, shape: tuple[int, ...]) -> Any:
    """A tuple of so many tensors of this shape, or None."""
    if given is None:
        return (like.new_zeros(shape),) * count
    state = (given,) if count == 1 else given
    is_whole = isinstance(state, tuple | list) and len(state) == count
    fits = is_whole and all(isinstance(x, Tensor) and x.shape == shape for x in state)
    return tuple(state) if fits and all(x.dtype is like.dtype for x in state) else None


def _is_large(module: Any, rows: Any) -> bool:
    if not isinstance(rows, Tensor) or rows.shape[-1:] != (module.input_size,):
        return False
    inputs = module.input_size + module.hidden_size
    return _gains(inputs, 3 * module.hidden_size, rows.numel() // module.input_size)


def cell(workspace: Workspace, site: Site, rows: Any, hx: Any = None) -> Any:
    module: Any = site.module
    count = 2 if isinstance(module, nn.LSTMCell) else 1
    if not _is_large(module, rows) or rows.dim() != 2:
        return NotImplemented
    state = _state(hx, count, rows, (rows.shape[0], module.hidden_size))
    if state is None or not _is_servable(site, rows, *state):
        return NotImplemented
    new = _step(site, rows, state, weights_of(module, *cells.WEIGHT_NAMES))
    mark_query(workspace, site, new[0])
    return new if count == 2 else new[0]


def network(workspace: Workspace, site: Site, rows: Any, hx: Any = None) -> Any:
    """An `nn.GRU` or an `nn.LSTM` on one step."""
    module: Any = site.module
    count, time = 2 if isinstance(module, nn.LSTM) else 1, int(module.batch_first)
    if not _is_large(module, rows) or rows.dim() != 3 or rows.shape[time] != 1:
        return NotImplemented
    drops = module.training and module.dropout and module.num_layers > 1
    if module.bidirectional or module.proj_size or drops:
        return NotImplemented
    state = _state(hx, count, rows, (module.num_layers, rows.shape[1 - time], module.hidden_size))
    if state is None or not _is_servable(site, rows, *state):
        return NotImplemented
    # Autocast gives these another dtype than their cells, and they read derived weights twice.
    if torch.is_autocast_enabled(rows.device.type) or hasattr(module, "parametrizations"):
        return NotImplemented
    rows, layers = rows.squeeze(time), []
    for layer in range(module.num_layers):
        names = [f"{name}_l{layer}" for name in cells.WEIGHT_NAMES[: 4 if module.bias else 2]]
        weights = [*weights_of(module, *names), None, None][:4]
        layers.append(_step(site, rows, tuple([x[layer] for x in state]), weights))
        rows = layers[-1][0]
    output, new = rows.unsqueeze(time), tuple(map(torch.stack, zip(*layers, strict=True)))
    mark_query(workspace, site, output, new[0])
    return output, new if count == 2 else new[0]


def embedding(_: Workspace, site: Site, words: Any) -> Any:
    layer: Any = site.module
    if not torch.is_grad_enabled() or type(words) is not Tensor:
        return NotImplemented
    table = torch_internals.own_parameters(layer).get("weight")  # absent if it is derived
    if type(table) is not nn.Parameter or table.numel() < deferred_weights.SMALLEST_WEIGHT:
        return NotImplemented
    is_usual = layer.max_norm is None and not (layer.sparse or layer.scale_grad_by_freq)
    if not (is_usual and table.dim() == 2 and _is_servable(site, table)):
        return NotImplemented
    if (rows := deferred_weights.look_up(words, table, layer.padding_idx)) is None:
        return NotImplemented
    site.note(DEFERRED, "the gradient of its weight")
    return rows


# Each kind of module, what serves it, and the most arguments that it takes.
SERVED: dict[type[nn.Module], tuple[Callable[..., Any], int]] = {
    nn.Linear: (linear, 1),
    nn.Conv1d: (convolution, 1),
    nn.Conv2d: (convolution, 1),
    nn.Embedding: (embedding, 1),
    nn.GRUCell: (cell, 2),
    nn.LSTMCell: (cell, 2),
    nn.GRU: (network, 2),
    nn.LSTM: (network, 2),
}
