"""Making and saving figures. They are drawn without pyplot, so they need no display."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from attnfast.support.errors import InputError
from attnfast.support.extras import require
from attnfast.support.saving import FilePath, check_writable, write_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def new_figure(width: float = 6.4, height: float = 4.0) -> tuple["Figure", "Axes"]:
    figure = require("matplotlib.figure").Figure((width, height), dpi=120, layout="constrained")
    return figure, figure.add_subplot()


def render(figure: "Figure", kind: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind, bbox_inches="tight")  # or labels may be cut off
    return image.getvalue()


def check_picture(path: FilePath) -> str:
    """Return the format that `path` asks for, or raise whatever would stop its drawing."""
    require("matplotlib")
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise InputError(f"a picture's name must end in .png or .svg, got {path}")
    check_writable(Path(path))
    return kind


def save(figure: "Figure", path: FilePath) -> None:
    write_file(path, render(figure, check_picture(path)))
