"""Time an exported translator on a real model and text, in turns with ONNX Runtime.

Given a checkout in which the native modules are built, it also times that version of attnfast.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

from attnfast.support import tables
from benchmarks.processes import HERE, Worker, from_start_to_exit

TURNS, SINGLES = 7, 200

SENTENCES = """
import json, sys, time
folder, text, int8, graph = sys.argv[1:]
{}
lines = open(text, encoding="utf-8").read().splitlines()
for job in sys.stdin:
    start, own = time.perf_counter(), lines[: int(job)]
    results = [translator.translate([line])[0] for line in own]
    print(json.dumps([(time.perf_counter() - start) / len(own), results]), flush=True)
"""
EXPORTED = """
from pathlib import Path
from attnfast.rnnsearch.exported import ExportedTranslator
translator = ExportedTranslator(Path(folder), int8 == "True")
"""
IN_ONNX_RUNTIME = """
from benchmarks.onnx_translator import Translator
translator = Translator(graph, folder)
"""
IN_TORCH = """
import dataclasses, attnfast, attnfast.rnnsearch
translator = attnfast.rnnsearch.Translator.load(folder)
if int8 == "True":
    translator = dataclasses.replace(translator, model=attnfast.quantize(translator.model))
"""


def row_of(name, runs):
    """Each run gives its seconds, its lines and perhaps its megabytes. Ours is the first."""
    for run in runs:
        run()
    rounds = [[run() for run in runs] for _ in range(TURNS)]
    own, *others = (statistics.median(x[0] for x in side) for side in zip(*rounds, strict=True))
    (_, lines, *peak), *last = rounds[-1]
    row = [name, f"{own * 1e3:,.{2 if own < 0.01 else 0}f}", "".join(f"{x:.0f}" for x in peak)]
    for seconds, (_, other_lines, *_) in zip(others, last, strict=True):
        same = sum(a == b for a, b in zip(lines, other_lines, strict=True))
        row += [f"{seconds / own:.2f}x", f"{same:,} of {len(lines):,}"]
    return row


def rows_of(folder, text, checkout, int8):
    flags, graph, label = ["--int8"] * int8, folder / f"{int8}.onnx", "int8" if int8 else "float32"
    from_start_to_exit(HERE, "-m", "attnfast", "export", folder, *flags)
    from_start_to_exit(HERE, "-m", "benchmarks.onnx_search", folder, graph, *flags)
    translate = "-m", "attnfast", "translate", folder, *flags
    commands = [(HERE, *translate), (HERE, "benchmarks/onnx_translator.py", graph, folder)]
    commands += [(checkout, *translate)] * bool(checkout)
    for name, given in (("one line", b"a dog .\n"), ("the file", text.read_bytes())):
        runs = [lambda x=x, given=given: from_start_to_exit(*x, given=given) for x in commands]
        yield row_of(f"{name}, start to exit, {label}", runs)
    scripts = [(HERE, EXPORTED), (HERE, IN_ONNX_RUNTIME), *[(checkout, IN_TORCH)] * bool(checkout)]
    workers = [Worker(a, SENTENCES.format(b), folder, text, int8, graph) for a, b in scripts]
    for worker in workers:
        worker.run(5 * SINGLES)  # past the captures
    yield row_of(f"a sentence, warm, {label}", [lambda x=x: x.run(SINGLES) for x in workers])
    for worker in workers:
        worker.process.communicate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, count in (("folder", None), ("text", None), ("checkout", "?")):
        parser.add_argument(name, nargs=count, type=lambda given: Path(given).resolve())
    options = parser.parse_args()
    titles = ["Workload", "Exported, ms", "MB", "Over ONNX Runtime", "The same"]
    titles += ["Over the other", "The same"] * bool(options.checkout)
    with tempfile.TemporaryDirectory() as folder:
        for path in filter(Path.is_file, options.folder.iterdir()):
            shutil.copyfile(path, Path(folder, path.name))
        given = Path(folder), options.text, options.checkout
        rows = [row for int8 in (False, True) for row in rows_of(*given, int8)]
    print(tables.table([titles, *rows], left=len(titles), markdown=True))


if __name__ == "__main__":
    main()
