"""A short conformance pass: calls that between them reach every kernel of a backend."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnfast import accuracy
from attnfast.backends import use_backend
from attnfast.decoding.generation import generate
from attnfast.decoding.trail import Hypothesis
from attnfast.functional import additive_attention, additive_scores
from attnfast.memory import prepare
from attnfast.runtime.gpu import has_graphs

Results = list[Tensor | None]


class Case(NamedTuple):
    name: str
    function: Callable[..., Results]
    sizes: tuple[int, int, int, int]  # n, m, H, Dv; B is 2


def _many_queries(query: Tensor, key: Tensor, value: Tensor, weight: Tensor) -> Results:
    causal = torch.ones(1, query.shape[1], key.shape[1], dtype=torch.bool, device=key.device)
    mask, lengths = causal.tril(20), [key.shape[1], 0]
    return [*additive_attention(query, key, value, weight, mask=mask, key_lengths=lengths)]


def _saturated(query: Tensor, key: Tensor, value: Tensor, weight: Tensor) -> Results:
    # Far beyond the range in which exp(2q) and exp(2k) are finite, in the first units only.
    offset = 64 * (torch.arange(key.shape[2], device=key.device) < 8)
    return [additive_scores(query + offset, key - offset, weight)]


def _steps(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor, activation: str = "tanh"
) -> Results:
    memory = prepare(key, value, weight, key_lengths=[key.shape[1], 3], activation=activation)
    context, weights = memory.attend(query, need_weights=True)
    return [context, weights, memory.attend(-query)[0]]


def _biased(query: Tensor, key: Tensor, value: Tensor, weight: Tensor) -> Results:
    torch.manual_seed(0)
    memory = prepare(key, value, weight, activation="leaky_relu")
    return [*memory.attend(query, key_bias=value[:, None], dropout_p=0.25)]


def _low_rank(query: Tensor, key: Tensor, value: Tensor, weight: Tensor) -> Results:
    memory = prepare(key, value, weight, key_lengths=[key.shape[1], 3])
    features = value[:, None] * query[..., None, :1].sign()
    projection = key[0, : value.shape[2]].T / 4
    return [*memory.attend(query, key_features=features, key_projection=projection)]


CASES = (
    Case("many queries, masked", _many_queries, (19, 35, 40, 24)),
    Case("scores, saturated", _saturated, (17, 9, 40, 8)),
    Case("steps", _steps, (1, 37, 72, 72)),
    Case("beams, relu", functools.partial(_steps, activation="relu"), (5, 9, 21, 21)),
    Case("key_bias, dropout", _biased, (1, 18, 16, 16)),
    Case("key_features", _low_rank, (2, 18, 40, 11)),
)


def faults(case: Case, backend: str, device: torch.device, dtype: torch.dtype) -> list[str]:
    """What breaks the accuracy rule in the case's outputs and gradients, or what it raised."""
    queries, keys, width, value_width = case.sizes
    shapes = {
        "query": (2, queries, width),
        "key": (2, keys, width),
        "value": (2, keys, value_width),
        "weight": (width,),
    }
    generator = torch.Generator().manual_seed(0)
    # In eighths, so that q + k is exact and relu's kink falls alike in every dtype.
    inputs = {n: (8 * torch.randn(s, generator=generator)).round() / 8 for n, s in shapes.items()}
    inputs["weight"] /= 4
    try:
        # Autograd's own thread for a GPU frees the gradients late. If Python is exiting by then,
        # the process aborts.
        with use_backend(backend), torch.autograd.set_multithreading_enabled(False):
            moved = {name: x.to(device, dtype) for name, x in inputs.items()}
            return accuracy.violations(case.function, moved)
    except Exception as error:  # whatever it is belongs in the report
        return [_described(error)]


def search_faults(device: torch.device) -> list[str]:
    """Of a beam search and of samples in float32, on Triton's kernels and on NVIDIA as a graph."""
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Embedding(70, 8), nn.GRUCell(16, 8), nn.Linear(8, 70)])
    first, found = torch.randn(2, 8), []
    try:
        for options in ({"beam": 3}, {"temperature": 1, "top_k": 9, "top_p": 0.9}):
            with use_backend("reference"):
                expected = _search(layers.cpu(), first, **options)
            with use_backend("triton"):
                own = options | {"cuda_graph": has_graphs(device)}
                # The second makes its first step on the graph too.
                searches = [_search(layers.to(device), first.to(device), **own) for _ in range(2)]
            for actual in searches:
                if [x.tokens for x in actual] != [x.tokens for x in expected] or any(
                    abs(a.score - b.score) > 1e-4 for a, b in zip(actual, expected, strict=True)
                ):
                    found.append(f"{options} gave {actual}, and not {expected}")
    except Exception as error:
        found.append(_described(error))
    return found


def _search(layers: nn.ModuleList, first: Tensor, **options: Any) -> list[Hypothesis]:
    embed, cell, output = layers

    def step(tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.cat([embed(tokens) * 1.5, hidden.tanh()], -1).flatten(0, 1)
        hidden = cell(rows, hidden.flatten(0, 1)).view_as(hidden)
        return 4 * hidden, hidden

    options |= {"n_best": 2, "generator": torch.Generator().manual_seed(0)}
    ranked = generate(step, first, output, start=1, end=0, max_length=4, **options)
    return [hypothesis for own in ranked for hypothesis in own]


def _described(error: Exception) -> str:
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"
