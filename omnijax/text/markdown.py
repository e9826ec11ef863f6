"""Drops Markdown's marks, code blocks and emoji, and keeps the words and the breaks between them.

No rule needs a mark's partner, so a text can be cleaned a sentence at a time.
"""

import html
import re
from collections.abc import Iterator

from omnijax.text.rewriting import Edit, Rewritten
from omnijax.text.scripts import WIDE

_FENCE = re.compile(r"[ \t>]{0,16}(?:(?:[-*+]|\d{1,3}\.) )?(`{3,}(?!.*`)|~{3,}(?!.*~))(.*)")
_MAY_BE_FENCE = re.compile(
    r"[ \t>]{0,16}(?:(?:[-*+]|\d{1,3}\.) )?(?:[`~]{0,2}|(?:```|~~~).{0,200})|[ \t>]{0,16}[-*+\d.]{1,4}"
)
_PICTURE = (
    "[\U0001f000-\U0001faff\u2600-\u266c\u2670-\u27bf\u2b05-\u2b07\u2b1b\u2b1c\u2b50\u2b55\u231a\u231b\u2328"
    "\u23cf-\u23fa\u25aa\u25ab\u25b6\u25c0\u25fb-\u25fe\u2934\u2935]|[\u2139-\u21aa\u24c2\u3030\u303d\u3297\u3299]\ufe0f"
)
# One star after a number is a rating.
_EMOJI = re.compile(
    rf" ?(?!(?<=\d)[★⭐](?![★⭐]))(?:(?:{_PICTURE})[\ufe0e\ufe0f\u200d\U000e0020-\U000e007f]* ?)+"
    r"|[\ufe0f\u20e3™®]+|(?<!\S)[:;]-?[)(DP](?!\S)"
)
_TARGET = r"\((?:[^()\s]|\([^()\s]{0,200}\)){0,2000}(?: \"[^\"\n]{0,200}\")?\)"
_LINK = re.compile(rf"!?\[((?:[^\[\]]|\[[^\[\]]{{0,200}}\]){{0,1000}})\]{_TARGET}")
_NAMED_LINK = re.compile(r"\[(?![S^]?\d)([^\[\]\n]{1,300})\]\[(?!S\d)[^\[\]\n]{0,40}\]")
_AUTOLINK = re.compile(r"<((?:https?://|[\w.+-]{1,64}@)[^\s<>]{1,2000})>")
_HTML = r"a|b|i|u|s|em|strong|code|span|sub|sup|kbd|mark|small|img|details|summary|speak|emphasis|prosody"
_HTML_BREAK = re.compile(r"</?(?:br|p|div|li|ul|ol|h[1-6]|hr) ?/?>", re.IGNORECASE)
_UNSPOKEN = re.compile(
    rf"<!--.{{0,2000}}?-->|</?(?:{_HTML})(?: [\w:-]{{1,40}}=[^<>]{{0,500}})? ?/?>|\[\^[^\]\s]{{1,40}}\](?:: ?)?"
    rf"|(?<=[a-z.,;!?”])\[\d{{1,3}}\](?=[\s.,\[]|\Z)|(?<=\w)\]{_TARGET}",
    re.DOTALL,
)
_TEX_SIGNS = {"times": "×", "cdot": "×", "div": "÷", "approx": "≈", "pm": "±", "neq": "≠", "rightarrow": "→"}
_TEX_SIGNS |= {"le": "≤", "leq": "≤", "ge": "≥", "geq": "≥"}
_TEX = re.compile(
    r"\\[(\[] ?| ?\\[)\]]|(?m:^\$\$(?!\$)|(?<![$\s])\$\$$)|\\(?=%)|\\(?:left|right)(?=[()\[\]|])"
    rf"|\\(?P<sign>{'|'.join(_TEX_SIGNS)})(?![A-Za-z_\\])"
)
_TEX_WORDS = re.compile(r"\\(?:text|textbf|mathrm|mathbf|boxed)\{(?:(?<= \\text\{) )?([^{}]{0,200})\}")
_TEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]{1,200})\}\{([^{}]{1,200})\}")
_ENTITY = re.compile(r"&(?:[a-z]{2,8}|#\d{2,4});")
_EMPTY_LINE = re.compile(r"[-=*_|:+~ \t]*|[ \t]*\[[^\]]{1,100}\]: +(?:https?://|[/#<]).*")
_LINE_MARKS = re.compile(r"[ \t]*(?:>(?!\d)[ \t]?)*[ \t]*(#{1,6}[ \t]+|[-*+•◦‣][ \t]+(?:\[[ xX]\] )?|\|[ \t]*)?")
_NUMBERED = re.compile(r"\d{1,3}[.)、]")
_CELL_WALL = re.compile(r"(?<![ \t])[ \t]*(?:\|[ \t]*)+")
# Escapes come first. A star between spaces or digits multiplies, and an underscore within a word joins.
_EMPHASIS = re.compile(
    r"\\([\\`*_{}\[\]()#+.!|$-])|(?<=\d)\*(?=\d)|(?<=\w )\*(?= \w)|(`+|~~+|\*+|(?<![^\W_])_++|(?<!_)_++(?![^\W_]))"
)
_ENDED = re.compile(r"""[.!?:;,…。！？：；，、।؟]["'”’)）」』]*\Z""")
_WIDE = re.compile(f"[{WIDE}]")


class CodeBlocks:
    """Drops the fenced code from a text that arrives in parts. It holds back a line that may prove to be a fence."""

    def __init__(self) -> None:
        self._fence = ""  # that opened the block which the text is in
        self._held: str | None = ""  # the line so far, or None once it cannot be a fence

    def add(self, text: str) -> str:
        """Takes more of the text, and returns what of it is now known not to be code."""
        kept = []
        for part in re.findall(r".*\n|.+", text):
            line = part if self._held is None else self._held + part
            is_whole, was_code = line.endswith("\n"), bool(self._fence)
            if self._held is not None and not is_whole and _MAY_BE_FENCE.fullmatch(line):
                self._held = line
                continue
            if self._held is not None and is_whole and _MAY_BE_FENCE.fullmatch(line[:-1]):
                self._see(line[:-1])
            if not self._fence:
                kept.append("\n" if was_code else line)
            self._held = "" if is_whole else None
        return "".join(kept)

    def flush(self) -> str:
        """Returns what has been held back, unless it is code."""
        line, was_code = self._held or "", bool(self._fence)
        self._see(line)
        self._held = ""
        return "" if was_code or self._fence else line

    def _see(self, line: str) -> None:
        if not (fence := _FENCE.fullmatch(line)):
            return
        if not self._fence:
            self._fence = fence[1]
        elif fence[1].startswith(self._fence) and not fence[2].strip():
            self._fence = ""


def drop_marks(text: Rewritten) -> None:
    """Leaves the words of a text, with a stop after each heading, item, row and paragraph that had none."""
    if "```" in text.text or "~~~" in text.text:
        blocks = CodeBlocks()
        text.sub(r".*\n|.+", lambda line: blocks.add(line[0]) + ("" if line[0][-1] == "\n" else blocks.flush()))
    for link in (_LINK, _LINK, _NAMED_LINK, _AUTOLINK):  # A link may hold an image.
        text.unwrap(link)
    text.unwrap(_TEX_WORDS)
    text.sub(_TEX_FRACTION, _fraction)
    text.sub(_TEX, lambda match: _TEX_SIGNS.get(match["sign"], ""))
    text.sub(_HTML_BREAK, "\n\n")
    text.sub(_UNSPOKEN, "")
    text.sub(_EMOJI, _gap)
    text.edit(_line_marks(text.text))
    text.sub(_EMPHASIS, lambda match: match[1] or ("" if match[2] else match[0]))
    text.sub(_ENTITY, lambda match: html.unescape(match[0]))
    text.edit(_stops(text.text))
    text.strip()


def _fraction(match: re.Match[str]) -> str:
    return ("/" if (match[1] + match[2]).isdecimal() else " ÷ ").join(match.groups())


def _gap(match: re.Match[str]) -> str:
    """Returns the space that must stay where an emoji stood between two words."""
    before, after = match.string[max(match.start() - 1, 0) : match.start()], match.string[match.end() : match.end() + 1]
    is_sign = match[0][0] in "\ufe0f\u20e3™®"
    return " " * bool(
        before.strip() and after.strip() and after not in ".,!?;:" and not is_sign and not _WIDE.match(after)
    )


def _line_marks(text: str) -> Iterator[Edit]:
    """Yields edits that drop the marks of lines, and put a blank line around each line that stands alone."""
    lines = list(re.finditer(r"(?m)^[^\r\n]*", text))
    for line, after in zip(lines, [*(line[0].lstrip() for line in lines[1:]), ""], strict=True):
        start, end = line.span()
        marks = _LINE_MARKS.match(text, start, end)
        if _EMPTY_LINE.fullmatch(line[0]) or not marks:
            yield start, end, ""
            continue
        stands_alone = bool(marks[1] or _NUMBERED.match(text, marks.end()) or re.fullmatch(r"\*\*[^*]+\*\*", line[0]))
        yield start, marks.end(), "\n" * stands_alone
        if (marks[1] or "").startswith("|"):
            comma = "，" if _WIDE.search(line[0]) else ", "
            yield from (
                (*wall.span(), comma * (wall.end() < end)) for wall in _CELL_WALL.finditer(text, marks.end(), end)
            )
        elif (
            (marks[1] or "").startswith("#")
            and (closed := line[0].rstrip("# ")) != line[0]
            and " #" in line[0][len(closed) :]
        ):
            yield max(start + len(closed), marks.end()), end, ""
        if stands_alone and not (after[:1].islower() and (marks[1] or "-")[0] not in "#|"):  # An item may be wrapped.
            yield end, end, "\n\n"


def _stops(text: str) -> Iterator[Edit]:
    """Yields edits that end each paragraph with a stop, and leave one blank line after it."""
    for gap in re.finditer(r"\s+", text):
        if gap.start() and gap[0].count("\n") > 1:
            last = text[max(gap.start() - 8, 0) : gap.start()]
            yield *gap.span(), ("" if _ENDED.search(last) else "。" if _WIDE.search(last) else ".") + "\n\n"
