"""Reads a text file as people save it."""

import codecs
import logging
import math
import re
import unicodedata
from typing import IO

import charset_normalizer

from omnijax.errors import InputError
from omnijax.text.unwrapping import unwrapped

logger = logging.getLogger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# Almost any bytes are valid Windows-1252. By the library's measure of disorder, Western text stays below this, and a
# Chinese or Russian sentence that is read so does not. Control characters give a binary file away.
_MOST_CHAOS = 1.1
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c\x1d\x7f]")
_NOT_UTF8_TEXT = re.compile(r"[\x00-\x08\x0e-\x19\x1b\udc80-\udcff]")
_UNSEEN = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\ufeff]")  # A terminal's colours come first.
_DOCUMENTS = {
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
    b"PK\3\4": "an EPUB, Word, Excel or other zipped file",
    b"\xd0\xcf\x11\xe0": "a Word or Excel file",
}


def read_bytes(file: IO[bytes], where: str, most_mib: int) -> bytes:
    """Returns all of an open file, and raises as soon as it proves larger than `most_mib`."""
    if len(data := file.read((most_mib << 20) + 1)) > most_mib << 20:
        raise InputError(f"{where} is larger than {most_mib} MiB, the most that is read of a plain text file")
    return data


def decode_text(data: bytes, where: str, encoding: str | None = None) -> str:
    """Returns the text in a file's bytes, without a byte order mark. `where` names the file in messages.

    Without `encoding`, the file may be UTF-8, UTF-16, UTF-32 or, with a warning, Windows-1252. Raises `InputError`
    for bytes that are not text in these, and for a document such as a PDF.
    """
    for signature, kind in _DOCUMENTS.items():
        if data.startswith(signature):
            raise InputError(f"{where} is {kind}; give plain text: save or export it as .txt, or a table as .csv")
    try:
        text = data.decode(encoding) if encoding else _decode_unnamed(data, where)
    except LookupError:
        raise InputError(f"there is no text encoding called {encoding!r}") from None
    except UnicodeError as error:
        line = 1 + data.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 1
        raise InputError(f"{where}, line {line}: not {encoding}; save it as UTF-8, or name its --encoding") from None
    if text is None or "\0" in text:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise InputError(
            f"{where} is not plain text in {tried}; save it as UTF-8, or name its --encoding, such as utf-16-le or gbk"
        )
    return text.removeprefix("\ufeff")


def is_plainly_unicode(data: bytes) -> bool:
    """Tells whether bytes have a byte order mark or are sound UTF-8, so that their encoding need not be named."""
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) or _is_utf8(data)


def _decode_unnamed(data: bytes, where: str) -> str | None:
    """Returns the text of a file whose encoding was not named, or None if that cannot be told."""
    if _has_stray_zeros(data):
        return data.replace(b"\0", b"").decode()
    # Left to itself, the library misjudges short texts: it reads "naïve" as "naďve", and "No.\n" as UTF-16. So it gets
    # few encodings to choose from: only the wide ones have zero bytes, or more than a stray control byte.
    is_wide = b"\0" in data or 40 * sum(map(data.count, [*range(7), *range(14, 26)])) > len(data)
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_WIDE_ENCODINGS if is_wide else _ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # A wrong reading has more characters outside ASCII. Among equals, the library's first choice stays.
    match = min(matches, key=lambda match: len(str(match)) - len(str(match).encode("ascii", "ignore")), default=None)
    if match is None or match.bom or match.encoding == "utf_8":
        return None if match is None else str(match)
    if match.chaos > _MOST_CHAOS or _CONTROL.search(str(match)):
        return None
    if b"\0" not in data:  # Nothing but statistics speaks for this reading, so it must be the only sound one.
        if sum(other.chaos <= _MOST_CHAOS for other in matches) > 1:
            return None
        name = "Windows-1252" if match.encoding == "cp1252" else match.encoding.replace("_", "-")
        logger.warning("%s is not UTF-8, so it is read as %s; if that is wrong, name its --encoding", where, name)
    return str(match)


def _has_stray_zeros(data: bytes) -> bool:
    """Tells UTF-8 with a few zero bytes, as exports of fixed width leave, from UTF-16, as which it would also read."""
    text = data.rstrip(b"\0")
    low_bytes = sum(map(text.count, range(14)))
    return b"\0" in data and len(text) >= 12 and 4 * low_bytes < len(text) and _is_utf8(text.replace(b"\0", b""))


def _is_utf8(data: bytes) -> bool:
    return not _NOT_UTF8_TEXT.search(data.decode(errors="surrogateescape"))


def tidied(text: str) -> str:
    """Returns a text without the differences that an editor does not show.

    Accents are joined to their letters, no-break spaces become plain ones, and control characters are dropped.
    """
    return unicodedata.normalize("NFC", _UNSEEN.sub("", text).replace("\xa0", " "))


def read_text(data: bytes, where: str, encoding: str | None = None) -> str:
    """Returns the prose in a file's bytes, with wrapped lines joined and a blank line after each paragraph or item."""
    return unwrapped(tidied(decode_text(data, where, encoding)))
