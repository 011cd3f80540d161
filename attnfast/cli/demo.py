"""The `attnfast demo` command."""

import argparse
import functools
from typing import Any

import torch
from torch import Tensor, nn

import attnfast
from attnfast import available_backends
from attnfast.backends import choose
from attnfast.cli import common
from attnfast.profiling.contender import Contender, Run, time_in_turns
from attnfast.profiling.machine import device_name
from attnfast.profiling.plain_decoder import PlainDecoder
from attnfast.profiling.translator import random_batch
from attnfast.rnnsearch import BeamResult, ModelConfig, RNNsearch, beam_search
from attnfast.rnnsearch.config import check_integer
from attnfast.rnnsearch.devices import usable_device
from attnfast.support import tables
from attnfast.support.errors import InputError

_BATCH, _BEAM, _VOCABULARY = 8, 5, 8000
_WIDTH, _KEYS, _STEPS = 512, 100, 20
_TIMES = ("Eager ms", "Fused ms", "Speed-up")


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
    print("\n`attnfast.profile(model, runs)` shows where your own decoder spends its time.")


def _plain_decoder(device: torch.device) -> None:
    with device:
        model, encoded = PlainDecoder(_WIDTH, 1000), torch.randn(_BATCH, _KEYS, _WIDTH)
        tokens = torch.randint(1000, (_BATCH, _STEPS))

    def decode(training: bool) -> list[Tensor]:
        with torch.set_grad_enabled(training):
            logits = model(encoded, tokens)
        loss, parameters = logits.square().mean(), list(model.parameters())
        return [logits, *(torch.autograd.grad(loss, parameters) if training else ())]

    runs: dict[str, Run] = {"inference": lambda: decode(False), "training": lambda: decode(True)}
    _compare("An unchanged decoder inside `with attnfast.fused(model):`", model, runs, device)


def _layer(device: torch.device) -> None:
    with device:
        layer = attnfast.AdditiveAttention(_WIDTH, _WIDTH, _WIDTH).requires_grad_(False)
        queries, keys = torch.randn(2, _BATCH, _KEYS, _WIDTH)

    def steps() -> list[Tensor]:
        memory = layer.prepare(keys)
        return [layer(query, memory)[0] for query in queries.unbind(1)]

    runs: dict[str, Run] = {f"{_KEYS} steps": steps, "all at once": lambda: layer(queries, keys)}
    _compare("`attnfast.AdditiveAttention` alone", layer, runs, device)


def _compare(title: str, model: nn.Module, runs: dict[str, Run], device: torch.device) -> None:
    """Each run gives a list of tensors."""
    rows = [["", *_TIMES, "Largest difference"]]
    for name, run in runs.items():
        times, results = _timed(run, model, device, (False, True))
        differences = [(one - other).abs().max() for one, other in zip(*results, strict=True)]
        rows.append([name, *times, f"{torch.stack(differences).max():.1e}"])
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
        options = {"min_length": length, "max_length": length, "need_alignments": True}
        search = functools.partial(beam_search, model, sources, beam=_BEAM, **options)  # type: ignore[arg-type]
        times, results = _timed(search, model, device, (False, True) if is_fused else (False,))
        cells = [*times, *_agreement(*results)] if is_fused else [*times, *"----"]
        print(tables.line([length, *cells], widths), flush=True)


def _timed(
    run: Run, model: nn.Module, device: torch.device, are_fused: tuple[bool, ...]
) -> tuple[list[str], list[Any]]:
    """The cells with each mode's time and the gain, and each mode's result."""
    contenders = [Contender(run, model, device, is_fused) for is_fused in are_fused]
    time_in_turns(contenders)
    if error := next(filter(None, [x.timing.error for x in contenders]), None):
        raise InputError(f"the demo's run failed: {error}")
    times = [x.timing.ms or 0 for x in contenders]
    gains = [tables.times(times[0] / fused) for fused in times[1:]]
    return [*[f"{x:,.1f}" for x in times], *gains], [x.result() for x in contenders]


def _agreement(expected: list[BeamResult], actual: list[BeamResult]) -> tuple[str, str]:
    """Count the same translations, and find the largest difference in scores and weights."""
    same, differences = 0, []
    for one, other in zip(actual, expected, strict=True):
        assert one.alignment is not None and other.alignment is not None
        same += one.tokens == other.tokens
        differences += [abs(one.score - other.score), (one.alignment - other.alignment).abs().max()]
    return f"{same} of {len(actual)}", f"{torch.tensor(differences).max():.1e}"
