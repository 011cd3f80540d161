"""What is timed side by side. Each takes projected query, key, value and weight, and a mask."""

import contextlib

import torch

import attnfast

PEERS = ("eager", "compile", "compile-sigmoid")


def eager(query, key, value, weight, mask=None, tanh=torch.tanh):
    scores = tanh(query.unsqueeze(2) + key.unsqueeze(1)) @ weight
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ value


def through_sigmoid(query, key, value, weight, mask=None):
    return eager(query, key, value, weight, mask, lambda x: 2 * torch.sigmoid(2 * x) - 1)


def _fused(query, key, value, weight, mask=None):
    return attnfast.additive_attention(query, key, value, weight, mask=mask)[0]


def _sdpa(query, key, value, weight, mask=None):
    # With a dimension for heads, torch takes its fused kernel.
    heads = (x[:, None] for x in (query, key, value))
    mask = None if mask is None else mask[:, None]
    return torch.nn.functional.scaled_dot_product_attention(*heads, mask)[:, 0]


def _one_read(query, key, value, weight, mask=None):
    # As float32 whatever they hold: summing half precision would be bound by arithmetic.
    return key.view(torch.float32).sum() + value.view(torch.float32).sum()


LIMITS = {"sdpa": _sdpa, "one-read": _one_read}
# These compute something else, so their results are not compared.
UNCHECKED = (*LIMITS, "unmasked", "products")


def attention(contender):
    if contender.startswith("fused") or contender == "one-thread":
        return _fused
    if contender in LIMITS:
        return LIMITS[contender]
    if contender == "eager":
        return eager
    function = {"compile": eager, "compile-sigmoid": through_sigmoid}[contender]
    return torch.compile(function, dynamic=False, fullgraph=True)


def stepper(contender):
    """A function of (key, value, weight, mask) that gives a function of the query."""
    if contender.startswith("fused"):

        def prepare(key, value, weight, mask=None):
            memory = attnfast.prepare(key, value, weight, mask=None if mask is None else mask[:, 0])
            return lambda query: memory.attend(query)[0]

        return prepare
    function = attention(contender)
    return lambda *memory: lambda query: function(query, *memory)


def fused_names(device):
    """One contender for each backend that serves the device, named `fused` if it is alone."""
    wanted = ("cpu",) if device.type == "cpu" else ("triton", "cuda")
    usable = [name for name in wanted if attnfast.available_backends()[name] is None]
    return ["fused"] + [f"fused-{name}" for name in usable if len(usable) > 1]


@contextlib.contextmanager
def on_threads(count):
    threads = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def setting_of(contender):
    if contender == "one-thread":
        return on_threads(1)
    _, _, name = contender.partition("fused-")
    return attnfast.use_backend(name) if name not in ("", "int8") else contextlib.nullcontext()


def check(results, expected, in_float32=1e-4):
    for result, wanted in zip(results, expected, strict=True):
        tolerance = in_float32 if result.dtype == torch.float32 else 5e-2
        assert (result.float() - wanted).norm() <= tolerance * wanted.norm()
