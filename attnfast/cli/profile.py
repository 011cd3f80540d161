"""The `attnfast profile` command."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from attnfast.backends import NAMES, choose
from attnfast.cli import common
from attnfast.int8 import quantize
from attnfast.profiling import instruments, workloads
from attnfast.profiling.decoding import EAGER, Decoding
from attnfast.profiling.report import Profile, Row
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
    parser.add_argument("--cuda-graph", action="store_true", help="replay each step as a graph")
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
    backends = _backends(options.backends, model)
    # Plain PyTorch has no fast int8 product, so the baseline keeps its floats.
    models = {
        name: quantize(model) if options.int8 and name != EAGER else model for name in backends
    }
    settings = {
        "model": str(options.model or f"untrained {options.preset or 'laptop'}"),
        **{name: getattr(options, name) for name in ("batch", "beam", "steps", "dtype")},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        **({"graph": options.cuda_graph} if device.type == "cuda" else {}),
        **({"fused weights": "int8"} if options.int8 else {}),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    profile = Profile(settings, instruments.read_rate(device))
    limit = instruments.free_bytes(device) if options.memory_gb is None else 1e9 * options.memory_gb
    common.write_lines(profile.heading())
    measured = []
    for number, sources in enumerate(batches, 1):
        results = {}
        for backend in backends:
            job = Decoding(
                models[backend], sources, backend, options.beam, options.steps, options.cuda_graph
            )
            _show(f"[{number}/{len(batches)}] {job.length:,} tokens on {backend}")
            results[backend] = job.measure(limit)
            if results[backend]:
                measured.append(job)
        _show("")
        profile.rows.append(Row(job.length, len(sources), results))
        common.write_lines(profile.lines(profile.rows[-1]))
    if options.json:
        profile.save_json(options.json)
    if options.plot:
        profile.save_plot(options.plot)
    if options.trace:
        _show("tracing")
        _trace(measured, device, options.trace)
        _show("")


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
) -> tuple[RNNsearch, list[workloads.Batch]]:
    lines = read_lines(options.input, options.encoding) if options.input else []
    if options.input and not any(lines):
        raise InputError(f"{options.input} has no text to decode")
    if options.model:
        translator = Translator.load(options.model, device)
        model, vocabulary = translator.model, translator.source
    else:
        torch.manual_seed(0)
        model = RNNsearch(PRESETS[options.preset or "laptop"])
    size = model.config.source_vocabulary
    if model.attention is None:
        raise InputError(f"{options.model} was trained with --attention none: it has none to time")
    if not lines:
        batches = [workloads.random_batch(n, options.batch, size) for n in options.lengths]
    else:
        if not options.model:
            vocabulary = Vocabulary.learn(lines, size, name="preset")
        batches = workloads.text_batches(lines, options.batch, vocabulary)
    longest = max(len(tokens) for batch in batches for tokens in batch)
    model.config.check_source_length(longest, "the longest source")
    return model.to(device, getattr(torch, options.dtype)).eval(), batches


def _backends(requested: list[str] | None, model: RNNsearch) -> list[str]:
    device, dtype = model.device, model.output.weight.dtype
    if not requested:
        fused = choose(device, dtype, None)  # it warns, with the reason, if there is none
        return [EAGER, fused] if fused else [EAGER]
    try:
        for name in requested:
            choose(device, dtype, name)
    except RuntimeError as error:
        raise InputError(str(error)) from None
    return list(dict.fromkeys(requested))


def _trace(jobs: list[Decoding], device: torch.device, path: Path) -> None:
    with instruments.profiler(device) as recording:
        for job in jobs:
            with instruments.Ranges(device)(f"{job.length} tokens on {job.backend}"):
                job.run_in_ranges()
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "trace.json")
        recording.export_chrome_trace(str(draft))
        write_file(path, draft.read_bytes())


def _show(status: str) -> None:
    """Keep one line of progress on a terminal. Elsewhere the rows, as they come, are enough."""
    if sys.stderr.isatty():
        print(f"\r\033[K{status}", end="", file=sys.stderr, flush=True)
