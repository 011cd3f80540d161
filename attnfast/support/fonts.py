"""Find installed fonts for the characters that matplotlib's own lacks."""

import contextlib
import unicodedata
from collections.abc import Iterable
from typing import Any

from attnfast.support.extras import require

DEFAULT = "DejaVu Sans"  # it comes with matplotlib
_CJK = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "IDEOGRAPHIC", "FULLWIDTH", "HALFWIDTH")


def families_for(text: str) -> tuple[list[str], list[str]]:
    """Return the font families that `text` needs, and the characters that none of them has."""
    fonts = require("matplotlib.font_manager")
    visible = [x for x in dict.fromkeys(text) if unicodedata.category(x)[0] not in "CZ"]
    default = fonts.get_font(fonts.findfont(fonts.FontProperties(family=[DEFAULT])))
    families, missing = [DEFAULT], _lacking(default, visible)
    # Matplotlib's own list is cached on disk, so it lacks a font that was installed since.
    for path in sorted(fonts.findSystemFonts(), key=_plain_first) if missing else ():
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):  # not a usable font
            font = require("matplotlib.ft2font").FT2Font(path)
            if font.scalable and (rest := _lacking(font, missing)) != missing:
                fonts.fontManager.addfont(path)
                families, missing = [*families, font.family_name], rest
        if not missing:
            break
    return families, missing


def suggestions(characters: Iterable[str]) -> list[str]:
    """The Noto fonts that have these characters."""
    return list(dict.fromkeys(map(_noto_font, characters)))


def _noto_font(character: str) -> str:
    script = unicodedata.name(character, "CJK").split()[0]
    if script.startswith(_CJK) or "\u3000" <= character <= "\u303f":
        return "Noto Sans CJK"
    if unicodedata.category(character).startswith("S"):
        return "Noto Emoji" if character >= "\U0001f300" else "Noto Sans Symbols"
    return f"Noto Sans {script.title()}"


def _lacking(font: Any, characters: list[str]) -> list[str]:
    return [x for x in characters if not font.get_char_index(ord(x))]


def _plain_first(path: str) -> tuple[bool, bool, str]:
    return "Regular" not in path, "Sans" not in path, path
