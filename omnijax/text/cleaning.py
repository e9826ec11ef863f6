"""Holds the steps that the MOSS authors' two cleaners of text share: MOSS-TTS-v1.5's, and Nano's."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator

from omnijax.text.rewriting import Rewritten

_CJK = "[\u3400-\u4dbf\u4e00-\u9fff\u3040-\u30ff]"
_WORD, _END = "[A-Za-z0-9_]", "[。！？!?；;]"
PATH = "[A-Za-z0-9._/+:-]"
# A pattern that may fail after a run is tried again at each of its characters, so runs are bounded.
ANY, SOME = "{0,256}", "{1,256}"
_DASHES = "[—–―-]{2,}"
# A hidden span's stand-in is made of word characters, and has no mark that a later kind of span needs.
_STAND_IN = "___HIDDEN{}___"
HIDDEN = _STAND_IN.format("([0-9]{1,9})")

AFTER_A_SENTENCE = rf"(\A|{_END}\s{ANY})"
ARROW = rf"\s{ANY}(?:<[-=]+>?|[-=]{SOME}>|[→←↔⇒⇐⇔⟶⟵⟷⟹⟸⟺↦↤↪↩])\s*"
LINE_MARKS = re.compile(r"(?:#{1,6}\s+)?(?:>\s+)?(?:[-*+]\s+)?(?:\d+[.)]\s+)?")

_LINK = re.compile(r"\[([^\[\]]+)\]\((https?://[^\s)]{1,2048})\)")
_SPANS = (
    r"https?://[^\s，。！？；、）】》〉」』]+",
    rf"(?<![\w.+-])[A-Za-z0-9._%+-]{SOME}@[A-Za-z0-9.-]{SOME}\.[A-Za-z]{{2,}}(?![\w.-])",
    rf"(?<!{_WORD})@{_WORD}{{1,32}}",
    rf"(?<!{_WORD})[ur]/{_WORD}+",
    rf"(?<!{_WORD})#[^\s#]+",
    rf"(?<!{_WORD})\.(?=[A-Za-z0-9_.-]{ANY}[A-Za-z0-9])[A-Za-z0-9_.-]+",
)
_LATIN = rf"(?:{_STAND_IN.format('[0-9]+')}|(?={PATH}{ANY}[A-Za-z])[A-Za-z0-9]{PATH}{ANY})"
_TITLE = rf"{AFTER_A_SENTENCE}《([^》]{SOME})》(?=\s{ANY}(?:\Z|{HIDDEN}|{_DASHES}|{_END}|[，,]))"
_REPEATS = (
    (rf"\s{ANY}{_DASHES}\s*", "。"),
    (r"\.{3,}|…{2,}", "。"),
    ("[。．]{2,}", "。"),
    ("[，,]{2,}", "，"),
    ("[!！]{2,}", "！"),
    ("[?？]{2,}", "？"),
    ("[!?！？]{2,}", "？！"),
)


def drop_unseen(text: Rewritten) -> None:
    """Drops control characters, and writes each Markdown link as its words and its address."""
    text.sub("\r\n?", "\n")
    text.sub("\u3000", " ")
    if not text.text.replace("\n", "").isprintable():
        text.sub(r"[^\w\n\t -~]", lambda match: "" if unicodedata.category(match[0])[0] == "C" else match[0])
    text.edit(
        edit
        for link in _LINK.finditer(text.text)
        for edit in (
            (link.start(), link.start(1), ""),
            (link.end(1), link.start(2), " "),
            (link.end(2), link.end(), ""),
        )
    )


@contextlib.contextmanager
def hiding_addresses(text: Rewritten, file_name: str) -> Iterator[None]:
    """Keeps addresses, tags and the names that match `file_name` from the rules that are applied meanwhile."""
    spans: list[str] = []

    def shown(match: re.Match[str]) -> str:
        return spans[int(match[1])] if int(match[1]) < len(spans) else match[0]

    def hidden(match: re.Match[str]) -> str:
        spans.append(re.sub(HIDDEN, shown, match[0]))
        return _STAND_IN.format(len(spans) - 1)

    for pattern in (*_SPANS, rf"(?<!{_WORD})(?={PATH}{ANY}[A-Za-z]){file_name}(?!{_WORD})"):
        text.sub(pattern, hidden)
    yield
    text.sub(HIDDEN, shown)


def mend_spaces(text: Rewritten) -> None:
    """Leaves one space between words and beside a Latin word in Chinese, and none within Chinese or before a mark."""
    text.sub(r"[ \t\r\f\v]{2,}|[\t\r\f\v]", " ")
    if re.search(_CJK, text.text):
        text.sub(rf"(?<={_CJK})\s+(?={_CJK}|\d)|(?<=\d)\s+(?={_CJK})", "")
        text.sub(rf"(?<={_CJK})(?={_LATIN})", " ")
        text.unwrap(rf"({_LATIN})(?={_CJK})", after=" ")
    text.sub(rf"\s{SOME}(?=[，。！？；：、”’」』】）》,.;!?])|(?<=[（【「『《“‘，。！？；：、])\s+", "")
    text.sub(" {2,}", " ")
    text.strip()


def mend_punctuation(text: Rewritten) -> None:
    """Unwraps a title that stands alone, and turns arrows, long dashes and repeated marks into plain marks."""
    text.edit(
        edit
        for title in re.finditer(_TITLE, text.text)
        for edit in ((title.end(1), title.start(2), ""), (title.end(2), title.end(), ""))
    )
    for old, new in ((ARROW, "，"), *_REPEATS):
        text.sub(old, new)
    text.strip()
