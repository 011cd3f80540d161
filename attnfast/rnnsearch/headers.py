"""Recognise a table's header, and what its names say about their columns."""

import enum
import itertools
import locale
import re
from collections.abc import Sequence

from attnfast.rnnsearch.text import count_words

SENTENCE_ENDS = (".", "!", "?", "\u3002")


class Role(enum.Enum):
    SOURCE = enum.auto()
    TARGET = enum.auto()
    LANGUAGE = enum.auto()
    TEXT = enum.auto()  # of either side
    METADATA = enum.auto()
    UNKNOWN = enum.auto()


_LANGUAGES = """
    afrikaans albanian amharic arabic armenian assamese azerbaijani bangla basque belarusian bengali
    bosnian bulgarian burmese cantonese catalan chinese croatian czech danish darija dutch english
    esperanto estonian farsi filipino finnish french galician georgian german greek gujarati hausa
    hebrew hindi hungarian icelandic igbo indonesian irish italian japanese kannada kazakh khmer
    kinyarwanda korean kurdish kyrgyz lao latin latvian lithuanian luganda macedonian malay
    malayalam maltese mandarin marathi mongolian nepali norwegian odia pashto persian polish
    portuguese punjabi romanian russian sanskrit serbian sinhala slovak slovenian somali spanish
    swahili swedish tagalog tamil telugu thai tibetan turkish twi ukrainian urdu uzbek vietnamese
    welsh wolof xhosa yoruba zulu
    allemand anglais deutsch englisch espagnol español français francais französisch inglés italiano
    spanisch nederlands português русский английский 中文 英文 日本語 英語 한국어 영어
"""
_CODES = {name[:3] for name in _LANGUAGES.split() if name.isascii()}
_CODES |= {"ces", "cmn", "ell", "fas", "isl", "jpn", "nld", "ron", "slv", "srp", "zho"}
_CODES |= {name[:2] for name in locale.locale_alias if name[2:3] in ("", "_")}
# Such as en, EN, pt-BR or eng_Latn. "No" and "Hi" are words.
_CODE = re.compile(r"([a-z]{2,3}|[A-Z]{2,3})([-_]([A-Za-z]{2}|[A-Z][a-z]{3}))?")
_WORD = re.compile(r"[A-Z]?[a-z]+(?=[A-Z])|[^\W\d_]+")  # also those of sourceText
# The first role that has one of a name's words is the name's: "source id" is metadata.
_WORDS = {
    Role.METADATA: """id idx index key no number num unnamed lang language locale score label class
        category domain topic genre comment comments note notes context url link date author
        license licence attribution split doc document title status length description""",
    Role.SOURCE: "source src original input msgid quelle ausgangstext",
    Role.TARGET: "target tgt trg reference ref output msgstr cible ziel zieltext",
    Role.LANGUAGE: _LANGUAGES,
}
_TEXT = """text texts texte sentence sentences sent segment phrase word words column col question
    answer prompt completion instruction response"""
_TRANSLATION = {"translation", "translations", "translated", "traduction", "übersetzung"}
_KNOWN = _TRANSLATION.union(_TEXT.split(), *map(str.split, _WORDS.values()))


def role_of(name: str) -> Role:
    if (code := _CODE.fullmatch(name)) and code[1].lower() in _CODES and name.lower() != "id":
        return Role.LANGUAGE
    name = re.sub(r" *\(.*\)$", "", name)  # as in "French (Canada)"
    words = {word.lower() for word in _WORD.findall(name)}
    if not _is_name(name) or not words & _KNOWN:
        return Role.UNKNOWN
    codes = words - _KNOWN
    if " " in name and not codes <= _CODES:  # a phrase, such as "the input" or "no dogs"
        return Role.UNKNOWN
    for role, own in _WORDS.items():
        if words & set(own.split()):
            return role
    if codes & _CODES:  # such as "translation.en" or "sentence_fra"
        return Role.LANGUAGE
    return Role.TARGET if words & _TRANSLATION else Role.TEXT


def header_rows(rows: Sequence[list[str]]) -> list[list[str]]:
    """The rows at the top that are a header. The last of them names the columns."""
    # A spreadsheet may group its columns in a row above their names.
    may_group = rows[1:] and not all(rows[0]) and all(map(_is_name, rows[0]))
    if may_group and starts_with_names(rows[1:3]):
        return list(rows[:2])
    return list(rows[:1]) if rows and _is_header(rows[0], rows[1:]) else []


def starts_with_names(rows: Sequence[list[str]]) -> bool:
    """Whether the first row has two known names, each above a cell that is no such name."""
    below = rows[1] if rows[1:] else []
    known = {
        name.lower()
        for name, cell in itertools.zip_longest(rows[0], below, fillvalue="")
        if role_of(name) is not Role.UNKNOWN and role_of(cell) is Role.UNKNOWN
    }
    return len(known) > 1


def _is_header(first: list[str], following: Sequence[list[str]]) -> bool:
    is_from_pandas = first == list(map(str, range(len(first))))
    are_codes = all(_CODE.fullmatch(name.lower()) for name in first)
    if is_from_pandas or starts_with_names([first, *following[:1]]):
        return True
    if are_codes and {"en", "eng"} & set(map(str.lower, first)):  # beside a code that we lack
        return True
    if not all(map(_is_name, first)):
        return False
    columns = list(zip(*(row for row in following if row != first), strict=True))
    if len(first) > 2 and any(map(_heads_numbers, first, columns)):
        return True
    # One language's name may also open a list of words, but hardly one of sentences.
    return any(
        role_of(name) in (Role.SOURCE, Role.TARGET, Role.LANGUAGE)
        and not _CODE.fullmatch(name)
        and 2 * sum(count_words(cell) > 2 for cell in column) > len(column)
        for name, column in zip(first, columns, strict=False)
    )


def _is_name(cell: str) -> bool:
    return count_words(cell) <= 4 and len(cell) <= 40 and not cell.endswith(SENTENCE_ENDS)


def _heads_numbers(name: str, column: Sequence[str]) -> bool:
    return bool(_WORD.search(name)) and all(re.fullmatch(r"[-+]?[\d.,]+", x) for x in column)
