"""Reads a text file as people save it."""

import codecs
import re

from omnijax.errors import InputError

_CJK = r"[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"
_WRAP_COLUMNS = 100


def read_text(data: bytes, where: str, encoding: str | None = None) -> str:
    """Paragraphs with one blank line between them, and no other line break."""
    try:
        text = data.decode(encoding or _encoding_of(data)).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"there is no text encoding called {encoding!r}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise InputError(f"{where} is not plain text in {tried}; save it as UTF-8, or name its --encoding")
    lines = [line.strip() for line in text.replace("\x1a", "").splitlines()]
    # Where lines are too long to have been wrapped, each is a paragraph.
    unwrapped = 10 * sum(len(line) > _WRAP_COLUMNS for line in lines) > sum(map(bool, lines))
    paragraphs = re.split(r"\n+" if unwrapped else r"\n{2,}", "\n".join(lines).strip())
    return "\n\n".join(map(_joined, paragraphs))


def _encoding_of(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    undecoded = data.decode("utf-8", "ignore")
    lost = len(data) - len(undecoded.encode())
    # Western text has few letters outside ASCII, and next to none of them pair up into UTF-8.
    unusual = len(data.translate(None, bytes(range(128))))
    return "cp1252" if lost > unusual / 2 and (unusual < len(data) / 3 or len(data) < 20) else "utf-8"


def _joined(paragraph: str) -> str:
    paragraph = re.sub(rf"(?<={_CJK})\n(?={_CJK})|(?<=\w-)\n(?=\w)|\xad\n?", "", paragraph)
    return paragraph.replace("\n", " ")
