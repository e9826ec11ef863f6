"""Cleans up markdown, spacing and punctuation, as the command line of Nano's authors does by default."""

import re
import unicodedata
from collections.abc import Iterator

from omnijax.text import cleaning
from omnijax.text.cleaning import ANY, PATH
from omnijax.text.rewriting import Edit, Rewritten

_FILE_NAME = rf"(?={PATH}{ANY}[./+:-])[A-Za-z0-9]{PATH}{ANY}"
_LINE = re.compile(r"\S(?:[^\n\u2028\u2029]*\S)?")
_BRACKETED = [
    rf"[{opening}]\s{ANY}([^{inside}]{ANY}?[^\s{inside}]|\s)\s{ANY}[{closing}]"
    for opening, inside, closing in ((r"\[", r"\[\]", r"\]"), ("{", "{}", "}"), ("【〖『「", "】〗』」", "】〗』」"))
]
_CLOSERS = "\"')]}）】》〉」』”’"


def clean(text: Rewritten) -> None:
    """Cleans a text. Its lines are joined, and each ends with a mark. Addresses and file names are left as they are."""
    cleaning.drop_unseen(text)
    text.edit(_joined_lines(text.text))
    text.sub(cleaning.ARROW, "，")
    with cleaning.hiding_addresses(text, _FILE_NAME):
        text.sub(rf"{cleaning.HIDDEN}|_", lambda match: match[0] if match[1] else " ")
        cleaning.mend_spaces(text)
        for pattern in _BRACKETED:
            text.unwrap(pattern, '"', '"')
        cleaning.mend_punctuation(text)
        cleaning.mend_spaces(text)
    text.edit([(len(text.text), len(text.text), _missing_stop(text.text))])


def _joined_lines(text: str) -> Iterator[Edit]:
    """Yields the edits that drop each line's marks and its break, and end it with a stop if it had no mark."""
    end, stop = 0, ""
    for line in _LINE.finditer(text):
        words = cleaning.LINE_MARKS.sub("", line[0], count=1)
        yield end, line.end() - len(words), stop
        end, stop = line.end(), _missing_stop(words)
    yield end, len(text), ""


def _missing_stop(line: str) -> str:
    last = line.rstrip(_CLOSERS)[-1:]
    return "" if not line or (last and unicodedata.category(last)[0] == "P") else "。"
