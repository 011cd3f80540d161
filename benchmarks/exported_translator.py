"""Time an exported translator on a real model and text, in turns with ONNX Runtime."""

import argparse
import functools
import shutil
import statistics
import tempfile
from pathlib import Path

from attnfast.support import tables
from benchmarks.processes import Worker, from_start_to_exit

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


def row_of(name, runs):
    """A row of the table, from attnfast's run and ONNX Runtime's.

    A run returns its seconds, its translations and, if it was a whole process, its megabytes.
    """
    for run in runs:
        run()
    rounds = [[run() for run in runs] for _ in range(TURNS)]
    own, other = (statistics.median(x[0] for x in side) for side in zip(*rounds, strict=True))
    (_, lines, *peak), (_, other_lines, *_) = rounds[-1]
    same = sum(a == b for a, b in zip(lines, other_lines, strict=True))
    cost = f"{own * 1e3:,.{2 if own < 0.01 else 0}f}", "".join(f"{x:.0f}" for x in peak)
    return [name, *cost, f"{other / own:.2f}x", f"{same:,} of {len(lines):,}"]


def rows_of(folder, text, int8):
    flags, graph, label = ["--int8"] * int8, folder / f"{int8}.onnx", "int8" if int8 else "float32"
    from_start_to_exit("-m", "attnfast", "export", folder, *flags)
    from_start_to_exit("-m", "benchmarks.onnx_search", folder, graph, *flags)
    commands = [
        ("-m", "attnfast", "translate", folder, *flags),
        ("benchmarks/onnx_translator.py", graph, folder),
    ]
    for name, given in (("one line", b"a dog .\n"), ("the file", text.read_bytes())):
        runs = [functools.partial(from_start_to_exit, *x, given=given) for x in commands]
        yield row_of(f"{name}, start to exit, {label}", runs)
    scripts = map(SENTENCES.format, (EXPORTED, IN_ONNX_RUNTIME))
    workers = [Worker(script, folder, text, int8, graph) for script in scripts]
    runs = [functools.partial(worker.run, SINGLES) for worker in workers]
    yield row_of(f"a sentence, warm, {label}", runs)
    for worker in workers:
        worker.process.communicate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of a trained translator")
    parser.add_argument("text", type=Path, help="a file with a sentence on each line")
    options = parser.parse_args()
    titles = ["Workload", "Exported, ms", "MB", "Over ONNX Runtime", "Equal translations"]
    with tempfile.TemporaryDirectory() as folder:
        for path in filter(Path.is_file, options.folder.iterdir()):
            shutil.copyfile(path, Path(folder, path.name))
        given = Path(folder), options.text.resolve()
        rows = [row for int8 in (False, True) for row in rows_of(*given, int8)]
    print(tables.table([titles, *rows], left=len(titles), markdown=True))


if __name__ == "__main__":
    main()
