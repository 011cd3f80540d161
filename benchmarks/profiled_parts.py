"""How near `attnfast.profile`'s parts come to the total, on every decoder of the benchmarks.

    python -m benchmarks.profiled_parts [PATTERN] [--tables]

A profile scales its parts to the total, so this shows their sum before that. It fails if one is
further from its total than `TOLERANCE`. Each decoder gets a process of its own, since the heap that
one leaves behind changes the next one's page faults.
"""

import argparse
import functools
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import attnfast
from attnfast.profiling import translator
from attnfast.profiling.machine import device_name
from attnfast.rnnsearch import PRESETS, RNNsearch, beam_search
from attnfast.support import tables
from benchmarks import plain_steps
from benchmarks.whole_decoders import WORKLOADS, results

TOLERANCE = 0.15
MODES = ("eager", "fused")
TITLES = ("Decoder", "Eager ms", "Traced", "Parts", "Fused ms", "Traced", "Parts", "Seconds")


def in_its_own_loop(name):
    workload = WORKLOADS[name]()
    return workload.model, lambda: results(name, workload, workload.model)


def with_generate(kind, beam):
    model = kind().eval()
    encoded = torch.randn(1, model.keys, model.width)
    return model, lambda: plain_steps.with_generate(model, encoded, beam, 30)


def translating():
    model = RNNsearch(PRESETS["laptop"])
    sources = translator.random_batch(30, 8, model.config.source_vocabulary)
    return model, lambda: beam_search(model, sources, min_length=30, max_length=30)


DECODERS = {name: functools.partial(in_its_own_loop, name) for name in WORKLOADS}
DECODERS |= {
    f"generate: {kind.__name__}, beam {beam}": functools.partial(with_generate, kind, beam)
    for kind in (plain_steps.Tutorial, plain_steps.Slanext)
    for beam in (1, 5)
}
DECODERS["the translator, 8 sentences"] = translating


def profiled(name):
    """A decoder's measures, its table, and the seconds that its profile took."""
    torch.manual_seed(0)
    model, run = DECODERS[name]()
    start, profile = time.perf_counter(), attnfast.profile(model, run)
    return profile.to_dict()["runs"][0], str(profile), time.perf_counter() - start


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="of the decoders' names")
    parser.add_argument("--tables", action="store_true", help="also print each profile")
    options, worst = parser.parse_args(arguments), 0.0
    widths = [max(map(len, DECODERS)), *map(len, TITLES[1:])]
    print(f"{device_name(torch.device('cpu'))}. Traced runs and sums of parts, over the total:")
    print(tables.line(TITLES, widths, left=1))
    for name in filter(re.compile(options.pattern).search, DECODERS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            (measured, profile, seconds), cells = process.submit(profiled, name).result(), [name]
        for mode in MODES:
            if error := measured[f"{mode}_error"]:
                sys.exit(f"{name}, {mode}: {error}")
            total, traced, parts = (measured[f"{mode}_{x}ms"] for x in ("", "traced_", "unscaled_"))
            cells += [f"{total:,.1f}", f"{traced / total:.2f}", f"{parts / total:.2f}"]
            worst = max(worst, abs(parts / total - 1))
        cells.append(f"{seconds:.0f}")
        print(tables.line(cells, widths, left=1), *[f"\n{profile}\n"] * options.tables, flush=True)
    print(f"The furthest sum is {worst:.0%} from its total.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
