"""The `attnfast demo` command."""

import argparse
import functools
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

import attnfast
from attnfast import available_backends, use_backend
from attnfast.backends import choose
from attnfast.cli import common
from attnfast.profiling.instruments import device_name
from attnfast.profiling.plain_decoder import PlainDecoder
from attnfast.profiling.workloads import random_batch
from attnfast.rnnsearch import BeamResult, ModelConfig, RNNsearch, beam_search
from attnfast.rnnsearch.config import check_integer
from attnfast.rnnsearch.devices import usable_device
from attnfast.support import tables

_BATCH, _BEAM, _VOCABULARY = 8, 5, 8000
_WIDTH, _KEYS, _STEPS = 512, 100, 20
_SECONDS = 1.0  # the contenders take turns for about this long, and each keeps its best time
_TIMES = ("Eager ms", "Fused ms", "Speed-up")

Run = Callable[[], Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lengths",
        type=int,
        nargs="+",
        default=[20, 50, 200],
        metavar="N",
        help="tokens in each source and each translation (default: 20 50 200)",
    )
    common.add_device(parser)


def run(options: argparse.Namespace) -> None:
    for length in options.lengths:
        check_integer("lengths", length)
    device = usable_device(options.device)
    torch.manual_seed(0)
    print(f"{device_name(device)}, threads {torch.get_num_threads()}, float32, untrained models")
    if backend := choose(device, torch.float32, None):
        print(f"Fused backend: {backend}. Eager is the same model in plain PyTorch.")
        _plain_decoder(device)
        _translator(device, options.lengths, is_fused=True)
        _layer(device)
    else:
        print(f"No fused backend can serve on {device}, so only eager PyTorch is timed.")
        for name, reason in available_backends().items():
            if reason:
                print(f"  {name}: {reason}")
        _translator(device, options.lengths, is_fused=False)
    print("\n`attnfast profile` is the long form: time by part, memory, your own model and text.")


def _plain_decoder(device: torch.device) -> None:
    with device:
        model, encoded = PlainDecoder(_WIDTH, 1000), torch.randn(_BATCH, _KEYS, _WIDTH)
        tokens = torch.randint(1000, (_BATCH, _STEPS))

    def decode(training: bool, block: Any) -> list[Tensor]:
        with torch.set_grad_enabled(training), block(model):
            logits = model(encoded, tokens)
        loss, parameters = logits.square().mean(), list(model.parameters())
        return [logits, *(torch.autograd.grad(loss, parameters) if training else ())]

    _compare(
        "An unchanged decoder inside `with attnfast.fused(model):`",
        {
            name: [functools.partial(decode, training, x) for x in (nullcontext, attnfast.fused)]
            for name, training in (("inference", False), ("training", True))
        },
        device,
    )


def _layer(device: torch.device) -> None:
    with device:
        layer = attnfast.AdditiveAttention(_WIDTH, _WIDTH, _WIDTH).requires_grad_(False)
        queries, keys = torch.randn(2, _BATCH, _KEYS, _WIDTH)

    def steps() -> list[Tensor]:
        memory = layer.prepare(keys)
        return [layer(query, memory)[0] for query in queries.unbind(1)]

    runs = {f"{_KEYS} steps": steps, "all at once": lambda: list(layer(queries, keys))}
    pairs = {name: [_in_eager(run), run] for name, run in runs.items()}
    _compare("`attnfast.AdditiveAttention` alone", pairs, device)


def _compare(title: str, pairs: dict[str, list[Run]], device: torch.device) -> None:
    """Each pair is an eager and a fused run that give lists of tensors."""
    rows = [["", *_TIMES, "Largest difference"]]
    for name, runs in pairs.items():
        results = zip(*(run() for run in runs), strict=True)  # this also warms them up
        difference = torch.stack([(one - other).abs().max() for one, other in results]).max()
        rows.append([name, *_times(runs, device), f"{difference:.1e}"])
    print(f"\n{title}: batch {_BATCH}, {_KEYS} keys, width {_WIDTH}")
    print(tables.table(rows, left=1), flush=True)


def _translator(device: torch.device, lengths: list[int], is_fused: bool) -> None:
    model = RNNsearch(ModelConfig(_VOCABULARY, _VOCABULARY)).to(device)
    print(
        f"\nRNNsearch translating: hidden {model.config.hidden}, vocabulary {_VOCABULARY:,}, "
        f"batch {_BATCH}, beam {_BEAM}"
    )
    titles = ("Tokens", *_TIMES, "Same output", "Largest difference")
    widths = list(map(len, titles))
    print(tables.line(titles, widths))
    for length in lengths:
        sources = random_batch(length, _BATCH, _VOCABULARY)
        search = functools.partial(
            beam_search, model, sources, beam=_BEAM, min_length=length, max_length=length
        )
        runs: list[Callable[..., Any]] = [_in_eager(search), search]
        if is_fused:
            agreement = _agreement(*(run(need_alignments=True) for run in runs))
            cells = [*_times(runs, device), *agreement]
        else:
            cells = [f"{_milliseconds(runs[:1], device)[0]:,.1f}", *"----"]
        print(tables.line([length, *cells], widths), flush=True)


def _in_eager(run: Run) -> Callable[..., Any]:
    return use_backend("reference")(run)


def _times(runs: list[Run], device: torch.device) -> list[str]:
    eager, fused = _milliseconds(runs, device)
    return [f"{eager:,.1f}", f"{fused:,.1f}", tables.times(eager / fused)]


def _milliseconds(runs: list[Run], device: torch.device) -> list[float]:
    best, end = [float("inf")] * len(runs), time.perf_counter() + _SECONDS
    while True:
        for at, run in enumerate(runs):
            start = time.perf_counter()
            run()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            best[at] = min(best[at], 1000 * (time.perf_counter() - start))
        if time.perf_counter() > end:
            return best


def _agreement(expected: list[BeamResult], actual: list[BeamResult]) -> tuple[str, str]:
    """Count the same translations, and find the largest difference in scores and weights."""
    same, differences = 0, []
    for one, other in zip(actual, expected, strict=True):
        assert one.alignment is not None and other.alignment is not None
        same += one.tokens == other.tokens
        differences += [abs(one.score - other.score), (one.alignment - other.alignment).abs().max()]
    return f"{same} of {len(actual)}", f"{torch.tensor(differences).max():.1e}"
