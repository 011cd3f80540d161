"""The `attnfast translate` command."""

import argparse
import contextlib
import io
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from attnfast.cli import common
from attnfast.cli.progress import Progress
from attnfast.decoding.seeds import Seeds
from attnfast.rnnsearch.lines import open_file, stream_lines
from attnfast.rnnsearch.search_options import check_search, check_seed
from attnfast.rnnsearch.translation import Candidate, Unknowns
from attnfast.support.errors import InputError

_LINES_AT_ONCE = 512  # enough to batch by length, few enough to keep the output flowing
_PIPE_BYTES = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="DIR", help="a folder that `train` wrote")
    parser.add_argument("--input", metavar="FILE", default="-", help="(default: standard input)")
    common.add_search(parser)
    parser.add_argument(
        "--n-best",
        type=int,
        metavar="N",
        help="write the N best of each line, as line number<TAB>score<TAB>translation",
    )
    parser.add_argument(
        "--no-repeat-ngram",
        type=int,
        default=0,
        metavar="N",
        help="never write the same N tokens twice in a translation (default: 0, which allows any)",
    )
    parser.add_argument(
        "--max-length",
        type=int,
        metavar="N",
        help="the most tokens in a translation (default: twice its source's, plus 10)",
    )
    parser.add_argument(
        "--prefix", default="", metavar="TEXT", help="begin every translation with this text"
    )
    _add_sampling(parser)
    common.add_encoding(parser)
    common.add_device(parser)
    common.add_int8(parser)


def _add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "draw translations at random, and do not search")
    for name, kind, default, meaning in (
        ("temperature", float, 0.0, "above 0, sample; 1 is the model's own distribution"),
        ("top-k", int, 0, "draw among the N likeliest tokens (default: 0, which keeps all)"),
        ("top-p", float, 1.0, "draw among the likeliest that add up to X (default: 1)"),
        ("seed", int, None, "the same seed and input give the same samples"),
    ):
        metavar = "N" if kind is int else "X"
        group.add_argument(f"--{name}", type=kind, default=default, metavar=metavar, help=meaning)


def run(options: argparse.Namespace) -> None:
    search: dict[str, Any] = common.search_options(options) | {
        "n_best": 1 if options.n_best is None else options.n_best,
        "no_repeat_ngram": options.no_repeat_ngram,
        "max_length": options.max_length,
        "temperature": options.temperature,
        "top_k": options.top_k,
        "top_p": options.top_p,
    }
    check_search(**search)
    check_seed(options.seed)
    # One stream of seeds for all lines, however they arrive.
    seeds = Seeds(options.seed) if options.temperature else None
    search |= {"prefix": options.prefix, "seed": seeds}
    translator = common.load_translator(options.model, options)
    translator.candidates([], **search)  # refuses a bad prefix before any line is typed
    unknowns = Unknowns(translator)
    waiting: list[str] = []

    def answer() -> None:
        if not waiting:
            return
        ranked = translator.candidates(waiting, **search)
        bar.clear()
        _write(dict(enumerate(ranked, unknowns.lines + 1)), options.n_best is not None)
        unknowns.count(waiting)
        if stream.isatty():
            common.report_unknowns(unknowns, options)
        bar.update(len(waiting))
        waiting.clear()

    with _open(options.input) as stream:
        lines = _read(stream, options, before_waiting=answer)
        with _progress_bar(len(lines) if isinstance(lines, list) else None, stream) as bar:
            for line in lines:
                waiting.append(line)
                if len(waiting) == _LINES_AT_ONCE:
                    answer()
            answer()
    common.report_unknowns(unknowns, options)


def _open(path: str) -> contextlib.AbstractContextManager[Any]:
    if path != "-":
        return open_file(path)
    if sys.stdin is None:
        raise InputError("standard input is closed: open it, or give --input")
    return contextlib.nullcontext(sys.stdin.buffer)


def _read(
    stream: Any, options: argparse.Namespace, before_waiting: Callable[[], None]
) -> Iterable[str]:
    """A file is read whole, so that a bad last line is refused now and not after an hour's work."""
    name = "standard input" if options.input == "-" else options.input
    if stream.isatty():
        print("Type one sentence a line; Ctrl-D ends.", file=sys.stderr)
    elif stream.seekable():
        return list(stream_lines(stream, name, options.encoding))
    pipe = io.BufferedReader(_Pipe(stream, before_waiting), _PIPE_BYTES)
    return stream_lines(pipe, name, options.encoding, interactive=True)


class _Pipe(io.RawIOBase):
    """Gives notice before it asks for more input, which may come only after an answer."""

    def __init__(self, stream: Any, before_waiting: Callable[[], None]) -> None:
        self._blocks = iter(lambda: stream.read1(_PIPE_BYTES), b"")
        self._arrived = io.BytesIO()
        self._before_waiting = before_waiting

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._arrived.readinto(buffer):
            return count
        self._before_waiting()
        self._arrived = io.BytesIO(next(self._blocks, b""))
        return self._arrived.readinto(buffer)


def _progress_bar(total: int | None, stream: Any) -> contextlib.closing[Progress]:
    may_be_long = not stream.isatty() if total is None else total > _LINES_AT_ONCE
    return contextlib.closing(Progress(total, is_shown=may_be_long and sys.stderr.isatty()))


def _write(ranked: dict[int, list[Candidate]], with_scores: bool) -> None:
    common.write_lines(
        f"{number}\t{candidate.score:.4f}\t{candidate.text}" if with_scores else candidate.text
        for number, candidates in ranked.items()
        for candidate in candidates
    )
    for number, candidates in ranked.items():
        if any(candidate.truncated for candidate in candidates):
            print(
                f"attnfast translate: line {number}: a translation was cut at the length limit, "
                "which --max-length sets",
                file=sys.stderr,
            )
