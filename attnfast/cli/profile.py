"""The `attnfast profile` command."""

import argparse
import contextlib
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from attnfast.backends import NAMES, choose
from attnfast.cli import common
from attnfast.int8 import quantize
from attnfast.profiling import translator
from attnfast.profiling.comparison import Entry, compare
from attnfast.profiling.contender import Contender
from attnfast.profiling.recorder import NvtxRecorder, Recorder, torch_profiler
from attnfast.profiling.results import EAGER, FUSED
from attnfast.rnnsearch import PRESETS, RNNsearch, Translator, read_lines
from attnfast.rnnsearch.config import PRECISIONS, check_integer, check_number
from attnfast.rnnsearch.devices import usable_device
from attnfast.rnnsearch.lines import MAX_CHARACTERS
from attnfast.rnnsearch.search_options import check_search
from attnfast.rnnsearch.vocabulary import Vocabulary
from attnfast.runtime.gpu import has_graphs
from attnfast.support.errors import InputError
from attnfast.support.saving import write_file

_LENGTHS = [10, 50, 200, 1000, 4000]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group()
    model.add_argument("model", type=Path, nargs="?", metavar="DIR", help="a trained model")
    model.add_argument("--preset", choices=PRESETS, help="an untrained model (default: laptop)")
    text = parser.add_mutually_exclusive_group()
    text.add_argument(
        "--lengths",
        type=int,
        nargs="+",
        default=_LENGTHS,
        metavar="N",
        help=f"tokens in each random source (default: {' '.join(map(str, _LENGTHS))})",
    )
    text.add_argument("--input", type=Path, metavar="FILE", help="real sources, one a line")
    for name, default, meaning in (
        ("batch", 8, "sentences decoded together"),
        ("beam", 5, "beam width"),
        ("steps", 20, "decoding steps timed at each length"),
    ):
        described = f"{meaning} (default: {default})"
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=described)
    parser.add_argument("--dtype", choices=PRECISIONS, default="float32")
    parser.add_argument(
        "--backends",
        choices=NAMES,
        nargs="+",
        help="reference is eager PyTorch (default: that, and the device's fused backend)",
    )
    parser.add_argument(
        "--cuda-graph", action="store_true", help="report an error if a step is no graph"
    )
    parser.add_argument(
        "--memory-gb", type=float, metavar="X", help="skip what needs more (default: what is free)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them, as .png or .svg")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write a torch.profiler trace")
    common.add_encoding(parser)
    common.add_device(parser)
    common.add_int8(parser)


def run(options: argparse.Namespace) -> None:
    device = usable_device(options.device)
    _check(options, device)
    model, batches = _workload(options, device)
    modes = _modes(options.backends, model)
    # Plain PyTorch has no fast int8 product, so the baseline keeps its floats.
    quick = quantize(model) if options.int8 else model
    entries = [_entry(sources, modes, model, quick, options) for sources in batches]
    entries.sort(key=lambda entry: entry.length or 0)
    settings = {
        "model": str(options.model or f"untrained {options.preset or 'laptop'}"),
        **{name: getattr(options, name) for name in ("batch", "beam", "steps")},
        **({"fused backend": modes[FUSED]} if FUSED in modes else {}),
        **({"fused weights": "int8"} if options.int8 else {}),
    }
    profile = compare(entries, settings)
    common.write_lines([str(profile)])
    if options.json:
        write_file(options.json, (json.dumps(profile.to_dict(), indent=2) + "\n").encode())
    if options.plot:
        profile.save_plot(options.plot)
    if options.trace:
        _trace(entries, device, options.trace)


def _entry(
    sources: translator.Batch,
    modes: dict[str, str],
    model: RNNsearch,
    quick: RNNsearch,
    options: argparse.Namespace,
) -> Entry:
    limit, graph = 1e9 * (options.memory_gb or float("inf")), options.cuda_graph or None
    runs, contenders = {}, {}
    for mode, backend in modes.items():
        own, sizes = model if mode == EAGER else quick, (options.beam, options.steps)
        runs[mode] = translator.Translating(own, sources, *sizes, backend, graph, limit)
        contenders[mode] = Contender(runs[mode], own, model.device, mode != EAGER, backend)

    @contextlib.contextmanager
    def loaded() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for mode, contender in contenders.items():
                with contender.noting_errors():
                    stack.enter_context(runs[mode].loaded())
            yield

    length, tokens = round(statistics.mean(map(len, sources))), len(sources) * options.steps
    return Entry(length, contenders, tokens, loaded)


def _check(options: argparse.Namespace, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"--device must be a CPU or a CUDA device, got {device}")
    if options.cuda_graph and not has_graphs(device):
        got = "ROCm" if device.type == "cuda" else device
        raise InputError(f"--cuda-graph needs --device cuda on an NVIDIA GPU, got {got}")
    common.check_int8(options)
    for length in options.lengths:
        check_integer("lengths", length, maximum=MAX_CHARACTERS)
    check_integer("batch", options.batch, maximum=10_000)
    check_integer("steps", options.steps, minimum=2)
    check_search(options.beam, 1.0)
    if options.memory_gb is not None:
        check_number("memory_gb", options.memory_gb)
    common.check_outputs(options, [options.input], [options.model])


def _workload(
    options: argparse.Namespace, device: torch.device
) -> tuple[RNNsearch, list[translator.Batch]]:
    lines = read_lines(options.input, options.encoding) if options.input else []
    if options.input and not any(lines):
        raise InputError(f"{options.input} has no text to decode")
    if options.model:
        trained = Translator.load(options.model, device)
        model, vocabulary = trained.model, trained.source
    else:
        torch.manual_seed(0)
        model = RNNsearch(PRESETS[options.preset or "laptop"])
    size = model.config.source_vocabulary
    if model.attention is None:
        raise InputError(f"{options.model} was trained with --attention none: it has none to time")
    if not lines:
        batches = [translator.random_batch(n, options.batch, size) for n in {*options.lengths}]
    else:
        if not options.model:
            vocabulary = Vocabulary.learn(lines, size, name="preset")
        batches = translator.text_batches(lines, options.batch, vocabulary)
    longest = max(len(tokens) for batch in batches for tokens in batch)
    model.config.check_source_length(longest, "the longest source")
    return model.to(device, getattr(torch, options.dtype)).eval(), batches


def _modes(requested: list[str] | None, model: RNNsearch) -> dict[str, str]:
    """The backend of each mode. Where several are fused, each mode has its backend's name."""
    device, dtype = model.device, model.output.weight.dtype
    try:
        # Unless it is given one, it warns with the reason if there is no fused backend.
        chosen = [choose(device, dtype, name) for name in requested or ("reference", None)]
    except RuntimeError as error:
        raise InputError(str(error)) from None
    fused = list(dict.fromkeys(filter(None, chosen)))
    modes = {FUSED if len(fused) == 1 else name: name for name in fused}
    return {EAGER: "reference", **modes} if None in chosen else modes


def _trace(entries: list[Entry], device: torch.device, path: Path) -> None:
    """Record one more run of each row that has been timed."""
    rows = [(f"{x.length} tokens, {k}", y) for x in entries for k, y in x.contenders.items()]
    timed = [(name, contender) for name, contender in rows if contender.timing.ms]
    with contextlib.ExitStack() as stack:
        for entry in entries:
            stack.enter_context(entry.loaded())
        profiler = stack.enter_context(torch_profiler(device))
        for name, contender in timed:
            recorder = (NvtxRecorder if device.type == "cuda" else Recorder)(contender.model)
            with recorder.installed():
                contender.seconds(recorder.stage(name))
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(draft))
        write_file(path, draft.read_bytes())
