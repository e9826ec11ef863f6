"""Runs a language's rules over a sentence. A rule is a pattern, and a function that reads out what it matched."""

import functools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

from omnijax.text.rewriting import Edit

logger = logging.getLogger(__name__)

Read = Callable[[re.Match[str]], str | None]
"""Returns the words for a match, or None to leave it to the later rules."""

INTEGER = r"(?:\d{1,3}(?:,\d{3}){1,5}(?!\d)|\d\d?(?:,\d\d){1,3},\d{3}(?!\d)|\d{1,40})"  # India groups by twos.
NUMBER = rf"(?:{INTEGER}(?:\.\d{{1,40}})?|(?<![\w.])\.\d{{1,40}})"
LONGEST_NAMED_DIGITS = 15  # A longer number is read digit by digit.
_HOST = r"[A-Za-z0-9-]{1,63}(?:\.[A-Za-z0-9-]{1,63}){0,8}"
_PATH = r"(?::\d{2,5})?(?:/[\w/.%~#?=&+-]{0,500}[\w/]|/)?"
ADDRESS = (
    rf"(?a:[\w.%+-]{{1,64}}@{_HOST}\.[A-Za-z]{{2,24}}|(?:https?://|www\.){_HOST}{_PATH}"
    rf"|{_HOST}\.(?:com|org|net|edu|gov|io|ai|dev|app|info|co|uk|cn|de)\b{_PATH})"
)
"""Matches a web or mail address."""

_TOKEN = re.compile(r"[A-Za-zÀ-ÖØ-öø-ɏ]+|\d{1,40}|\S")
_SPACED = re.compile(r"[A-Za-z0-9]")
_CONTEXT_CHARS = 40


class Rules:
    """Holds the rules of one language. At each word, the first that matches and gives words is used."""

    def __init__(self) -> None:
        self._rules: list[tuple[re.Pattern[str], Read, bool]] = []

    def rule(self, pattern: str, *, is_numeral: bool = True) -> Callable[[Read], Read]:
        """Returns a decorator that adds a rule. Addresses, abbreviations and marks are not `is_numeral`."""

        def add(read: Read) -> Read:
            self._rules.append((re.compile(pattern), read, is_numeral))
            return read

        return add

    def edits(self, text: str, start: int, end: int, *, numerals_only: bool) -> Iterator[Edit]:
        """Yields the edits that turn a stretch of a text into words."""
        spaced_at = None
        for token in _TOKEN.finditer(text, start, end):
            if token.start() >= start and (found := self._read(text, token.start(), end)):
                match, words, is_numeral = found
                start = match.end()
                if words != match[0] and (is_numeral or not numerals_only):
                    yield (edit := _trimmed(match, words, is_spaced=match.start() == spaced_at))
                    spaced_at = edit[1] if edit[2].endswith(" ") else None

    def _read(self, text: str, start: int, end: int) -> tuple[re.Match[str], str, bool] | None:
        for pattern, read, is_numeral in self._rules:
            try:
                if (match := pattern.match(text, start, end)) and (words := read(match)) is not None:
                    return match, words, is_numeral
            except Exception as error:  # The model can still make something of the text as it was written.
                logger.warning("a number or address is left as it was written (%s)", type(error).__name__)
                return None
        return None


def follows(match: re.Match[str], pattern: str) -> bool:
    """Tells whether what comes just before a match ends with a pattern."""
    return bool(re.search(rf"(?:{pattern})\Z", match.string[max(match.start() - _CONTEXT_CHARS, 0) : match.start()]))


def precedes(match: re.Match[str], pattern: str) -> bool:
    """Tells whether what comes just after a match begins with a pattern."""
    return bool(re.match(pattern, match.string[match.end() : match.end() + _CONTEXT_CHARS]))


def any_of(names: Any) -> str:
    """Returns a pattern for any of some literal texts, which tries the longest first."""
    return f"(?:{'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})"


def table(entries: str) -> dict[str, str]:
    """Returns a table that is written as "km=kilometer; hr h=hour": one or more spellings, and their words."""
    pairs = (entry.rpartition("=") for entry in entries.split(";"))
    return {spelling: words.strip() for spellings, _, words in pairs for spelling in spellings.split()}


def number_name(number: int, language: str, ruleset: str) -> str:
    """Returns the name of a whole number, by one of the Unicode CLDR's sets of rules."""
    return _engine(language).format_number(number, ruleset_names=[f"spellout-{ruleset}"]).text


@functools.cache
def _engine(language: str) -> Any:
    from unicode_rbnf import RbnfEngine

    return RbnfEngine.for_language(language)


def _trimmed(match: re.Match[str], words: str, *, is_spaced: bool) -> Edit:
    """Returns an edit that leaves out the first words if they stay, and keeps the rest apart from its neighbours."""
    kept = max((gap.end() for gap in re.finditer(" ", match[0]) if words.startswith(match[0][: gap.end()])), default=0)
    text, start, end, words = match.string, match.start() + kept, match.end(), words[kept:]
    before = " " * bool(_SPACED.match(words) and start and text[start - 1].isalpha() and text[start - 1] < "\u0250")
    after = " " * bool(_SPACED.match(words[-1:]) and re.match(r"[A-Za-z0-9$£€]", text[end : end + 1]))
    return start, end, (words.lstrip() if is_spaced else before + words) + after
