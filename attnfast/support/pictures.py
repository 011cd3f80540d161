"""Making and saving figures. They need no display, and ignore the user's matplotlib settings."""

import contextlib
import io
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from attnfast.support import fonts
from attnfast.support.errors import InputError, notify
from attnfast.support.extras import require
from attnfast.support.saving import FilePath, check_writable, write_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Drawing = Callable[[], "Figure"]  # a figure takes on the style in force when it is made
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def import_matplotlib() -> ModuleType:
    """Import matplotlib even if MPLBACKEND names a backend that only a notebook has."""
    backend = None if "matplotlib" in sys.modules else os.environ.pop("MPLBACKEND", None)
    try:
        matplotlib = require("matplotlib")
    except UnicodeDecodeError:
        raise InputError("matplotlib cannot read your matplotlibrc: save it as UTF-8") from None
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend
    if backend:  # for the user's own plots
        with contextlib.suppress(ValueError):
            matplotlib.rcParams["backend"] = backend
    return matplotlib


def new_figure(width: float = 6.4, height: float = 4.0) -> tuple["Figure", "Axes"]:
    figure = require("matplotlib.figure").Figure((width, height), dpi=120, layout="constrained")
    return figure, figure.add_subplot()


def render(draw: Drawing, kind: str) -> bytes:
    """Make a figure in matplotlib's default style, and return it as a "png" or an "svg"."""
    matplotlib, image = import_matplotlib(), io.BytesIO()
    defaults = matplotlib.rcParamsDefault
    style = {x: defaults[x] for x in defaults if not x.startswith(("backend", "interactive"))}
    with matplotlib.rc_context(style | {"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = draw()
        labels = figure.findobj(require("matplotlib.text").Text)
        families, missing = fonts.families_for("".join(label.get_text() for label in labels))
        if len(families) > 1:
            matplotlib.rcParams["font.family"] = [*families, "sans-serif"]
            figure = draw()
        figure.savefig(image, format=kind, bbox_inches="tight")  # or labels may be cut off
    if kind == "svg":
        return _NOT_XML.sub("\ufffd", image.getvalue().decode()).encode()
    if missing:
        notify(
            f"no installed font has {''.join(missing[:8])!r}, so the picture shows boxes: install "
            f"{' and '.join(fonts.suggestions(missing)[:3])}, or save it as .svg"
        )
    return image.getvalue()


def check_picture(path: FilePath) -> str:
    """Return the format that `path` asks for, or raise whatever would stop its drawing."""
    import_matplotlib()
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise InputError(f"a picture's name must end in .png or .svg, got {path}")
    check_writable(Path(path))
    return kind


def save(draw: Drawing, path: FilePath) -> None:
    write_file(path, render(draw, check_picture(path)))
