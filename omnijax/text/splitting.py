"""Cuts text into sentences, and into pieces that a model can speak in one go.

Lengths are measured in letters' worth of speech: a Chinese character or a digit takes as long to say as three letters.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator

from omnijax.text.sentence_ends import BEFORE_A_NUMBER, sentence_ends

_SLOW_CHARACTER = re.compile(r"[\d\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_WORD = re.compile(r"[^\W_]")
_CLAUSE_END = re.compile(r"(?:[,;:](?=\s)|[；、،؛—]|(?<!\d)[，：]|[，：](?=\D))[\"'”’)）」』]*\s*")
_SPACE = re.compile(r"\s++(?![\d.]{1,9}\s?m?s\]|time ?=|/>)")  # but not one inside the tag of a pause
_SETTLED_END = re.compile(r"(?:[.!?…।॥؟][\"'”’)]*\s+|[。！？][”’）」』]*\s*|\n\s*\n\s*)\Z")
# An item's number, an abbreviation such as p.m., or a quotation that "he said" may follow.
_DOUBTFUL_END = re.compile(rf"(?:(?:\A|\s)\d{{1,3}}\.|\.\w\.|{BEFORE_A_NUMBER}\.|[!?][\"'”’])[ \t]*\Z")
# What may yet prove to be part of the sentence before: a Roman numeral after "vol.", or a price after "approx.".
_UNDECIDED = re.compile(r"[IVXLC]{1,7}|[$£€]|\d{1,3}\.\s*")
# The segmenter's time grows with the square of a Chinese text's length.
_WINDOW_CHARS = 2000


def spoken_length(text: str) -> int:
    """Returns about how many letters would take as long to say as `text`."""
    return len(text) + 2 * len(_SLOW_CHARACTER.findall(text))


def has_words(text: str) -> bool:
    """Returns whether `text` has a letter or digit. Marks alone, such as a row of stars, are nothing to say."""
    return bool(_WORD.search(text))


def pieces(text: str, most: int, *, by_sentence: bool = False) -> list[str]:
    """Cuts text into pieces, each of as many whole sentences as fit into a spoken length of `most`.

    With `by_sentence`, each sentence is a piece. A longer sentence is cut too. Only white space is lost, and
    pieces that have no words.
    """
    if not by_sentence and len(text) <= most and spoken_length(text) <= most:
        return [text]
    packed, length = [""], 0
    for part in (part for sentence in sentences(text) for part in _split_to_fit(sentence, most)):
        size = spoken_length(part.rstrip())
        joins = not by_sentence or not has_words(part) or not has_words(packed[-1])
        if size and (length + size > most or not joins):
            packed.append("")
            length = 0
        packed[-1] += part
        length += spoken_length(part)
    packed = [piece.strip() for piece in packed if piece.strip()]
    return [piece for piece in packed if has_words(piece)] or packed[:1]


def sentences(text: str) -> Iterator[str]:
    """Yields each sentence with the white space after it, so that joined they give the text."""
    held = ""
    for start in range(0, len(text), _WINDOW_CHARS):
        window = held + text[start : start + _WINDOW_CHARS]
        *done, held = _cut_at(window, sentence_ends(window))
        yield from done
        if len(held) > _WINDOW_CHARS:
            cut = _last_break(held)
            yield held[:cut]
            held = held[cut:]
    if held:
        yield held


def finished_units(text: str, most: int, *, clauses: bool = False) -> tuple[list[str], str]:
    """Splits text that is still arriving into its complete sentences, or with `clauses` its clauses, and the rest."""
    done, rest = finished_parts(text, most, clauses=clauses)
    return [unit.strip() for unit in done if has_words(unit)], rest


def finished_parts(text: str, most: int, *, clauses: bool = False) -> tuple[list[str], str]:
    """Splits as `finished_units` does, but drops nothing, so that the parts and the rest joined give the text."""
    units = list(sentences(text)) or [""]
    if len(units) > 1 and _UNDECIDED.fullmatch(units[-1]):
        units[-2:] = [units[-2] + units[-1]]
    # Whether "Dr. " ends a sentence shows only once a name follows it.
    ends = _SETTLED_END.search(tail := units[-1][-20:]) and not _DOUBTFUL_END.search(tail)
    if ends and len(list(sentences(units[-1] + "Smith left"))) > 1:
        units.append("")
    if clauses:
        units = [clause for unit in units[:-1] for clause in _clauses(unit)] + _clauses(units[-1])
    *done, rest = units[:-1] + list(_split_to_fit(units[-1], most))
    return done, rest


def _cut_at(text: str, ends: list[int]) -> list[str]:
    return [text[start:end] for start, end in itertools.pairwise([0, *ends, len(text)])]


def _clauses(text: str) -> list[str]:
    return _cut_at(text, [match.end() for match in _CLAUSE_END.finditer(text)])


def _split_to_fit(sentence: str, most: int) -> Iterator[str]:
    """Yields a sentence in parts whose spoken length is at most `most`."""
    while spoken_length(sentence.rstrip()) > most:
        fits = sentence[:most]
        while len(fits) > 1 and (over := spoken_length(fits) - most) > 0:
            fits = fits[: max(len(fits) - -(-over // 3), 1)]
        cut = _last_break(sentence, len(fits))
        yield sentence[:cut]
        sentence = sentence[cut:]
    yield sentence


def _last_break(text: str, limit: int | None = None) -> int:
    """Returns where to cut by `limit`: the last end of a clause, else of a word, that is not too early; else there."""
    limit = len(text) if limit is None else limit
    for pattern in (_CLAUSE_END, _SPACE):
        if ends := [m.end() for m in pattern.finditer(text, limit // 3, limit + 12) if m.start() < limit]:
            return ends[-1]
    # A vowel sign or an accent stays with its letter.
    letters = (
        at for at in range(limit, max(limit - 4, 0), -1) if unicodedata.category(text[at : at + 1] or " ")[0] != "M"
    )
    return next(letters, limit)
