"""Tells the line breaks that an editor's margin made from those that the writer meant."""

import itertools
import re
from collections.abc import Iterator

_CJK = r"[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"
_DOUBLE_WIDTH = re.compile(rf"{_CJK}|[\uac00-\ud7af]")
_SEAMLESS_BREAK = re.compile(rf"(?<={_CJK})\n(?={_CJK})|(?<=\w-)\n(?=\w)|\xad\n?")
_FIRST_WORD = re.compile(rf"{_CJK}|\S*")
_FIRST_LETTER = re.compile(r"\W*(\w?)")
_STOP = re.compile(r"[.!?…।؟۔][\"'”’»)*_]*(?!\S)|[。！？．]")
_ENDS_WITH_STOP = re.compile(r"[.!?…।؟۔。！？．][\"'”’»)*_）」』]{0,4}\Z")
_GOES_ON = re.compile(r"(?:[,，、،\xad]|\w-| (?:a|an|the|of|and|or)|\b(?:Mrs?|Ms|Prof)\.)\Z")
_MAY_GO_ON = re.compile(r"\b(?:Dr|St|Mt|[A-Z])\.\Z")  # These also end an address, or "plan B."

_FENCE = re.compile(r"```++(?!.*`)|~~~+")
_TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-:|+ ]++")
_ALONE = re.compile(r"#{1,6} .*|\*\*[^*]+\*\*|[-=*_~ ]{3,}")  # a heading or a rule
_ITEM = re.compile(r"[-*+–—] |[•·◦▪●・]|\(?(?:\d{1,3}|[a-z])[.)] |\d{1,3}[、）]|\[\^\w+\]:")

_FULL = 0.85  # of the longest line nearby. Some programs wrap early to even the margin out.
_LINES_NEARBY = 3
_NARROWEST = 30  # A shorter line is likelier to be an item than to have reached a margin.
_WIDEST = 100  # A longer line that ends with a stop is a paragraph, unless others in its block run on.


def unwrapped(text: str) -> str:
    """Returns a text with its hard-wrapped lines joined, and a blank line after each line that stands alone.

    Headings and the items of a list stand alone, with or without marks. Tables and fenced code keep their lines.
    """
    paragraphs: list[str] = []
    for lines, is_prose in _blocks([line.strip() for line in text.splitlines()]):
        paragraphs += _paragraphs(lines) if is_prose else ["\n".join(lines).strip()]
    return "\n\n".join(paragraphs)


def _blocks(lines: list[str]) -> Iterator[tuple[list[str], bool]]:
    """Yields each run of lines between blank lines, and whether it is prose and not a table or fenced code."""
    rest, block = iter([*lines, ""]), list[str]()
    for line in rest:
        if line and not _FENCE.match(line):
            block.append(line)
            continue
        if any(map(_TABLE_RULE.fullmatch, block)):
            yield from ((list(run), is_prose) for is_prose, run in itertools.groupby(block, lambda row: "|" not in row))
        elif block:
            yield block, True
        block = []
        if fence := _FENCE.match(line):
            code = [line]
            for inner in rest:
                code.append(inner)
                if inner.startswith(fence[0]):
                    break
            yield code, False


def _paragraphs(lines: list[str]) -> list[str]:
    """Joins those of a block's lines that are wrapped."""
    bare = [line.lstrip("> ") for line in lines] if all(line.startswith(">") for line in lines) else lines
    paragraphs = [[lines[0]]]
    for line, bare_line, joined in zip(lines[1:], bare[1:], _wraps(bare), strict=True):
        if joined:
            paragraphs[-1].append(bare_line)
        else:
            paragraphs.append([line])
    return [_SEAMLESS_BREAK.sub("", "\n".join(paragraph)).replace("\n", " ") for paragraph in paragraphs]


def _wraps(lines: list[str]) -> list[bool]:
    """Returns whether each line but the last goes on in the next.

    A line is full if the next word would not have fitted. That, or a small letter after it, is a sign of wrapping.
    The items of a list may show either sign, so the sentence must also come to a stop in the lines that follow.
    """
    widths, breaks = list(map(_width, lines)), range(len(lines) - 1)
    full = [_is_full(widths, i, lines[i + 1]) for i in breaks]
    stopped = [bool(_ENDS_WITH_STOP.search(line[-5:])) for line in lines]
    initials = [_FIRST_LETTER.findall(line[:10])[0] for line in lines]
    is_column = _is_narrow_column(full, initials, ends_with_stop=stopped[-1])
    wide = [full[i] and (is_column or widths[i] >= _NARROWEST) for i in breaks]
    has_stop = [bool(_STOP.search(line)) or line.endswith((":", "：")) for line in lines]
    runs_on = any(wide[i] and not stopped[i] and (has_stop[i + 1] or not initials[i + 1].isupper()) for i in breaks)
    is_list = sum(bool(_ITEM.match(line)) for line in lines) > 1

    wraps, comes_to_stop = [False] * len(breaks), False
    for i in reversed(breaks):
        line, following, initial = lines[i], lines[i + 1], initials[i + 1]
        comes_to_stop = has_stop[i + 1] or (comes_to_stop and wraps[i + 1])
        if not (line and following) or _ALONE.fullmatch(line) or _ALONE.fullmatch(following):
            continue
        if _ITEM.match(following):  # Wrapping may bring a lone dash or number to the start of a line.
            wraps[i] = wide[i] and not (is_list or stopped[i] or line.endswith(":"))
        elif _GOES_ON.search(line[-6:]) or (full[i] and comes_to_stop and _MAY_GO_ON.search(line[-4:])):
            wraps[i] = True
        elif stopped[i]:
            wraps[i] = comes_to_stop and (initial.islower() or (full[i] and (runs_on or widths[i] <= _WIDEST)))
        elif initial.isupper() and not (line.isupper() and following.isupper()):
            wraps[i] = (runs_on and full[i] and comes_to_stop) or (wide[i] and has_stop[i + 1])
        else:
            wraps[i] = wide[i] or (comes_to_stop and (full[i] or initial.islower()))
    return wraps


def _is_narrow_column(full: list[bool], initials: list[str], *, ends_with_stop: bool) -> bool:
    """Tells prose with a narrow margin from a list: nearly all its lines are full, and many start in mid-sentence."""
    is_even = len(full) > 2 and sum(full) >= _FULL * len(full)
    return is_even and ends_with_stop and 4 * sum(map(str.islower, initials)) >= len(full)


def _is_full(widths: list[int], index: int, following: str) -> bool:
    margin = max(widths[max(index - _LINES_NEARBY, 0) : index + 1 + _LINES_NEARBY])
    return widths[index] + 1 + _width(_FIRST_WORD.findall(following[:200])[0]) > _FULL * margin


def _width(text: str) -> int:
    return len(text) + len(_DOUBLE_WIDTH.findall(text))
