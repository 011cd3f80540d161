"""Time attnfast beside another version, in turns: the translator on a real model and text or,
without those, whole decoders in `fused` and plain steps in `generate`.

The other version is a checkout in which the native modules are built. Each runs in its own process.
"""

import argparse
import functools
import itertools
import statistics
import sys
from pathlib import Path

from attnfast.support import tables
from benchmarks.processes import HERE, Worker, from_start_to_exit
from benchmarks.whole_decoders import WORKLOADS

TURNS = 5

# It uses only what the manual shows, so that it runs on either version.
TRANSLATOR = """
import dataclasses, json, sys, time
import attnfast
from attnfast import rnnsearch

folder, text, int8 = sys.argv[1:]
lines = open(text, encoding="utf-8").read().splitlines()
translator = rnnsearch.Translator.load(folder)
if int8 == "True":
    translator = dataclasses.replace(translator, model=attnfast.quantize(translator.model))
long = [token for line in lines for token in translator.source.encode(line)][:400]
jobs = {
    "file": lambda: translator.translate(lines),
    "sentences": lambda: [translator.translate([line])[0] for line in lines[:100]],
    "all sentences": lambda: [translator.translate([line])[0] for line in lines],
    "400 tokens": lambda: rnnsearch.beam_search(
        translator.model, [long], min_length=400, max_length=400
    )[0].tokens,
}
for job in sys.stdin:
    start = time.perf_counter()
    result = jobs[job.strip()]()
    print(json.dumps([time.perf_counter() - start, result]), flush=True)
"""

# The default model learns to copy the text, in batches of the default size.
TRAINER = """
import json, sys, time
import torch
from attnfast import rnnsearch
from attnfast.rnnsearch import batching, distributed, trainer

folder, text = sys.argv[1:]
encode, settings = rnnsearch.Translator.load(folder).source.encode, rnnsearch.TrainingConfig()
sentences = [encode(line) for line in open(text, encoding="utf-8").read().splitlines()]
batches = batching.bucket([(x, x) for x in sentences if len(x) > 1], settings.batch_tokens)[:5]
size = max(4000, 1 + max(map(max, sentences)))
workers = distributed.Workers(torch.device("cpu"))
update = trainer.Trainer(rnnsearch.ModelConfig(size, size), settings, workers).update
for step, _ in enumerate(sys.stdin):
    start = time.perf_counter()
    losses = [update(batch, step, 1000) / trainer.count_tokens(batch) for batch in batches]
    seconds = (time.perf_counter() - start) / len(batches)
    print(json.dumps([seconds, [f"{sum(losses) / len(losses):.1f}"]]), flush=True)
"""

DECODERS = f"""
import json, sys, time
import attnfast, torch
sys.path.insert(0, {str(HERE)!r})
from benchmarks.whole_decoders import WORKLOADS, results

torch.manual_seed(0)
workload = WORKLOADS[name := sys.argv[1]]()
for _ in sys.stdin:
    start = time.perf_counter()
    first, *_ = results(name, workload, workload.model, attnfast.fused)
    print(json.dumps([time.perf_counter() - start, [f"{{first.sum():.4g}}"]]), flush=True)
"""

STEPS = f"""
import json, sys, time
import attnfast, torch
sys.path.insert(0, {str(HERE)!r})
from benchmarks import plain_steps

torch.manual_seed(0)
model = getattr(plain_steps, sys.argv[1])().eval().requires_grad_(False)
search = model, torch.randn(1, model.keys, model.width), int(sys.argv[2]), 30
for _ in sys.stdin:
    start = time.perf_counter()
    *_, tokens = [plain_steps.with_generate(*search) for _ in range(50)]
    print(json.dumps([time.perf_counter() - start, [tokens.tolist()]]), flush=True)
"""


def in_turns(name, contenders, run, turns=TURNS):
    rounds = [[run(contender) for contender in contenders] for _ in range(turns)]
    other, own = (statistics.median(x[0] for x in side) for side in zip(*rounds, strict=True))
    pairs = list(zip(*[x[1] for x in rounds[-1]], strict=True))
    same = f"{sum(a == b for a, b in pairs):,} of {len(pairs):,}"
    row = [name, f"{other * 1e3:,.1f}", f"{own * 1e3:,.1f}", f"{other / own:.2f}x", same]
    print(*row, sep="; ", file=sys.stderr)
    return row


def compare_translators(checkouts, folder, text):
    translate = functools.partial(from_start_to_exit, given=b"a dog .\n")
    command = "-m", "attnfast", "translate", folder
    for checkout in checkouts:  # which caches their bytecode
        translate(checkout, *command)
    yield in_turns("one line, start to exit", checkouts, lambda x: translate(x, *command))
    for int8 in (False, True):
        workers = [Worker(checkout, TRANSLATOR, folder, text, int8) for checkout in checkouts]
        # The first two leave the step uncaptured. The third is long enough to capture it.
        for name, job, turns in (
            ("the file, before any capture", "file", 3),
            ("100 sentences singly, before any capture", "sentences", 1),
            ("every sentence singly, with the captures", "all sentences", 1),
            ("100 sentences singly", "sentences", TURNS),
            ("400 tokens", "400 tokens", TURNS),
            ("the file, with its captures", "file", 3),
        ):
            name += ", int8" * int8
            yield in_turns(name, workers, lambda x, job=job: x.run(job), turns)
        for worker in workers:
            worker.process.communicate()


def compare_trainers(checkouts, folder, text):
    workers = [Worker(checkout, TRAINER, folder, text) for checkout in checkouts]
    for worker in workers:
        worker.run("")
    yield in_turns("an update of training", workers, lambda x: x.run(""), 2 * TURNS)
    for worker in workers:
        worker.process.communicate()


def compare_decoders(checkouts):
    jobs = {name: (DECODERS, name) for name in WORKLOADS}
    for kind, beam in itertools.product(["Tutorial", "Slanext"], [1, 5]):
        jobs[f"{kind}, 50 searches, beam {beam}"] = STEPS, kind, beam
    for name, job in jobs.items():
        workers = [Worker(checkout, *job) for checkout in checkouts]
        for worker in workers * 6:  # past the captures
            worker.run("")
        yield in_turns(name, workers, lambda x: x.run(""), 3 * TURNS)
        for worker in workers:
            worker.process.communicate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkout", "folder", "text"):
        count = None if name == "checkout" else "?"
        parser.add_argument(name, nargs=count, type=lambda given: Path(given).resolve())
    options = parser.parse_args()
    checkouts = [options.checkout, HERE]
    if options.text:
        given = checkouts, options.folder, options.text
        rows = itertools.chain(compare_trainers(*given), compare_translators(*given))
    elif options.folder:
        parser.error("a model's folder needs a text")
    else:
        rows = compare_decoders(checkouts)
    titles = ["Workload", "Other, ms", "This, ms", "Gain", "The same"]
    print(tables.table([titles, *rows], left=5, markdown=True))


if __name__ == "__main__":
    main()
