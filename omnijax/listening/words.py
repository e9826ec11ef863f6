"""Finds the words of a text that get times."""

import re
import unicodedata

from omnijax.text.scripts import HAN, KANA

Span = tuple[int, int]
"""The start and end of some characters in a text."""

_CHARACTER = HAN + KANA + "々〇\U00020000-\U0003ffff"
_OPENING, _CLOSING = "“‘「『（《〈【(", "，。！？；：、”’」』）》〉】"
_WORD = re.compile(
    rf"[{_OPENING}]*(?:[{_CHARACTER}][^\w\s{_OPENING}]*|[^\s{_CHARACTER}，。！？；：、]+[{_CLOSING}]*)|[{_OPENING}]+"
)
_SPOKEN_SIGNS = "&%@#+=$€£¥°×÷"


def word_spans(text: str) -> list[Span]:
    """Returns the place of each word with its punctuation. In Chinese and Japanese, each character is a word."""
    return [found.span() for found in _WORD.finditer(text) if any(map(_is_spoken, found[0]))]


def without_punctuation(text: str, span: Span) -> Span:
    """Returns the part of a span from its first spoken character to its last, or all of it if it has none."""
    spoken = [index for index in range(*span) if _is_spoken(text[index])]
    return (spoken[0], spoken[-1] + 1) if spoken else span


def _is_spoken(character: str) -> bool:
    return character in _SPOKEN_SIGNS or (unicodedata.category(character)[0] in "LNM" and character != "\ufe0f")
