"""Finds the words and phrases that the user has respelt."""

import copy
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from omnijax.errors import InputError
from omnijax.options import described, is_text
from omnijax.text import pauses
from omnijax.text.rewriting import Edit
from omnijax.text.scripts import MARKS, UNSPACED

MAX_ENTRIES = 100_000
MAX_WORD_CHARS, MAX_RESPELLING_CHARS = 100, 300

_TOKEN = re.compile(rf"(?:[^\W_{UNSPACED}]|[{MARKS}])+|\s+|.", re.DOTALL)
_END = ""  # the key under which a node of the tree holds the entries that end there


class Pronunciations(Mapping[str, str]):
    """Holds a checked table of respellings. Searching a text takes no longer with a large table than with a small one.

    An entry matches whole words. One in lower case matches them in any case, and any other only as it is written.
    """

    def __init__(self, table: Mapping[str, str]) -> None:
        if len(table) > MAX_ENTRIES:
            raise InputError(f"pronunciations may have {MAX_ENTRIES} entries, not {len(table)}", "pronunciations")
        tree: dict[str, Any] = {}
        for word, respelling in table.items():
            _check_entry(word, respelling)
            node, tokens = tree, [_plain(token) for token in _TOKEN.findall(word.strip())]
            for token in tokens:
                node = node.setdefault(token.lower(), {})
            node.setdefault(_END, {})["".join(tokens)] = respelling.strip()
        self._tables, self._trees = [dict(table)], [tree]

    def over(self, defaults: "Pronunciations") -> "Pronunciations":
        """Returns this table together with `defaults`, whose entries count only where this one has none as long."""
        both = copy.copy(self)
        both._tables, both._trees = self._tables + defaults._tables, self._trees + defaults._trees
        return both

    def edits(self, text: str) -> Iterator[Edit]:
        """Yields the respellings of a text, from left to right. Of those that start together, the longest wins."""
        matches = list(_TOKEN.finditer(text))
        tokens, index = [_plain(match[0]) for match in matches], 0
        while index < len(tokens):
            end, respelling = max((_longest(tree, tokens, index) for tree in self._trees), key=lambda found: found[0])
            if end:
                yield matches[index].start(), matches[end - 1].end(), respelling
            index = end or index + 1

    def __getitem__(self, word: str) -> str:
        for table in self._tables:
            if word in table:
                return table[word]
        raise KeyError(word)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(word for table in self._tables for word in table))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return any(self._tables)


def _longest(node: dict[str, Any], tokens: list[str], start: int) -> tuple[int, str]:
    """Returns the end and the respelling of the longest entry that begins at a token. The end is 0 if none does."""
    found, end = (0, ""), start
    while end < len(tokens) and (node := node.get(tokens[end].lower(), {})):
        end += 1
        if entries := node.get(_END):
            word = "".join(tokens[start:end])
            if (respelling := entries.get(word, entries.get(word.lower()))) is not None:
                found = end, respelling
    return found


def _plain(token: str) -> str:
    """Returns a token without the differences that a reader does not see."""
    return " " if token.isspace() else "'" if token == "’" else unicodedata.normalize("NFC", token)


def _check_entry(word: Any, respelling: Any) -> None:
    if not (is_text(word) and 0 < len(word.strip()) <= MAX_WORD_CHARS):
        problem = f"each word must be a text of 1 to {MAX_WORD_CHARS} characters, not {described(word)}"
    elif not (is_text(respelling) and len(respelling) <= MAX_RESPELLING_CHARS):
        wanted = f"a text of up to {MAX_RESPELLING_CHARS} characters"
        problem = f"the respelling of {word!r} must be {wanted}, not {described(respelling)}"
    elif pauses.has_pause(respelling):
        problem = f"the respelling of {word!r} holds a pause, which belongs in the text"
    else:
        return
    raise InputError(f"in pronunciations, {problem}", "pronunciations")
