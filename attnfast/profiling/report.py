"""A profile as a table, as JSON and as a plot."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from attnfast.profiling.decoding import EAGER, PARTS, Measurement
from attnfast.support import pictures, tables
from attnfast.support.saving import FilePath, write_file

_TOTALS = ("Tokens", "Backend", "ms/token", "Spread", "Tokens/s", "Gain", "Peak MB")
_SPLIT = ("Enc", "Attn", "Cell", "Out", "Search", "Attn GB/s")
_WIDTHS = (6, 9, 8, 6, 8, 6, 7, 4, 4, 4, 4, 6, 12)


@dataclass(frozen=True)
class Row:
    """One batch on each backend; None where it does not fit in memory."""

    tokens: int
    sentences: int
    backends: dict[str, Measurement | None]


@dataclass(frozen=True)
class Profile:
    settings: dict[str, Any]
    read_gb_per_second: float
    rows: list[Row] = field(default_factory=list)

    def heading(self) -> list[str]:
        return [
            ", ".join(f"{name} {value}" for name, value in self.settings.items()),
            f"Memory is read at {self.read_gb_per_second:.1f} GB/s here. "
            "A token is one step of the whole batch, with its share of the encoder.",
            _line(*_TOTALS, *_SPLIT),
        ]

    def lines(self, row: Row) -> list[str]:
        lines, eager = [], row.backends.get(EAGER)
        for backend, timing in row.backends.items():
            start = f"{row.tokens:,}", _label(backend)
            if timing is None:
                lines.append(f"{_line(*start)}  does not fit in memory")
                continue
            low, high = timing.quartiles_ms
            rate = timing.attention_gb_per_second
            cells = (
                f"{timing.median_ms:.2f}",
                f"{(high - low) / timing.median_ms:.0%}",
                f"{timing.tokens_per_second:,.0f}",
                tables.times(eager.median_ms / timing.median_ms)
                if eager and backend != EAGER
                else "",
                f"{timing.peak_bytes / 1e6:,.0f}",
                *(f"{timing.split_ms[part] / sum(timing.split_ms.values()):.0%}" for part in PARTS),
                f"{rate:.1f} ({rate / self.read_gb_per_second:.0%})",
            )
            lines.append(_line(*start, *cells))
        return lines

    def save_json(self, path: FilePath) -> None:
        write_file(path, (json.dumps(asdict(self), indent=2) + "\n").encode())

    def save_plot(self, path: FilePath) -> None:
        """Draw the time per token against the length, whole and in attention alone."""
        figure, axes = pictures.new_figure()
        rows = sorted(self.rows, key=lambda row: row.tokens)
        for number, backend in enumerate(rows[0].backends):
            points = [(row.tokens, timing) for row in rows if (timing := row.backends[backend])]
            lengths, name, colour = [x for x, _ in points], _label(backend), f"C{number}"
            whole = [timing.median_ms for _, timing in points]
            attention = [timing.split_ms["attention"] for _, timing in points]
            axes.plot(lengths, whole, "o-", color=colour, label=f"{name}: whole model")
            axes.plot(lengths, attention, ".--", color=colour, label=f"{name}: attention")
        if any(any(row.backends.values()) for row in rows):
            axes.set(xscale="log", yscale="log")
        axes.set(xlabel="Source length in tokens", ylabel="Milliseconds per token")
        axes.grid(alpha=0.3)
        axes.legend()
        pictures.save(figure, path)


def _label(backend: str) -> str:
    return "eager" if backend == EAGER else backend


def _line(*cells: str) -> str:
    return tables.line(cells, _WIDTHS, gap=" ")
