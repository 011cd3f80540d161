"""Tables of text for a terminal or for Markdown."""

from collections.abc import Sequence


def line(cells: Sequence[object], widths: Sequence[int], left: int = 0, gap: str = "  ") -> str:
    """One row, for a table that is printed as it grows. The first `left` columns align left."""
    padded = (
        str(cell).ljust(width) if column < left else str(cell).rjust(width)
        for column, (cell, width) in enumerate(zip(cells, widths, strict=False))
    )
    return gap.join(padded)


def table(rows: Sequence[Sequence[object]], left: int = 0, markdown: bool = False) -> str:
    """The first row holds the titles. Each column is as wide as its widest cell."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    if not markdown:
        return "\n".join(line(row, widths, left).rstrip() for row in rows)
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {line(row, widths, left, ' | ')} |" for row in ruled)


def times(ratio: float) -> str:
    """A ratio of timings, with the two digits that their noise allows: 0.97x, 2.0x, 130x."""
    rounded = float(f"{ratio:.2g}")
    return f"{rounded:,.0f}x" if rounded >= 10 else f"{rounded:#.2g}x"
