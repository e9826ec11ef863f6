"""Finds where sentences end. The segmenter does most of it, and these rules mend what it gets wrong."""

import itertools
import re
from collections.abc import Iterator

from omnijax.text import pauses
from omnijax.text.scripts import THAI

BEFORE_A_NUMBER = (
    r"(?i:\b(?:vols?|ch|chap|chs|sec|sect|para|art|eqs?|figs?|tab|ed|pt|pp?|nos?|nr|op|vv?|approx|ca?|est|tel|ext|apt|"
    r"ste|rm|rs|ref|rev|ver|max|min|avg|bd|kap|abb|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec))"
)
"""Matches the abbreviations whose full stop ends no sentence if a number follows."""

_FALSE_STOP = re.compile(
    rf"{BEFORE_A_NUMBER}\.(?=\s{{0,3}}(?:[$£€]?\d|(?:[IVXLC]{{2,7}}|[VX])\b|I[,.;:)]))"
    r"|\b(?:[Vv]ols?|[Cc]hap|[Aa]pprox)\.(?=\s{1,3}(?:I\b|[a-z]))|\d．(?=\d)"
)
_ITEM = re.compile(r"(?:(?:^|(?<=[.!?:：。]))[ \t#>*]{0,8}|[ \t])(\d{1,3})(?:\.(?=[ \t*]|\Z)|．(?!\d))", re.MULTILINE)
_FOOTNOTE = r"\[\^[^\]\s]{1,40}\](?!:)|\[\d{1,3}(?:[,–-] ?\d{1,3}){0,8}\]"
_NOTED_STOP = re.compile(rf"""[.!?]["'”’)]*(?:{_FOOTNOTE}){{1,8}}\s+(?=[^\sa-z])""")
_TRAILER = re.compile(rf"(?<=\S)(?:{_FOOTNOTE}|[*_~`]{{1,3}}(?!\w)|\[\^?\w{{0,40}}\Z){{1,8}}\s*|\s*")
_STARTS_ITEM = re.compile(r"(?:[-*+•◦▪‣]|\d{1,3}[.)])[ \t]|\d{1,3}、|\[\^[^\]\n]{1,40}\]:")
_STANDS_ALONE = re.compile(r"#{1,6}[ \t]|```|~~~|\|")
_BOLD = re.compile(r"\*\*[^*]+\*\*")  # A chat model writes headings so.
_GOES_ON = re.compile(r"(?:[,-]|\b(?:Mrs?|Ms|Dr|St|Prof|[A-Z])\.|\s(?:the|an?|of|to|and|or|in|on|at|by|for|with))\Z")
_SHORT_LINE_CHARS = 45
_THAI_GAP = re.compile(rf"(?<=[{THAI}])\s+(?=[{THAI}])(?![ๆฯ])")
_LEAST_THAI_CHARS = 25  # Thai also has spaces around names, and between the items of a list.


def sentence_ends(text: str) -> list[int]:
    """Returns where each sentence but the last ends, which is after the white space that follows it."""
    import sentencex

    items = list(_items(text))
    masked = list(text)
    for match in (*items, *_FALSE_STOP.finditer(text)):
        masked[match.end() - 1] = ","
    for match in pauses.TAG.finditer(text):
        masked[match.start() + 1 : match.end() - 1] = "x" * (len(match[0]) - 2)
    for match in items:  # The segmenter leaves the sentences within an item uncut.
        masked[match.start(1) : match.end(1)] = "X" * len(match[1])
    ends = {*itertools.accumulate(map(len, sentencex.segment("en", "".join(masked)))), *_line_ends(text)}
    ends |= {match.end() for match in _NOTED_STOP.finditer(text)}
    ends |= {match.start() for match in items}
    trailers = (_TRAILER.match(text, end) for end in ends)
    first = len(text) - len(text.lstrip())
    kept = sorted({match.end() for match in trailers if match and first < match.end() < len(text)})
    return sorted({*kept, *_thai_ends(text, kept)})


def _items(text: str) -> Iterator[re.Match[str]]:
    """Yields the numbers of a list's items. Within a sentence, only the number after the last item's is one."""
    last = None
    for match in _ITEM.finditer(text):
        before, number = text[max(match.start() - 1, 0) : match.start()], int(match[1])
        is_spaced = match.start(1) > match.start() or before in "：。"
        starts = before in "\n" or (is_spaced and (before in ".!?。" or (before in ":：" and number == 1)))
        if (starts or (is_spaced and number - 1 == last)) and not _follows_abbreviation(text, match.start()):
            last = number
            yield match


def _follows_abbreviation(text: str, position: int) -> bool:
    return any(match.end() == position for match in _FALSE_STOP.finditer(text, max(position - 8, 0), position + 8))


def _line_ends(text: str) -> Iterator[int]:
    end = 0
    for line, after in itertools.pairwise(text.split("\n")):
        end += len(line) + 1
        if _is_break(line.strip(), after.lstrip()):
            yield end


def _is_break(line: str, after: str) -> bool:
    """Tells a heading or an item from a line that was wrapped. Of the next line only the start need have come."""
    if _STANDS_ALONE.match(line) or _BOLD.fullmatch(line) or _STANDS_ALONE.match(after) or _STARTS_ITEM.match(after):
        return True
    is_short = len(line) < _SHORT_LINE_CHARS or line.endswith(":") or _STARTS_ITEM.match(line)
    return bool(is_short and after[:1].isupper() and not _GOES_ON.search(line[-8:]))


def _thai_ends(text: str, ends: list[int]) -> Iterator[int]:
    """Yields the ends of Thai sentences, which have a space and no stop."""
    for start, end in itertools.pairwise([0, *ends, len(text)]):
        last = start
        for gap in _THAI_GAP.finditer(text, start, end):
            if gap.start() - last >= _LEAST_THAI_CHARS:
                yield (last := gap.end())
