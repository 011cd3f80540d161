"""CUDA operators that have no CPU kernel, or one that takes fewer dtypes."""

import torch

aten = torch.ops.aten
DEFINITIONS = {}


def defines(operator):
    return lambda function: DEFINITIONS.setdefault(operator, function)


def _gradients(function, inputs, grad_outputs):
    """Of function(*inputs), whose results' gradients may be None."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [x.clone().requires_grad_() for x in inputs]
        pairs = zip(function(*leaves), grad_outputs, strict=False)
        total = sum((x * grad.clone()).sum() for x, grad in pairs if grad is not None)
        return list(torch.autograd.grad(total, leaves, materialize_grads=True))


def _widening(forward, backward):
    """On a GPU, softmax can read float16 and write float32."""

    @defines(forward)
    def widened(x, dim, half_to_float):
        return forward(x.float() if half_to_float else x, dim, False)

    @defines(backward)
    def narrowed(grad, output, dim, input_dtype):
        return backward(grad, output, dim, grad.dtype).to(input_dtype)


_widening(aten._softmax.default, aten._softmax_backward_data.default)
_widening(aten._log_softmax.default, aten._log_softmax_backward_data.default)

# ---- Cells. A workspace holds what the new state is computed from. ----


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _gru_state(workspace):
    reset, update, from_input, from_hidden, hidden = workspace.float().chunk(5, 1)
    fresh = (from_input + reset.sigmoid() * from_hidden).tanh()
    return [torch.lerp(fresh, hidden, update.sigmoid()).to(workspace.dtype)]


@defines(aten._thnn_fused_gru_cell.default)
def gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    x, h = _biased(input_gates, input_bias), _biased(hidden_gates, hidden_bias)
    at = 2 * hx.shape[1]
    workspace = torch.cat([x[:, :at] + h[:, :at], x[:, at:], h[:, at:], hx], 1)
    return *_gru_state(workspace), workspace


@defines(aten._thnn_fused_gru_cell_backward.default)
def gru_cell_backward(grad_hy, workspace, has_bias):
    (gradient,) = _gradients(_gru_state, [workspace], [grad_hy])
    *gates, from_input, from_hidden, hidden = gradient.chunk(5, 1)
    products = [torch.cat([*gates, x], 1) for x in (from_input, from_hidden)]
    return *products, hidden, *[x.sum(0) if has_bias else None for x in products]


def _lstm_state(workspace, cell):
    admit, keep, fresh, emit = workspace.float().chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * fresh.tanh()
    return [x.to(workspace.dtype) for x in (emit.sigmoid() * cell.tanh(), cell)]


@defines(aten._thnn_fused_lstm_cell.default)
def lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    workspace = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    return *_lstm_state(workspace, cx), workspace


@defines(aten._thnn_fused_lstm_cell_backward_impl.default)
def lstm_cell_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    gates, cell = _gradients(_lstm_state, [workspace, cx], [grad_hy, grad_cy])
    return gates, cell, gates.sum(0) if has_bias else None


# ---- cuDNN's recurrent networks. The reserve holds the seed of their dropout. ----

_NETWORKS = aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru


def _shaped(weight, place, settings):
    """Autocast hands over each matrix and bias as one column."""
    if settings["proj_size"]:
        return weight
    rows = (1, 1, 4, 3)[settings["mode"]] * settings["hidden_size"]
    return weight.reshape(rows, -1) if place % settings["weight_stride0"] < 2 else weight.flatten()


def _network(settings, seed):
    """A function of the input, the first states and the weights. It gives the output and states."""
    network, states = _NETWORKS[settings["mode"]], 1 + (settings["cx"] is not None)
    options = [settings[x] for x in ("num_layers", "dropout", "train", "bidirectional")]
    options.insert(0, settings["weight_stride0"] > 3)  # whether it has biases

    def run(rows, *rest):
        first, weights = rest[:2] if states == 2 else rest[0], rest[states:]
        weights = [_shaped(x, at, settings) for at, x in enumerate(weights)]
        with torch.random.fork_rng([]), torch.backends.mkldnn.flags(False, allow_tf32=None):
            torch.default_generator.manual_seed(int(seed))
            if sizes := settings["batch_sizes"]:
                return network.data(rows, torch.tensor(sizes), first, weights, *options)
            return network.input(rows, first, weights, *options, settings["batch_first"])

    return run


def _inputs_of(rows, settings):
    return [x for x in (rows, settings["hx"], settings["cx"], *settings["weight"]) if x is not None]


@defines(aten._cudnn_rnn.default)
def network(rows, **settings):
    seed = torch.randint(256, (1,), dtype=torch.uint8, generator=_dropout_seeds)
    output, hidden, *cell = _network(settings, seed)(*_inputs_of(rows, settings))
    nothing = rows.new_empty(0)
    return output, hidden, cell[0] if cell else nothing, seed, nothing


_dropout_seeds = torch.Generator()


@defines(aten._cudnn_rnn_backward.default)
def network_backward(rows, **settings):
    if not settings["train"]:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    given = [settings[x] for x in ("grad_output", "grad_hy", "grad_cy")]
    run = _network(settings, settings["reserve"])
    of_rows, of_hidden, *rest = _gradients(run, _inputs_of(rows, settings), given)
    return of_rows, of_hidden, None if settings["cx"] is None else rest.pop(0), rest
