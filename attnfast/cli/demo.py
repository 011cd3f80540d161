"""Time beam decoding with an untrained RNNsearch, fused beside eager PyTorch."""

import argparse
import time
from typing import Any

import torch

from attnfast import available_backends, use_backend
from attnfast.backends import choose
from attnfast.cli import common
from attnfast.profiling.workloads import random_batch
from attnfast.rnnsearch import Hypothesis, ModelConfig, RNNsearch, beam_search
from attnfast.rnnsearch.config import check_integer, usable_device

_BATCH, _BEAM, _VOCABULARY = 8, 5, 8000
_SECONDS = 0.5  # a decoding shorter than this is repeated, and its best time taken
_ROW = "{:>6}  {:>9}  {:>9}  {:>8}  {:>11}  {:>18}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lengths",
        type=int,
        nargs="+",
        default=[20, 50, 100, 200, 400],
        metavar="N",
        help="tokens in each source and each translation (default: 20 50 100 200 400)",
    )
    common.add_device(parser)


def run(options: argparse.Namespace) -> None:
    for length in options.lengths:
        check_integer("lengths", length)
    device = usable_device(options.device)
    torch.manual_seed(0)
    model = RNNsearch(ModelConfig(_VOCABULARY, _VOCABULARY)).to(device)
    fused = choose(model.device, torch.float32, None)
    print(
        f"Untrained RNNsearch: hidden {model.config.hidden}, vocabulary {_VOCABULARY:,}, "
        f"batch {_BATCH}, beam {_BEAM}; device {device}, threads {torch.get_num_threads()}"
    )
    if fused:
        print(f"Fused backend: {fused[0]}. Eager is the same model and search in plain PyTorch.")
    else:
        print(f"No fused backend can serve on {device}, so only eager PyTorch is timed.")
        for name, reason in available_backends().items():
            if reason:
                print(f"  {name}: {reason}")
    print(
        _ROW.format(
            "Tokens", "Eager ms", "Fused ms", "Speed-up", "Same output", "Largest difference"
        )
    )
    for length in options.lengths:
        sources = random_batch(length, _BATCH, _VOCABULARY)
        with use_backend("reference"):
            eager_ms, expected = _decode(model, sources)
        cells = ["-"] * 4
        if fused:
            fused_ms, actual = _decode(model, sources)
            cells = [f"{fused_ms:,.0f}", f"{eager_ms / fused_ms:.2f}x", *_compare(actual, expected)]
        print(_ROW.format(length, f"{eager_ms:,.0f}", *cells), flush=True)
    if fused:
        print("Times cover the whole model. Differences are in scores and attention weights.")
    print("`attnfast profile` is the long form: time by part, memory, your own model and text.")


def _decode(model: RNNsearch, sources: list[list[int]]) -> tuple[float, list[Hypothesis]]:
    """Return the milliseconds that a translation as long as its source takes, and the result."""
    length = len(sources[0])
    options: dict[str, Any] = {"beam": _BEAM, "min_length": length, "max_length": length}
    # This also loads or compiles the kernels.
    hypotheses = beam_search(model, sources, need_alignments=True, **options)
    times: list[float] = []
    while sum(times) < _SECONDS:
        start = time.perf_counter()
        beam_search(model, sources, **options)
        times.append(time.perf_counter() - start)
    return 1000 * min(times), hypotheses


def _compare(actual: list[Hypothesis], expected: list[Hypothesis]) -> tuple[str, str]:
    """Count the translations that are the same, and find the largest difference in any."""
    same, differences = 0, []
    for one, other in zip(actual, expected, strict=True):
        assert one.alignment is not None and other.alignment is not None
        same += one.tokens == other.tokens
        differences += [abs(one.score - other.score), (one.alignment - other.alignment).abs().max()]
    return f"{same} of {len(actual)}", f"{torch.tensor(differences).max():.1e}"
