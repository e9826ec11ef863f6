"""Ties what a model is given back to the text as the user wrote it."""

import bisect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from omnijax.text import pauses
from omnijax.text.rewriting import Rewritten
from omnijax.text.scripts import HAN, KANA

SPEAKER = re.compile(r"\[S\d{1,2}\]")

_TAGS = rf"(?i:{pauses.TAG.pattern})|{SPEAKER.pattern}"
_LETTER = re.compile(rf"{_TAGS}|([^\W_])")
_WORD = re.compile(rf"{_TAGS}|([{HAN}{KANA}][^\w\s\[<“‘「『（《【$¥]*|(?:(?!{_TAGS})[^\s{HAN}{KANA}])+)")
_OPENING = re.compile(r"(?:\[S?\d{1,2}\]\s*)?(?:(?<=\s)\S*|[“‘「『（《【(¿¡$¥]*)\Z")
_LINE_OR_PAUSE = re.compile(rf"\n|{pauses.TAG.pattern}", re.IGNORECASE)


class Word(NamedTuple):
    """Holds a word as the user wrote it, and what is said for it: "$5" and "five dollars"."""

    written: str
    spoken: str


class Piece(str):
    """Is the text of one prompt. One that `is_silence` makes no prompt, and lasts `pause_s`."""

    written = ""  # the user's own text for it, without the tags of pauses
    is_silence, pause_s = False, 0.0
    find_words: Callable[[], list[Word]] = list

    @classmethod
    def of(cls, spoken: str, written: str, find_words: Callable[[], list[Word]]) -> Self:
        """Returns a piece whose words are worked out only if they are asked for."""
        piece = cls(spoken)
        piece.written, piece.find_words = written, find_words
        return piece

    @classmethod
    def as_written(cls, text: str) -> Self:
        """Returns a piece that is spoken just as it was written."""
        whole = 0, len(text)
        return cls.of(text, pauses.without_pauses(text), lambda: words_of(text, whole, Rewritten(text), whole))

    @classmethod
    def silence(cls, seconds: float) -> Self:
        """Returns a pause."""
        piece = cls()
        piece.is_silence, piece.pause_s = True, seconds
        return piece

    @property
    def words(self) -> list[Word]:
        """Returns the written words that are spoken, in order. Those that are read as one, like "5 kg", are one."""
        return self.find_words()


def has_speech(text: str) -> bool:
    """Returns whether a text has a letter or digit outside its tags."""
    return any(match[1] for match in _LETTER.finditer(text))


def letter_spans(text: str, pieces: Sequence[str]) -> list[tuple[int, int]]:
    """Returns where in a text each piece's first and last letters are. A cutter may have changed all the rest."""
    places = [match.start() for match in _LETTER.finditer(text) if match[1]] or [0]
    ends = itertools.accumulate((sum(map(bool, _LETTER.findall(piece))) for piece in pieces), initial=0)
    last = len(places) - 1
    return [(places[min(start, last)], places[min(end - 1, last)] + 1) for start, end in itertools.pairwise(ends)]


def widened(written: str, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Shares out the marks between stretches of a text. A line that has no spoken word, such as code, goes to none."""
    edges, end = [], 0
    for index, (start, next_end) in enumerate([*spans, (len(written), len(written))]):
        start = max(start, end)
        if breaks := list(_LINE_OR_PAUSE.finditer(written, end, start)):
            edges += [breaks[0].start(), breaks[-1].end()]
        elif 0 < index < len(spans) and (opening := _OPENING.search(written, max(end, start - 60), start)):
            edges += [opening.start()] * 2
        else:
            edges += [start if index else 0] * 2
        end = max(next_end, start)
    return list(zip(edges[1:-1:2], edges[2::2], strict=True))


def words_of(
    written: str, written_span: tuple[int, int], spoken: Rewritten, spoken_span: tuple[int, int]
) -> list[Word]:
    """Pairs the words in a stretch of a written text with those in the stretch that was made of it."""
    tokens = [match.span() for match in _WORD.finditer(written, *written_span) if match[1]]
    starts, groups = [start for start, _ in tokens], list[list[int]]()
    for match in _WORD.finditer(spoken.text, *spoken_span):
        if tokens and (letters := [at for at in range(*match.span(1)) if spoken.text[at].isalnum()]):
            start, end = spoken.source(letters[0], letters[-1] + 1)
            first, last = (max(bisect.bisect_right(starts, at) - 1, 0) for at in (start, max(end - 1, start)))
            if not groups or first > groups[-1][1]:
                groups.append([first, last, match.start(), 0])
            groups[-1][1], groups[-1][3] = max(last, groups[-1][1]), match.end()
    return [Word(written[tokens[a][0] : tokens[b][1]], spoken.text[start:end]) for a, b, start, end in groups]
